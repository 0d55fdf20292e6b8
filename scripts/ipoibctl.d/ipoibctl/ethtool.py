# SPDX-License-Identifier: GPL-2.0
"""The ioctls of ethtool."""

from __future__ import annotations

import array
import fcntl
import os
import socket
import struct
from collections.abc import Sequence

from .netlink import text

SIOCETHTOOL, SIOCGHWTSTAMP = 0x8946, 0x89B1
GDRVINFO, GSTRINGS, GSTATS, GRXFH, GRXCLSRLCNT, GSSET_INFO = 0x03, 0x1B, 0x1D, 0x29, 0x2E, 0x37
# TCP and UDP over IPv4 and IPv6, which mlx5 hashes by both addresses and both ports by default.
HASHED_FLOWS, ADDRESSES_AND_PORTS = (1, 2, 5, 6), 0xF0
SS_STATS, SS_PRIV_FLAGS, SS_FEATURES = 1, 2, 4
NAME_BYTES = 32

# The kernel writes as many names or counters as the driver has at that moment. A change of channels
# can add some after we have asked for their number, so their buffers are made this much larger.
SPARE_ENTRIES = 16384


class Ethtool:
    """For one interface in the namespace of `control`, which is any socket."""

    def __init__(self, control: socket.socket, name: str) -> None:
        self._control, self._name = control, os.fsencode(name)

    def call(self, words: Sequence[int], room: int = 0, ioctl: int = SIOCETHTOOL) -> bytes:
        """Sends a structure of 32-bit words, and returns it with `room` more bytes."""
        buffer = array.array("B", struct.pack(f"{len(words)}I", *words) + bytes(room))
        request = struct.pack("16sP16x", self._name, buffer.buffer_info()[0])
        fcntl.ioctl(self._control, ioctl, request)
        return buffer.tobytes()

    def words(self, command: int, count: int) -> list[int]:
        return list(array.array("I", self.call([command], 4 * count)))[1:]

    def version(self) -> str:
        return text(self.call([GDRVINFO], 192)[36:68])

    def is_ours(self) -> bool:
        return self.version().startswith("ipoib-rs")

    def has_flow_rules(self) -> bool:
        return any(struct.unpack_from("184xI", self.call([GRXCLSRLCNT], 188)))

    def has_other_hash_fields(self) -> bool:
        answers = (self.call([GRXFH, flow], 184) for flow in HASHED_FLOWS)
        return any(struct.unpack_from("8xQ", one) != (ADDRESSES_AND_PORTS,) for one in answers)

    def has_hardware_timestamps(self) -> bool:
        return any(struct.unpack("4xII", self.call([], 12, SIOCGHWTSTAMP)))

    def names(self, kind: int) -> list[str]:
        (count,) = struct.unpack_from("16xI", self.call([GSSET_INFO, 0, *_mask(kind)], 4))
        if not count:
            return []
        answer = self.call([GSTRINGS, kind, 0], (count + SPARE_ENTRIES) * NAME_BYTES)
        (count,) = struct.unpack_from("8xI", answer)
        names = struct.unpack_from("12x" + f"{NAME_BYTES}s" * count, answer)
        return list(map(text, names))

    def counters(self) -> dict[str, int]:
        names = self.names(SS_STATS)
        answer = self.call([GSTATS, 0], 8 * (len(names) + SPARE_ENTRIES))
        return dict(zip(names, struct.unpack_from(f"8x{len(names)}Q", answer)))


def _mask(bit: int) -> tuple[int, ...]:
    return struct.unpack("II", struct.pack("Q", 1 << bit))
