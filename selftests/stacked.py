#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Packets too large for UD that come through another device, or from the kernel itself."""

import copy
import ipaddress
import socket
import struct

from lib import links
from lib.cases import IP_VERSIONS, OURS_TO_OURS, case, main
from lib.fabric import OURS_ONLY, fabric
from lib.host import FAMILIES
from lib.icmp import check_too_big
from lib.kselftest import defer, ksft_eq
from lib.outsider import Outsider
from lib.traffic import PMTUDISC_PROBE, Flow, Stream, join, new_group, receive_within
from lib.vhca import UD_MTU

GROUPS = 300
IPV6_HOPOPTS = 54
ROUTER_ALERT = bytes([0, 0, 5, 2, 0, 0, 1, 0])


def with_addresses(host, interface, addresses):
    """The same host, as it is seen through another of its interfaces."""
    other = copy.copy(host)
    other.interface, other.addresses = interface, addresses
    return other


def tunnel_end(host, peer, outer):
    ends = f"local {host.addresses[outer]} remote {peer.addresses[outer]}"
    host.run(f"ip link add vx0 mtu 9000 up type vxlan id 1 dstport 4789 {ends}")
    defer(host.run, "ip link delete vx0")
    addresses = {4: f"203.0.113.{host.number}", 6: f"2001:db8:2::{host.number}"}
    host.run(f"ip address add {addresses[4]}/24 dev vx0")
    host.run(f"ip address add {addresses[6]}/64 dev vx0 nodad")
    return with_addresses(host, "vx0", addresses)


@case([OURS_TO_OURS], IP_VERSIONS, IP_VERSIONS, layout=OURS_ONLY, brief=False)
def forwarded_tcp_crosses_vxlan(router, peer, outer, inner):
    defer(fabric.restart_links)
    router.pin_neighbour(peer, outer, flags=0)
    near, far = tunnel_end(router, peer, outer), tunnel_end(peer, router, outer)
    outsider = Outsider(router)
    outsider.route_through(router, inner)
    peer.run(f"ip route add {outsider.addresses[inner]} via {near.addresses[inner]}")
    stream = Stream(outsider, far, inner)
    for _ in range(4):
        stream.move_chunk()


def check_large_packets(sender, receiver, version):
    """Each arrives, or its sender learns the MTU."""
    sender.pin_neighbour(receiver, version, flags=0)
    flow = Flow(sender, receiver, version).warm()
    flow.expect(flow.send([9000]))
    Stream(sender, receiver, version).move_chunk()
    check_too_big(flow.discover_mtu(PMTUDISC_PROBE), 9000, UD_MTU)


@case([OURS_TO_OURS], IP_VERSIONS, layout=OURS_ONLY)
def large_packets_cross_a_bond(_ours, peer, version):
    bond = links.new_bond(links.plug_in("vhca9"))
    bond.run(f"ip link set {bond.interface} mtu 65520")
    check_large_packets(bond.start(0, 9), peer, version)


@case([OURS_TO_OURS], IP_VERSIONS, layout=OURS_ONLY, brief=False)
def large_packets_cross_a_vrf(ours, peer, version):
    def new_socket(*arguments):
        sock = ours.new_socket(*arguments)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"red")
        return sock

    defer(fabric.restart_links)
    ours.run("ip link add red up type vrf table 10")
    defer(ours.run, "ip link delete red")
    ours.run("ip link set ib0 master red")
    ours.wait_carrier()
    inside = copy.copy(ours)
    inside.new_socket = new_socket
    check_large_packets(inside, peer, version)


def igmp_query(querier):
    """Returns the socket that gets the reports, and a general query with its destination."""
    sock = querier.open(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_IGMP)
    join(querier, sock, "224.0.0.22")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, querier.interface.encode())
    return sock, (struct.pack("!BBH8x", 0x11, 1, 0xEEFE), ("224.0.0.1", 0))


def mld_query(querier):
    sock = querier.open(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
    join(querier, sock, "ff02::16")
    sock.setsockopt(socket.IPPROTO_IPV6, IPV6_HOPOPTS, ROUTER_ALERT)
    return sock, (struct.pack("!B3xH18xBB2x", 130, 100, 2, 125), ("ff02::1", 0, 0, querier.index()))


@case([OURS_TO_OURS], IP_VERSIONS, layout=OURS_ONLY, brief=False)
def querier_hears_of_every_group(member, querier, version):
    member.sysctl("ipv4/igmp_max_memberships", str(GROUPS))
    member.sysctl("core/optmem_max", str(1 << 20))
    groups = {new_group(version) for _ in range(GROUPS)}
    holder = member.open(FAMILIES[version], socket.SOCK_DGRAM)
    for group in groups:
        join(member, holder, group)
    sock, query = {4: igmp_query, 6: mld_query}[version](querier)
    # The reports that the joins themselves cause must not count.
    while receive_within(sock, 3):
        pass
    sock.sendto(*query)
    reports = b"".join(iter(lambda: receive_within(sock, 2), None))
    ksft_eq(sum(ipaddress.ip_address(group).packed in reports for group in groups), GROUPS)


if __name__ == "__main__":
    main()
