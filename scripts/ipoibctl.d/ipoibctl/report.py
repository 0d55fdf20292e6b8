# SPDX-License-Identifier: GPL-2.0
"""The command report."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from . import OK, Failure, modules, output, status, tables
from .host import Host

PORTS = "/sys/class/infiniband/*/ports/*"
FILES = [
    "/etc/os-release",
    "/proc/version",
    "/proc/cmdline",
    "/proc/sys/kernel/tainted",
    "/proc/meminfo",
    "/proc/modules",
    "/sys/module/ib_ipoib*/version",
    "/sys/module/ib_ipoib*/parameters/*",
    "/proc/sys/net/ipv?/neigh/default/gc_*",
    *(f"/sys/class/infiniband/*/{name}" for name in ("hca_type", "board_id", "fw_ver")),
    "/sys/class/infiniband/*/device/numa_node",
    *(f"{PORTS}/{name}" for name in ("link_layer", "*state", "rate", "lid", "sm_lid", "gids/0")),
    f"{PORTS}/pkeys/?",
    f"{PORTS}/*counters/*",
]
COMMANDS = [
    f"modinfo {modules.OURS}",
    f"modprobe --show-depends {modules.INTREE}",
    "rdma -details dev",
    "rdma resource",
    "ip -details -statistics link",
    "ip address",
    "ip -4 route show table all",
    "ip -6 route show table all",
    "ip neighbour",
    "tc -statistics qdisc",
    "dmesg",
]
ETHTOOL_OPTIONS = "-i -k -g -l -c --show-priv-flags -S"


def _read_files(pattern: str) -> str:
    lines = []
    for path in sorted(glob.glob(pattern)):
        try:
            text = Path(path).read_text(errors="surrogateescape").rstrip()
        except OSError as error:
            text = f"({error.strerror})"
        lines.append(text if path == pattern else f"{path}: {text}")
    return "\n".join(lines)


def _matching(pattern: str, read: Callable[[], str]) -> str:
    return "\n".join(line for line in read().splitlines() if re.search(pattern, line))


def _sources(host: Host) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "date", partial(time.strftime, "%Y-%m-%d %H:%M:%S %z")
    yield "status", lambda: status.summarise(*status.examine(host, (), 1))
    yield "peers", lambda: tables.read_peers(host, host.ours())
    yield "groups", lambda: tables.read_groups(host, host.ours())
    for pattern in FILES:
        yield pattern, partial(_read_files, pattern)
    yield "interrupts", partial(_matching, "CPU0|mlx|ib", partial(_read_files, "/proc/interrupts"))
    yield (
        "modprobe.d",
        partial(_matching, "ipoib", partial(modules.run, "modprobe", "--showconfig")),
    )
    ethtools = [
        ["ethtool", option, link.name]
        for link in host.interfaces()
        for option in ETHTOOL_OPTIONS.split()
    ]
    for command in [*ethtools, *map(str.split, COMMANDS)]:
        yield shlex.join(command), partial(modules.run, *command)


def _collect() -> dict[str, object]:
    """What cannot be read is noted, since a report is wanted most when things are broken."""
    sections = {}
    for title, read in _sources(Host()):
        try:
            sections[title] = read()
        except (Failure, OSError) as error:
            sections[title] = f"(not available: {error})"
    return sections


def _as_text(sections: dict[str, object]) -> Iterator[str]:
    for title, value in sections.items():
        yield f"==== {title}"
        if isinstance(value, dict):
            yield from status.lines(value)
            value = value["interfaces"]
        yield from map(json.dumps, value) if isinstance(value, list) else [str(value).rstrip()]
        yield ""


def report(options: Namespace) -> int:
    stamp, suffix = time.strftime("%Y%m%d-%H%M%S"), "json" if options.json else "txt"
    name = options.file or f"ipoib-report-{os.uname().nodename.replace('/', '_')}-{stamp}.{suffix}"
    # It has the kernel's log, which other users may not read.
    opener = partial(os.open, mode=0o600)
    try:
        file = open(
            1 if name == "-" else name,
            "x",
            encoding="utf-8",
            errors="backslashreplace",
            opener=None if name == "-" else opener,
        )
    except OSError as error:
        raise Failure(f"cannot create {name}: {error.strerror}") from None
    with contextlib.closing(file):
        sections = _collect()
        print(json.dumps(sections) if options.json else "\n".join(_as_text(sections)), file=file)
    if name == "-":
        return OK
    if options.json:
        output.print_json({"file": name})
    else:
        hint = "" if os.geteuid() == 0 else " Run as root, it would have the kernel's log too."
        print(
            output.printable(
                f"Wrote {name}. It has this host's addresses; read it before you send it.{hint}"
            )
        )
    return OK
