#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The interface as an operator and the subnet manager see it."""

import ipaddress
import re
import socket

from lib.cases import FROM_OURS, IP_VERSIONS, case, main
from lib.ethtool import Statistics
from lib.fabric import OURS_ONLY, fabric, run
from lib.groups import BROADCAST_GROUP, mgid
from lib.host import FAMILIES, FLAG_RC
from lib.kselftest import defer, ksft_eq, ksft_in, ksft_ne, ksft_true
from lib.traffic import MULTICAST, Flow, check_both_ways, join, new_group
from lib.vhca import Port
from lib.wait import settle, wait_equal, wait_for

LAYOUT = "ours ours:ports=2 intree"

FULL_MEMBER = 1
SEND_ONLY_FULL_MEMBER = 8


def join_state(host, group_gid):
    """What the subnet administrator has on record, or 0. Only the SM's key shows the members."""
    gid = str(ipaddress.IPv6Address(host.port.gid()))
    query = ["-C", "vhca0", "-t", "20000", "--smkey", "1", "--mgid", group_gid, "--gid", gid]
    found = re.search(r"JoinState\.+(0x\w+)", run("saquery", *query, "MCMR").stdout)
    return int(found[1], 16) if found else 0


def wait_join_state(host, group_gid, state):
    wait_equal(f"{host}'s join state in {group_gid}", lambda: join_state(host, group_gid), state)


@case(layout=LAYOUT)
def looks_like_the_in_tree_interface(ours, _other, intree):
    for name in "type", "addr_len", "broadcast", "pkey", "flags", "dev_port", "mode", "mtu":
        ksft_eq(ours.read(name), intree.read(name), name)
    address = ours.link_address()
    ksft_eq(address[0], FLAG_RC)
    ksft_eq(address[4:], ours.port.gid())
    information = ours.run("ethtool -i ib0").stdout
    ksft_in("driver: ib_ipoib\n", information)
    ksft_in("version: ipoib-rs", information)


@case(layout=LAYOUT)
def statistics_begin_as_in_tree(ours, _other, intree):
    def printed(host):
        return re.findall(r"^ +(\w+): \d+$", host.run("ethtool -S ib0").stdout, re.MULTILINE)

    ours_names, intree_names = printed(ours), printed(intree)
    ksft_in("tx_packets", intree_names)
    ksft_eq(ours_names[: len(intree_names)], intree_names)

    flow = Flow(ours, intree).warm()
    counts = Statistics(ours)
    flow.expect(flow.send([1400] * 16))
    counts.wait("tx_packets", 16)
    counts.wait("tx_bytes", 16 * 1400)


@case(layout=LAYOUT)
def parent_is_the_adapters(*hosts):
    for host in hosts:
        ksft_eq(host.attribute("device").readlink().name, f"ib_vhca.{host.number - 1}")


@case(FROM_OURS, IP_VERSIONS, layout=LAYOUT)
def group_is_joined_and_left(ours, peer, version):
    group = new_group(version)
    ksft_eq(join_state(ours, mgid(group)), 0)
    flow = Flow(peer, ours, version, to=group)
    wait_join_state(ours, mgid(group), FULL_MEMBER)
    flow.warm().check(MULTICAST, [1400])

    attachments = ours.adapter.objects()["mcast_attachments"]
    flow.rx.close()
    wait_join_state(ours, mgid(group), 0)
    wait_for("a detach", lambda: ours.adapter.objects()["mcast_attachments"] < attachments)


@case(FROM_OURS, IP_VERSIONS, layout=LAYOUT)
def sender_joins_send_only(ours, peer, version):
    group = new_group(version)
    Flow(ours, peer, version, to=group).warm().check(MULTICAST, [1400])
    ksft_eq(join_state(ours, mgid(group)), SEND_ONLY_FULL_MEMBER)

    # A sender that then listens too becomes a full member.
    Flow(peer, ours, version, to=group).warm().check(MULTICAST, [1400])
    ksft_true(join_state(ours, mgid(group)) & FULL_MEMBER)


@case(layout=LAYOUT)
def link_down_leaves_every_group(ours, _other, intree):
    group = new_group(4)
    join(ours, ours.open(FAMILIES[4], socket.SOCK_DGRAM), group)
    groups = BROADCAST_GROUP, mgid(group)
    for group_gid in groups:
        wait_join_state(ours, group_gid, FULL_MEMBER)
    ours.set_link(up=False)
    for group_gid in groups:
        wait_join_state(ours, group_gid, 0)
    fabric.restart_links()
    Flow(intree, ours, to=group).warm().check(MULTICAST, [1400])


@case(layout=LAYOUT)
def carrier_follows_the_cable(other, ours, intree):
    defer(ours.port.set_cable, "up")
    ours.port.set_cable("down")
    ours.wait_carrier(present=False)

    ours.set_link(up=False)
    ours.set_link(up=True)
    settle()
    ksft_eq(ours.read("carrier"), "0", "opened with the cable out")

    ours.port.set_cable("up")
    ours.wait_carrier()
    wait_join_state(ours, BROADCAST_GROUP, FULL_MEMBER)
    for peer in other, intree:
        check_both_ways(ours, peer)


@case(layout=LAYOUT)
def each_port_has_its_interface(other, first, intree):
    (interface,) = first.adapter.interfaces()
    ksft_true(re.fullmatch(r"ib\d+", interface.name), interface.name)
    ksft_eq((interface / "dev_port").read_text(), "1\n")

    (second,) = fabric.attach({9: Port(first.adapter, 2)})
    defer(fabric.forget, 9)
    defer(second.set_link, up=False)
    ksft_eq(second.link_address()[4:], second.port.gid())
    ksft_ne(second.link_address()[1:4], first.link_address()[1:4])
    for peer in first, other, intree:
        check_both_ways(second, peer)
    ksft_eq(first.adapter.objects()["srq"], 2, "one SRQ for each port")


@case(layout=LAYOUT)
def moves_between_namespaces(ours, *peers):
    check_both_ways(ours, peers[0])
    ours.run("ip link set ib0 netns 1 name visitor")
    (interface,) = ours.adapter.interfaces()
    ksft_eq((interface / "mode").read_text(), "connected\n")
    (ours,) = fabric.attach({ours.number: ours.port})
    fabric.restart_links()
    for peer in peers:
        check_both_ways(ours, peer)


def outlives_its_namespace(ours, peer, *_others):
    run("ip", "netns", "delete", ours.name)
    wait_for("the interface to return to the first namespace", ours.adapter.interfaces)
    (ours,) = fabric.attach({ours.number: ours.port})
    fabric.restart_links()
    check_both_ways(ours, peer)


@case(layout=LAYOUT)
def outlives_its_namespace_beside_in_tree(*hosts):
    outlives_its_namespace(*hosts)


@case(layout=OURS_ONLY)
def outlives_its_namespace_with_a_link_kind(*hosts):
    """The kernel deletes an interface with a link kind, unless the kind asks otherwise."""
    outlives_its_namespace(*hosts)


if __name__ == "__main__":
    main()
