#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""How RC connections are opened, established and closed.

Most cases pin their neighbours, so that no ARP opens a connection behind their back. They
begin with a packet that UD cannot carry, which waits for its connection however late that is.
"""

import time

from lib import mad, vhca
from lib.cases import EVERY_WAY, FROM_OURS, IP_VERSIONS, TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.host import FLAG_RC
from lib.kernel import shorten_idle_time
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt
from lib.packets import ArpExchange
from lib.traffic import PMTUDISC_PROBE, RC, UD, Flow, carried_by
from lib.wait import settle, wait_for

SERVICE_IDS = {"linux": mad.LINUX_SERVICE, "rfc": mad.RFC_SERVICE}
# Both drivers ask for a REP to be repeated after 4.3 s at most.
REP_TIMEOUT = 4.3
BACKLOG_BYTES = 9 << 20


def unconnected_flow(sender, receiver):
    fabric.restart_links()
    sender.pin_neighbour(receiver)
    return Flow(sender, receiver).forbid_fragments()


def check_undisturbed(*tallies):
    for tally in tallies:
        counts = tally.read()
        ksft_eq({kind: counts[f"cm_tx_{kind}"] for kind in ("rej", "dreq")}, {"rej": 0, "dreq": 0})


@case(TO_OURS, SERVICE_IDS)
def listener_accepts(peer, ours, service_id):
    fabric.restart_links()
    answers = ours.port.tally()
    mad.Requester(peer).send(ours, service_id=service_id | mad.ud_qp_number(ours))
    wait_for("an answer to the REQ", lambda: answers["cm_tx_rep"] or answers["cm_tx_rej"])
    ksft_eq(answers["cm_tx_rej"], 0)
    ksft_eq(ours.adapter.objects()["qp_rc"], 1)


@case(TO_OURS[:1], SERVICE_IDS)
def listener_is_for_one_interface(peer, ours, service_id):
    fabric.restart_links()
    answers = ours.port.tally()
    mad.Requester(peer).send(ours, service_id=service_id | (mad.ud_qp_number(ours) ^ 0x800000))
    answers.wait("cm_tx_rej")
    ksft_eq(answers["cm_tx_rep"], 0)


@case(EVERY_WAY)
def first_packet_opens_a_connection(sender, receiver):
    flow = unconnected_flow(sender, receiver)
    active, passive = sender.port.tally(), receiver.port.tally()
    flow.check(RC, [60000, 64])
    active.wait("cm_tx_req")
    active.wait("cm_tx_rtu")
    passive.wait("cm_tx_rep")
    ksft_eq(passive["cm_tx_req"], 0, "the receiver has nothing to send")
    for host in sender, receiver:
        ksft_eq(host.adapter.objects()["qp_rc"], 1)


@case(EVERY_WAY)
def crossing_requests_are_both_accepted(one, other):
    flows = [unconnected_flow(one, other), Flow(other, one).forbid_fragments()]
    other.pin_neighbour(one)
    tallies = [one.port.tally(), other.port.tally()]
    for host in one, other:
        host.port.hold("req")
    sent = [flow.send([9000]) for flow in flows]
    for tally in tallies:
        tally.wait("cm_tx_req")
    # The delay keeps the first REQ on its way until the second has left.
    with defer(vhca.set_latency, 0):
        vhca.set_latency(100_000)
        for host in one, other:
            host.port.release()
    for flow, datagrams in zip(flows, sent, strict=True):
        flow.expect(datagrams)
        flow.check(RC, [60000])
    check_undisturbed(*tallies)
    for host in one, other:
        ksft_eq(host.adapter.objects()["qp_rc"], 2)


@case(TO_OURS)
def answering_arp_opens_a_connection(peer, ours):
    fabric.restart_links()
    active = ours.port.tally()
    ArpExchange(peer, ours, flags=0).ask_until_answered()
    settle()
    ksft_eq(active["cm_tx_req"], 0, "the peer did not advertise RC")

    ArpExchange(peer, ours, flags=FLAG_RC).ask_until_answered()
    active.wait("cm_tx_rtu")
    ksft_eq(active["rc_tx_packets"], 0)
    ours.pin_neighbour(peer)
    Flow(ours, peer).forbid_fragments().check(RC, [60000])
    ksft_eq(ours.adapter.objects()["qp_rc"], 1, "the data took that connection")


@case(EVERY_WAY, IP_VERSIONS)
def rc_flag_chooses_the_transport(sender, receiver, version):
    """The flag is the packet's, so it counts even where a connection to that port is open."""
    defer(fabric.restart_links)
    flow = Flow(sender, receiver, version)
    for flags, transport in (0, UD), (FLAG_RC, RC), (0, UD), (0x40, UD), (0xC0, RC):
        sender.pin_neighbour(receiver, version, flags)
        flow.warm(transport).check(transport, [1400, 1900])


@case(FROM_OURS)
def backlog_is_delivered(sender, receiver):
    flow = unconnected_flow(sender, receiver).allow_bursts()
    sizes = [3000, 9000] * 9 + [60000, 3000]
    active = sender.port.tally()
    sender.port.hold("req")
    with carried_by(RC, sender, receiver, len(sizes), sum(sizes)):
        datagrams = flow.send(sizes)
        active.wait("cm_tx_req")
        ksft_eq(active["rc_tx_packets"], 0)
        sender.port.release()
        flow.expect(datagrams)


@case(FROM_OURS, {"small": 16000, "large": 60000})
def backlog_is_bounded_in_bytes(sender, receiver, size):
    """What does not fit is counted as dropped, and the rest arrives."""
    flow = unconnected_flow(sender, receiver).discover_mtu(PMTUDISC_PROBE).allow_bursts()
    counts = Statistics(sender)
    sender.port.hold("req")
    sent = set()
    while not counts["tx_drop_queue_full"] and len(sent) * size < 2 * BACKLOG_BYTES:
        sent.update(flow.send([size] * 32))
    sender.port.release()
    ksft_gt(counts["tx_drop_queue_full"], 0, f"the backlog took {len(sent) * size} bytes")

    received = set()

    def all_are_accounted_for():
        while datagram := flow.receive(0.1):
            received.add(datagram)
        return len(received) + counts["tx_dropped"] >= len(sent)

    wait_for("each datagram to arrive or be counted as dropped", all_are_accounted_for)
    ksft_gt(len(received), 0)
    ksft_ge(BACKLOG_BYTES, len(received) * size)
    ksft_eq(len(received - sent), 0, "datagrams that were never sent")
    flow.warm(RC).check(RC, [size])


@case(EVERY_WAY)
def every_rtu_is_lost(sender, receiver):
    flow = unconnected_flow(sender, receiver)
    active, passive = sender.port.tally(), receiver.port.tally()
    sender.port.drop("rtu")
    flow.check(RC, [60000] + [1400] * 20)
    active.wait("dropped_rtu")
    if receiver.ours:
        # Only a QP in RTR raises it.
        passive.wait("comm_est_events")
        replies = passive["cm_tx_rep"]
        time.sleep(REP_TIMEOUT + 1)
        ksft_eq(passive["cm_tx_rep"], replies, "the REP was repeated after data had arrived")
    flow.check(RC, [60000, 64])
    check_undisturbed(active, passive)


@case(EVERY_WAY)
def late_rtu_changes_nothing(sender, receiver):
    flow = unconnected_flow(sender, receiver)
    active, passive = sender.port.tally(), receiver.port.tally()
    sender.port.hold("rtu")
    flow.check(RC, [60000, 64])
    active.wait("cm_tx_rtu")
    if receiver.ours:
        passive.wait("comm_est_events")
    requests = active["cm_tx_req"]
    arrived = int(receiver.port.read("cm_rx_msgs/rtu"))
    sender.port.release()
    wait_for("the RTU", lambda: int(receiver.port.read("cm_rx_msgs/rtu")) > arrived)
    settle()
    flow.check(RC, [60000, 64])
    ksft_eq(active["cm_tx_req"], requests)
    ksft_eq(receiver.adapter.objects()["qp_rc"], 1)
    check_undisturbed(active, passive)


@case(FROM_OURS)
def idle_connection_is_closed(sender, receiver):
    shorten_idle_time()
    flow = unconnected_flow(sender, receiver)
    active = sender.port.tally()
    flow.check(RC, [60000])
    active.wait("cm_tx_dreq")
    sender.adapter.wait_objects(qp_rc=0)
    if receiver.ours:
        receiver.adapter.wait_objects(qp_rc=0)
    flow.check(RC, [60000])
    ksft_ge(active["cm_tx_req"], 2)


@case(FROM_OURS[:1])
def busy_connection_stays_open(sender, receiver):
    shorten_idle_time()
    flow = unconnected_flow(sender, receiver)

    def stays_busy_for_four_intervals():
        """An attempt during which the machine stalled proves nothing."""
        flow.warm(RC)
        start = last = time.monotonic()
        flow.expect(flow.send([64]))
        active = sender.port.tally()
        while last - start < 4:
            time.sleep(0.1)
            flow.expect(flow.send([64]))
            closed = active["cm_tx_dreq"]
            previous, last = last, time.monotonic()
            if last - previous > 0.9:
                return False
        ksft_eq(closed, 0)
        return True

    wait_for("four seconds of steady traffic", stays_busy_for_four_intervals)


@case(TO_OURS)
def connection_closed_by_the_peer_is_freed(peer, ours):
    unconnected_flow(peer, ours).check(RC, [60000])
    defer(fabric.restart_links)
    peer.set_link(up=False)
    ours.adapter.wait_objects(qp_rc=0)


if __name__ == "__main__":
    main()
