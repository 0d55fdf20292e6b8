# SPDX-License-Identifier: GPL-2.0
"""Sockets of the kernel's RDS over RDMA, which works only in the first namespace."""

import contextlib
import ctypes
import mmap
import select
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .fabric import run
from .host import FAMILIES, FabricHost, Host
from .kselftest import defer
from .wait import DEADLINE, wait_for

SETTINGS = Path("/proc/sys/net/rds")

SOL_RDS = 276
FREE_MR = 3
SO_TRANSPORT = 8
TRANSPORT_IB = 0
INFO_COUNTERS = 10000
INFO_CONNECTIONS = 10011
CONNECTED = 0x4

CMSG_RDMA_ARGS = 1
CMSG_RDMA_DEST = 2
CMSG_RDMA_MAP = 3
CMSG_RDMA_STATUS = 4

READ = 0
WRITE = 0x1
FENCE = 0x2
INVALIDATE = 0x4
NOTIFY_ME = 0x20

LONGEST_MESSAGE = 1 << 17


def _records(kind: int, layout: str) -> list[tuple[Any, ...]]:
    """Python's own getsockopt() takes no more than 1 KiB."""
    libc = ctypes.CDLL(None, use_errno=True)
    buffer = ctypes.create_string_buffer(1 << 14)
    length = ctypes.c_uint32(len(buffer))
    with socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET) as sock:
        if libc.getsockopt(sock.fileno(), SOL_RDS, kind, buffer, ctypes.byref(length)) < 0:
            raise OSError(ctypes.get_errno(), "cannot read the state of RDS")
    return list(struct.iter_unpack(layout, buffer.raw[: length.value]))


def _shutdowns() -> int:
    counts = {name.rstrip(b"\0"): count for name, count in _records(INFO_COUNTERS, "32sQ")}
    return int(counts[b"conn_reset"])


def _unload(links: Sequence[FabricHost]) -> None:
    """rds_rdma does not wait for its connections to shut down, and then corrupts a list of them."""
    connected = sum(bool(flags & CONNECTED) for (flags,) in _records(INFO_CONNECTIONS, "64xB"))
    expected = _shutdowns() + connected
    for link in links:
        link.set_link(up=False)
    for link in links:
        # The port may have no connection left.
        with contextlib.suppress(FileNotFoundError):
            link.port.wreck("rc_qp")
    wait_for("RDS's connections to end", lambda: _shutdowns() >= expected)
    run("rmmod", "rds_rdma")


def load(*links: FabricHost) -> None:
    """Loads RDS for use on `links`. When the case ends, it takes them down and is unloaded."""
    run("modprobe", "rds_rdma")
    defer(_unload, links)
    # Filling a ring of the default size is most of the time that a connection takes.
    (SETTINGS / "ib/max_recv_wr").write_text("64")
    (SETTINGS / "reconnect_max_delay_ms").write_text("200")


class Memory:
    """Bytes that stay in one place, and start in the middle of a page."""

    OFFSET = 1000

    def __init__(self, content: bytes) -> None:
        pages = mmap.mmap(-1, self.OFFSET + len(content), mmap.MAP_PRIVATE)
        self._bytes = (ctypes.c_char * len(content)).from_buffer(pages, self.OFFSET)
        self.extent = struct.pack("QQ", ctypes.addressof(self._bytes), len(content))
        self.write(content)

    def __len__(self) -> int:
        return len(self._bytes)

    def read(self) -> bytes:
        return self._bytes.raw

    def write(self, content: bytes) -> None:
        self._bytes.raw = content


class Message(NamedTuple):
    data: bytes
    controls: dict[int, bytes]


class Endpoint:
    """A socket on a host's address, until the case ends."""

    def __init__(self, host: Host, version: int = 4) -> None:
        opened = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
        # Python would take every RDS address for one of IPv4.
        self._socket = socket.socket(FAMILIES[version], socket.SOCK_SEQPACKET, 0, opened.detach())
        defer(self._socket.close)
        self._socket.settimeout(DEADLINE)
        self._socket.setsockopt(SOL_RDS, SO_TRANSPORT, TRANSPORT_IB)
        self._scope = (0, host.index()) if version == 6 else ()
        self._socket.bind((host.addresses[version], 0, *self._scope))
        self.name = self._socket.getsockname()[:2]

    def send(self, peer: "Endpoint", data: bytes, *controls: tuple[int, bytes]) -> None:
        ancillary = [(SOL_RDS, kind, value) for kind, value in controls]
        self._socket.sendmsg([data], ancillary, 0, (*peer.name, *self._scope))

    def receive(self) -> Message:
        data, ancillary, _, _ = self._socket.recvmsg(LONGEST_MESSAGE, 256)
        return Message(data, {kind: value for _, kind, value in ancillary})

    def is_quiet(self) -> bool:
        return not select.select([self._socket], [], [], 0)[0]

    def lend(self, peer: "Endpoint", memory: Memory) -> bytes:
        """Registers `memory` on their connection, and returns the cookie that `peer` gets."""
        self.send(peer, b"yours", (CMSG_RDMA_MAP, memory.extent + bytes(16)))
        return peer.receive().controls[CMSG_RDMA_DEST]

    def take_back(self, cookie: bytes) -> None:
        self._socket.setsockopt(SOL_RDS, FREE_MR, cookie + struct.pack("Q", INVALIDATE))

    def transfer(
        self, peer: "Endpoint", cookie: bytes, memory: Memory, flags: int, then: bytes
    ) -> None:
        """Posts a READ or WRITE of `memory`, and behind it the message `then`."""
        vector = Memory(memory.extent)
        arguments = cookie + struct.pack("QQ", 0, len(memory)) + vector.extent[:8]
        arguments += struct.pack("QQQ", 1, flags | NOTIFY_ME, 0)
        self.send(peer, then, (CMSG_RDMA_ARGS, arguments))

    def transfer_status(self) -> int:
        """Waits for a transfer to end. Success is 0."""
        return int(struct.unpack_from("8xi", self.receive().controls[CMSG_RDMA_STATUS])[0])
