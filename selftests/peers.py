#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Requests that must be refused, and the caps on what peers can make the driver hold."""

import contextlib
import socket
import time

from lib import mad
from lib.cases import Pair, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_pr
from lib.load import Pulse
from lib.packets import nobody_at, phantom, send_to
from lib.scenarios import OTHER_PKEY
from lib.traffic import (
    MULTICAST,
    RC,
    UD,
    Flow,
    check_both_ways,
    join,
    new_group,
)
from lib.vhca import Port
from lib.wait import settle, wait_for

LAYOUT = "ours ours:ports=2 ours:srq=0;max_nonsrq_conn_qp=2 recv_queue_size=32"
PEER_AND_OURS = [Pair("ours", 0, 1)]

HALF_OPEN = 48
HALF_OPEN_SECONDS = 30
FROM_ONE_PEER = 16
ANSWERS_PER_SECOND = 1600
GROUPS = 4096
SEND_ONLY_GROUPS = 1024
PATH_QUERIES = 12
JOINS = 32
BACKLOG_BYTES = 9 << 20


def second(host):
    return Port(host.adapter, 2)


def add_partition(*hosts):
    for host in hosts:
        defer(mad.set_pkeys, host.port, mad.DEFAULT_PKEY)
        mad.set_pkeys(host.port, mad.DEFAULT_PKEY, OTHER_PKEY)


BAD_REQUESTS = {
    "other_port": lambda ours: {
        "receiver_lid": second(ours).lid(),
        "receiver_gid": second(ours).gid(),
    },
    "other_gid": lambda ours: {"receiver_gid": second(ours).gid()},
    "path_in_other_partition": lambda ours: {"path_pkey": OTHER_PKEY},
    "unreliable": lambda ours: {"transport": mad.TRANSPORT_UC},
    "qp_0": lambda ours: {"private_qp_number": 0},
    "qp_1": lambda ours: {"private_qp_number": 1},
    "multicast_qp": lambda ours: {"private_qp_number": 0xFFFFFF},
    "no_private_data": lambda ours: {"private_qp_number": 0, "receive_size": 0},
    "receives_only_a_header": lambda ours: {"receive_size": 4},
}


@case(PEER_AND_OURS, BAD_REQUESTS, layout=LAYOUT, brief=".")
def bad_request_is_refused(peer, ours, changes):
    add_partition(peer, ours)
    counts, answers = Statistics(ours), [ours.port.tally(), second(ours).tally()]

    def sent(kind):
        return sum(tally[f"cm_tx_{kind}"] for tally in answers)

    mad.Requester(peer).send(ours, **changes(ours))
    wait_for("an answer", lambda: sent("rej") or sent("rep"))
    ksft_eq((sent("rej"), sent("rep"), ours.adapter.objects()["qp_rc"]), (1, 0, 0))
    ksft_eq(counts["cm_refused"], 1)


ODD_REQUESTS = {
    "reserved_byte": {"private_qp_number": 0xFF004755},
    "huge_receive_size": {"receive_size": 0xFFFFFFFF},
    "asks_for_rdma_reads": {"rdma_reads": 16},
    # Some mlx5 firmware sends every MAD under one key.
    "sent_in_other_partition": {"pkey_index": 1},
}


@case(PEER_AND_OURS, ODD_REQUESTS, layout=LAYOUT)
def odd_request_is_accepted_with_no_rights(peer, ours, changes):
    defer(ours.restart)
    add_partition(peer, ours)
    answers = ours.port.tally()
    mad.Requester(peer).send(ours, **changes)
    answers.wait("cm_tx_rep")
    ours.adapter.wait_objects(qp_rc=1)
    ksft_eq(ours.adapter.objects()["qp_remote_access"], 0)


@case(PEER_AND_OURS, layout=LAYOUT)
def connections_grant_no_rights(peer, ours):
    check_both_ways(peer, ours)
    objects = ours.adapter.objects()
    ksft_eq((objects["qp_rc"], objects["qp_remote_access"]), (2, 0))


@case(PEER_AND_OURS, {"ud": MULTICAST, "rc": RC}, layout=LAYOUT, brief=".")
def message_shorter_than_a_header_is_dropped(peer, ours, transport):
    flow = Flow(peer, ours, to=None if transport == RC else "255.255.255.255").warm(transport)
    counts = Statistics(ours)
    runts = ours.port.fail("runt")
    flow.send([1400] * 8)
    runts.wait(8)
    runts.end()
    counts.wait("rx_error_length", runts.strikes())
    flow.check(transport, [1400] * 40)


@contextlib.contextmanager
def undisturbed_traffic(peer, ours):
    """What runs before a cap is reached must go on without loss, and on the same connections."""
    fabric.restart_links()
    flows = [Flow(peer, ours).warm(RC), Flow(ours, peer).warm(RC)]
    counts = [Statistics(peer), Statistics(ours)]
    pulse = Pulse(flows, 0.2)
    defer(ours.restart)
    yield
    pulse.wait_progress()
    pulse.expect_no_loss()
    ksft_eq([count["cm_opened"] for count in counts], [0, 0])


@case(PEER_AND_OURS, layout=LAYOUT, brief=False)
def half_open_connections_are_capped_and_expire(peer, ours):
    with undisturbed_traffic(peer, ours):
        counts = Statistics(ours)
        mad.request_from(peer, ours, [phantom(number)[4:] for number in range(HALF_OPEN + 16)])
        ksft_eq(counts["cm_refused"] + counts["cm_evicted"], 16)
        ours.adapter.wait_objects(qp_rc=2 + HALF_OPEN)
        start = time.monotonic()
        ours.adapter.wait_objects(qp_rc=2)
        ksft_ge(HALF_OPEN_SECONDS + 5, time.monotonic() - start)


@case(PEER_AND_OURS, layout=LAYOUT)
def connections_from_one_peer_are_capped(peer, ours):
    with undisturbed_traffic(peer, ours):
        mad.request_from(peer, ours, [phantom(0)[4:]] * 3 * FROM_ONE_PEER)
        settle()
        ksft_eq(ours.adapter.objects()["qp_rc"], 2 + FROM_ONE_PEER)


@case(PEER_AND_OURS, layout=LAYOUT, brief=False)
def flood_of_requests_is_answered_slowly(peer, ours):
    """They come from one GID, so each takes the place of an earlier one."""
    flood = 480
    with undisturbed_traffic(peer, ours):
        counts, requester = Statistics(ours), mad.Requester(peer)
        request = requester.usual(ours)._replace(sender_gid=phantom(0)[4:])
        dam = peer.port.hold("req")
        for _ in range(flood):
            requester.post(request)
        dam.wait(flood)
        start = time.monotonic()
        dam.end()
        wait_for(
            "an answer to each REQ",
            lambda: counts["cm_accepted"] + counts["cm_refused"] == flood,
            longest_pause=0.01,
        )
        seconds = time.monotonic() - start
        ksft_pr(f"accepted {counts['cm_accepted']} in {seconds:.2f} s")
        ksft_eq(counts["cm_refused"], 0)
        # The first of the driver's windows of 10 ms needs no wait.
        ksft_ge(ANSWERS_PER_SECOND * (seconds + 0.02), counts["cm_accepted"])


@case(layout=LAYOUT)
def adapter_without_srq_caps_its_connections(first, other, ours):
    """The peer that finds no room falls back to UD."""
    defer(fabric.restart_links)
    with undisturbed_traffic(first, ours):
        counts = Statistics(ours)
        mad.request_from(first, ours, [phantom(0)[4:]])
        other.pin_neighbour(ours)
        Flow(other, ours).check(UD, [1400, 20000])
        ksft_gt(counts["cm_refused"], 0)
        ksft_eq(ours.adapter.objects()["qp_rc"], 3)


def check_in_flight(fault, cap, repeat_after):
    """The core repeats each query that is in flight at that interval, and each counts."""
    fault.wait(cap)
    start, before = time.monotonic(), fault.strikes()
    time.sleep(2 * repeat_after)
    queries = fault.strikes() - before
    ksft_ge(cap * ((time.monotonic() - start) // repeat_after + 1), queries)


@case(PEER_AND_OURS, layout=LAYOUT)
def path_queries_are_capped(peer, ours):
    with undisturbed_traffic(peer, ours):
        silence = ours.port.drop("path_query")
        send_to(ours, peer, map(phantom, range(4 * PATH_QUERIES)))
        check_in_flight(silence, PATH_QUERIES, 0.1)


@case(PEER_AND_OURS, layout=LAYOUT, brief=False)
def joins_are_capped(peer, ours):
    ours.sysctl("ipv4/igmp_max_memberships", str(4 * JOINS))
    with undisturbed_traffic(peer, ours):
        silence = ours.port.drop("join_query")
        member = ours.open(socket.AF_INET, socket.SOCK_DGRAM)
        for _ in range(4 * JOINS):
            join(ours, member, new_group(4))
        check_in_flight(silence, JOINS, 0.3)
        member.close()
        silence.end()


@case(PEER_AND_OURS, layout=LAYOUT, brief=False)
def send_only_groups_are_capped(peer, ours):
    prefix = ours.link_address("broadcast")[:16]
    with undisturbed_traffic(peer, ours):
        counts = Statistics(ours)
        silence = ours.port.drop("join_query")
        numbers = range(0x1000, 0x1000 + SEND_ONLY_GROUPS + 16)
        send_to(ours, peer, (prefix + number.to_bytes(4, "big") for number in numbers))
        counts.wait("tx_drop_table_full", 16)
        ksft_ge(32, counts["tx_drop_table_full"], "the host has few groups of its own")
        silence.end()


@case(PEER_AND_OURS, layout=LAYOUT, brief=False)
def all_groups_are_capped(peer, ours):
    """The host has a few groups of its own, which the margin is for."""
    margin = 32
    ours.sysctl("ipv4/igmp_max_memberships", str(GROUPS))
    ours.sysctl("core/optmem_max", str(1 << 20))
    send_only = [ours.link_address("broadcast")[:16] + bytes([0, 0, 16, n]) for n in (0, 1)]
    with undisturbed_traffic(peer, ours):
        counts = Statistics(ours)
        ours.port.drop("join_query")
        members = [ours.open(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(2)]

        def drops_after_joining(member, groups, address):
            for _ in range(groups):
                join(ours, member, new_group(4))
            settle()
            send_to(ours, peer, [address])
            return counts["tx_drop_table_full"]

        ksft_eq(drops_after_joining(members[0], GROUPS - margin, send_only[0]), 0)
        ksft_gt(drops_after_joining(members[1], 2 * margin, send_only[1]), 0)
        for member in members:
            member.close()
        settle()
        counts = Statistics(ours)
        send_to(ours, peer, send_only[1:])
        ksft_eq(counts["tx_drop_table_full"], 0, "there is room again")
        ours.port.drop("join_query", 0)


@case(PEER_AND_OURS, layout=LAYOUT, brief=False)
def packets_that_wait_for_the_ud_queue_are_capped(peer, ours):
    """These stand in for a refused connection, so they do not stop the stack's queue."""
    size, address = 60000, nobody_at(peer, 0)
    with undisturbed_traffic(peer, ours):
        # An announcement or the first neighbour probe would stop that queue.
        time.sleep(8)
        counts = Statistics(ours)
        send_to(ours, peer, [address])
        counts.wait("tx_ud_fallback")
        sent, stall = ours.port.tally(), ours.port.hold("ud")
        send_to(ours, peer, [address] * (2 * BACKLOG_BYTES // size), size)
        # Those that came during another attempt to connect have waited for its end.
        counts.wait("tx_drop_queue_full")
        stall.end()
        settle()
        # A packet takes up to twice its size in memory, and a little more.
        ksft_ge(sent["ud_tx_bytes"], BACKLOG_BYTES // 3)
        ksft_ge(BACKLOG_BYTES, sent["ud_tx_bytes"])
        ksft_eq(counts["restarts"], 0)


if __name__ == "__main__":
    main()
