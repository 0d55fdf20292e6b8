#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""An adapter that fails, or is late with its completions."""

import time

from lib import mad
from lib.cases import THOROUGH, Pair, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.kselftest import defer, deferring, ksft_eq, ksft_ge
from lib.load import Flood, Pulse
from lib.packets import ETH_P_ARP, ArpExchange, Tap, announcement
from lib.scenarios import OTHER_PKEY
from lib.traffic import MULTICAST, RC, UD, Flow, check_both_ways
from lib.vhca import ON_VHCA, Port, on_vhca
from lib.wait import settle, wait_for

SEND_QUEUE = 128
RECEIVE_QUEUE = 32
LAYOUT = f"ours ours{':ports=2' if ON_VHCA else ''} intree;recv_queue_size={RECEIVE_QUEUE}"
# The first of each pair is the one that fails.
WITH_OURS = [Pair("with_ours", 1, 0)]
# Its receive queue has room for a whole send queue.
WITH_INTREE = [Pair("with_intree", 1, 2)]

BROADCAST = "255.255.255.255"
PAUSE = 0.02
REAP_TICK = 0.05
# The seconds without a completion after which the UD queue is rebuilt.
UD_STALL = 2


def wait_srq_full(host):
    """The driver reposts in batches, so a full queue may lack part of one."""

    def full():
        return host.adapter.objects()["srq_receives"] > RECEIVE_QUEUE // 2

    wait_for(f"the SRQ of {host} to be full", full)


@case(WITH_OURS, layout=LAYOUT)
def ud_send_error_is_survived(ours, peer):
    flow = Flow(ours, peer, to=BROADCAST).warm()
    counts = Statistics(ours)
    address = ours.link_address()
    ours.port.fail("ud", 1)
    flow.send([1400] * 4)
    counts.wait("ud_send_recoveries")
    Flow(ours, peer, to=BROADCAST).warm().check(MULTICAST, [1400])
    ArpExchange(peer, ours).ask_until_answered()
    ksft_eq((counts["restarts"], ours.link_address()), (0, address))


@case(WITH_OURS, layout=LAYOUT)
def rc_send_error_costs_only_its_packet(ours, peer):
    flow = Flow(ours, peer).warm(RC)
    counts = Statistics(ours)
    ours.port.fail("rc", 1)
    flow.expect_in_any_order(flow.send([1400] * 8)[1:])
    ksft_eq(counts["tx_error_completion"], 1)
    flow.warm(RC)


@case(WITH_INTREE, {"ud": UD, "rc": RC}, layout=LAYOUT, needs=ON_VHCA)
def completion_between_poll_and_arm_is_seen(ours, peer, transport):
    flows = [
        Flow(*way, to=BROADCAST if transport == UD else None).warm(transport).allow_bursts()
        for way in ((ours, peer), (peer, ours))
    ]
    counts = Statistics(ours)
    race = ours.port.hold("unarmed_wc")
    # Each burst overfills the send queue, and fits the peer's 256 receive buffers.
    for _ in range(2):
        flows[0].expect(flows[0].send([1400] * (SEND_QUEUE * 3 // 2)))
    for _ in range(4):
        flows[1].expect(flows[1].send([1400] * (RECEIVE_QUEUE // 4)))
    race.wait()
    ksft_eq((counts["tx_timeouts"], counts["restarts"], counts["tx_dropped"]), (0, 0, 0))


@case(WITH_INTREE, {"ud": UD, "rc": RC}, layout=LAYOUT, brief=".")
def idle_send_queue_gets_its_whole_ring_back(ours, peer, transport):
    """Late completions cut its limit. The last packet then leaves its completion to a reap tick."""
    flow = Flow(ours, peer, to=BROADCAST if transport == UD else None)
    flow.warm(transport).allow_bursts()

    def held_burst(count, seconds=PAUSE):
        counts, stall = Statistics(ours), ours.port.hold("ud" if transport == UD else "rc")
        datagrams = flow.send([1400] * count)
        time.sleep(seconds)
        ksft_ge(counts["tx_packets"], count)
        stall.end()
        flow.expect(datagrams)

    settle()
    held_burst(SEND_QUEUE // 8)
    flow.expect(flow.send([1400]))
    held_burst(1, seconds=2 * REAP_TICK)
    settle()
    held_burst(SEND_QUEUE // 2)


@case(WITH_INTREE, layout=LAYOUT)
def late_ud_sends_keep_their_slots(ours, peer):
    """RC sends complete meanwhile. A slot that they freed would overfill the UD queue."""
    multicast = Flow(ours, peer, to=BROADCAST).warm().allow_bursts()
    unicast = Flow(ours, peer).warm(RC)
    settle()
    stall = ours.port.hold("ud")
    datagrams = multicast.send([1400] * (SEND_QUEUE // 2))
    unicast.expect(unicast.send([1400] * SEND_QUEUE))
    datagrams += multicast.send([1400] * (SEND_QUEUE * 3 // 4))
    stall.end()
    multicast.expect(datagrams)


@case(WITH_OURS, layout=LAYOUT)
def address_handle_outlives_its_sends(ours, peer):
    """vhca counts a violation if it does not."""
    defer(ours.restart)
    ours.pin_neighbour(peer, flags=0)
    flow = Flow(ours, peer).warm()
    settle()
    sent, counts = ours.port.tally(), Statistics(ours)
    stall = ours.port.hold("ud")
    datagrams = flow.send([1400] * 8)
    # A port event makes the path doubtful, and the next packet asks for it again.
    defer(mad.set_pkeys, ours.port, mad.DEFAULT_PKEY)
    mad.set_pkeys(ours.port, mad.DEFAULT_PKEY, OTHER_PKEY)

    def path_is_queried():
        datagrams.extend(flow.send([1400]))
        return sent["sa_tx_path_query"]

    wait_for("a new path query", path_is_queried)
    time.sleep(0.2)
    stall.end()
    Flow(ours, peer).warm().check(UD, [1400])
    ksft_eq(counts["restarts"], 0, "a restart takes the sends back, and so shows nothing")


STALLS = {"ud_sends": "ud"} | on_vhca({"ud_completions": "ud_send_wc"})


@case(WITH_OURS, STALLS, layout=LAYOUT, brief=".")
def stuck_ud_queue_is_rebuilt(ours, peer, kind):
    flow = Flow(ours, peer, to=BROADCAST).warm().allow_bursts()
    counts = Statistics(ours)
    stall = ours.port.hold(kind)
    flow.send([1400] * 2 * SEND_QUEUE)
    counts.wait("restarts")
    stall.end()
    check_both_ways(ours, peer)


@case(WITH_OURS, layout=LAYOUT, needs=ON_VHCA)
def stuck_connection_is_closed(ours, peer):
    flow = Flow(ours, peer).warm(RC).allow_bursts()
    sent = ours.port.tally()
    stall = ours.port.hold("rc_send_wc")
    flow.send([1400] * 2 * SEND_QUEUE)
    # The adapter may still be sending those, so its counters say nothing of this one.
    broadcast = Flow(ours, peer, to=BROADCAST).warm()
    broadcast.expect(broadcast.send([1400]))
    sent.wait("cm_tx_dreq")
    stall.end()
    check_both_ways(ours, peer)


REFUSED_POSTS = {
    "ud_send": ("post_send", True, True),
    "rc_send": ("post_send", False, True),
    "ud_receive": ("post_recv", True, False),
    "rc_receive": ("post_srq_recv", False, False),
}


@case(WITH_OURS, REFUSED_POSTS, layout=LAYOUT, needs=ON_VHCA)
def refused_posts_lose_no_slot(ours, peer, setting):
    """More are refused than the queue has slots."""
    verb, by_ud, outward = setting
    way = (ours, peer) if outward else (peer, ours)
    to, transport = (BROADCAST, MULTICAST) if by_ud else (None, RC)
    flow = Flow(*way, to=to).warm(transport).allow_bursts()
    counts = Statistics(ours)
    refusal = ours.adapter.refuse(verb)
    for _ in range(2 * RECEIVE_QUEUE):
        flow.send([1400])
    refusal.wait()
    counts.wait("tx_error_post" if outward else "refill_failures")
    settle()
    refusal.end()
    Flow(*way, to=to).warm(transport).check(transport, [1400] * 2 * RECEIVE_QUEUE)


@case(WITH_OURS, layout=LAYOUT, needs=ON_VHCA)
def chain_refused_in_its_middle_stalls_nothing(ours, peer):
    """The part that was accepted has no signalled request."""
    flow = Flow(ours, peer, to=BROADCAST).warm()
    counts = Statistics(ours)
    refusal = ours.adapter.refuse("post_send", 1, after=1)
    flow.send([9000])
    refusal.wait()
    time.sleep(UD_STALL + 0.5)
    flow.check(MULTICAST, [9000])
    ksft_eq((counts["tx_timeouts"], counts["restarts"]), (0, 0))


@case(WITH_INTREE, layout=LAYOUT)
def broken_connection_keeps_the_order(ours, peer):
    """Those that it had taken go ahead of those that waited for room on it."""
    flow = Flow(ours, peer).warm(RC).allow_bursts().forbid_fragments()
    stall = ours.port.hold("rc")
    datagrams = flow.send([3000] * (SEND_QUEUE + 16))
    opened = ours.port.tally()
    ours.port.wreck("rc_qp")
    opened.wait("cm_tx_dreq")
    stall.end()
    flow.expect(datagrams)


@case(WITH_OURS, layout=LAYOUT, needs=ON_VHCA)
def queue_that_cannot_be_armed_is_rebuilt(ours, peer):
    flow = Flow(peer, ours).warm(RC)
    counts = Statistics(ours)
    ours.adapter.refuse("req_notify_cq", 1)
    flow.send([1400])
    counts.wait("cq_errors")
    check_both_ways(ours, peer)


@case(WITH_OURS, layout=LAYOUT, needs=ON_VHCA)
def srq_that_runs_low_is_refilled(ours, peer):
    flow = Flow(peer, ours).warm(RC)
    wait_srq_full(ours)
    counts = Statistics(ours)
    late = ours.port.hold("rc_recv_wc")
    datagrams = flow.send([1400] * ours.adapter.objects()["srq_receives"])
    counts.wait("srq_low_events")
    late.end()
    flow.expect(datagrams)
    wait_srq_full(ours)


LAST_WQE = {"on_time": None, "late": "hold", "never": "drop"}


@case(WITH_OURS, LAST_WQE, layout=LAYOUT, brief="late|never", needs=ON_VHCA)
def dying_connections_return_their_receives(ours, peer, fate):
    """Each dies with receives that the driver has not seen, and together they use up the SRQ."""
    fabric.restart_links()
    peer.pin_neighbour(ours)
    flow = Flow(peer, ours)
    flow.discard()
    if fate:
        getattr(ours.port, fate)("last_wqe")
    for _ in range(10_000 if THOROUGH and not fate else 5):
        with deferring():
            Flow(peer, ours).warm(RC)
        received = ours.port.tally()
        late = ours.port.hold("rc_recv_wc")
        flow.send([9000] * (RECEIVE_QUEUE // 4))
        received.wait("rc_rx_packets", RECEIVE_QUEUE // 4)
        ours.port.wreck("rc_qp")
        late.end()
        # Or the peer would slow down for connections that die young.
        peer.restart()
        peer.pin_neighbour(ours)
    if fate == "hold":
        ours.port.release()
    ours.adapter.wait_objects(qp_rc=0)
    wait_srq_full(ours)
    Flow(peer, ours).warm(RC).check(RC, [9000] * 2 * RECEIVE_QUEUE)


@case(WITH_OURS, layout=LAYOUT, needs=ON_VHCA)
def srq_that_has_lost_its_buffers_is_rebuilt(ours, peer):
    """One connection takes them all, and is destroyed before the adapter reports any."""
    fabric.restart_links()
    flow = Flow(peer, ours).warm(RC)
    wait_srq_full(ours)
    counts = Statistics(ours)
    late = ours.port.hold("rc_recv_wc")
    flow.send([1400] * RECEIVE_QUEUE)
    ours.adapter.wait_objects(srq_receives=0)
    ours.port.wreck("rc_qp")
    counts.wait("restarts")
    late.end()
    Flow(peer, ours).warm(RC).check(RC, [9000] * 2 * RECEIVE_QUEUE)


def second_port(ours):
    defer(fabric.forget, 9)
    (host,) = fabric.attach({9: Port(ours.adapter, 2)})
    defer(host.run, "ip link set ib0 netns 1 name second")
    return host


# What breaks, and the count that shows it.
WRECKS = {"ud_qp": "restarts", "rc_qp": "cm_opened"} | on_vhca(
    {
        "ud_send_cq": "cq_errors",
        "ud_recv_cq": "cq_errors",
        "rc_send_cq": "cq_errors",
        "rc_recv_cq": "cq_errors",
        "srq": "restarts",
    }
)


@case((), {kind: kind for kind in WRECKS}, layout=LAYOUT, brief="recv_cq|rc_send_cq|srq")
def broken_object_is_rebuilt_under_load(other, ours, _intree, kind):
    flood = Flood(ours, [other], pause=PAUSE)
    counts = Statistics(ours)
    ours.port.wreck(kind)
    counts.wait(WRECKS[kind])
    flood.stop()
    check_both_ways(ours, other)
    wait_srq_full(ours)


@case(layout=LAYOUT, brief=False, needs=ON_VHCA)
def new_qp_number_is_announced(other, ours, intree):
    for peer in other, intree:
        check_both_ways(ours, peer)
    old = mad.ud_qp_number(ours)
    tap = Tap(intree, ETH_P_ARP)
    ours.port.wreck("ud_recv_cq")
    wait_for("a new QP number", lambda: mad.ud_qp_number(ours) != old)
    tap.expect(announcement(ours))
    for peer in other, intree:
        for version in 4, 6:
            Flow(peer, ours, version).warm(RC).check(RC, [60000])


@case(layout=LAYOUT, brief=False, needs=ON_VHCA)
def other_port_is_untouched(other, ours, _intree):
    second = second_port(ours)
    check_both_ways(ours, other)
    pulse = Pulse([Flow(second, other).warm(RC), Flow(other, second).warm(RC)], 0.1)
    address, sent, counts = second.link_address(), second.port.tally(), Statistics(ours)
    ours.port.wreck("rc_recv_cq")
    counts.wait("restarts")
    check_both_ways(ours, other)
    pulse.expect_no_loss()
    ksft_eq((second.link_address(), sent["cm_tx_dreq"], sent["cm_tx_req"]), (address, 0, 0))


@case(layout=LAYOUT, needs=ON_VHCA)
def dead_adapter_is_left_cleanly(other, ours, intree):
    """vhca counts a violation for each object that is left on the adapter."""
    flood = Flood(ours, [other], pause=PAUSE)
    ours.port.wreck("device")
    ours.wait_carrier(present=False)
    ours.adapter.wait_objects(qp_rc=0)
    flood.wait_progress()
    ours.adapter.replace()
    flood.stop()
    check_both_ways(other, intree)
    (ours,) = fabric.attach({ours.number: ours.port})
    check_both_ways(ours, other)


if __name__ == "__main__":
    main()
