# SPDX-License-Identifier: GPL-2.0
"""The controls and counters of Documentation/vhca.md, of which the model of ConnectX has most."""

import contextlib
import ipaddress
import os
from pathlib import Path
from typing import Any

from . import connectx
from .kselftest import defer
from .wait import wait_equal, wait_for

HCA = os.environ.get("FABRIC_HCA") or "vhca"
ON_VHCA = HCA == "vhca"
ON_MLX4 = HCA == "mlx4"
ON_MLX5 = HCA == "mlx5"

File = Path | connectx.File
CONTROLS: File = Path("/sys/kernel/debug/ib_vhca") if ON_VHCA else connectx.File()
FABRIC = Path("/run/fabric")

# Of opensm's default broadcast group, less the IPoIB header.
UD_MTU = 2044

# The options that give vhca the offloads of a ConnectX-5.
OFFLOADS = "csum=1,lso=1,cq_moderation=1,guids=8,max_inline=956"

Count = int | str


def on_vhca(variants: dict[str, Any]) -> dict[str, Any]:
    """For the variants of a case that need what only vhca can do."""
    return variants if ON_VHCA else {}


def read_counts(path: File) -> dict[str, int]:
    words = path.read_text().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def violations() -> dict[str, int]:
    """vhca has none to tell of while it is not loaded."""
    try:
        return read_counts(CONTROLS / "violations")
    except FileNotFoundError:
        return {}


def set_latency(microseconds: int) -> None:
    (CONTROLS / "latency_us").write_text(str(microseconds))


def lengthen_links(microseconds: int) -> None:
    """Until the case ends."""
    defer(set_latency, 0)
    set_latency(microseconds)


class Tally:
    """How far each count in a file has risen since this object was made."""

    def __init__(self, path: File) -> None:
        self._path = path
        self._start = read_counts(path)

    def read(self) -> dict[str, int]:
        return {name: now - self._start[name] for name, now in read_counts(self._path).items()}

    def __getitem__(self, name: str) -> int:
        return self.read()[name]

    def wait(self, name: str, least: int = 1) -> None:
        wait_equal(f"rise of {name} in {self._path}", lambda: min(self[name], least), least)


class Fault:
    """Strikes until its count is used up, end() is called or the case ends."""

    def __init__(
        self, file: File, kind: str, count: Count, after: int, tally: Tally, counter: str
    ) -> None:
        self._file = file
        self._kind = kind
        self._tally = tally
        self._counter = counter
        file.write_text(f"{kind} {count} after {after}" if after else f"{kind} {count}")
        defer(self.end)

    def strikes(self) -> int:
        return self._tally[self._counter]

    def wait(self, strikes: int = 1) -> None:
        self._tally.wait(self._counter, strikes)

    def end(self) -> None:
        # The adapter may have been removed.
        with contextlib.suppress(FileNotFoundError):
            self._file.write_text(f"{self._kind} 0")


class Adapter:
    def __init__(self, name: str) -> None:
        self.name = name
        self.controls = CONTROLS / name
        self.sysfs = Path("/sys/class/infiniband") / name

    def add(self, options: str = "") -> None:
        if ON_VHCA:
            (CONTROLS / "add").write_text(f"{self.name} {options}")
        else:
            connectx.bind(self.name, options)

    def remove(self) -> None:
        if ON_VHCA:
            (CONTROLS / "remove").write_text(self.name)
        else:
            connectx.unbind(self.name)

    def objects(self) -> dict[str, int]:
        """Without the SRQs that the in-tree driver has made on a card of ours."""
        counts, spare = read_counts(self.controls / "objects"), FABRIC / f"{self.name}.ours"
        if ON_MLX4 and spare.exists():
            counts |= {name: counts[name] - count for name, count in read_counts(spare).items()}
        return counts

    def wait_objects(self, **expected: int) -> None:
        def read() -> dict[str, int]:
            return {name: count for name, count in self.objects().items() if name in expected}

        wait_equal(f"objects of {self.name}", read, expected)

    def options(self) -> dict[str, str]:
        words = (self.controls / "options").read_text().split()
        return dict(word.split("=") for word in words)

    def replace(self, **changes: object) -> None:
        """Unplugs the adapter and plugs in one like it."""
        options = self.options()
        self.remove()
        self.add(" ".join(f"{name}={value}" for name, value in (options | changes).items()))

    def _records(self, file: str) -> list[dict[str, str]]:
        lines = (self.controls / file).read_text().splitlines()
        return [dict(word.split("=") for word in line.split()[1:]) for line in lines]

    def moderation(self) -> list[tuple[int, int]]:
        """The count and the period of each CQ that has been given them."""
        return [(int(cq["count"]), int(cq["period_us"])) for cq in self._records("moderation")]

    def vfs(self) -> list[dict[str, str]]:
        return self._records("vfs")

    def refuse(self, kind: str, count: Count = "all", after: int = 0) -> Fault:
        tally = Port(self).tally()
        return Fault(self.controls / "refuse", kind, count, after, tally, f"refused_{kind}")

    def interrupts(self) -> Tally:
        return Tally(self.controls / "interrupts")

    def interfaces(self) -> list[Path]:
        """The sysfs directories of those in the first namespace, by port."""
        found = (self.sysfs / "device/net").glob("*")
        return sorted(found, key=lambda path: (path / "dev_port").read_text())


def adapter_at(index: int) -> Adapter:
    """That of the fabric's host with the number after `index`."""
    if ON_VHCA:
        return Adapter(f"vhca{index}")
    return Adapter((FABRIC / f"adapter{index}").read_text().strip())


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

    def gid(self, index: int = 0) -> bytes:
        return ipaddress.IPv6Address(self.read(f"gids/{index}")).packed

    def guid(self) -> str:
        return f"0x{self.gid()[8:].hex()}"

    def tally(self) -> Tally:
        return Tally(self.controls / "counters")

    def wait_active(self) -> None:
        what = f"{self.adapter.name} to be active"
        wait_for(what, lambda: self.read("state") == "4: ACTIVE", longest_pause=0.01)

    def set_cable(self, state: str) -> None:
        (self.controls / "link").write_text(state)

    def limit_rate(self, mbps: int) -> None:
        """Until the case ends."""
        defer((self.controls / "rate_mbps").write_text, "0")
        (self.controls / "rate_mbps").write_text(str(mbps))

    def _fault(self, file: str, counter: str, kind: str, count: Count, after: int = 0) -> Fault:
        return Fault(self.controls / file, kind, count, after, self.tally(), f"{counter}_{kind}")

    def drop(self, kind: str, count: Count = "all", after: int = 0) -> Fault:
        return self._fault("drop", "dropped", kind, count, after)

    def hold(self, kind: str, count: Count = "all") -> Fault:
        return self._fault("hold", "held", kind, count)

    def repeat(self, kind: str, count: Count = "all") -> Fault:
        return self._fault("repeat", "repeated", kind, count)

    def fail(self, kind: str, count: Count = "all", after: int = 0) -> Fault:
        return self._fault("fail", "failed", kind, count, after)

    def release(self) -> None:
        """Lets go of all that is held."""
        (self.controls / "hold").write_text("none")

    def wreck(self, kind: str) -> None:
        (self.controls / "break").write_text(kind)

    def stall(self) -> None:
        defer(self.set_cable, "up")
        self.set_cable("stalled")
