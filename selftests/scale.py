#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Many peers: the load on the subnet administrator, the CM and the worker."""

import time

from lib import debugfs, links, mad, pressure, rdma_cm
from lib.cases import BRIEF, OURS_TO_OURS, THOROUGH, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.ftrace import Trace
from lib.kernel import busy_seconds
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_pr
from lib.load import Pulse
from lib.packets import ARP_REPLY, ETH_P_ARP, Tap, arp_packet, header, nobody_at, phantom, send_to
from lib.scenarios import be_forgotten
from lib.traffic import RC, Flow
from lib.wait import settle, wait_for

LAYOUT = "ours ours ours;recv_queue_size=32"
MANY_HOSTS = f"{'ours ' * (24 if THOROUGH else 8)};recv_queue_size=32"

# The IB core's limit on a port's unanswered CM messages is 128.
REQS_IN_FLIGHT = 64
LANES = 8
OUTGOING = 4096
INCOMING = 20480
KEPT_FOR_NEW_PEERS = 4096


def datagram_only(peer, numbers):
    """Addresses without the RC flag, to which there is a path."""
    return (b"\0" + nobody_at(peer, number)[1:] for number in numbers)


@case([OURS_TO_OURS], layout=LAYOUT)
def neighbours_and_children_share_a_path_record(ours, peer):
    count = 50 if BRIEF else 1000
    child = links.by_netlink(ours, mad.DEFAULT_PKEY, namespace=links.new_namespace()).start(0, 9)
    sent = ours.port.tally()
    ours.pin_neighbour(peer)
    send_to(ours, peer, datagram_only(peer, range(count)))
    for sender in ours, child:
        Flow(sender, peer).warm(RC)
    sent.wait("ud_tx_packets", count)
    ksft_eq(sent["sa_tx_path_query"], 1)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def cost_of_a_new_peer_does_not_grow_with_the_others(ours, peer):
    def cost(first):
        before = busy_seconds()
        for address in datagram_only(peer, range(first, first + 50)):
            send_to(ours, peer, [address])
            time.sleep(0.1)
        return busy_seconds() - before

    ours.restart()
    defer(ours.restart)
    with_few, sent = cost(0), ours.port.tally()
    send_to(ours, peer, datagram_only(peer, range(1000, 5000)))
    sent.wait("ud_tx_packets", 4000)
    settle()
    with_many = cost(100)
    ksft_pr(f"{with_few:.2f} s of CPU, and {with_many:.2f} s beside 4,000 peers")
    ksft_ge(with_few + 0.04, with_many)


@case((), {"at_once": 0, "later": 3}, layout=LAYOUT, brief=False)
def thousand_dead_peers_hold_up_no_connection(near, live, dead, pause):
    be_forgotten(near)
    near.restart()
    program = rdma_cm.Connection(near, live)
    pressure.greet_dead_peers(near, dead)
    time.sleep(pause)
    seconds = pressure.time_first_connection(near, live)
    start = time.monotonic()
    program.connect()
    ksft_pr(f"{seconds:.3f} s, and {time.monotonic() - start:.3f} s for rdma_cm")
    ksft_ge(1, max(seconds, time.monotonic() - start))


@case(layout=LAYOUT)
def dead_peers_get_few_requests_at_a_time_and_delay_nobody(near, live, dead):
    fabric.restart_links()
    pulse, most = Pulse([pressure.warm_both_ways(near, live)], 0.02), 0
    pressure.greet_dead_peers(near, dead, 200 if BRIEF else 1000)
    for _ in range(30):
        time.sleep(0.1)
        most = max(most, near.adapter.objects()["qp_rc"])
    pulse.expect_no_loss()
    ksft_pr(f"{most} QPs, {pulse.longest_delay():.3f} s")
    # The QP of a withdrawn REQ takes a moment to be destroyed.
    ksft_ge(2 + 2 * REQS_IN_FLIGHT, most)
    ksft_ge(0.25, pulse.longest_delay())


@case(layout=LAYOUT, brief=False)
def far_peer_that_talks_to_us_is_not_taken_for_dead(near, far, dead):
    """Its answer takes longer than a first REQ is given while others wait."""
    fabric.restart_links()
    # An announcement would show that it is alive too.
    time.sleep(4)
    flows = [Flow(near, far), Flow(far, near)]
    # The path records are at hand, and there is no connection.
    for flow in *flows, Flow(near, dead):
        flow.sender.pin_neighbour(flow.receiver, flags=0)
        flow.warm().sender.pin_neighbour(flow.receiver)
    pressure.set_round_trip(0.3)
    pressure.greet_dead_peers(near, dead, 500)
    flows[0].send([64])
    send_to(near, dead, (nobody_at(dead, number) for number in range(500, 1000)))
    time.sleep(1.5)
    ksft_eq(debugfs.peer(near, far.link_address())["state"], "connecting")
    start = time.monotonic()
    flows[1].send([64])
    debugfs.wait_peer(near, far.link_address(), transport="rc")
    ksft_ge(1, time.monotonic() - start)


def connect_clients(peer, server, numbers, lanes):
    mad.connect_from(peer, server, [phantom(n)[4:] for n in numbers for _ in range(lanes)])


@case([OURS_TO_OURS], layout=LAYOUT)
def server_takes_clients_with_all_their_lanes(peer, server):
    clients = 2000 if THOROUGH else 10 if BRIEF else 50
    fabric.restart_links()
    defer(server.restart)
    counts = Statistics(server)
    connect_clients(peer, server, range(clients), LANES)
    # A connection without its RTU would be gone by then.
    time.sleep(35)
    accepted = [int(row["accepted"]) for row in debugfs.rows(server, "peers")]
    ksft_eq(accepted.count(LANES), clients)
    ksft_eq((counts["cm_refused"], counts["cm_evicted"]), (0, 0))
    Flow(peer, server).warm(RC).check(RC, [60000])
    if THOROUGH:
        check_cap(peer, server, clients)


def check_cap(peer, server, first):
    """At the cap, each new client takes the place of a silent connection."""
    counts, room = Statistics(server), INCOMING - server.adapter.objects()["qp_rc"]
    connect_clients(peer, server, range(first, first + room + 100), 1)
    ksft_ge(counts["cm_evicted"], 100 - 2)
    wait_for("no QP beyond the cap", lambda: server.adapter.objects()["qp_rc"] <= INCOMING + 2)
    ksft_eq(counts["cm_refused"], 0)
    connect_clients(peer, server, [first + room + 100], LANES)
    ksft_eq(counts["cm_refused"], LANES - 1, f"the last {KEPT_FOR_NEW_PEERS} are for first lanes")


if THOROUGH:

    @case([OURS_TO_OURS], layout=LAYOUT)
    def idle_connection_of_ours_gives_way_at_the_cap(ours, peer):
        """An ARP reply opens a connection that carries nothing, so its far end need not exist."""
        fabric.spoil()
        ours.pin_neighbour(peer)
        Flow(ours, peer).warm(RC)
        time.sleep(4)
        counts, requests = Statistics(ours), Trace("ib_cma/icm_send_req")
        responder, tap, lid = mad.Requester(peer), Tap(ours, 0), ours.port.lid()
        ours.port.drop("req")
        for address in (nobody_at(peer, number) for number in range(OUTGOING + 100)):
            reply = arp_packet(ARP_REPLY, ours.link_address(), ours, address, peer)
            tap.sock.send(header(address, ETH_P_ARP) + reply)
            wait_for("the REQ", requests.read)
            # Idle connections are closed four times a second, to make room for 64.
            time.sleep(0.005)
            responder.reply(lid, int(requests.take()[0].fields()["local_id"]), address)
        counts.wait("cm_opened", OUTGOING + 100)
        ksft_ge(OUTGOING, ours.adapter.objects()["qp_rc"])
        debugfs.wait_peer(ours, peer.link_address(), lanes=0)


@case(layout=MANY_HOSTS, brief=False)
def each_pair_of_hosts_needs_one_query(*hosts):
    at_start, pulse = pressure.queries_at_start(hosts)
    later = pressure.queries_after_restart(hosts)
    ksft_pr(f"{at_start:.2f} at start; {sum(later):.2f} later, at most {max(later):.2f} at a time")
    ksft_ge(1.2, max(at_start, sum(later)))
    ksft_ge(sum(later), 1, "each record is confirmed")
    ksft_ge(0.5, max(later))
    pulse.expect_no_loss()


if __name__ == "__main__":
    main()
