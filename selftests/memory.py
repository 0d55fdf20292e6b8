#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The cap on a port's outgoing packets, and what a dead peer may cost the others."""

import contextlib
import socket
import time

from lib import links, mad, netlink, vhca
from lib.cases import BRIEF, case, main
from lib.ethtool import Statistics, use_channels
from lib.fabric import fabric
from lib.kernel import free_bytes
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_pr
from lib.load import Pulse
from lib.packets import nobody_at
from lib.pressure import use_qdisc
from lib.traffic import RC, SO_SNDBUFFORCE, Background, Flow, Stream
from lib.wait import settle

CAP_MIB = 16 if BRIEF else 64
LAYOUT = f"ours ours ours;recv_queue_size=64 tx_memory_mib={CAP_MIB}" if BRIEF else "ours ours ours"
CAP = CAP_MIB << 20
# For what the rest of the kernel allocates meanwhile.
MARGIN = 8 << 20

LARGE = bytes(60000)
LONGEST_DELAY = 0.25
SUBNET = 9


def aim(sender, link_addresses):
    """Returns a destination for each link address. Whoever has that drops what arrives."""
    netlink.add_address(sender, f"10.{SUBNET}.255.254", 16).check()
    defer(netlink.delete_address, sender, f"10.{SUBNET}.255.254", 16)
    addresses = [f"10.{SUBNET}.{n >> 8}.{n & 0xFF}" for n in range(1, len(link_addresses) + 1)]
    for address, link_address in zip(addresses, link_addresses, strict=True):
        netlink.set_neighbour(sender, address, link_address).check()
    return [(address, 9) for address in addresses]


def connect_to_children(sender, host, count):
    children = [links.by_netlink(host, mad.DEFAULT_PKEY) for _ in range(count)]
    for child in children:
        child.set_link(up=True)
    for child in children:
        child.wait_carrier()
    destinations = aim(sender, [child.link_address() for child in children])
    counts = Statistics(sender)
    flows = [Flow(sender, host) for _ in destinations]
    for flow, destination in zip(flows, destinations, strict=True):
        flow.destination = destination
        flow.send([64])
    counts.wait("cm_opened", count)
    return flows


def is_accepted(sock, destination):
    try:
        sock.sendto(LARGE, destination)
    except BlockingIOError:
        return False
    return True


class Gauge:
    """The most memory that has been in use beyond what was when this object was made."""

    def __init__(self):
        self._free = free_bytes()
        self.peak = 0

    def read(self):
        self.peak = max(self.peak, self._free - free_bytes())


@contextlib.contextmanager
def live_traffic(sender, live):
    """Datagrams by RC and by broadcast, none of which may be lost or late."""
    defer(sender.restart)
    flows = [Flow(sender, live).warm(RC), Flow(sender, live, to="255.255.255.255").warm()]
    counts, pulse = Statistics(sender), Pulse(flows, 0.05)
    yield
    ksft_eq((counts["tx_timeouts"], counts["restarts"]), (0, 0))
    pulse.expect_no_loss()
    ksft_ge(LONGEST_DELAY, pulse.longest_delay())


@case(layout=LAYOUT)
def senders_to_stalled_connections_are_held_back(sender, live, dead):
    flows = connect_to_children(sender, dead, 4 if BRIEF else 24)
    with live_traffic(sender, live):
        counts, gauge = Statistics(sender), Gauge()
        dead.port.stall()
        for flow in flows:
            flow.tx.setblocking(False)
        # The adapter gives the connections up after 2 s.
        end = time.monotonic() + 1.2
        while time.monotonic() < end and gauge.peak < 4 * CAP:
            accepted = sum(is_accepted(flow.tx, flow.destination) for flow in flows)
            gauge.read()
            time.sleep(0.002)
        ksft_pr(f"{gauge.peak >> 20} MiB")
        ksft_ge(CAP, gauge.peak)
        ksft_eq((accepted, counts["tx_dropped"]), (0, 0))


@case(layout=LAYOUT, brief=False)
def thousand_dead_peers_stay_within_the_ports_cap(sender, live, dead):
    """They are spread over two interfaces, and their sockets are too large to hold anybody back."""

    def flood():
        for flow, destinations in targets:
            for destination in destinations:
                is_accepted(flow.tx, destination)
            gauge.read()

    child = links.by_netlink(sender, mad.DEFAULT_PKEY, namespace=links.new_namespace()).start(1, 1)
    targets = [
        (
            Flow(host, dead).forbid_fragments().allow_bursts(),
            aim(host, [nobody_at(dead, number) for number in range(500)]),
        )
        for host in (sender, child)
    ]
    stream, large = Stream(sender, live), Flow(sender, live).warm(RC)
    stream.check(RC)
    requests = sender.port.tally()
    dead.port.stall()
    for flow, destinations in targets:
        flow.tx.setblocking(False)
        for destination in destinations:
            flow.tx.sendto(b"", destination)
    requests.wait("cm_tx_req", 1000)
    with live_traffic(sender, live):
        counts, gauge = Statistics(sender), Gauge()
        flooding = Background(flood)
        for _ in range(3):
            flooding.wait_progress()
            stream.move_chunk()
            large.expect(large.send([60000] * 3))
        flooding.stop()
        ksft_pr(f"{gauge.peak >> 20} MiB")
        ksft_ge(CAP + MARGIN, gauge.peak)
        ksft_gt(counts["tx_drop_queue_full"], 0)


@case(layout="ours ours;tx_memory_mib=8")
def live_peers_at_the_cap_lose_nothing(sender, receiver):
    """The queue stops, so the packets wait in the qdisc, where their sockets pay for them."""
    flow = Flow(sender, receiver).warm(RC).allow_bursts()
    counts = Statistics(sender)
    # fq_codel would drop some. The debug kernel has only a FIFO.
    if not BRIEF:
        use_qdisc(sender, "pfifo limit 1000")
    vhca.lengthen_links(10000)
    flow.expect(flow.send([60000] * 400))
    ksft_eq(counts["tx_dropped"], 0)


@case(layout=LAYOUT)
def fallback_to_a_dead_peer_costs_the_others_nothing(sender, live, dead):
    """One more peer is alive and takes no connection, so its packets stand in for RC too."""

    def flood():
        for flow in flows:
            is_accepted(flow.tx, flow.destination)
        time.sleep(0.01)

    use_channels(sender, 2)
    sender.wait_carrier()
    sender.pin_neighbour(dead)
    flows = [Flow(sender, dead, lane=(number % 2, 2)) for number in range(16)]
    for flow in flows:
        flow.warm(RC).tx.setblocking(False)
    refuser = links.by_netlink(live, mad.DEFAULT_PKEY, namespace=links.new_namespace()).start(0, 9)
    with live_traffic(sender, live):
        live.adapter.refuse("create_qp")
        fallback = Pulse([Flow(sender, refuser).warm()], 0.05)
        vhca.lengthen_links(20000)
        counts = Statistics(sender)
        dead.port.stall()
        flooding = Background(flood)
        # The watchdog barks after 5 s, and the flood goes by UD after 2.
        time.sleep(5 if BRIEF else 14)
        flooding.stop()
        ksft_gt(counts["tx_fragments"], 1000)
    fallback.expect_no_loss()
    ksft_ge(LONGEST_DELAY, fallback.longest_delay())


@case(layout=LAYOUT)
def fallback_keeps_its_order_on_every_lane(sender, receiver, _other):
    """The bursts are far larger than the UD ring."""
    use_channels(sender, 2)
    sender.wait_carrier()
    defer(sender.restart)
    receiver.adapter.refuse("create_qp")
    flows = [Flow(sender, receiver, lane=(lane, 2)).warm().allow_bursts() for lane in (0, 1)]
    vhca.lengthen_links(20000)
    for flow, sent in [(flow, flow.send([9000, 64] * 40)) for flow in flows]:
        flow.expect(sent)


@case(layout=LAYOUT, brief=False)
def fallback_gets_its_share_of_a_full_ud_ring(sender, receiver, other):
    defer(sender.restart)
    receiver.adapter.refuse("create_qp")
    sender.pin_neighbour(other, flags=0)
    flow, bulk = Flow(sender, receiver).warm(), Flow(sender, other).warm()
    vhca.lengthen_links(20000)
    bulk.discard()
    bulk.tx.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 1 << 20)
    Background(lambda: bulk.send([64] * 64))
    settle()
    flow.expect(flow.send([9000] * 3))


@case(layout=LAYOUT, brief=False)
def packets_give_their_memory_back(sender, live, dead):
    """Each round leaves half of the cap in use at link-down."""
    for _ in range(3):
        # A peer that announces itself has silent connections closed.
        time.sleep(4)
        flows = [Flow(sender, peer).warm(RC).allow_bursts() for peer in (live, dead)]
        counts, stall = Statistics(sender), sender.port.hold("rc")
        for flow in flows:
            flow.send([60000] * 250)
        settle()
        ksft_eq(counts["tx_dropped"], 0)
        sender.set_link(up=False)
        stall.end()
        fabric.restart_links()


@case(layout=LAYOUT, brief=False)
def ring_that_memory_cannot_fill_is_refused(*hosts):
    """Any two would fit. Their buffers are not allocated until there is a connection."""
    first, second, third = hosts
    defer(fabric.restart_links)
    for host in hosts:
        defer(host.run, "ethtool -G ib0 rx 256")
    for host in first, second:
        host.run("ethtool -G ib0 rx 4096")
    address = third.link_address()
    result = third.run("ethtool -G ib0 rx 4096", fail=False)
    ksft_eq(("too little memory" in result.stderr, third.link_address()), (True, address))
    first.run("ethtool -G ib0 rx 256")
    third.run("ethtool -G ib0 rx 4096")


if __name__ == "__main__":
    main()
