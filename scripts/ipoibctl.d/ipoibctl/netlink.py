# SPDX-License-Identifier: GPL-2.0
"""Netlink's messages and attributes."""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Iterator

NETLINK_ROUTE, NETLINK_NETFILTER, NETLINK_GENERIC = 0, 12, 16
SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, NETLINK_CAP_ACK, NETLINK_EXT_ACK = 270, 1, 10, 11
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_DUMP = 0x1, 0x4, 0x10, 0x300
NLM_F_REPLACE, NLM_F_EXCL, NLM_F_CREATE, NLM_F_APPEND = 0x100, 0x200, 0x400, 0x800
NLMSGERR_ATTR_MSG = 1
NLA_F_NESTED, NLA_TYPE_MASK = 0x8000, 0x3FFF

MESSAGE = struct.Struct("IHHII")
ATTRIBUTE = struct.Struct("HH")

Attributes = dict[int, bytes]


def put(kind: int, value: bytes | int | str) -> bytes:
    """An attribute. An int takes 32 bits."""
    if isinstance(value, int):
        value = value.to_bytes(4, sys.byteorder, signed=value < 0)
    elif isinstance(value, str):
        value = os.fsencode(value) + b"\0"
    return ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nest(kind: int, *attributes: bytes) -> bytes:
    return put(kind | NLA_F_NESTED, b"".join(attributes))


def each(data: bytes, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    while offset < len(data):
        length, kind = ATTRIBUTE.unpack_from(data, offset)
        yield kind & NLA_TYPE_MASK, data[offset + ATTRIBUTE.size : offset + length]
        offset += max(length + -length % 4, ATTRIBUTE.size)


def parse(data: bytes, offset: int = 0) -> Attributes:
    return dict(each(data, offset))


def number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def text(value: bytes) -> str:
    return os.fsdecode(value.partition(b"\0")[0])


class Socket:
    """It stays in the network namespace in which it was made."""

    def __init__(self, protocol: int = NETLINK_ROUTE) -> None:
        self.raw = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.raw.setsockopt(SOL_NETLINK, NETLINK_CAP_ACK, 1)
        self.raw.setsockopt(SOL_NETLINK, NETLINK_EXT_ACK, 1)
        self.raw.bind((0, 0))

    def subscribe(self, group: int) -> None:
        self.raw.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, group)

    def receive(self) -> Iterator[tuple[int, int, bytes]]:
        """The type, the flags and the body of each message in the next datagram."""
        data, offset = self.raw.recv(1 << 16), 0
        while offset < len(data):
            length, kind, flags, _, _ = MESSAGE.unpack_from(data, offset)
            yield kind, flags, data[offset + MESSAGE.size : offset + length]
            offset += length + -length % 4

    def _exchange(self, kind: int, flags: int, body: bytes) -> tuple[list[bytes], bool]:
        """Returns the replies, and whether what they list changed meanwhile."""
        header = MESSAGE.pack(MESSAGE.size + len(body), kind, NLM_F_REQUEST | flags, 0, 0)
        self.raw.send(header + body)
        replies, all_flags = [], 0
        while True:
            for kind, flags, reply in self.receive():
                all_flags |= flags
                if kind not in (NLMSG_ERROR, NLMSG_DONE):
                    replies.append(reply)
                    continue
                if error := -struct.unpack_from("i", reply)[0]:
                    details = parse(reply, 4 + (MESSAGE.size if kind == NLMSG_ERROR else 0))
                    reason = text(details.get(NLMSGERR_ATTR_MSG, b""))
                    raise OSError(error, reason or os.strerror(error))
                return replies, bool(all_flags & NLM_F_DUMP_INTR)

    def request(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        return self._exchange(kind, NLM_F_ACK | flags, body)[0]

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        """A dump that a change has interrupted may lack entries, so it is repeated."""
        for _ in range(10):
            replies, was_interrupted = self._exchange(kind, NLM_F_DUMP, body)
            if not was_interrupted:
                break
        return replies
