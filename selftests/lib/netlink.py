# SPDX-License-Identifier: GPL-2.0
"""Requests that `ip` would not send, would hide the errno of, or takes too long to start for."""

from __future__ import annotations

import ipaddress
import socket
import struct
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .host import Host

RTM_NEWLINK = 16
RTM_NEWNEIGH = 28
RTM_DELNEIGH = 29
NLM_F_REQUEST_ACK = 0x5
NLM_F_CREATE_OR_REPLACE = 0x500
SOL_NETLINK = 270
NETLINK_CAP_ACK = 10
NETLINK_EXT_ACK = 11
NLMSGERR_ATTR_MSG = 1
ERROR_HEADER_BYTES = 36

IFLA_MTU = 4
IFLA_LINKINFO = 18
IFLA_INFO_KIND = 1
IFLA_INFO_DATA = 2
IFLA_IPOIB_MODE = 2

NDA_DST = 1
NDA_LLADDR = 2
NUD_PERMANENT = 0x80


class Answer(NamedTuple):
    errno: int
    message: str


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def request(host: Host, kind: int, flags: int, body: bytes) -> Answer:
    with host.new_socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        sock.setsockopt(SOL_NETLINK, NETLINK_CAP_ACK, 1)
        sock.setsockopt(SOL_NETLINK, NETLINK_EXT_ACK, 1)
        sock.send(struct.pack("IHH8x", 16 + len(body), kind, NLM_F_REQUEST_ACK | flags) + body)
        reply = sock.recv(4096)
    (status,) = struct.unpack_from("16xi", reply)
    rest = reply[ERROR_HEADER_BYTES:]
    while rest:
        length, kind = struct.unpack_from("HH", rest)
        if kind == NLMSGERR_ATTR_MSG:
            return Answer(-status, rest[4 : length - 1].decode())
        rest = rest[length + -length % 4 :]
    return Answer(-status, "")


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


def set_mtu(host: Host, mtu: int) -> Answer:
    return change_link(host, attribute(IFLA_MTU, struct.pack("I", mtu)))


def set_mode(host: Host, mode: int) -> Answer:
    data = attribute(IFLA_INFO_DATA, attribute(IFLA_IPOIB_MODE, struct.pack("H", mode)))
    return change_link(host, attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, b"ipoib\0") + data))
