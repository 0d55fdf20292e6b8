# SPDX-License-Identifier: GPL-2.0
"""Finding the IP addresses that go with a peer's or a group's GID."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from . import Row, netlink, rtnl

PROC = Path("/proc/thread-self/net")
IPV4_SIGNATURE, IPV6_SIGNATURE = b"\x40\x1b", b"\x60\x1b"
SOLICITED_NODE = socket.inet_pton(socket.AF_INET6, "ff02::1:ff00:0")[:13]


def to_text(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def joined_groups() -> Iterator[tuple[int, bytes]]:
    """The interface's index and the address of each membership in the current namespace."""
    index = 0
    for line in (PROC / "igmp").read_bytes().splitlines()[1:]:
        if line.startswith(b"\t"):
            yield index, socket.ntohl(int(line.split()[0], 16)).to_bytes(4, "big")
        else:
            index = int(line.split()[0])
    if (PROC / "igmp6").exists():
        for words in map(bytes.split, (PROC / "igmp6").read_bytes().splitlines()):
            yield int(words[0]), bytes.fromhex(words[2].decode())


class Addresses:
    """What the stack's neighbour tables and memberships say at one moment."""

    def __init__(self, channel: netlink.Socket) -> None:
        self._neighbours: dict[tuple[int, bytes], list[bytes]] = defaultdict(list)
        for one in rtnl.neighbours(channel):
            # The first byte of a link address has only flags.
            self._neighbours[one.ifindex, one.link_address[1:]].append(one.address)
        # An MGID has the last 80 bits of an IPv6 group's address.
        self._groups: dict[tuple[int, bytes], list[bytes]] = defaultdict(list)
        for index, group in joined_groups():
            if len(group) == 16 and group[1] & 0xF > 1:
                self._groups[index, group[6:]].append(group)

    @staticmethod
    def _find(
        table: dict[tuple[int, bytes], list[bytes]], link: rtnl.Link, key: bytes
    ) -> list[str]:
        """The neighbours and groups of a bond's member are listed under the bond."""
        found = {one for index in (link.index, link.master) for one in table.get((index, key), ())}
        return [to_text(one) for one in sorted(found, key=lambda one: (len(one), one))]

    def of_peer(self, link: rtnl.Link, peer: Row) -> list[str]:
        key = peer["qpn"].to_bytes(3, "big") + socket.inet_pton(socket.AF_INET6, peer["gid"])
        return self._find(self._neighbours, link, key)

    def of_group(self, link: rtnl.Link, group: Row) -> list[str]:
        """It is empty for most IPv6 groups that the host has not joined."""
        gid = socket.inet_pton(socket.AF_INET6, group["gid"])
        if gid[2:4] == IPV4_SIGNATURE:
            return [to_text(bytes([gid[12] | 0xE0]) + gid[13:])]
        if gid[2:4] != IPV6_SIGNATURE:
            return []
        if gid[6:13] == SOLICITED_NODE[6:]:
            return [to_text(SOLICITED_NODE + gid[13:])]
        return self._find(self._groups, link, gid[6:])
