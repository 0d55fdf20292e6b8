#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Full send queues: the qdisc stays in charge, and a slow peer costs the others nothing."""

import time

from lib import pressure
from lib.cases import BRIEF, FROM_OURS, OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_pr
from lib.load import Pulse, offer_steadily
from lib.pressure import RUN_UP, slowest_ping, warm_both_ways
from lib.traffic import Flow

# By default fq_codel can delay a ping by itself: a flow's turn is one MTU, which takes 26 ms at
# these rates, and once in 1,024 runs the ping has the same queue as the load.
FQ_CODEL = "fq_codel quantum 1514 flows 65535"
# The debug kernel has neither.
QDISCS = {"fq_codel": FQ_CODEL, "prio": "prio"}
# Each load, and the time of a ping without it.
LOADS = {
    "saturated_port": (pressure.saturate_port, 0),
    "saturated_by_tcp": (pressure.saturate_port_by_tcp, 0),
    "overloaded_peer": (pressure.overload_peer, 0),
    "long_link": (pressure.flood_long_link, 0.04),
}
# The driver's 100 ms, and the packets in flight.
LONGEST_WAIT = 0.13
OTHERS_DELAY = 0.05 if BRIEF else 0.01


def check_ping(seconds, idle=0):
    ksft_pr(f"the slowest ping took {seconds * 1000:.1f} ms")
    ksft_ge(max(2 * idle, idle + 0.01), seconds)


@case([OURS_TO_OURS], LOADS, QDISCS, brief=False)
def ping_passes_the_load(near, far, load, qdisc):
    start, idle = load
    counts = Statistics(near)
    check_ping(pressure.ping_under(start, near, far, qdisc), idle)
    ksft_eq(counts["tx_dropped"], 0, "dropping is up to the qdisc")


@case([OURS_TO_OURS], brief=False)
def ping_passes_forwarded_tcp(near, far):
    check_ping(pressure.ping_under(pressure.forward_tcp_on_long_link, near, far, FQ_CODEL), 0.04)


@case([OURS_TO_OURS], QDISCS, brief=False)
def ping_passes_datagrams_on_a_saturated_port(near, far, qdisc):
    def load(near, far):
        near.pin_neighbour(far, flags=0)
        pressure.saturate_port(near, far)

    check_ping(pressure.ping_under(load, near, far, qdisc))


@case((), QDISCS, brief=False)
def pings_pass_a_port_that_two_peers_saturate(near, far, third, qdisc):
    def load(near, far):
        near.port.limit_rate(30)
        for peer in far, third:
            offer_steadily(Flow(near, peer), 2000)

    warm_both_ways(near, third)
    check_ping(pressure.ping_under(load, near, far, qdisc))
    check_ping(slowest_ping(near, third, is_urgent=True))


@case(brief=False)
def others_keep_their_rate_beside_a_slow_peer(near, far, slow):
    share = pressure.share_beside_slow_peer(near, far, slow)
    ksft_pr(f"{share:.0%} of the rate")
    ksft_ge(share, 0.8)


def share_with_slow_peer(near, far, slow):
    """Returns a flow to `slow`, and traffic to `far`. A packet takes 5 ms to reach the first."""
    defer(near.restart)
    flow, other = warm_both_ways(near, slow), warm_both_ways(near, far)
    slow.port.limit_rate(2)
    return flow, Pulse([other], 0.02)


@case()
def only_the_slow_peers_packets_wait_and_not_for_long(near, far, slow):
    flow, other = share_with_slow_peer(near, far, slow)
    counts, flood = Statistics(near), Pulse([flow], 0.002)
    time.sleep(RUN_UP)
    since = time.time()
    # Two packets are in flight, and the answer needs the slow link too.
    ksft_ge(0.02, slowest_ping(near, slow, is_urgent=True))
    flood.stop()
    other.expect_no_loss()
    ksft_pr(f"{flood.longest_delay(since):.3f} s, and {other.longest_delay():.3f} s for the other")
    ksft_ge(LONGEST_WAIT, flood.longest_delay(since))
    ksft_ge(OTHERS_DELAY, other.longest_delay())
    ksft_gt(counts["tx_drop_late"], 0)


@case()
def blocking_socket_to_a_slow_peer_is_held_back(near, far, slow):
    flow, other = share_with_slow_peer(near, far, slow)
    ksft_eq(pressure.lost_by_blocking_socket(flow, 500), 0)
    other.expect_no_loss()
    ksft_ge(OTHERS_DELAY, other.longest_delay())


@case(FROM_OURS, brief=False)
def blocking_socket_on_a_long_link_loses_nothing(near, far):
    ksft_eq(pressure.lost_on_long_link(near, far), 0)


@case(brief=False)
def blocking_socket_on_a_shared_long_link_loses_nothing(near, far, third):
    other = Pulse([warm_both_ways(near, third)], 0.1)
    ksft_eq(pressure.lost_on_long_link(near, far), 0)
    other.expect_no_loss()


@case([OURS_TO_OURS], brief=False)
def tcp_fills_the_send_queue_on_a_long_link(near, far):
    """128 segments in each round trip are 74 Mbit/s."""
    mbps = pressure.tcp_on_long_link(near, far)
    ksft_pr(f"{mbps:.1f} Mbit/s")
    ksft_ge(mbps, 0.9 * 74)


@case((), {"near": 0, "far": 0.3}, brief=False)
def peer_that_dies_while_it_has_the_queue_delays_the_next_one_little(near, far, dying, round_trip):
    defer(near.restart)
    flow = warm_both_ways(near, far)
    warm_both_ways(near, dying)
    pressure.use_qdisc(near, "pfifo limit 10000")
    pressure.set_round_trip(round_trip)
    pressure.overload_peer(near, dying)
    # After this, only the dying peer counts as a user of the queue.
    time.sleep(3)
    dying.port.stall()
    pressure.set_round_trip(0)
    pulse = Pulse([flow], 0.02)
    time.sleep(3)
    pulse.expect_no_loss()
    ksft_pr(f"{pulse.longest_delay():.3f} s")
    ksft_ge(0.25, pulse.longest_delay())


if __name__ == "__main__":
    main()
