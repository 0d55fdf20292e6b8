# SPDX-License-Identifier: GPL-2.0
"""What ethtool prints, without starting it."""

import array
import fcntl
import socket
import struct

from .host import FabricHost
from .kselftest import defer
from .wait import wait_equal

SIOCETHTOOL = 0x8946
ETHTOOL_GCOALESCE = 0x0E
ETHTOOL_GRINGPARAM = 0x10
ETHTOOL_GSTRINGS = 0x1B
ETHTOOL_GSTATS = 0x1D
ETHTOOL_GSSET_INFO = 0x37
ETHTOOL_GCHANNELS = 0x3C
ETH_SS_STATS = 1
NAME_BYTES = 32


def _ask(host: FabricHost, request: bytes, answer_bytes: int) -> bytes:
    """Returns what the kernel puts after the request."""
    buffer = array.array("B", request + bytes(answer_bytes))
    naming = struct.pack("16sP16x", host.interface.encode(), buffer.buffer_info()[0])
    with host.new_socket(socket.AF_INET, socket.SOCK_DGRAM, 0) as control:
        fcntl.ioctl(control, SIOCETHTOOL, naming)
    return buffer.tobytes()[len(request) :]


def _words(host: FabricHost, command: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"{count}I", _ask(host, struct.pack("I", command), 4 * count))


def coalescing(host: FabricHost) -> tuple[int, int]:
    """rx-frames and rx-usecs."""
    microseconds, frames, *_ = _words(host, ETHTOOL_GCOALESCE, 22)
    return frames, microseconds


def rings(host: FabricHost) -> tuple[int, int]:
    """rx and tx."""
    *_, receive, _, _, transmit = _words(host, ETHTOOL_GRINGPARAM, 8)
    return receive, transmit


def channels(host: FabricHost) -> tuple[int, int]:
    """The combined ones: how many there are, and how many there can be."""
    _, _, _, most, *_, present = _words(host, ETHTOOL_GCHANNELS, 8)
    return present, most


def names(host: FabricHost) -> list[str]:
    sizes = _ask(host, struct.pack("IIQ", ETHTOOL_GSSET_INFO, 0, 1 << ETH_SS_STATS), 4)
    (count,) = struct.unpack("I", sizes)
    text = _ask(host, struct.pack("III", ETHTOOL_GSTRINGS, ETH_SS_STATS, 0), count * NAME_BYTES)
    return [name.rstrip(b"\0").decode() for (name,) in struct.iter_unpack(f"{NAME_BYTES}s", text)]


class Statistics:
    """How far each of an interface's counts has risen since this object was made."""

    def __init__(self, host: FabricHost) -> None:
        self._host = host
        self._names = names(host)
        self._start = self.totals()

    def totals(self) -> dict[str, int]:
        values = _ask(self._host, struct.pack("II", ETHTOOL_GSTATS, 0), 8 * len(self._names))
        return dict(zip(self._names, array.array("Q", values), strict=True))

    def read(self) -> dict[str, int]:
        return {name: now - self._start[name] for name, now in self.totals().items()}

    def __getitem__(self, name: str) -> int:
        return self.read()[name]

    def wait(self, name: str, least: int = 1) -> None:
        wait_equal(f"rise of {name} at {self._host}", lambda: min(self[name], least), least)


def use_channels(host: FabricHost, count: int) -> None:
    """Until the case ends."""
    defer(host.run, f"ethtool -L {host.interface} combined {channels(host)[0]}")
    host.run(f"ethtool -L {host.interface} combined {count}")
