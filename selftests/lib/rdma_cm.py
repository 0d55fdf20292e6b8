# SPDX-License-Identifier: GPL-2.0
"""What a user-space RDMA program does through rdma_cm, past the network stack."""

import ctypes
import os
import select
import socket
import struct

from .fabric import run
from .host import FabricHost
from .kselftest import KsftFailEx, defer
from .wait import DEADLINE

CREATE_ID = 0
BIND_IP = 2
RESOLVE_IP = 3
RESOLVE_ROUTE = 4
CONNECT = 6
LISTEN = 7
ACCEPT = 8
GET_EVENT = 12
JOIN_IP_MCAST = 16

ADDR_RESOLVED = 0
ROUTE_RESOLVED = 2
CONNECT_REQUEST = 4
CONNECT_RESPONSE = 5

# Each is a port space and a QP type.
DATAGRAMS = (2, 4)
CONNECTIONS = (0x106, 2)

PORT = 4755
TIMEOUT_MS = 20000


def _socket_address(address: str, port: int = 0) -> bytes:
    return struct.pack("HH4s20x", socket.AF_INET, socket.htons(port), socket.inet_aton(address))


def _parameters(qp_number: int) -> bytes:
    """rdma_ucm_conn_param. The CM does not check that the QP exists."""
    return struct.pack("I267xB", qp_number, 1)


class Id:
    """An rdma_cm ID on a host, with an event channel of its own, until the case ends."""

    def __init__(self, host: FabricHost, kind: tuple[int, int]) -> None:
        run("modprobe", "rdma_ucm")
        self._answer = ctypes.create_string_buffer(512)
        self.answer_address = ctypes.addressof(self._answer)
        with host.entered():
            self._device = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
            defer(os.close, self._device)
            # The kernel reports no events for an ID whose cookie is 0.
            self.command(CREATE_ID, "QQHB5x", 1, self.answer_address, *kind)
        (self.number,) = struct.unpack_from("I", self._answer)

    def command(self, number: int, layout: str, *fields: int | bytes) -> None:
        body = struct.pack(layout, *fields)
        os.write(self._device, struct.pack("IHH", number, len(body), len(self._answer)) + body)

    def expect(self, event: int) -> int:
        """Takes the next event, and returns the number of the ID that it is for."""
        if not select.select([self._device], [], [], DEADLINE)[0]:
            raise KsftFailEx(f"rdma_cm did not report the event {event}")
        self.command(GET_EVENT, "Q", self.answer_address)
        number, found, status = struct.unpack_from("8xIIi", self._answer)
        if found != event:
            raise KsftFailEx(f"rdma_cm reported the event {found} ({status}), not {event}")
        return int(number)


def join(host: FabricHost, group: str) -> None:
    """Starts to join an IPv4 group, which is left when the case ends."""
    own = Id(host, DATAGRAMS)
    own.command(BIND_IP, "Q28sI", 0, _socket_address(host.addresses[4]), own.number)
    own.command(JOIN_IP_MCAST, "QQ28sI", own.answer_address, 0, _socket_address(group), own.number)


class Connection:
    """A listener on `server` and an ID on `client`, which are not connected yet."""

    def __init__(self, client: FabricHost, server: FabricHost) -> None:
        self._active, self._passive = Id(client, CONNECTIONS), Id(server, CONNECTIONS)
        listening = _socket_address(server.addresses[4], PORT)
        self._ends = _socket_address(client.addresses[4]), listening
        self._passive.command(BIND_IP, "Q28sI", 0, listening, self._passive.number)
        self._passive.command(LISTEN, "II", self._passive.number, 1)

    def connect(self) -> None:
        """Resolves the address and the route, and returns when the client has the REP."""
        active, passive = self._active, self._passive
        active.command(RESOLVE_IP, "28s28sII", *self._ends, active.number, TIMEOUT_MS)
        active.expect(ADDR_RESOLVED)
        active.command(RESOLVE_ROUTE, "II", active.number, TIMEOUT_MS)
        active.expect(ROUTE_RESOLVED)
        active.command(CONNECT, "272sI4x", _parameters(0xE00001), active.number)
        accepted = passive.expect(CONNECT_REQUEST)
        passive.command(ACCEPT, "Q272sI4x", 0, _parameters(0xE00002), accepted)
        active.expect(CONNECT_RESPONSE)
