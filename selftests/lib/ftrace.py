# SPDX-License-Identifier: GPL-2.0
"""The kernel's trace events, in a buffer of the case's own."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from .fabric import run
from .kselftest import defer

ROOT = Path("/sys/kernel/tracing")


class Record(NamedTuple):
    task: str
    seconds: float
    event: str
    text: str

    def fields(self) -> dict[str, str]:
        """A value runs up to the next name."""
        return dict(re.findall(r"(\w+)=(.*?)(?= \w+=|$)", self.text))


def _mount() -> None:
    if not (ROOT / "instances").exists():
        run("mount", "-t", "tracefs", "none", str(ROOT))


def _edit_probes(line: str) -> None:
    # Python's own appending seeks, which the file refuses.
    descriptor = os.open(ROOT / "kprobe_events", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def add_probe(event: str, definition: str) -> None:
    """A kprobe, until the case ends."""
    _mount()
    _edit_probes(f"p:{event} {definition}")
    defer(_edit_probes, f"-:{event}")


class Trace:
    """Records `events`, each a system or system/event, until the case ends."""

    def __init__(self, *events: str, condition: str = "") -> None:
        _mount()
        self._directory = ROOT / "instances/ipoib"
        self._directory.mkdir()
        defer(self._directory.rmdir)
        defer(self.stop)
        for event in events:
            if condition:
                (self._directory / "events" / event / "filter").write_text(condition)
            (self._directory / "events" / event / "enable").write_text("1")

    def stop(self) -> None:
        (self._directory / "events/enable").write_text("0")

    def clear(self) -> None:
        (self._directory / "trace").write_text("")

    def take(self) -> list[Record]:
        """Reads and clears. No event may come in between."""
        records = self.read()
        self.clear()
        return records

    def read(self) -> list[Record]:
        text = (self._directory / "trace").read_text()
        found = re.findall(r"^ *(.*)-\d+ +\[\d+\] \S+ +([\d.]+): (\w+): (.*)$", text, re.MULTILINE)
        return [Record(task, float(time), *rest) for task, time, *rest in found]
