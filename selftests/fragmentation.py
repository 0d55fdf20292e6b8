#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Packets that fit the interface's MTU but must go by UD, and do not fit there."""

from lib import site
from lib.cases import FROM_OURS, INTREE_TO_OURS, IP_VERSIONS, case, main
from lib.ethtool import rings
from lib.fabric import fabric
from lib.icmp import check_too_big
from lib.kselftest import defer
from lib.outsider import Outsider
from lib.traffic import (
    LARGEST_DATAGRAM,
    MULTICAST,
    PMTUDISC_DONT,
    UD,
    UDP_HEADERS,
    Flow,
    carried_by,
    new_group,
)
from lib.vhca import UD_MTU

DEFAULT_BUFFERS = 256


def large_sizes(version):
    """The largest comes first, so that nothing the stack has learnt can help it.

    The stack has split the largest already, so the driver fragments a fragment.
    """
    fits = UD_MTU - UDP_HEADERS[version]
    return [LARGEST_DATAGRAM, 65472, 30001, 9000, fits + 1, fits]


@case(FROM_OURS, IP_VERSIONS, anywhere=True)
def multicast_is_fragmented(sender, receiver, version):
    flow = Flow(sender, receiver, version, to=new_group(version))
    flow.warm().check(MULTICAST, large_sizes(version))


@case(FROM_OURS, anywhere=4 in site.VERSIONS)
def broadcast_is_fragmented(sender, receiver):
    Flow(sender, receiver, to="255.255.255.255").warm().check(MULTICAST, large_sizes(4))


@case(FROM_OURS)
def subnet_broadcast_is_fragmented(sender, receiver):
    Flow(sender, receiver, to="192.0.2.255").warm().check(MULTICAST, large_sizes(4))


def make_room_for_a_burst(host):
    """UD drops what finds no buffer, and all of a burst may come before the receiver's CPU runs."""
    if not site.CONFIGURED and host.ours and (buffers := rings(host)[0]) < DEFAULT_BUFFERS:
        defer(fabric.restart_links)
        defer(host.run, f"ethtool -G {host.interface} rx {buffers}")
        host.run(f"ethtool -G {host.interface} rx {DEFAULT_BUFFERS}")
        host.wait_carrier()


@case(FROM_OURS, IP_VERSIONS)
def fragments_of_a_burst_are_all_sent(sender, receiver, version):
    """Together they need more send slots than a default ring has."""
    make_room_for_a_burst(receiver)
    flow = Flow(sender, receiver, version, to=new_group(version)).warm()
    sizes = [60000] * 6
    with carried_by(MULTICAST, sender, receiver, sum(sizes) // UD_MTU, sum(sizes)):
        flow.expect(flow.send(sizes))


@case(FROM_OURS, IP_VERSIONS)
def fragmented_without_path_mtu_discovery(sender, receiver, version):
    flow = Flow(sender, receiver, version, to=new_group(version)).warm()
    flow.discover_mtu(PMTUDISC_DONT).check(MULTICAST, [LARGEST_DATAGRAM, 9000])


@case([INTREE_TO_OURS], IP_VERSIONS)
def fragments_are_received(sender, receiver, version):
    """The in-tree driver sends large multicast only if its stack has fragmented it."""
    defer(sender.run, f"ip link set ib0 mtu {sender.mtu()}")
    sender.run(f"ip link set ib0 mtu {UD_MTU}")
    flow = Flow(sender, receiver, version, to=new_group(version))
    flow.warm().check(MULTICAST, large_sizes(version))


@case(FROM_OURS, IP_VERSIONS)
def unicast_that_forbids_fragments_gets_too_big(sender, receiver, version):
    defer(fabric.restart_links)
    sender.pin_neighbour(receiver, version, flags=0)
    flow = Flow(sender, receiver, version).warm().forbid_fragments()
    fits = UD_MTU - UDP_HEADERS[version]
    check_too_big(flow, fits + 1, UD_MTU)
    flow.check(UD, [fits])


@case(FROM_OURS, IP_VERSIONS)
def multicast_that_forbids_fragments_is_refused(sender, receiver, version):
    flow = Flow(sender, receiver, version, to=new_group(version)).warm().forbid_fragments()
    if version == 6:
        check_too_big(flow, 9000, UD_MTU)
    else:
        # ICMP for IPv4 never answers multicast (RFC 1122, 3.2.2).
        flow.send([9000])
    # Had the large one been sent, it would come first.
    flow.check(MULTICAST, [1400])


@case(FROM_OURS, IP_VERSIONS)
def forwarded_packet_gets_too_big(router, receiver, version):
    """With default socket options: the source may fragment such a packet, but a router may not."""
    defer(fabric.restart_links)
    outsider = Outsider(router)
    outsider.route_through(router, version)
    router.pin_neighbour(receiver, version, flags=0)
    flow = Flow(outsider, receiver, version).warm()
    check_too_big(flow, 8000, UD_MTU)
    with carried_by(UD, router, receiver, 4, 8001):
        flow.expect(flow.send([8001]))


if __name__ == "__main__":
    main()
