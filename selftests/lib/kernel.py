# SPDX-License-Identifier: GPL-2.0
"""The kernel's log and settings, and its answers to writes."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from .kselftest import defer

GC_INTERVAL = Path("/proc/sys/net/ipv4/neigh/default/gc_interval")


class Log:
    """What the kernel has logged since this object was made."""

    def __init__(self) -> None:
        self._device = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        defer(os.close, self._device)
        os.lseek(self._device, 0, os.SEEK_END)
        self._lines: list[str] = []

    def lines_with(self, text: str) -> list[str]:
        while True:
            try:
                record = os.read(self._device, 8192).decode(errors="replace")
            except BlockingIOError:
                return [line for line in self._lines if text in line]
            self._lines.append(record.partition(";")[2].partition("\n")[0])


def shorten_idle_time() -> None:
    """Both drivers close idle connections after a few of these intervals."""
    defer(GC_INTERVAL.write_text, GC_INTERVAL.read_text())
    GC_INTERVAL.write_text("1")


def idle_seconds() -> float:
    """Of all CPUs together, since the boot."""
    return float(Path("/proc/uptime").read_text().split()[1])


def busy_seconds() -> float:
    """Of a machine with one CPU, since the boot."""
    uptime, idle = map(float, Path("/proc/uptime").read_text().split())
    return uptime - idle


def free_bytes() -> int:
    """With the pages that each CPU keeps at hand, and those that only cache files."""
    text = Path("/proc/zoneinfo").read_text()
    counts = re.findall(r"^ +(?:pages free|count:|nr_file_pages) +(\d+)$", text, re.MULTILINE)
    return sum(map(int, counts)) * os.sysconf("SC_PAGE_SIZE")


def errno_of(call: Callable[[], object]) -> int | None:
    try:
        call()
    except OSError as error:
        return error.errno
    return None


def errno_of_write(path: Path, data: bytes) -> int | None:
    return errno_of(lambda: path.write_bytes(data))


def raise_neighbour_limits() -> None:
    for number in 1, 2, 3:
        for version in 4, 6:
            path = Path(f"/proc/sys/net/ipv{version}/neigh/default/gc_thresh{number}")
            defer(path.write_text, path.read_text())
            path.write_text("65536")
