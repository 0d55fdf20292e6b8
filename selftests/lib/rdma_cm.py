# SPDX-License-Identifier: GPL-2.0
"""Joins a multicast group as a user-space RDMA program does, past the network stack."""

import ctypes
import os
import socket
import struct

from .fabric import run
from .host import FabricHost
from .kselftest import defer

CREATE_ID = 0
BIND_IP = 2
JOIN_IP_MCAST = 16
PORT_SPACE_IPOIB = 2
QP_TYPE_UD = 4


def _socket_address(address: str) -> bytes:
    return struct.pack("H2x4s20x", socket.AF_INET, socket.inet_aton(address))


def join(host: FabricHost, group: str) -> None:
    """Starts to join an IPv4 group, which is left when the case ends."""
    run("modprobe", "rdma_ucm")
    answer = ctypes.c_uint32()
    place = ctypes.addressof(answer)

    def command(number: int, body: bytes) -> None:
        os.write(device, struct.pack("IHH", number, len(body), ctypes.sizeof(answer)) + body)

    with host.entered():
        device = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
        defer(os.close, device)
        command(CREATE_ID, struct.pack("QQHB5x", 0, place, PORT_SPACE_IPOIB, QP_TYPE_UD))
    own = answer.value
    command(BIND_IP, struct.pack("Q28sI", 0, _socket_address(host.addresses[4]), own))
    command(JOIN_IP_MCAST, struct.pack("QQ28sI", place, 0, _socket_address(group), own))
