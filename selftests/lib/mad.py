# SPDX-License-Identifier: GPL-2.0
"""Management datagrams from user space: REQs that no driver would send, and P_Key tables."""

import fcntl
import itertools
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .ftrace import Trace
from .host import CONNECTED_MTU, FabricHost
from .kselftest import KsftFailEx, defer, deferring
from .vhca import Port
from .wait import wait_equal, wait_for

IB_USER_MAD_REGISTER_AGENT2 = 0xC0281B04
QP1_QKEY = 0x80010000
PERMISSIVE_LID = 0xFFFF
DEFAULT_PKEY = 0xFFFF

CLASS_CM = 7
CLASS_DIRECTED_SMP = 0x81
METHOD_SET = 2
METHOD_SEND = 3
ATTRIBUTE_REQ = 0x10
ATTRIBUTE_REP = 0x13
ATTRIBUTE_RTU = 0x14
ATTRIBUTE_PKEY_TABLE = 0x16
MAD_BYTES = 256

LINUX_SERVICE = 0x1000000000000000
RFC_SERVICE = 0x0100000000000000

TRANSPORT_RC = 0
TRANSPORT_UC = 1

# No real QP has such a number, so the receiver does not take a REQ for a stale connection's.
_qp_numbers = itertools.count(0xF00000)


def ud_qp_number(host: FabricHost) -> int:
    return int.from_bytes(host.link_address()[1:4], "big")


def umad_device(port: Port) -> str:
    for path in Path("/sys/class/infiniband_mad").glob("umad*"):
        owner = (path / "ibdev").read_text().strip(), int((path / "port").read_text())
        if owner == (port.adapter.name, port.number):
            return f"/dev/infiniband/{path.name}"
    raise KsftFailEx(f"{port.adapter.name} has no umad device")


class Agent:
    """Sends from QP0 or QP1 of a port, until the case ends."""

    def __init__(self, port: Port, qp: int) -> None:
        self._qp = qp
        self._device = os.open(umad_device(port), os.O_RDWR)
        defer(os.close, self._device)
        registration = bytearray(struct.pack("=II32x", 0, qp))
        fcntl.ioctl(self._device, IB_USER_MAD_REGISTER_AGENT2, registration)
        self._id = bytes(registration[:4])

    def send(self, mad: bytes, lid: int, pkey_index: int = 0) -> None:
        address = struct.pack("!IIH", self._qp, QP1_QKEY, lid)
        header = self._id + bytes(16) + address + struct.pack("=26xH6x", pkey_index)
        os.write(self._device, header + mad.ljust(MAD_BYTES, b"\0"))


def set_attribute(port: Port, attribute: int, data: bytes) -> None:
    """Writes to the port as a subnet manager would."""
    header = struct.pack("!BBBB12xH6x", 1, CLASS_DIRECTED_SMP, 1, METHOD_SET, attribute)
    route = struct.pack("!8xHH28x", PERMISSIVE_LID, PERMISSIVE_LID)
    Agent(port, 0).send(header + route + data, PERMISSIVE_LID)


def set_pkeys(port: Port, *pkeys: int) -> None:
    """opensm undoes it at its next sweep."""

    def table() -> list[int]:
        return [int(port.read(f"pkeys/{index}"), 16) for index in range(len(pkeys) + 1)]

    with deferring():
        set_attribute(port, ATTRIBUTE_PKEY_TABLE, struct.pack(f"!{len(pkeys)}H", *pkeys))
        wait_equal(f"the P_Keys of {port.adapter.name}", table, [*pkeys, 0])


class Request(NamedTuple):
    """What a case may choose of a REQ."""

    service_id: int
    sender_gid: bytes
    receiver_gid: bytes
    receiver_lid: int
    private_qp_number: int
    receive_size: int = CONNECTED_MTU + 4
    transport: int = TRANSPORT_RC
    path_pkey: int = DEFAULT_PKEY
    # Which of the sender's P_Keys the REQ itself travels with.
    pkey_index: int = 0
    rdma_reads: int = 0
    # The receiver repeats its REP this often, after 4 microseconds times two to this power.
    retries: int = 15
    response_timeout: int = 20


class Requester:
    """Sends REQs from a host's port.

    Answers go to that port's ib_cm, which ignores them: look for them in the counters.
    """

    def __init__(self, sender: FabricHost) -> None:
        self._sender = sender
        self._agent = Agent(sender.port, 1)
        self._lid = sender.port.lid()
        guid = (sender.adapter.sysfs / "node_guid").read_text()
        self._guid = bytes.fromhex(guid.replace(":", ""))

    def usual(self, receiver: FabricHost) -> Request:
        return Request(
            service_id=LINUX_SERVICE | ud_qp_number(receiver),
            sender_gid=self._sender.port.gid(),
            receiver_gid=receiver.port.gid(),
            receiver_lid=receiver.port.lid(),
            private_qp_number=ud_qp_number(self._sender),
        )

    def send(self, receiver: FabricHost, **changes: Any) -> None:
        self.post(self.usual(receiver)._replace(**changes))

    def post(self, request: Request) -> None:
        """The layout is that of the kernel's include/rdma/ibta_vol1_c12.h."""
        number = next(_qp_numbers)
        path_mtu_2048 = 4
        rate_10_gbps = 3
        subnet_local = 0x08
        ack_timeout = 19
        timeout = request.response_timeout << 3
        fields = [
            struct.pack("!BBBB4xQH6x", 1, CLASS_CM, 2, METHOD_SEND, number, ATTRIBUTE_REQ),
            struct.pack("!I4xQ8s8x", number, request.service_id, self._guid),
            struct.pack("!II", number << 8 | request.rdma_reads, request.rdma_reads),
            struct.pack("!II", timeout | request.transport << 1, timeout),
            struct.pack("!HBB", request.path_pkey, path_mtu_2048 << 4, request.retries << 4),
            struct.pack("!HH", self._lid, request.receiver_lid),
            request.sender_gid + request.receiver_gid,
            struct.pack("!I2xBB44x", rate_10_gbps, subnet_local, ack_timeout << 3),
            struct.pack("!II", request.private_qp_number, request.receive_size),
        ]
        self._agent.send(b"".join(fields), request.receiver_lid, request.pkey_index)

    def reply(self, receiver_lid: int, receivers_id: int, address: bytes) -> None:
        """Accepts a REQ in the name of a link address."""
        number = next(_qp_numbers)
        fields = [
            struct.pack("!BBBB4xQH6x", 1, CLASS_CM, 2, METHOD_SEND, number, ATTRIBUTE_REP),
            struct.pack("!II4xI12x8s", number, receivers_id, number << 8, self._guid),
            struct.pack("!x3sI", address[1:4], CONNECTED_MTU + 4),
        ]
        self._agent.send(b"".join(fields), receiver_lid)

    def confirm(self, receiver_lid: int, own_id: int, receivers_id: int) -> None:
        """Sends the RTU of the connection with these communication IDs."""
        header = struct.pack("!BBBB4xQH6x", 1, CLASS_CM, 2, METHOD_SEND, own_id, ATTRIBUTE_RTU)
        self._agent.send(header + struct.pack("!II", own_id, receivers_id), receiver_lid)


def connect_from(peer: FabricHost, ours: FabricHost, senders: Sequence[bytes]) -> None:
    """Completes a handshake from each GID, unless `ours` refuses it."""
    batch = 32
    requester, answers = Requester(peer), ours.port.tally()
    usual = requester.usual(ours)._replace(private_qp_number=0x4755, response_timeout=22)

    def wait_answers(count: int) -> None:
        wait_for("the answers", lambda: answers["cm_tx_rep"] + answers["cm_tx_rej"] >= count)

    with deferring():
        # The REPs go to the peer's ib_cm, so only the trace shows their IDs.
        replies = Trace("ib_cma/icm_send_rep")
        for start in range(0, len(senders), batch):
            for gid in senders[start : start + batch]:
                requester.post(usual._replace(sender_gid=gid))
            wait_answers(min(start + batch, len(senders)))
            for ids in (record.fields() for record in replies.take()):
                requester.confirm(usual.receiver_lid, int(ids["remote_id"]), int(ids["local_id"]))


def request_from(peer: FabricHost, ours: FabricHost, senders: Sequence[bytes]) -> None:
    """One REQ from each GID, each answered before the next. None is ever completed."""
    requester = Requester(peer)
    usual = requester.usual(ours)._replace(private_qp_number=0x4755, response_timeout=22)
    answers = ours.port.tally()

    def wait_answers(count: int) -> None:
        wait_for("the answers", lambda: answers["cm_tx_rep"] + answers["cm_tx_rej"] >= count)

    for number, gid in enumerate(senders, 1):
        requester.post(usual._replace(sender_gid=gid))
        if number % 8 == 0 or number == len(senders):
            wait_answers(number)
