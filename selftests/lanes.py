#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Flows to one peer on several lanes, each with a connection of its own."""

import collections
import socket
import time
from pathlib import Path

from lib import debugfs, features, ftrace, netdev
from lib.cases import BRIEF, FROM_OURS, IP_VERSIONS, OURS_TO_OURS, case, main
from lib.ethtool import Statistics, channels, use_channels
from lib.fabric import MODULE, fabric
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_true
from lib.load import Pulse
from lib.traffic import LARGEST_DATAGRAM, RC, Flow, carried_by, payload
from lib.wait import wait_equal

LANES = 4
# The last is fragmented, and its fragments have no ports.
SIZES = [64, 9000, 1400, LARGEST_DATAGRAM, 64]
REFILL_BATCH = 16


def use_lanes(*hosts):
    for host in hosts:
        if host.ours:
            use_channels(host, LANES)
            # fq_codel takes a socket's fragments for another flow. The debug kernel has none.
            if not BRIEF:
                defer(host.run, f"tc qdisc delete dev {host.interface} root")
                host.run(f"tc qdisc add dev {host.interface} root pfifo_fast")
    fabric.restart_links()


def flow_on(lane, sender, receiver, version=4):
    return Flow(sender, receiver, version, lane=(lane, LANES)).allow_bursts()


def flow_on_each(sender, receiver, version=4):
    return [flow_on(lane, sender, receiver, version).warm(RC) for lane in range(LANES)]


def check_order(flows, rounds=4):
    """All flows have datagrams on their way at once, and each flow's arrive in order, by RC."""
    sent = collections.defaultdict(list)
    packets, size = len(flows) * rounds * len(SIZES), len(flows) * rounds * sum(SIZES)
    with carried_by(RC, flows[0].sender, flows[0].receiver, packets, size):
        for _ in range(rounds):
            for flow in flows:
                sent[flow] += flow.send(SIZES)
        for flow in flows:
            flow.expect(sent[flow])


def packets_by_queue(host, side):
    return [volume.packets for volume in netdev.by_queue(host, side)]


def rise(host, side, before):
    return [now - then for now, then in zip(packets_by_queue(host, side), before, strict=True)]


@case(FROM_OURS, IP_VERSIONS, needs=features.QUEUE_STATISTICS)
def each_lane_has_a_connection_and_keeps_its_order(sender, receiver, version):
    use_lanes(sender, receiver)
    counts = Statistics(sender)
    flows = flow_on_each(sender, receiver, version)
    sides = [(sender, "tx")] + [(receiver, "rx")] * receiver.ours
    before = [packets_by_queue(*side) for side in sides]
    check_order(flows)
    for side, earlier in zip(sides, before, strict=True):
        ksft_ge(min(rise(*side, earlier)), 4 * len(SIZES), f"on each {side[1]} queue")
    debugfs.wait_peer(sender, receiver.link_address(), lanes=LANES, reconnects=0)
    ksft_eq((counts["cm_shared_lanes"], counts["tx_dropped"]), (0, 0))


@case([OURS_TO_OURS], IP_VERSIONS, needs=features.QUEUE_STATISTICS)
def fragments_take_their_sockets_lane(sender, receiver, version):
    use_lanes(sender)
    for flow in flow_on_each(sender, receiver, version):
        before = packets_by_queue(sender, "tx")
        flow.check(RC, [LARGEST_DATAGRAM] * 10)
        ksft_ge(max(rise(sender, "tx", before)), 20)


@case([OURS_TO_OURS], needs=features.QUEUE_STATISTICS)
def neighbouring_ports_spread_evenly(sender, receiver):
    use_lanes(sender)
    (flow, *_) = flow_on_each(sender, receiver)
    before = packets_by_queue(sender, "tx")
    for port in range(5000, 5000 + 8 * LANES):
        sock = sender.open(socket.AF_INET, socket.SOCK_DGRAM)
        sock.bind(("", port))
        sock.connect(flow.destination)
        sock.send(data := payload(64))
        flow.expect([data])
    ksft_ge(min(rise(sender, "tx", before)), 6)


def share_one_connection(sender, receiver):
    use_lanes(sender)
    for way in (sender, receiver), (receiver, sender):
        Flow(*way).warm(RC)
    # Ours sends a REJ, and the in-tree driver nothing.
    counts, refusal = Statistics(sender), receiver.adapter.refuse("create_qp")
    flows = [flow_on(lane, sender, receiver).forbid_fragments() for lane in range(LANES)]
    for flow in flows:
        flow.check(RC, [60000])
    ksft_eq((counts["cm_shared_lanes"], counts["cm_opened"]), (LANES - 1, 0))
    return refusal


@case(FROM_OURS)
def peer_that_refuses_a_second_connection_gets_all_on_one(sender, receiver):
    share_one_connection(sender, receiver)
    counts, sent = Statistics(sender), sender.port.tally()
    check_order(flow_on_each(sender, receiver))
    debugfs.wait_peer(sender, receiver.link_address(), transport="rc", lanes=1)
    ksft_eq((counts["tx_ud_fallback"], counts["tx_dropped"], sent["cm_tx_req"]), (0, 0, 0))


@case(FROM_OURS, {"own": False, "shared": True}, brief="ours_to_ours")
def broken_connections_cost_no_packet(sender, receiver, shares):
    if shares:
        share_one_connection(sender, receiver).end()
    else:
        use_lanes(sender)
    flows = flow_on_each(sender, receiver)
    counts, pulse = Statistics(sender), Pulse(flows, 0.1)
    pulse.wait_flowing()
    sender.port.wreck("rc_qp")
    # Lanes that have shared try again too.
    counts.wait("cm_opened", LANES)
    pulse.wait_flowing()
    pulse.expect_no_loss()
    check_order([flow.warm(RC) for flow in flows], rounds=1)


@case([OURS_TO_OURS], brief=False)
def lanes_have_their_own_connections_again_after_an_outage(sender, receiver):
    """Neither port has an event, and nobody announces anything."""
    use_lanes(sender)
    pulse = Pulse(flow_on_each(sender, receiver), 0.1)
    silence = sender.port.drop("req")
    sender.port.wreck("rc_qp")
    silence.wait(LANES)
    time.sleep(3)
    counts = Statistics(sender)
    # One lane gets through two tries before the others, which is over a second.
    sender.port.drop("req", 2 * (LANES - 1), after=1)
    debugfs.wait_peer(sender, receiver.link_address(), lanes=LANES)
    pulse.wait_flowing()
    ksft_eq(counts["cm_shared_lanes"], 0)


@case([OURS_TO_OURS])
def link_goes_down_with_packets_on_a_shared_lane(sender, receiver):
    share_one_connection(sender, receiver).end()
    flows = flow_on_each(sender, receiver)
    counts, stall = Statistics(sender), sender.port.hold("rc")
    for flow in flows:
        flow.send([1400] * 64)
    sender.set_link(up=False)
    stall.end()
    ksft_ge(counts["tx_drop_link_down"], LANES * 64)
    sender.restart()


@case([OURS_TO_OURS], needs=features.QUEUE_STATISTICS)
def queues_add_up_to_the_interface(sender, receiver):
    """Those that are no longer in use count too."""

    def check(host, side):
        def difference():
            totals = Statistics(host).totals()
            packets, size = netdev.total(host, side)
            return packets - totals[f"{side}_packets"], size - totals[f"{side}_bytes"]

        wait_equal(f"the {side} queues less the interface", difference, (0, 0))

    use_lanes(sender, receiver)
    check_order(flow_on_each(sender, receiver), rounds=1)
    for host, side in (sender, "tx"), (receiver, "rx"):
        check(host, side)
        host.run(f"ethtool -L {host.interface} combined 1")
        ksft_eq(len(netdev.by_queue(host, side)), 1)
        check(host, side)


def module_text():
    """Where its code is: the first and the last of its functions."""
    lines = Path("/proc/kallsyms").read_text().split(f"\t[{MODULE}]\n")[:-1]
    symbols = [line.rpartition("\n")[2].split() for line in lines]
    starts = [int(address, 16) for address, kind, _ in symbols if kind in "tT"]
    return min(starts), max(starts) + 4096


# The debug kernel has no kprobes.
if not BRIEF:

    @case([OURS_TO_OURS])
    def lanes_share_only_the_lock_for_refills(sender, receiver):
        """Of the spinlocks that the driver takes, at both ends, outside its worker."""
        bursts, burst = 32, 32
        use_lanes(sender, receiver)
        flows = flow_on_each(sender, receiver)[:2]
        for name in "_raw_spin_lock", "_raw_spin_lock_bh", "_raw_spin_lock_irqsave":
            ftrace.add_probe(f"ipoib_locks/{name}", f"{name} lock=$arg1 caller=$stack0")
        trace = ftrace.Trace(
            "ipoib_locks", condition="caller >= {} && caller < {}".format(*module_text())
        )

        def busy_locks(flow):
            trace.clear()
            for _ in range(bursts):
                # The ring fills up, so that its completions take the queue's lock.
                stall = sender.port.hold("rc")
                sent = flow.send([1400] * burst)
                stall.end()
                flow.expect(sent)
            records = [record for record in trace.read() if not record.task.startswith("kworker")]
            locks = collections.Counter(record.fields()["lock"] for record in records)
            # ARP and the like take others, now and then.
            return {lock: times for lock, times in locks.items() if times >= bursts // 2}

        first, second = map(busy_locks, flows)
        shared = first.keys() & second.keys()
        ksft_eq(len(shared), 1, f"{first} and {second}")
        ksft_true(first.keys() - shared and second.keys() - shared, "each has a lock of its own")
        for lock in shared:
            ksft_ge(bursts * burst // REFILL_BATCH + 1, first[lock])


@case(layout="ours ours:srq=0 intree;max_nonsrq_conn_qp=4", brief=False)
def lanes_leave_room_for_other_peers(sender, receiver, other):
    use_lanes(sender)
    Pulse([flow_on(0, sender, receiver).warm(RC)], 0.1)
    check_order(flow_on_each(sender, receiver), rounds=1)
    debugfs.wait_peer(receiver, sender.link_address(), accepted=2)
    Flow(other, receiver).warm(RC).check(RC, [60000])


@case([OURS_TO_OURS], needs=features.NAPI_NETLINK)
def napi_instances_are_listed(ours, _peer):
    use_lanes(ours)
    ids = netdev.napi_ids(ours)
    ksft_eq((len(ids), ids), (channels(ours)[1], sorted(ids, reverse=True)))


if __name__ == "__main__":
    main()
