#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Faults that leave the fabric usable, and so must cost no packet."""

import mmap
import time

from lib import vhca
from lib.cases import FROM_OURS, INTREE_TO_OURS, IP_VERSIONS, OURS_TO_OURS, Pair, case, main
from lib.ethtool import Statistics
from lib.host import CONNECTED_MTU
from lib.icmp import check_too_big, expect_too_big, report_errors, take_error
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt
from lib.load import Pulse, press
from lib.scenarios import MISHAPS, first_flow, meet
from lib.traffic import RC, UD, UDP_HEADERS, Flow, Stream, carried_by, new_group
from lib.vhca import ON_VHCA, UD_MTU

LAYOUT = f"ours ours intree ours{':max_srq_sge=2' if ON_VHCA else ''};recv_queue_size=64"
TO_SMALL = Pair("ours_to_small", 0, 3)
# What two scatter entries hold, less the header.
SMALL_MTU = 2 * mmap.PAGESIZE - 4

INTERVAL = 0.05
LONGEST_DELAY = 1
LONGEST_DELAY_BY_ANOTHER_PEER = 0.25
# How long a packet that UD cannot carry waits for a connection.
PATIENCE = 5


def check_mishap(sender, receiver, mishap):
    pulse, _ = meet(mishap, sender, receiver, INTERVAL)
    pulse.wait_beats(20)
    pulse.expect_no_loss()
    ksft_ge(LONGEST_DELAY, pulse.longest_delay())
    if not mishap.may_duplicate:
        ksft_eq(pulse.duplicates, 0)
    Flow(sender, receiver).warm(RC).check(RC, [60000])


@case(FROM_OURS, MISHAPS, layout=LAYOUT, brief="to_ours.(lost_re|repeated_rtu|rnr|lost_rc)")
def costs_no_packet(sender, receiver, mishap):
    check_mishap(sender, receiver, mishap)


@case([INTREE_TO_OURS], layout=LAYOUT, brief=False)
def our_rep_lets_the_sender_retry_an_rnr_nak(sender, receiver):
    check_mishap(sender, receiver, MISHAPS["rnr_nak"])


@case([OURS_TO_OURS], {"by_event": "last_wqe", "by_completion": "comm_est"}, layout=LAYOUT)
def data_establishes_a_connection_once(sender, receiver, lost_event):
    flow = first_flow(sender, receiver).forbid_fragments()
    counts = Statistics(receiver)
    rtu = sender.port.hold("rtu")
    receiver.port.drop(lost_event)
    flow.check(RC, [60000] * 4)
    counts.wait("cm_established_by_data")
    rtu.end()
    time.sleep(1)
    flow.check(RC, [60000])
    ksft_eq((counts["cm_accepted"], counts["cm_established_by_data"]), (1, 1))


OBSTACLES = {
    "late": lambda sender, receiver: sender.port.drop("req"),
    "refused": lambda sender, receiver: receiver.adapter.refuse("create_qp"),
    "impossible": lambda sender, receiver: sender.adapter.refuse("create_qp"),
}


@case(FROM_OURS, OBSTACLES, layout=LAYOUT)
def ud_stands_in_for_a_connection(sender, receiver, obstruct):
    flow = first_flow(sender, receiver)
    counts = Statistics(sender)
    obstacle = obstruct(sender, receiver)
    flow.check(UD, [1400, 60000])
    ksft_ge(counts["tx_ud_fallback"], 2)
    obstacle.end()
    flow.warm(RC).check(RC, [60000])


@case([OURS_TO_OURS], {kind: kind for kind in ("rep_qpn", "rep_size")}, layout=LAYOUT)
def bad_reply_is_rejected(sender, receiver, kind):
    flow = first_flow(sender, receiver)
    sent = sender.port.tally()
    fault = receiver.port.fail(kind)
    flow.check(UD, [1400])
    sent.wait("cm_tx_rej")
    ksft_eq(sent["cm_tx_rtu"], 0)
    fault.end()
    sender.restart()
    Flow(sender, receiver).warm(RC).check(RC, [60000])


@case([OURS_TO_OURS], layout=LAYOUT)
def ud_stands_in_for_a_broken_connection(sender, receiver):
    flow = Flow(sender, receiver).warm(RC)
    sender.port.drop("req")
    sender.port.hold("rc")
    datagrams = flow.send([1400] * 8)
    sender.port.wreck("rc_qp")
    sender.port.release()
    flow.expect_in_any_order(datagrams)
    flow.check(UD, [1400, 60000])


@case([OURS_TO_OURS], IP_VERSIONS, layout=LAYOUT)
def large_packet_waits_for_a_late_connection(sender, receiver, version):
    flow = first_flow(sender, receiver, version).forbid_fragments()
    report_errors(flow)
    request = sender.port.hold("req")
    large = flow.send([9000])
    flow.check(UD, [1400])
    time.sleep(PATIENCE / 2)
    request.end()
    flow.expect(large)
    ksft_eq(take_error(flow), 0)


@case([OURS_TO_OURS], IP_VERSIONS, layout=LAYOUT)
def too_big_follows_a_refusal(sender, receiver, version):
    defer(sender.restart)
    flow = first_flow(sender, receiver, version).forbid_fragments()
    refusals = receiver.port.tally()
    receiver.adapter.refuse("create_qp")
    check_too_big(flow, 9000, UD_MTU)
    ksft_gt(refusals["cm_tx_rej"], 0)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def too_big_follows_the_deadline(sender, receiver):
    defer(sender.restart)
    flow = first_flow(sender, receiver).forbid_fragments()
    report_errors(flow)
    sender.port.drop("req")
    start = time.monotonic()
    flow.send([9000])
    expect_too_big(flow, UD_MTU)
    # The driver's clock counts ticks.
    ksft_ge(time.monotonic() - start, PATIENCE - 0.1)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def reconnecting_backs_off(sender, receiver):
    flow = first_flow(sender, receiver)
    refusal = receiver.adapter.refuse("create_qp")
    pulse = Pulse([flow], INTERVAL)
    time.sleep(2)
    early = refusal.strikes()
    time.sleep(5)
    ksft_gt(refusal.strikes(), early, "it keeps trying")
    ksft_gt(early, refusal.strikes() - early, "attempts in the first 2 s, and in the next 5")
    pulse.expect_no_loss()


@case(FROM_OURS, {"known_address": True, "by_arp": False}, layout=LAYOUT)
def burst_to_a_new_peer_arrives(sender, receiver, pinned):
    receiver.restart()
    sender.restart()
    if pinned:
        sender.pin_neighbour(receiver)
    flow = Flow(sender, receiver)
    vhca.lengthen_links(5000)
    flow.expect(flow.send([1000] * 64))


def narrow_peer(sender, receiver, version):
    """Returns the transport and the MTU toward a peer that the sender has yet to talk to."""
    defer(sender.restart)
    sender.restart()
    if receiver.mtu() < CONNECTED_MTU:
        sender.pin_neighbour(receiver, version)
        return RC, SMALL_MTU
    sender.pin_neighbour(receiver, version, flags=0)
    return UD, UD_MTU


NARROW = [Pair("to_ud_only", 0, 2), *([TO_SMALL] if ON_VHCA else [])]


@case(NARROW, IP_VERSIONS, layout=LAYOUT, brief="only.ipv4|small.ipv6")
def first_large_datagram_arrives(sender, receiver, version):
    transport, mtu = narrow_peer(sender, receiver, version)
    flow = Flow(sender, receiver, version)
    with carried_by(transport, sender, receiver, 60000 // mtu, 60000):
        flow.expect(flow.send([60000]))


@case(NARROW, IP_VERSIONS, layout=LAYOUT, brief="only.ipv4|small.ipv6")
def too_big_quotes_the_peers_mtu(sender, receiver, version):
    transport, mtu = narrow_peer(sender, receiver, version)
    flow = Flow(sender, receiver, version).forbid_fragments()
    fits = mtu - UDP_HEADERS[version]
    check_too_big(flow, fits + 1, mtu)
    flow.check(transport, [fits])


@case(NARROW[:1], IP_VERSIONS, layout=LAYOUT)
def tcp_is_segmented(sender, receiver, version):
    """Both ends have offered each other segments of nearly 64 KiB."""
    transport, _ = narrow_peer(sender, receiver, version)
    counts = Statistics(sender)
    Stream(sender, receiver, version).check(transport, chunks=1)
    ksft_gt(counts["tx_split"], 0)
    ksft_eq(counts["tx_dropped"], 0)


@case([Pair("intree_to_small", 2, 3)], layout=LAYOUT, brief=False, needs=ON_VHCA)
def advertised_size_is_the_real_one(sender, small):
    """The in-tree driver sends whatever the REP allows, and drops what is larger."""
    defer(sender.restart)
    ksft_ge(SMALL_MTU, small.mtu())
    flow = Flow(sender, small).warm(RC).forbid_fragments()
    counts = Statistics(small)
    fits = SMALL_MTU - UDP_HEADERS[4]
    flow.check(RC, [fits])
    report_errors(flow)
    sent = sender.port.tally()
    flow.send([fits + 1])
    time.sleep(1)
    ksft_gt(fits, sent["rc_tx_bytes"])
    ksft_eq((counts["rx_error_length"], counts["rx_error_completion"]), (0, 0))


@case(layout=LAYOUT)
def dead_peer_does_not_delay_another(sender, live, _intree, dead):
    defer(sender.restart)
    flows = [Flow(sender, live).warm(RC), Flow(sender, live, to=new_group(4)).warm()]
    press(Flow(sender, dead).warm(RC), INTERVAL)
    counts, sent = Statistics(sender), sender.port.tally()
    pulse = Pulse(flows, INTERVAL)
    dead.port.stall()
    sent.wait("retry_exceeded")
    pulse.wait_beats(20)
    pulse.expect_no_loss()
    ksft_ge(LONGEST_DELAY_BY_ANOTHER_PEER, pulse.longest_delay())
    ksft_eq((counts["tx_timeouts"], counts["restarts"]), (0, 0))


@case(layout=LAYOUT, brief=False)
def dead_peer_does_not_block_a_shared_socket(sender, live, _intree, dead):
    """A server answers all its clients from one socket, whose memory a dead one could use up."""
    defer(sender.restart)
    flow = Flow(sender, live).warm(RC)
    doomed = Flow(sender, dead).warm(RC)
    sent = sender.port.tally()
    dead.port.stall()
    longest = 0
    for _ in range(30):
        start = time.monotonic()
        for _ in range(4):
            flow.tx.sendto(bytes(9000), doomed.destination)
        flow.expect(flow.send([1400]))
        longest = max(longest, time.monotonic() - start)
        time.sleep(INTERVAL)
    ksft_gt(sent["ack_timeouts"], 0)
    ksft_ge(LONGEST_DELAY_BY_ANOTHER_PEER, longest)


@case([OURS_TO_OURS], layout=LAYOUT)
def datagram_whose_acks_are_lost_arrives_at_most_twice(sender, receiver):
    defer(sender.restart)
    flow = Flow(sender, receiver).warm(RC).forbid_fragments()
    receiver.port.drop("ack")
    sent = flow.send([9000] * 3)
    arrivals = list(iter(lambda: flow.receive(PATIENCE + 1), None))
    # How many are sent with the first unacknowledged is up to the adapter.
    counts = [arrivals.count(datagram) for datagram in sent]
    ksft_eq((counts[0], max(counts)), (2, 2))


if __name__ == "__main__":
    main()
