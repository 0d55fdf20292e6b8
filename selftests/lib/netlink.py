# SPDX-License-Identifier: GPL-2.0
"""Requests that `ip` would not send, would hide the errno of, or takes too long to start for."""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .host import Host

RTM_NEWLINK = 16
RTM_DELLINK = 17
RTM_NEWADDR = 20
RTM_DELADDR = 21
RTM_GETADDR = 22
RTM_NEWNEIGH = 28
RTM_DELNEIGH = 29
NLM_F_REQUEST_ACK = 0x5
NLM_F_REQUEST_DUMP = 0x301
NLM_F_CREATE_OR_REPLACE = 0x500
NLM_F_CREATE_EXCLUSIVE = 0x600
SOL_NETLINK = 270
NETLINK_CAP_ACK = 10
NETLINK_EXT_ACK = 11
NLMSGERR_ATTR_MSG = 1
ERROR_HEADER_BYTES = 36

IFLA_ADDRESS = 1
IFLA_BROADCAST = 2
IFLA_IFNAME = 3
IFLA_MTU = 4
IFLA_LINK = 5
IFLA_LINKINFO = 18
IFLA_NET_NS_FD = 28
IFLA_NUM_TX_QUEUES = 31
IFLA_NUM_RX_QUEUES = 32
IFLA_INFO_KIND = 1
IFLA_INFO_DATA = 2
IFLA_IPOIB = {"pkey": 1, "mode": 2, "umcast": 3}
MODES = {"datagram": 0, "connected": 1}

IFA_ADDRESS = 1
IFA_LOCAL = 2
IFA_F_NODAD = 2

NDA_DST = 1
NDA_LLADDR = 2
NUD_PERMANENT = 0x80


class Answer(NamedTuple):
    errno: int
    message: str

    def check(self) -> None:
        if self.errno:
            raise OSError(self.errno, self.message or os.strerror(self.errno))


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def parse(attributes: bytes) -> dict[int, bytes]:
    found = {}
    while attributes:
        length, kind = struct.unpack_from("HH", attributes)
        found[kind] = attributes[4:length]
        attributes = attributes[length + -length % 4 :]
    return found


def request(
    host: Host, kind: int, flags: int, body: bytes, family: int = socket.NETLINK_ROUTE
) -> Answer:
    with host.new_socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as sock:
        sock.setsockopt(SOL_NETLINK, NETLINK_CAP_ACK, 1)
        sock.setsockopt(SOL_NETLINK, NETLINK_EXT_ACK, 1)
        sock.send(struct.pack("IHH8x", 16 + len(body), kind, NLM_F_REQUEST_ACK | flags) + body)
        reply = sock.recv(4096)
    (status,) = struct.unpack_from("16xi", reply)
    message = parse(reply[ERROR_HEADER_BYTES:]).get(NLMSGERR_ATTR_MSG, b"")
    return Answer(-status, message.rstrip(b"\0").decode())


def dump(host: Host, kind: int, body: bytes, family: int = socket.NETLINK_ROUTE) -> Iterator[bytes]:
    with host.new_socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as sock:
        sock.send(struct.pack("IHH8x", 16 + len(body), kind, NLM_F_REQUEST_DUMP) + body)
        rest = b""
        while True:
            rest = rest or sock.recv(1 << 16)
            length, kind = struct.unpack_from("IH", rest)
            if kind < RTM_NEWLINK:
                return
            yield rest[16:length]
            rest = rest[length:]


def addresses(host: Host) -> set[str]:
    index = host.index()
    return {
        str(ipaddress.ip_address(parse(entry[8:])[IFA_ADDRESS]))
        for entry in dump(host, RTM_GETADDR, bytes(8))
        if struct.unpack_from("4xi", entry) == (index,)
    }


def change_link(host: Host, attributes: bytes) -> Answer:
    return request(host, RTM_NEWLINK, 0, struct.pack("4xi8x", host.index()) + attributes)


def neighbour(host: Host, address: str) -> bytes:
    parsed = ipaddress.ip_address(address)
    family = socket.AF_INET if parsed.version == 4 else socket.AF_INET6
    body = struct.pack("B3xiH2x", family, host.index(), NUD_PERMANENT)
    return body + attribute(NDA_DST, parsed.packed)


def set_neighbour(host: Host, address: str, link_address: bytes) -> Answer:
    body = neighbour(host, address) + attribute(NDA_LLADDR, link_address)
    return request(host, RTM_NEWNEIGH, NLM_F_CREATE_OR_REPLACE, body)


def delete_neighbour(host: Host, address: str) -> Answer:
    return request(host, RTM_DELNEIGH, 0, neighbour(host, address))


def _address(host: Host, address: str, prefix_length: int) -> bytes:
    parsed = ipaddress.ip_address(address)
    family = socket.AF_INET if parsed.version == 4 else socket.AF_INET6
    body = struct.pack("BBBxi", family, prefix_length, IFA_F_NODAD, host.index())
    return body + attribute(IFA_LOCAL, parsed.packed)


def add_address(host: Host, address: str, prefix_length: int) -> Answer:
    body = _address(host, address, prefix_length)
    return request(host, RTM_NEWADDR, NLM_F_CREATE_OR_REPLACE, body)


def delete_address(host: Host, address: str, prefix_length: int) -> Answer:
    return request(host, RTM_DELADDR, 0, _address(host, address, prefix_length))


def number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("I", value))


def ipoib(**settings: int) -> bytes:
    """The link kind, with any of IFLA_IPOIB."""
    data = b"".join(attribute(IFLA_IPOIB[key], struct.pack("H", n)) for key, n in settings.items())
    kind = attribute(IFLA_INFO_KIND, b"ipoib\0")
    return attribute(IFLA_LINKINFO, kind + (attribute(IFLA_INFO_DATA, data) if data else b""))


def add_link(host: Host, name: str, attributes: bytes) -> Answer:
    body = bytes(16) + attribute(IFLA_IFNAME, name.encode() + b"\0") + attributes
    return request(host, RTM_NEWLINK, NLM_F_CREATE_EXCLUSIVE, body)


def add_child(parent: Host, name: str, attributes: bytes = b"", **settings: int) -> Answer:
    attributes += number(IFLA_LINK, parent.index()) + ipoib(**settings)
    return add_link(parent, name, attributes)


def delete_link(host: Host) -> Answer:
    return request(host, RTM_DELLINK, 0, struct.pack("4xi8x", host.index()))


def set_mtu(host: Host, mtu: int) -> Answer:
    return change_link(host, number(IFLA_MTU, mtu))


def set_mode(host: Host, mode: int) -> Answer:
    return change_link(host, ipoib(mode=mode))


def set_link_address(host: Host, address: bytes) -> Answer:
    return change_link(host, attribute(IFLA_ADDRESS, address))
