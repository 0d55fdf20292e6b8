#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The packet path's economies, by what the adapter counts. Speed is the benchmark's business."""

import fcntl
import os
import socket
import sys

from lib import features
from lib.cases import EVERY_WAY, FROM_OURS, TO_OURS, case, main
from lib.fabric import fabric
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt
from lib.traffic import (
    MULTICAST,
    RC,
    SIZES,
    UD,
    UDP_HEADERS,
    UDP_SEGMENT,
    Flow,
    Stream,
    carried_by,
    check_payload,
    new_group,
    payload,
)
from lib.wait import wait_for

VIRTUAL_DMA = "ours:dma=virtual ours:dma=virtual intree:dma=virtual"
# The MAD layer itself needs two gather entries.
SMALL_ADAPTERS = "ours:vectors=1,max_send_sge=3 ours:vectors=1,max_send_sge=2 intree"
MAX_INLINE = 128
INLINE = f"ours:max_inline={MAX_INLINE} ours intree"

IPOIB_HEADER = 4
VECTORS = 4
UDP_GRO = 104
SIOCOUTQ = 0x5411

SEGMENT = 1000
BURST = 32
BURSTS = 8
PACKETS = BURST * BURSTS

TRANSPORTS = {"rc": RC, "ud": UD}


def flow_by(transport, sender, receiver):
    if sender.ours:
        # A burst would otherwise be one message.
        sender.run("ethtool -K ib0 tx-udp-segmentation off")
        defer(sender.run, "ethtool -K ib0 tx-udp-segmentation on")
    if transport == UD:
        sender.pin_neighbour(receiver, flags=0)
        defer(sender.run, f"ip neighbour delete {receiver.addresses[4]} dev ib0")
    return Flow(sender, receiver).warm(transport)


def send_burst(flow):
    """If it can, the stack cuts this into packets that it hands to the driver back to back."""
    data = payload(BURST * SEGMENT)
    if features.UDP_SEGMENT_IN_SOFTWARE:
        flow.tx.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, SEGMENT)
        flow.tx.sendto(data, flow.destination)
    else:
        for at in range(0, len(data), SEGMENT):
            flow.tx.sendto(data[at : at + SEGMENT], flow.destination)
    return data


def count_bursts(transport, sender, receiver):
    """What the sender's and the receiver's ports counted during PACKETS checked packets."""
    flow = flow_by(transport, sender, receiver)
    sent, received = sender.port.tally(), receiver.port.tally()
    with carried_by(transport, sender, receiver, PACKETS, PACKETS * SEGMENT):
        for _ in range(BURSTS):
            data = send_burst(flow)
            flow.expect([data[at : at + SEGMENT] for at in range(0, len(data), SEGMENT)])
    return sent.read(), received.read()


@case(FROM_OURS, TRANSPORTS, needs=features.UDP_SEGMENT_IN_SOFTWARE, brief=False)
def sends_are_chained_and_few_are_signalled(sender, receiver, transport):
    """On the debug kernel a burst takes milliseconds, so the limit on packets in flight cuts it."""
    sent, _ = count_bursts(transport, sender, receiver)
    ksft_ge(PACKETS // 4, sent["send_doorbells"], "doorbells")
    ksft_ge(PACKETS // 4, sent["send_completions"], "completions")


@case(TO_OURS, TRANSPORTS)
def receives_are_reposted_in_batches(sender, receiver, transport):
    _, received = count_bursts(transport, sender, receiver)
    ksft_ge(received["recv_wrs"], PACKETS // 2)
    ksft_ge(PACKETS // 4, received["recv_doorbells"], "doorbells")


@case(FROM_OURS, TRANSPORTS)
def last_send_gives_its_memory_back(sender, receiver, transport):
    """An unsignalled send with none after it would be charged to its socket for ever."""
    flow = flow_by(transport, sender, receiver)

    def charged():
        return int.from_bytes(fcntl.ioctl(flow.tx, SIOCOUTQ, bytes(4)), sys.byteorder)

    for _ in range(3):
        flow.check(transport, [1400])
        wait_for("the socket's send buffer to empty", lambda: charged() == 0)


@case(TO_OURS, TRANSPORTS)
def gro_merges_a_burst(sender, receiver, transport):
    flow = flow_by(transport, sender, receiver)
    flow.rx.setsockopt(socket.IPPROTO_UDP, UDP_GRO, 1)
    # Packets then merge even if each comes in a poll of its own.
    defer(receiver.write, "gro_flush_timeout", receiver.read("gro_flush_timeout"))
    receiver.write("gro_flush_timeout", "50000000")

    def some_merge():
        with carried_by(transport, sender, receiver, BURST, BURST * SEGMENT):
            data = send_burst(flow)
            parts = []
            while sum(map(len, parts)) < len(data) and (part := flow.receive()):
                parts.append(part)
            check_payload(b"".join(parts), data)
        return len(parts) < BURST

    wait_for("GRO to merge two packets", some_merge)


@case(FROM_OURS)
def large_packet_is_gathered(sender, receiver):
    flow = Flow(sender, receiver).warm(RC)
    sent = sender.port.tally()
    flow.check(RC, [60000] * 8)
    counts = sent.read()
    ksft_ge(counts["send_sges"], counts["send_wrs"] + 8)


@case(FROM_OURS, TRANSPORTS, layout=INLINE)
def small_packets_go_inline_within_the_adapters_limit(sender, receiver, transport):
    flow = flow_by(transport, sender, receiver)
    largest = MAX_INLINE - UDP_HEADERS[4] - IPOIB_HEADER
    for size, is_inline in (1, True), (largest, True), (largest + 1, False):
        sent = sender.port.tally()
        flow.check(transport, [size] * 40)
        # ARP goes inline too.
        ksft_eq(sent["send_wrs_inline"] >= 40, is_inline, f"{size} bytes")


def queues(host):
    return [len(list(host.attribute("queues").glob(f"{way}-*"))) for way in ("tx", "rx")]


@case()
def each_cpu_has_a_lane(ours, *peers):
    lanes = min(os.cpu_count(), VECTORS)
    ksft_gt(lanes, 1, "this case needs two CPUs")
    ksft_eq(queues(ours), [lanes, lanes])

    def work_is_spread():
        """Lanes may be chosen by a keyed hash, and a restart lets them fall anew."""
        fabric.restart_links()
        flows = [Flow(ours, peer).warm(RC) for peer in peers]
        flows += [Flow(peer, ours).warm(RC) for peer in peers]
        interrupts = ours.adapter.interrupts()
        for flow in flows:
            flow.check(RC, [1400] * 16)
        counts = interrupts.read()
        return sum(counts[f"vector{vector}"] >= 8 for vector in range(VECTORS)) > 1

    wait_for("RC traffic on two completion vectors", work_is_spread)


@case(FROM_OURS)
def every_cpu_can_send(sender, receiver):
    cpus = os.sched_getaffinity(0)
    defer(os.sched_setaffinity, 0, cpus)
    for cpu in cpus:
        os.sched_setaffinity(0, {cpu})
        for _ in range(4):
            Flow(sender, receiver).warm(RC).check(RC, [64, 9000])
            Flow(sender, receiver, to="255.255.255.255").warm().check(MULTICAST, [1400])


def check_each_path(sender, receiver):
    Flow(sender, receiver).warm(RC).check(RC, SIZES)
    Stream(sender, receiver, 6).check(RC)
    sizes = [64, 1400] + [60000] * sender.ours
    Flow(sender, receiver, to=new_group(4)).warm().check(MULTICAST, sizes)


@case(EVERY_WAY, layout=VIRTUAL_DMA)
def works_with_virtual_dma(sender, receiver):
    check_each_path(sender, receiver)
    # Enough for every receive buffer to be used again.
    for transport in RC, UD:
        count_bursts(transport, sender, receiver)


@case(FROM_OURS, layout=SMALL_ADAPTERS)
def works_with_one_vector_and_few_gather_entries(sender, receiver):
    check_each_path(sender, receiver)
    check_each_path(receiver, sender)
    ksft_eq(queues(sender), [1, 1])


if __name__ == "__main__":
    main()
