# SPDX-License-Identifier: GPL-2.0
"""Sends a CM REQ from user space, so that a test can choose its service ID."""

import fcntl
import itertools
import os
import struct
from pathlib import Path

from .host import CONNECTED_MTU, FabricHost
from .kselftest import KsftFailEx, defer
from .vhca import Port

IB_USER_MAD_REGISTER_AGENT2 = 0xC0281B04
QP1_QKEY = 0x80010000

CLASS_CM = 7
METHOD_SEND = 3
ATTRIBUTE_REQ = 0x10
MAD_BYTES = 256

# No real QP has such a number, so the receiver does not take a REQ for a stale connection's.
_qp_numbers = itertools.count(0xF00000)


def ud_qp_number(host: FabricHost) -> int:
    return int.from_bytes(host.link_address()[1:4], "big")


def connection_request(sender: FabricHost, receiver: FabricHost, service_id: int) -> bytes:
    """The layout is that of the kernel's include/rdma/ibta_vol1_c12.h."""
    number = next(_qp_numbers)
    guid = bytes.fromhex((sender.adapter.sysfs / "node_guid").read_text().replace(":", ""))
    response_timeout = 20
    retries = 15
    path_mtu_2048 = 4
    rate_10_gbps = 3
    subnet_local = 0x08
    ack_timeout = 19
    fields = [
        struct.pack("!BBBB4xQH6x", 1, CLASS_CM, 2, METHOD_SEND, number, ATTRIBUTE_REQ),
        struct.pack("!I4xQ8s8xI4x", number, service_id, guid, number << 8),
        struct.pack("!II", response_timeout << 3, response_timeout << 3),
        struct.pack("!HBB", 0xFFFF, path_mtu_2048 << 4, retries << 4),
        struct.pack("!HH", sender.port.lid(), receiver.port.lid()),
        sender.port.gid() + receiver.port.gid(),
        struct.pack("!I2xBB44x", rate_10_gbps, subnet_local, ack_timeout << 3),
        struct.pack("!II", ud_qp_number(sender), CONNECTED_MTU + 4),
    ]
    return b"".join(fields).ljust(MAD_BYTES, b"\0")


def umad_device(port: Port) -> str:
    for path in Path("/sys/class/infiniband_mad").glob("umad*"):
        owner = (path / "ibdev").read_text().strip(), int((path / "port").read_text())
        if owner == (port.adapter.name, port.number):
            return f"/dev/infiniband/{path.name}"
    raise KsftFailEx(f"{port.adapter.name} has no umad device")


def send_request(sender: FabricHost, receiver: FabricHost, service_id: int) -> None:
    """The answer goes to the sender's ib_cm, which ignores it: look for it in the counters."""
    device = os.open(umad_device(sender.port), os.O_RDWR)
    defer(os.close, device)
    registration = bytearray(struct.pack("=II32x", 0, 1))
    fcntl.ioctl(device, IB_USER_MAD_REGISTER_AGENT2, registration)
    address = struct.pack("!IIH", 1, QP1_QKEY, receiver.port.lid())
    header = (bytes(registration[:4]) + bytes(16) + address).ljust(64, b"\0")
    os.write(device, header + connection_request(sender, receiver, service_id))
