# SPDX-License-Identifier: GPL-2.0
"""Link changes that `ip` would not send, or for which it would hide the errno."""

import socket
import struct
from typing import NamedTuple

from .host import Host

RTM_NEWLINK = 16
NLM_F_REQUEST_ACK = 0x5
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


class Answer(NamedTuple):
    errno: int
    message: str


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def change_link(host: Host, attributes: bytes) -> Answer:
    body = struct.pack("4xi8x", host.index()) + attributes
    with host.new_socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        sock.setsockopt(SOL_NETLINK, NETLINK_CAP_ACK, 1)
        sock.setsockopt(SOL_NETLINK, NETLINK_EXT_ACK, 1)
        sock.send(struct.pack("IHH8x", 16 + len(body), RTM_NEWLINK, NLM_F_REQUEST_ACK) + body)
        reply = sock.recv(4096)
    (status,) = struct.unpack_from("16xi", reply)
    rest = reply[ERROR_HEADER_BYTES:]
    while rest:
        length, kind = struct.unpack_from("HH", rest)
        if kind == NLMSGERR_ATTR_MSG:
            return Answer(-status, rest[4 : length - 1].decode())
        rest = rest[length + -length % 4 :]
    return Answer(-status, "")


def set_mtu(host: Host, mtu: int) -> Answer:
    return change_link(host, attribute(IFLA_MTU, struct.pack("I", mtu)))


def set_mode(host: Host, mode: int) -> Answer:
    data = attribute(IFLA_INFO_DATA, attribute(IFLA_IPOIB_MODE, struct.pack("H", mode)))
    return change_link(host, attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, b"ipoib\0") + data))
