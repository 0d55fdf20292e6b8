#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Things that happen at once. The debug kernel's checkers judge these cases as much as they do."""

import contextlib
import os
import socket
import struct
import threading
import time
from pathlib import Path

from lib import features, groups, mad, opensm, scenarios
from lib.cases import BRIEF, OURS_TO_OURS, THOROUGH, case, main
from lib.ethtool import Statistics
from lib.fabric import MODULE, fabric, run
from lib.kselftest import NetNSEnter, defer, ksft_eq, ksft_ge
from lib.load import offer
from lib.outsider import Outsider
from lib.packets import ETH_P_IP, Tap, header, phantom, udp_packet
from lib.scenarios import first_flow
from lib.traffic import RC, UDP_SEGMENT, Background, Flow, check_both_ways, join, new_group, payload
from lib.vhca import ON_MLX4, ON_VHCA, Adapter, Port, lengthen_links, set_latency
from lib.wait import settle, wait_equal, wait_for

PARAMETERS = "recv_queue_size=64"
LAYOUT = f"ours ours;{PARAMETERS}"
PAIR = [OURS_TO_OURS]
# By how many seconds the second of two events follows the first.
OFFSETS = [0, 0.01] if BRIEF else [0, 0.002, 0.01, 0.05] * (10 if THOROUGH else 1)


def together(*steps):
    """Starts each step at the same moment, on a CPU of its own while they last."""
    cpus = sorted(os.sched_getaffinity(0))
    start = threading.Barrier(len(steps))
    failures = []

    def perform(number, step):
        os.sched_setaffinity(0, [cpus[number % len(cpus)]])
        start.wait()
        try:
            step()
        except Exception as failure:
            failures.append(failure)

    threads = [threading.Thread(target=perform, args=job) for job in enumerate(steps)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def down_after(host, seconds):
    def step():
        time.sleep(seconds)
        host.set_link(up=False)

    return step


def check_stays_down(host):
    host.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    wait_equal(f"the groups of {host}", lambda: groups.joined_by(host), set())
    sent = host.port.tally()
    settle()
    ksft_eq((host.read("operstate"), sent["sa_tx_join_query"]), ("down", 0))


@case(PAIR, layout=LAYOUT)
def join_reply_meets_link_down(peer, ours):
    ours.set_link(up=False)
    for offset in OFFSETS:
        reply = ours.port.hold("join_reply")
        ours.set_link(up=True)
        reply.wait()
        ksft_eq(ours.read("carrier"), "0")
        together(reply.end, down_after(ours, offset))
        wait_equal("the groups", lambda: groups.joined_by(ours), set())
    check_stays_down(ours)
    ours.restart()
    check_both_ways(ours, peer)


@case(PAIR, layout=LAYOUT)
def port_event_meets_link_down(peer, ours):
    defer(ours.port.set_cable, "up")
    for offset in OFFSETS:
        ours.port.set_cable("down")
        ours.restart(wait=False)
        ours.port.set_cable("up")
        ours.port.wait_active()
        down_after(ours, offset)()
        ours.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    # A new subnet manager asks every port to join again.
    scenarios.restart_sm(peer, ours)
    check_stays_down(ours)
    ours.restart()
    check_both_ways(ours, peer)


@case(PAIR, layout=LAYOUT)
def pkey_changes_meet_link_flaps(peer, ours):
    def flap():
        ours.restart(wait=False)
        time.sleep(0.02)

    flaps = Background(flap)
    for offset in OFFSETS:
        for table in (scenarios.OTHER_PKEY, mad.DEFAULT_PKEY), (0, mad.DEFAULT_PKEY):
            mad.set_pkeys(ours.port, *table)
            time.sleep(offset)
        mad.set_pkeys(ours.port, mad.DEFAULT_PKEY)
        flaps.wait_progress()
    flaps.stop()
    ours.wait_carrier()
    check_both_ways(ours, peer)


@case(PAIR, layout=LAYOUT)
def groups_churn(_peer, ours):
    """Five hundred come and go while the SA is slow and the link flaps."""
    ours.sysctl("ipv4/igmp_max_memberships", "100")

    def join_a_hundred():
        member = ours.open(socket.AF_INET, socket.SOCK_DGRAM)
        for _ in range(100):
            join(ours, member, new_group(4))
        return member

    lengthen_links(20_000)
    for number in range(4):
        sent = ours.port.tally()
        member = join_a_hundred()
        sent.wait("sa_tx_join_query", 10)
        if number % 2:
            ours.restart(wait=False)
        member.close()
    join_a_hundred()
    set_latency(0)
    ksft_ge(len(groups.wanted_by(ours)), 100)
    wait_equal(
        "groups that only the stack or only the SA has",
        lambda: groups.wanted_by(ours) ^ groups.joined_by(ours),
        set(),
    )


def flip_mode(host):
    for mode in "datagram", "connected":
        host.write("mode", f"{mode}\n")


STAGES = {"path": "path_reply", "req": "req"}
FLUSHES = {
    "mode": lambda ours, peer: flip_mode(ours),
    "link": lambda ours, peer: ours.restart(),
    "announcement": lambda ours, peer: peer.restart(),
}


@case(PAIR, STAGES, FLUSHES, layout=LAYOUT, brief="path.link|req.announcement")
def paths_are_flushed_while_connecting(ours, peer, stage, flush):
    flow = first_flow(ours, peer)
    late = ours.port.hold(stage)
    flow.send([9000])
    late.wait()
    together(lambda: flush(ours, peer), lambda: (time.sleep(0.01), late.end()))
    Flow(ours, peer).warm(RC).check(RC, [60000])


@case(PAIR, layout=LAYOUT)
def rep_meets_a_sender(ours, peer):
    for offset in OFFSETS:
        flow = first_flow(ours, peer).forbid_fragments().allow_bursts()
        reply = peer.port.hold("rep")
        sent = flow.send([3000])
        reply.wait()

        def send(flow=flow, sent=sent):
            sent += flow.send([3000] * 64)

        together(send, lambda reply=reply, offset=offset: (time.sleep(offset), reply.end()))
        flow.expect_in_any_order(sent)
        flow.expect(flow.send([3000]))


@case(PAIR, layout=LAYOUT)
def first_packets_come_from_every_cpu(ours, peer):
    queries = []
    for _ in OFFSETS:
        flows = [first_flow(ours, peer), *(Flow(ours, peer) for _ in os.sched_getaffinity(0))]
        counts, sent, datagrams = Statistics(ours), ours.port.tally(), {}

        def sender(flow, datagrams=datagrams):
            return lambda: datagrams.update({flow: flow.forbid_fragments().send([3000])})

        together(*map(sender, flows))
        for flow in flows:
            flow.expect(datagrams[flow])
        ksft_eq((counts["cm_opened"], ours.adapter.objects()["qp_rc"]), (1, 1))
        queries.append(sent["sa_tx_path_query"])
    # The core repeats a query whose answer is slow.
    ksft_eq(min(queries), 1)


def send_segmented(ours, peer):
    flow = first_flow(ours, peer)
    data = payload(12000)
    size = [(socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 1200))]
    flow.tx.sendmsg([data], size, 0, flow.destination)
    return flow, [data[at : at + 1200] for at in range(0, len(data), 1200)]


def send_forwarded(ours, peer):
    outsider = Outsider(ours)
    outsider.route_through(ours, 4)
    first_flow(ours, peer)
    flow = Flow(outsider, peer)
    return flow, flow.send([1400] * 4)


def send_raw(ours, peer):
    """The short frames among them must be refused or dropped."""
    flow = first_flow(ours, peer)
    tap, data = Tap(ours, ETH_P_IP), payload(1400)
    frame = header(peer.link_address(), ETH_P_IP) + udp_packet(flow, data)
    for length in 1, 19, 20, 23, 24, 25:
        with contextlib.suppress(OSError):
            tap.sock.send(frame[:length])
    tap.sock.send(frame)
    return flow, [data]


FRAMES = {"forwarded": send_forwarded, "raw": send_raw}
if features.UDP_SEGMENT_IN_SOFTWARE:
    FRAMES["segmented"] = send_segmented


@case(PAIR, FRAMES, layout=LAYOUT, brief=".")
def frame_keeps_its_destination_in_the_backlog(ours, peer, send):
    defer(ours.restart)
    path = ours.port.hold("path_reply")
    flow, datagrams = send(ours, peer)
    path.wait()
    path.end()
    flow.expect_in_any_order(datagrams)


def unload():
    run("rmmod", MODULE)


def load_again(ours, peer):
    run("modprobe", MODULE, PARAMETERS)
    check_both_ways(*fabric.attach({host.number: host.port for host in (ours, peer)}))


def flip_modes_meanwhile(host):
    def flip():
        with contextlib.suppress(OSError):
            flip_mode(host)
        time.sleep(0.002)

    flips = Background(flip)
    flips.wait_progress()
    return flips


@case(PAIR, layout=LAYOUT)
def mode_flips_meet_adapter_removal(peer, ours):
    check_both_ways(ours, peer)
    flips = flip_modes_meanwhile(ours)
    ours.adapter.replace()
    flips.stop()
    ksft_eq(ours.attribute("mode").exists(), False)
    check_both_ways(*fabric.attach({ours.number: ours.port}), peer)


@case(PAIR, layout=LAYOUT)
def mode_flips_and_new_peers_meet_unloading(ours, peer):
    """Work or an RCU callback that outlived the module would run code that has gone."""
    flow = Flow(ours, peer).warm(RC)
    tap, packet = Tap(ours, ETH_P_IP), udp_packet(flow, payload(64))
    numbers = iter(range(1 << 30))

    def churn():
        offer(flow, b"churn")
        with contextlib.suppress(OSError):
            tap.sock.send(header(phantom(next(numbers), 0x80), ETH_P_IP) + packet)
        time.sleep(0.005)

    sent = ours.port.tally()
    background = [Background(churn), flip_modes_meanwhile(ours)]
    sent.wait("sa_tx_path_query", 20)
    unload()
    for thread in background:
        thread.stop()
    ksft_eq(ours.attribute("mode").exists(), False)
    settle()
    load_again(ours, peer)


@case(layout=f"intree ours:ports=2;{PARAMETERS}", needs=ON_VHCA)
def adapter_removal_meets_unloading(peer, first):
    """If the IB core took the adapter from its CM first, ending a connection would hang a CPU."""
    fabric.spoil()
    (second,) = fabric.attach({9: Port(first.adapter, 2)})
    check_both_ways(second, peer)
    # Unloading waits 500 ms for the first port's leaves, while the second is still connected.
    wanted, member = groups.many(first, 40), first.open(socket.AF_INET, socket.SOCK_DGRAM)
    for group in wanted:
        join(first, member, group)
    groups.wait_joined(first, wanted)
    leaves, answered = first.port.drop("leave_query"), peer.port.tally()

    def unplug():
        wait_for("the first leave", leaves.strikes, longest_pause=0.01)
        ksft_eq(second.attribute("mode").exists(), True)
        first.adapter.remove()

    together(unload, unplug)
    answered.wait("cm_tx_drep")


def unload_with_holders(module):
    """Another file's cases may have left rdma_cm and its users."""
    holders = Path("/sys/module", module, "holders")
    while holder := next(holders.iterdir(), None):
        unload_with_holders(holder.name)
    run("rmmod", module)


@case(layout=LAYOUT, needs=not ON_MLX4)
def adapter_moves_to_another_namespace(*_hosts):
    """The IB core allows that only if it was loaded so. mlx4_ib itself does not survive it."""
    fabric.remove()
    unload_with_holders("ib_core")
    run("modprobe", "ib_core", "netns_mode=0")
    defer(unload_with_holders, "ib_core")
    defer(fabric.remove)
    fabric.require(LAYOUT)
    peer, ours = fabric.hosts()
    check_both_ways(ours, peer)

    run("ip", "netns", "add", "visited")
    run("rdma", "dev", "set", ours.adapter.name, "netns", "visited")
    ksft_eq(ours.attribute("mode").exists(), False)
    with NetNSEnter("visited"):
        ksft_eq([name[:2] for _, name in socket.if_nameindex()], ["lo", "ib"])
    run("ip", "netns", "delete", "visited")
    wait_for("the adapter to return", Adapter(ours.adapter.name).interfaces)
    opensm.sweep()
    check_both_ways(*fabric.attach({ours.number: ours.port}), peer)


if __name__ == "__main__":
    main()
