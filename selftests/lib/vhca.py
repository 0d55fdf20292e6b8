# SPDX-License-Identifier: GPL-2.0
"""The controls and counters of Documentation/vhca.md."""

import ipaddress
from pathlib import Path

from .kselftest import defer
from .wait import wait_equal, wait_for

CONTROLS = Path("/sys/kernel/debug/ib_vhca")

# Of opensm's default broadcast group, less the IPoIB header.
UD_MTU = 2044


def read_counts(path: Path) -> dict[str, int]:
    words = path.read_text().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def violations() -> dict[str, int]:
    return read_counts(CONTROLS / "violations")


def set_latency(microseconds: int) -> None:
    (CONTROLS / "latency_us").write_text(str(microseconds))


class Tally:
    """How far each count in a file has risen since this object was made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._start = read_counts(path)

    def read(self) -> dict[str, int]:
        return {name: now - self._start[name] for name, now in read_counts(self._path).items()}

    def __getitem__(self, name: str) -> int:
        return self.read()[name]

    def wait(self, name: str, least: int = 1) -> None:
        place = self._path.parent.relative_to(CONTROLS)
        wait_equal(f"rise of {name} on {place}", lambda: min(self[name], least), least)


class Adapter:
    def __init__(self, name: str) -> None:
        self.name = name
        self.controls = CONTROLS / name
        self.sysfs = Path("/sys/class/infiniband") / name

    def add(self, options: str = "") -> None:
        (CONTROLS / "add").write_text(f"{self.name} {options}")

    def remove(self) -> None:
        (CONTROLS / "remove").write_text(self.name)

    def objects(self) -> dict[str, int]:
        return read_counts(self.controls / "objects")

    def wait_objects(self, **expected: int) -> None:
        def read() -> dict[str, int]:
            return {name: count for name, count in self.objects().items() if name in expected}

        wait_equal(f"objects of {self.name}", read, expected)

    def interrupts(self) -> Tally:
        return Tally(self.controls / "interrupts")

    def interfaces(self) -> list[Path]:
        """The sysfs folders of those in the first namespace, by port."""
        found = (self.sysfs / "device/net").glob("*")
        return sorted(found, key=lambda path: (path / "dev_port").read_text())


def spare_adapter(name: str, options: str = "") -> Adapter:
    """Plugs in an adapter that the in-tree driver leaves alone, until the case ends."""
    adapter = Adapter(name)
    adapter.add(f"intree=0 {options}")
    defer(adapter.remove)
    return adapter


class Port:
    def __init__(self, adapter: Adapter, number: int = 1) -> None:
        self.adapter = adapter
        self.number = number
        self.controls = adapter.controls / f"port{number}"
        self.sysfs = adapter.sysfs / "ports" / str(number)

    def read(self, name: str) -> str:
        return (self.sysfs / name).read_text().strip()

    def lid(self) -> int:
        return int(self.read("lid"), 16)

    def gid(self) -> bytes:
        return ipaddress.IPv6Address(self.read("gids/0")).packed

    def tally(self) -> Tally:
        return Tally(self.controls / "counters")

    def wait_active(self) -> None:
        wait_for(f"{self.adapter.name} to be active", lambda: self.read("state") == "4: ACTIVE")

    def set_cable(self, state: str) -> None:
        (self.controls / "link").write_text(state)

    def drop_cm(self, kind: str, count: int | str = "all") -> None:
        """Loses this port's CM messages of one kind, at most until the case ends."""
        defer((self.controls / "drop_cm").write_text, "none")
        (self.controls / "drop_cm").write_text(f"{kind} {count}")

    def hold_cm(self, kind: str) -> None:
        """Keeps back this port's CM messages of one kind, until release_cm() or the case's end."""
        defer(self.release_cm)
        (self.controls / "hold_cm").write_text(kind)

    def release_cm(self) -> None:
        (self.controls / "hold_cm").write_text("none")
