#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What only the vendor's driver and its card can do to this driver: crashes, and real queues."""

import time

from lib import connectx, ethtool, links, vhca
from lib.cases import FROM_OURS, OURS_TO_OURS, TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import MODULE, OURS_ONLY, fabric, run
from lib.kernel import Log
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_in, ksft_ne
from lib.load import Flood
from lib.traffic import MULTICAST, RC, Flow, Stream, check_both_ways, check_recovery
from lib.vhca import ON_MLX5, ON_VHCA
from lib.wait import settle, wait_for

PAUSE = 0.02
# With a delay, sends are sure to be outstanding when the firmware dies.
LATENCIES = {"quick": 0, "slow": 20_000}
FIRST_SRQ_LEVEL = 256


def card_case(*arguments, needs=True, **options):
    return case(*arguments, needs=needs and not ON_VHCA, **options)


def crash(host, meanwhile=lambda: None):
    """Returns once the vendor's driver has noticed, and has started the card again."""
    # mlx5_core recovers from only one crash in half an hour.
    fabric.spoil()
    log = Log()
    host.port.wreck("device")
    with connectx.training(host.adapter.name):
        meanwhile()
        wait_for("the card to be back", lambda: log.lines_with("health recovery succeeded"))
    ksft_eq(log.lines_with("leak"), [])


@card_case((), LATENCIES, brief="slow")
def firmware_crashes_under_load(other, ours, intree, latency):
    flood = Flood(ours, [other, intree], latency, PAUSE)
    crash(ours)
    flood.stop()
    check_both_ways(other, intree)
    (ours,) = fabric.attach({ours.number: ours.port})
    for peer in other, intree:
        check_recovery(ours, peer)


@card_case([OURS_TO_OURS], layout=OURS_ONLY)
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


@card_case([OURS_TO_OURS], ENDS, layout=OURS_ONLY, brief=".")
def driver_lets_go_of_a_card_that_has_just_crashed(peer, ours, end):
    """Its commands get no answer until the vendor's driver notices."""
    flood = Flood(ours, [peer], 20_000, PAUSE)
    crash(ours, lambda: end(ours))
    flood.stop()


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
    def posted():
        return ours.adapter.objects()["srq_receives"]

    flows = [Flow(peer, ours).warm(RC).allow_bursts() for peer in peers]
    wait_for("the SRQ to be filled", lambda: posted() > FIRST_SRQ_LEVEL - 32)
    counts = Statistics(ours)
    burst(flows, 120)
    counts.wait("srq_low_events")
    wait_for("the SRQ to grow", lambda: posted() > 2 * FIRST_SRQ_LEVEL - 32)
    wait_for("the idle SRQ to shrink", lambda: posted() <= FIRST_SRQ_LEVEL)
    flows[0].check(RC, [60000] * 4)
    ksft_eq(counts["restarts"], 0)


@card_case(FROM_OURS[:1], needs=ON_MLX5)
def small_packets_are_sent_inline(sender, receiver):
    flow = Flow(sender, receiver).warm(RC)
    sent = sender.port.tally()
    flow.check(RC, [1, 64, 200])
    ksft_ge(sent["send_wrs_inline"], 3)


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
