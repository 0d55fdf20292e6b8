#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""At a cap on a cache, the least recently used entry gives way to new work."""

import ipaddress
import socket
import time

from lib import debugfs, groups, mad, netlink
from lib.cases import OURS_TO_OURS, THOROUGH, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.kernel import raise_neighbour_limits
from lib.kselftest import defer, ksft_eq, ksft_ge
from lib.load import Pulse
from lib.packets import phantom, send_to
from lib.traffic import MULTICAST, RC, Flow, new_group
from lib.wait import settle, wait_equal

LAYOUT = "ours ours ours:srq=0;max_nonsrq_conn_qp=1 recv_queue_size=256"

SEND_ONLY_GROUPS = 1024
HALF_OPEN = 48
PEERS = 16384
LONGEST_DELAY = 1


def check_first_packet(flow):
    start = time.monotonic()
    flow.expect(flow.send([1000]))
    ksft_ge(LONGEST_DELAY, time.monotonic() - start)


@case(layout=LAYOUT, brief=False)
def sweep_of_ipv6_addresses_resolves_those_that_exist(sweeper, owner, other):
    addresses = [
        str(ipaddress.IPv6Address("2001:db8::1:0") + number)
        for number in range(10000 if THOROUGH else 2500)
    ]
    present = addresses[::50]
    fabric.spoil()
    raise_neighbour_limits()
    for address in present:
        netlink.add_address(owner, address, 64).check()
    wait_equal("unjoined groups", lambda: groups.wanted_by(owner) - groups.joined_by(owner), set())
    flow, sent = Flow(sweeper, owner, 6).allow_bursts(), []
    neighbour, group = Flow(sweeper, other, 6), Flow(sweeper, other, to=new_group(4))
    for number, address in enumerate(addresses):
        flow.tx.sendto(address.encode(), (address, flow.port))
        sent += [address.encode()] * (address in present)
        if number == len(addresses) - 100:
            check_first_packet(neighbour)
            check_first_packet(group)
        time.sleep(0.001)
    flow.expect_in_any_order(sent)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def send_only_group_gives_way(ours, peer):
    def send_only():
        return {row["gid"] for row in debugfs.rows(ours, "groups") if row["membership"] != "full"}

    fabric.spoil()
    busy, oldest = new_group(4), new_group(4)
    pulse = Pulse([Flow(ours, peer, to=busy).warm()], 0.05)
    Flow(ours, peer, to=oldest).warm()
    time.sleep(2)
    counts, sock = Statistics(ours), ours.open(socket.AF_INET, socket.SOCK_DGRAM)
    sock.bind((ours.addresses[4], 0))
    for _ in range(SEND_ONLY_GROUPS + 16):
        sock.sendto(b"", (new_group(4), 9))
        time.sleep(0.005)
    check_first_packet(flow := Flow(ours, peer, to=new_group(4)))
    flow.check(MULTICAST, [1400])
    pulse.expect_no_loss()
    kept = send_only()
    ksft_eq((len(kept), groups.mgid(oldest) in kept), (SEND_ONLY_GROUPS, False))
    ksft_eq(debugfs.group(ours, groups.mgid(busy))["rejoins"], "0")
    ksft_eq(counts["tx_drop_table_full"], 0)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def half_open_connection_gives_way(peer, ours):
    fabric.restart_links()
    defer(ours.restart)
    counts = Statistics(ours)
    mad.request_from(peer, ours, [phantom(number)[4:] for number in range(HALF_OPEN)])
    time.sleep(1)
    peer.pin_neighbour(ours)
    Flow(peer, ours).forbid_fragments().check(RC, [60000])
    ksft_eq((counts["cm_evicted"], counts["cm_refused"]), (1, 0))


@case(layout=LAYOUT)
def silent_connection_gives_way_and_a_busy_one_does_not(first, second, ours):
    fabric.restart_links()
    defer(fabric.restart_links)
    for peer in first, second:
        peer.pin_neighbour(ours)
    busy, counts = Pulse([Flow(first, ours).warm(RC)], 0.2), Statistics(ours)
    flow = Flow(second, ours)
    waiting = Pulse([flow], 0.2)
    time.sleep(7)
    ksft_eq(counts["cm_evicted"], 0)
    busy.expect_no_loss()
    start = time.monotonic()
    counts.wait("cm_evicted")
    settle()
    ksft_eq(counts["cm_accepted"], 1, "the request that caused the eviction")
    debugfs.wait_peer(second, ours.link_address(), transport="rc")
    ksft_ge(40, time.monotonic() - start, "the idle connection would have lasted for 60 s")
    waiting.expect_no_loss()
    ksft_eq(counts["cm_evicted"], 1)


if THOROUGH:

    @case([OURS_TO_OURS], layout=LAYOUT)
    def peer_gives_way(ours, peer):
        fabric.spoil()
        send_to(ours, peer, map(phantom, range(PEERS + 16)))
        ours.pin_neighbour(peer)
        flow = Flow(ours, peer)
        flow.expect(flow.send([1000]))
        ksft_eq(len(debugfs.rows(ours, "peers")), PEERS)


if __name__ == "__main__":
    main()
