# SPDX-License-Identifier: GPL-2.0
"""Reading links and neighbours through rtnetlink."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .netlink import Socket, each, number, parse, text

RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK = 16, 17, 18
RTM_NEWNEIGH, RTM_GETNEIGH, RTM_GETNEIGHTBL = 28, 30, 66

IFLA_ADDRESS, IFLA_BROADCAST, IFLA_IFNAME, IFLA_MTU, IFLA_LINK, IFLA_MASTER = 1, 2, 3, 4, 5, 10
IFLA_LINKINFO, IFLA_CARRIER, IFLA_PROP_LIST, IFLA_ALT_IFNAME = 18, 33, 52, 53
IFLA_INFO_KIND, IFLA_INFO_DATA, IFLA_INFO_SLAVE_KIND, IFLA_INFO_SLAVE_DATA = 1, 2, 4, 5
IFF_UP = 1
ARPHRD_INFINIBAND = 32

NDA_DST, NDA_LLADDR, NDA_PROTOCOL, NDA_FLAGS_EXT = 1, 2, 12, 15
NUD_NOARP, NUD_PERMANENT = 0x40, 0x80
NTF_PROXY, NTF_EXT_LEARNED = 0x08, 0x10
NDTA_THRESH3, NDTA_CONFIG = 4, 5

IFINFOMSG = struct.Struct("xxHiII")
NDMSG = struct.Struct("BxxxiHBx")


class Link:
    """An interface, as one message of the kernel describes it."""

    def __init__(self, message: bytes) -> None:
        self.type, self.index, self.flags, _ = IFINFOMSG.unpack_from(message)
        self.attributes = parse(message, IFINFOMSG.size)
        self.name = text(self.attributes[IFLA_IFNAME])
        self.info = parse(self.attributes.get(IFLA_LINKINFO, b""))
        self.kind = text(self.info.get(IFLA_INFO_KIND, b""))
        self.mtu = self.number(IFLA_MTU)
        self.master = self.number(IFLA_MASTER)
        self.is_up = bool(self.flags & IFF_UP)
        self.has_carrier = self.is_up and bool(self.number(IFLA_CARRIER))
        # Beside the in-tree driver, our interfaces have no kind.
        self.is_ipoib = self.type == ARPHRD_INFINIBAND and self.kind in ("ipoib", "")

    def number(self, kind: int) -> int:
        return number(self.attributes.get(kind, b""))

    def altnames(self) -> list[str]:
        return [text(name) for _, name in each(self.attributes.get(IFLA_PROP_LIST, b""))]


def links(channel: Socket) -> list[Link]:
    return [Link(message) for message in channel.dump(RTM_GETLINK, bytes(IFINFOMSG.size))]


def link(channel: Socket, index: int) -> Link:
    return Link(channel.request(RTM_GETLINK, IFINFOMSG.pack(0, index, 0, 0))[0])


class Neighbour(NamedTuple):
    family: int
    ifindex: int
    state: int
    flags: int
    address: bytes
    link_address: bytes
    attributes: dict[int, bytes]


def neighbours(channel: Socket, flags: int = 0) -> Iterator[Neighbour]:
    """With NTF_PROXY, these are the addresses that the host answers for."""
    for message in channel.dump(RTM_GETNEIGH, NDMSG.pack(socket.AF_UNSPEC, 0, 0, flags)):
        found = parse(message, NDMSG.size)
        family, ifindex, state, own_flags = NDMSG.unpack_from(message)
        yield Neighbour(
            family, ifindex, state, own_flags, found[NDA_DST], found.get(NDA_LLADDR, b""), found
        )


def neighbour_tables(channel: Socket) -> dict[str, tuple[int, int]]:
    """For "ipv4" and "ipv6", the entries of all namespaces, and gc_thresh3."""
    tables = {}
    for message in channel.dump(RTM_GETNEIGHTBL, bytes(4)):
        found = parse(message, 4)
        if NDTA_CONFIG in found:
            name = "ipv4" if message[0] == socket.AF_INET else "ipv6"
            tables[name] = number(found[NDTA_CONFIG][4:8]), number(found[NDTA_THRESH3])
    return tables
