# SPDX-License-Identifier: GPL-2.0
"""The fabric's subnet manager, which fabric.sh has started."""

import os
import select
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path

from .fabric import SCRIPT, run
from .kselftest import KsftFailEx, defer
from .vhca import Port
from .wait import DEADLINE, wait_for

STATE = Path("/run/fabric")
MEMBERSHIPS = STATE / "opensm-sa.dump"
PARTITIONS = STATE / "partitions.conf"


def pid() -> int:
    return int((STATE / "opensm.pid").read_text())


def _sweeps() -> int:
    return (STATE / "opensm.log").read_text().count("SUBNET UP")


def _wait_sweep(earlier: int) -> None:
    wait_for("opensm to configure the subnet", lambda: _sweeps() > earlier, longest_pause=0.01)


def sweep() -> None:
    """Has it read its partitions again, and bring every port into line."""
    earlier = _sweeps()
    os.kill(pid(), signal.SIGHUP)
    _wait_sweep(earlier)


def _partitions(rules: Iterable[str]) -> str:
    return "".join(f"{rule};\n" if ":" in rule else f"{rule}: ALL=full;\n" for rule in rules)


def set_partitions(*rules: str) -> None:
    """They count from the next sweep or start. A rule that names no members has every port."""
    PARTITIONS.write_text(_partitions(rules))


def require_partitions(*rules: str) -> None:
    """Puts them in force, unless they are."""
    if not PARTITIONS.exists() or PARTITIONS.read_text() != _partitions(rules):
        set_partitions(*rules)
        sweep()


def set_lids(lids: Mapping[Port, int]) -> None:
    """They count from the next start."""
    lines = [f"{port.guid()} {lid:#06x} {lid:#06x}\n\n" for port, lid in lids.items()]
    (STATE / "guid2lid").write_text("".join(lines))


def pause() -> None:
    defer(resume)
    os.kill(pid(), signal.SIGSTOP)


def resume() -> None:
    os.kill(pid(), signal.SIGCONT)


def stop(process: int | None = None) -> None:
    handle = os.pidfd_open(process or pid())
    try:
        signal.pidfd_send_signal(handle, signal.SIGKILL)
        # select() cannot take the high descriptors of a case with many sockets.
        ending = select.poll()
        ending.register(handle)
        if not ending.poll(1000 * DEADLINE):
            raise KsftFailEx("opensm did not end")
    finally:
        os.close(handle)


def start(port: Port, *options: str) -> None:
    """Returns once it is the master and has configured the subnet."""
    earlier = _sweeps()
    run(str(SCRIPT), "opensm", port.adapter.name, "--honor_guid2lid", *options)
    _wait_sweep(earlier)
