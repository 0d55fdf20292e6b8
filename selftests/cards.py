#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What only the vendor's driver and its card can do to this driver: crashes, and real queues."""

import socket
import time

from lib import ethtool, links, vhca
from lib.cases import FROM_OURS, OURS_TO_OURS, TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import MODULE, OURS_ONLY, fabric, run
from lib.kselftest import defer, ksft_eq, ksft_gt, ksft_in, ksft_ne
from lib.load import Flood
from lib.scenarios import MAY_CRASH, crash
from lib.traffic import MULTICAST, RC, UD, Flow, Stream, check_both_ways, check_recovery
from lib.vhca import ON_MLX5, ON_VHCA
from lib.wait import settle, wait_for

PAUSE = 0.02
# With a delay, sends are sure to be outstanding when the firmware dies.
LATENCIES = {"quick": 0, "slow": 20_000}
FIRST_SRQ_LEVEL = 256
IPOPT_NOOP = b"\1"


def card_case(*arguments, needs=True, **options):
    return case(*arguments, needs=needs and not ON_VHCA, **options)


@card_case((), LATENCIES, brief="slow", needs=MAY_CRASH)
def firmware_crashes_under_load(other, ours, intree, latency):
    flood = Flood(ours, [other, intree], latency, PAUSE)
    crash(ours)
    flood.stop()
    check_both_ways(other, intree)
    (ours,) = fabric.attach({ours.number: ours.port})
    for peer in other, intree:
        check_recovery(ours, peer)


@card_case([OURS_TO_OURS], layout=OURS_ONLY, needs=MAY_CRASH)
def firmware_crashes_under_children(peer, ours):
    links.require_partitions()
    other, child = (links.by_netlink(it, links.RED).start(1, it.number) for it in (peer, ours))
    floods = [Flood(child, [other], pause=PAUSE), Flood(ours, [peer], pause=PAUSE)]
    crash(ours)
    for flood in floods:
        flood.stop()
    ksft_eq(child.exists(), False)
    (ours,) = fabric.attach({ours.number: ours.port})
    check_recovery(links.by_netlink(ours, links.RED).start(1, ours.number), other)


ENDS = {
    "link_down": lambda host: host.set_link(up=False),
    "rmmod": lambda _: run("rmmod", MODULE),
}


@card_case([OURS_TO_OURS], ENDS, layout=OURS_ONLY, brief=".", needs=MAY_CRASH)
def driver_lets_go_of_a_card_that_has_just_crashed(peer, ours, end):
    """Its commands get no answer until the vendor's driver notices."""
    flood = Flood(ours, [peer], 20_000, PAUSE)
    crash(ours, lambda: end(ours))
    flood.stop()


def posted(host):
    return host.adapter.objects()["srq_receives"]


def burst(flows, count):
    """Has all of it arrive before the receiver can look."""
    holds = [flow.sender.port.hold("rc") for flow in flows]
    sent = [flow.send([1400] * count) for flow in flows]
    settle()
    vhca.lengthen_links(100_000)
    for hold in holds:
        hold.end()
    for flow, datagrams in zip(flows, sent, strict=True):
        flow.expect(datagrams)
    vhca.set_latency(0)


@card_case(TO_OURS, layout="ours ours intree;recv_queue_size=16")
def empty_srq_costs_no_packet(sender, receiver):
    flow = Flow(sender, receiver).warm(RC).allow_bursts()
    received = receiver.port.tally()
    burst([flow], 64)
    ksft_gt(received["rnr_naks_sent"], 0)


@card_case(layout="ours intree intree", brief=False)
def srq_grows_at_its_limit_event_and_shrinks_when_idle(ours, *peers):
    flows = [Flow(peer, ours).warm(RC).allow_bursts() for peer in peers]
    wait_for("the SRQ to be filled", lambda: posted(ours) > FIRST_SRQ_LEVEL - 32)
    counts = Statistics(ours)
    burst(flows, 120)
    counts.wait("srq_low_events")
    wait_for("the SRQ to grow", lambda: posted(ours) > 2 * FIRST_SRQ_LEVEL - 32)
    wait_for("the idle SRQ to shrink", lambda: posted(ours) <= FIRST_SRQ_LEVEL)
    flows[0].check(RC, [60000] * 4)
    ksft_eq(counts["restarts"], 0)


@card_case(FROM_OURS[:1])
def small_packets_are_sent_inline_on_mlx5(sender, receiver):
    flow = Flow(sender, receiver).warm(RC)
    sent = sender.port.tally()
    flow.check(RC, [1, 64, 200])
    ksft_eq(sent["send_wrs_inline"] >= 3, ON_MLX5)


@card_case(FROM_OURS[:1])
def closed_connections_return_their_receives(ours, peer):
    """Each connection ends while completions of its receives wait in the CQ."""
    defer(fabric.restart_links)
    flood, counts = Flood(ours, [peer], 1000), Statistics(ours)
    for _ in range(6):
        peer.restart()
        flood.wait_progress()
    flood.stop()
    wait_for("the SRQ to be full", lambda: posted(ours) > FIRST_SRQ_LEVEL - 32)
    ksft_eq(counts["restarts"], 0)


@card_case(FROM_OURS[:1])
def lso_takes_the_longest_headers(ours, peer):
    for host in ours, peer:
        defer(host.write, "mode", "connected\n")
        host.write("mode", "datagram\n")
    stream, sent = Stream(ours, peer), ours.port.tally()
    stream.set_option(socket.IPPROTO_IP, socket.IP_OPTIONS, IPOPT_NOOP * 40)
    stream.check(UD, chunks=1)
    ksft_gt(sent["lso_sends"], 0)


@card_case([OURS_TO_OURS], layout="ours:deth_sqpn=0 ours:deth_sqpn=0")
def children_connect_though_mads_have_one_key(*hosts):
    links.require_partitions()
    check_both_ways(*(links.by_netlink(host, links.RED).start(1, host.number) for host in hosts))


@card_case(FROM_OURS[:1])
def largest_rings_are_cut_to_what_the_card_takes(ours, peer):
    defer(fabric.restart_links)
    defer(ours.run, "ethtool -G ib0 rx {} tx {}".format(*ethtool.rings(ours)))
    ours.run("ethtool -G ib0 tx 8192")
    check_recovery(ours, peer)
    Stream(ours, peer).check(RC)
    Flow(ours, peer, to="255.255.255.255").warm().check(MULTICAST, [60000])


@card_case(TO_OURS[:1])
def coalescing_saves_interrupts(sender, ours):
    def interrupts_with(settings):
        ours.run(f"ethtool -C ib0 {settings}")
        received, sent = ours.port.tally(), []
        for _ in range(64):
            sent += flow.send([100])
            time.sleep(0.0002)
        flow.expect(sent)
        return received["interrupts"]

    defer(ours.run, "ethtool -C ib0 adaptive-rx on")
    flow = Flow(sender, ours).warm(RC)
    moderated = interrupts_with("rx-frames 1000 rx-usecs 4000")
    ksft_in((1000, 4000), ours.adapter.moderation())
    ksft_gt(interrupts_with("rx-frames 0 rx-usecs 0"), moderated)


@card_case(TO_OURS[:1], needs=ON_MLX5)
def period_that_the_card_refuses_changes_nothing(_peer, ours):
    defer(ours.run, "ethtool -C ib0 adaptive-rx on")
    ours.run("ethtool -C ib0 rx-frames 16 rx-usecs 50")
    before = ours.adapter.moderation()
    refusal = ours.run("ethtool -C ib0 rx-usecs 4096", fail=False)
    ksft_ne(refusal.ret, 0)
    ksft_in("The adapter has refused these values", refusal.stderr)
    ksft_eq((ethtool.coalescing(ours), ours.adapter.moderation()), ((16, 50), before))


if __name__ == "__main__":
    main()
