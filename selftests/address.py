#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Setting an interface's address, and those of its adapter's virtual functions."""

import errno

from lib import groups, links, mad, netlink
from lib.alias import add_alias, overwrite_alias
from lib.cases import case, main
from lib.fabric import fabric
from lib.kselftest import defer, ksft_eq, ksft_gt, ksft_in, ksft_ne
from lib.links import RED, by_sysfs
from lib.traffic import check_both_ways, check_recovery
from lib.wait import settle, wait_equal

LAYOUT = "ours:vf=1 ours:guids=8,vfs=2 intree"
ALIAS = 0x0200000000004755


def with_guid(host, guid):
    return host.link_address()[:12] + guid


def use_guid(host, guid):
    host.set_link(up=False)
    netlink.set_link_address(host, with_guid(host, guid)).check()
    host.set_link(up=True)


def use_alias(host):
    defer(fabric.restart_links)
    defer(use_guid, host, host.port.gid()[8:])
    use_guid(host, ALIAS.to_bytes(8))


@case(layout=LAYOUT)
def alias_guid_carries_traffic(other, ours, intree):
    gid = add_alias(ours.port, ALIAS)
    use_alias(ours)
    fabric.restart_links()
    ksft_eq(ours.link_address()[4:], gid)
    for peer in other, intree:
        check_both_ways(ours, peer)
    wait_equal("the groups of the port's own GID", lambda: groups.joined_by(ours), set())


@case(layout=LAYOUT)
def carrier_follows_the_guid(other, ours, _intree):
    use_alias(ours)
    sent = ours.port.tally()
    settle()
    ksft_eq((ours.read("carrier"), sent["sa_tx_join_query"]), ("0", 0))
    gid = add_alias(ours.port, ALIAS)
    ours.wait_carrier()
    check_recovery(ours, other)
    overwrite_alias(ours.port, 0)
    ours.wait_carrier(present=False)
    ksft_eq(ours.link_address()[4:], gid)
    overwrite_alias(ours.port, ALIAS)
    ours.wait_carrier()
    # opensm keeps an alias that is in a group.
    use_guid(ours, ours.port.gid()[8:])
    ours.wait_carrier()


@case(layout=LAYOUT)
def children_take_their_parents_guid(other, ours, _intree):
    links.require_partitions()
    gid = add_alias(ours.port, ALIAS)
    peer, child = (by_sysfs(host, RED).start(1, host.number) for host in (other, ours))
    use_alias(ours)
    wait_equal("the child's GID", lambda: child.link_address()[4:], gid)
    ksft_eq(by_sysfs(ours, links.BLUE).link_address()[4:], gid)
    check_recovery(child, peer)


@case(layout=LAYOUT)
def child_may_have_a_guid_of_its_own(other, ours, _intree):
    links.require_partitions()
    gid = add_alias(ours.port, ALIAS)
    peer, child = by_sysfs(other, RED).start(1, 1), by_sysfs(ours, RED)
    netlink.set_link_address(child, with_guid(child, gid[8:])).check()
    check_both_ways(child.start(1, 2), peer)
    ksft_eq((child.link_address()[4:], ours.link_address()[4:]), (gid, ours.port.gid()))
    check_both_ways(ours, other)


@case(layout=LAYOUT)
def bad_address_is_refused(function, ours, _intree):
    address = ours.link_address()
    good = with_guid(ours, ALIAS.to_bytes(8))
    ksft_eq(netlink.set_link_address(ours, good).errno, errno.EBUSY)
    defer(fabric.restart_links)
    for host in function, ours:
        host.set_link(up=False)
    for what, bad in {
        "no GUID": with_guid(ours, bytes(8)),
        "flags": b"\0" + good[1:],
        "QP number": good[:1] + b"\x12\x34\x56" + good[4:],
        "subnet": good[:4] + b"\xfe\xc0" + good[6:],
        "broadcast": ours.link_address("broadcast"),
        "short": good[:6],
    }.items():
        ksft_eq(netlink.set_link_address(ours, bad).errno, errno.EINVAL, what)
    ksft_eq(ours.link_address(), address)
    answer = netlink.set_link_address(function, with_guid(function, ALIAS.to_bytes(8)))
    ksft_eq(answer.errno, errno.EOPNOTSUPP, "on a virtual function")


@case(layout=LAYOUT)
def virtual_functions_are_configured(function, ours, _intree):
    node, port = "02:00:00:00:00:00:00:0a", "02:00:00:00:00:00:00:0b"
    # The kernel takes one GUID from a request.
    ours.run(f"ip link set ib0 vf 1 state disable node_guid {node}")
    ours.run(f"ip link set ib0 vf 1 port_guid {port}")
    report = ours.run("ip -stats link show ib0").stdout
    ksft_in(f"NODE_GUID {node}, PORT_GUID {port}, link-state disable", report)
    first, second = ours.adapter.vfs()
    ksft_eq((first["link_state"], first["port_guid"]), ("auto", f"{0:#018x}"))
    ksft_eq(
        (second["link_state"], second["node_guid"], second["port_guid"]),
        ("disable", "0x020000000000000a", "0x020000000000000b"),
    )
    ksft_gt(int(second["stats_reads"]), 0)

    for host, number in (ours, 2), (function, 0):
        ksft_ne(host.run(f"ip link set ib0 vf {number} state enable", fail=False).ret, 0)


@case(layout="ours ours:guids=8")
def partition_has_one_guid_on_a_port(other, ours):
    gid = add_alias(ours.port, ALIAS)
    child = links.by_netlink(ours, mad.DEFAULT_PKEY)
    netlink.set_link_address(child, with_guid(child, gid[8:])).check()
    ksft_in("already in use", child.run(f"ip link set {child.interface} up", fail=False).stderr)
    check_both_ways(ours, other)


if __name__ == "__main__":
    main()
