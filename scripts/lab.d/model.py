# SPDX-License-Identifier: GPL-2.0
"""Runs the model of ConnectX beside QEMU. See Documentation/connectx.md."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PROGRAM = "/build/connectx/debug/connectx"
SOCKETS = Path("/run/connectx")
FIRST_SLOT = 0x10
MOST_LINES = 20

# In front of a command, this ends it with this process, even if that is killed outright.
TIED = ["setpriv", "--pdeathsig", "KILL"]
# This lets its first thread run before any other on its core. QEMU's first raises the interrupts.
FIRST_IN_LINE = ["chrt", "--reset-on-fork", "--fifo", "1"]


def enter_lockstep() -> bool:
    """Keeps this process and its children on one core, if QEMU may be first in line there."""
    if subprocess.run([*FIRST_IN_LINE, "true"], check=False).returncode != 0:
        print("lab: lockstep needs CAP_SYS_NICE, so this run goes without", file=sys.stderr)
        return False
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    return True


def qemu_options(cards: list[str], memory: str, iommu: bool) -> Iterator[tuple[str, str]]:
    """Yields the options that give a guest these cards, and the model the guest's memory."""
    yield "-object", f"memory-backend-memfd,id=ram,size={memory}M,share=on"
    yield "-machine", "memory-backend=ram"
    if iommu:
        # Only in caching mode does the guest tell QEMU of each new mapping.
        yield "-device", "intel-iommu,caching-mode=on,intremap=off"
    for slot, name in enumerate(["control", *cards], FIRST_SLOT):
        function = {
            "driver": "vfio-user-pci",
            "addr": f"{slot:x}",
            "socket": {"type": "unix", "path": str(SOCKETS / name)},
            # The guest then waits for a doorbell's work to be done.
            "x-no-posted-writes": True,
            "x-msg-timeout": 60000,
        }
        yield "-device", json.dumps(function)


@contextlib.contextmanager
def serving(cards: list[str], log: Path) -> Iterator[list[str]]:
    """Serves the cards, if there are any. At the end, the list has what must fail the run."""
    failures: list[str] = []
    if not cards:
        yield failures
        return
    SOCKETS.mkdir()
    with (
        open(log, "wb") as errors,
        subprocess.Popen(
            [*TIED, PROGRAM, SOCKETS, *cards], stdout=subprocess.PIPE, stderr=errors
        ) as model,
    ):
        try:
            # It prints a line once its sockets listen.
            next(iter(model.stdout or ()), None)
            yield failures
        finally:
            if model.poll() is not None:
                failures.append("the model of ConnectX ended early")
            model.kill()
    lines = log.read_text(errors="replace").splitlines()
    failures += [f"the model said: {line[:300]}" for line in lines[:MOST_LINES]]
