#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The broadcast address, multicast LIDs, and what is left of groups at the subnet manager."""

import ipaddress
import socket
import time

from lib import debugfs, groups, links, netlink, opensm, scenarios
from lib.cases import OURS_TO_OURS, case, main
from lib.fabric import MIXED, MODULE, OURS_ONLY, fabric, run
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_pr
from lib.traffic import MULTICAST, RC, Background, Flow, check_both_ways, join, new_group
from lib.wait import settle, wait_equal, wait_for

SITE_LOCAL = "ff15:401b:ffff::ffff:ffff"


def as_link_address(gid):
    return bytes([0, 0xFF, 0xFF, 0xFF]) + ipaddress.IPv6Address(gid).packed


def broadcast_attribute(gid):
    return netlink.attribute(netlink.IFLA_BROADCAST, as_link_address(gid))


def use_site_local_scope(near):
    fabric.spoil()
    opensm.set_partitions(f"Default=0x7fff,ipoib,scope=5:\nmgid={SITE_LOCAL}\nALL=full")
    scenarios.restart_sm(near, near)


@case(layout=MIXED, brief=False)
def broadcast_address_gives_all_groups_their_scope(ours, running, intree):
    """One interface is given it while it is up."""
    use_site_local_scope(ours)
    for host in ours, intree:
        host.set_link(up=False)
    for host in ours, running, intree:
        netlink.change_link(host, broadcast_attribute(SITE_LOCAL)).check()
        host.set_link(up=True)
    for host in ours, running, intree:
        host.wait_carrier()
        ksft_eq(host.link_address("broadcast"), as_link_address(SITE_LOCAL))
    for peer in running, intree:
        check_both_ways(ours, peer)
        for way in (ours, peer), (peer, ours):
            Flow(*way, 6).warm(RC)
            for version in 4, 6:
                Flow(*way, version, to=new_group(version)).warm().check(MULTICAST, [1400])
    for host in ours, running:
        ksft_eq({row["gid"][:4] for row in debugfs.rows(host, "groups")}, {"ff15"})


@case([OURS_TO_OURS], layout=OURS_ONLY)
def child_is_made_with_a_broadcast_address(near, far):
    use_site_local_scope(near)
    children = [
        links.by_netlink(host, 0xFFFF, attributes=broadcast_attribute(SITE_LOCAL)).start(1, number)
        for number, host in enumerate((near, far), 1)
    ]
    ksft_eq(children[0].link_address("broadcast"), as_link_address(SITE_LOCAL))
    Flow(*children).warm(RC)


@case([OURS_TO_OURS], layout=OURS_ONLY)
def broadcast_address_that_is_no_groups_is_undone(ours, peer):
    usual = ours.link_address("broadcast")
    netlink.change_link(ours, broadcast_attribute("fe80::1")).check()
    wait_equal("the broadcast address", lambda: ours.link_address("broadcast"), usual)
    check_both_ways(ours, peer)


@case([OURS_TO_OURS], layout=OURS_ONLY)
def lid_that_another_group_has_now_is_not_sent_to(near, far):
    """After the broadcast join, the new subnet manager answers only the join of one other group."""
    fabric.spoil()
    stale = new_group(4)
    flow = Flow(near, far, to=stale).warm()
    lid = debugfs.group(near, groups.mgid(stale))["lid"]
    far.set_link(up=False)
    # Groups that it makes itself take the LIDs in order.
    extra = [f"mgid=ff12:401b::{number:x}" for number in range(0x100, int(lid, 16) - 0xBF01)]
    opensm.set_partitions("\n".join(["Default=0x7fff,ipoib:", *extra, "ALL=full"]))
    silence = near.port.drop("join_query")
    scenarios.restart_sm(near, far)
    silence.wait()
    near.port.drop("join_query", after=2)

    def heirs():
        rows = debugfs.rows(near, "groups")
        return [row for row in rows if (row["lid"], row["state"]) == (lid, "joined")]

    wait_for("another group to get the LID", heirs)
    debugfs.wait_group(near, groups.mgid(stale), state="joining")
    settle()
    sent = near.port.tally()
    flow.send([1400])
    settle()
    ksft_ge(1399, sent["mcast_tx_bytes"])


@case([OURS_TO_OURS], layout=OURS_ONLY, brief=False)
def neighbour_is_found_after_its_group_was_made_anew(near, far):
    """Other groups take the LIDs that the subnet manager frees when the neighbour leaves."""
    fabric.restart_links()
    time.sleep(4)
    flow = Flow(near, far, 6).warm()
    far.set_link(up=False)
    settle()
    wanted, member = groups.many(near, 8), near.open(socket.AF_INET, socket.SOCK_DGRAM)
    for group in wanted:
        join(near, member, group)
    groups.wait_joined(near, wanted)
    far.restart()
    # Its announcements are over by then.
    time.sleep(4)
    near.run("ip neighbour flush dev ib0")
    flow.expect(flow.send([1000]))


@case([OURS_TO_OURS], layout=OURS_ONLY, brief=False)
def groups_that_were_left_end_at_the_subnet_manager(_manager, ours):
    """They are left while their joins are in flight, so that a send-only join could come first."""

    def send():
        for group in wanted:
            sock.sendto(b"", (group, 9))

    defer(ours.restart)
    wanted = groups.many(ours, 10)
    sock, member = (ours.open(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(2))
    sock.bind((ours.addresses[4], 0))
    late = ours.port.hold("join_query")
    for group in wanted:
        join(ours, member, group)
    late.wait(len(wanted))
    sending = Background(send)
    member.close()
    settle()
    late.end()
    time.sleep(2)
    sending.stop()
    ours.set_link(up=False)
    gids = set(map(groups.mgid, wanted))
    wait_equal("the groups that remain", lambda: gids & groups.known_to_the_administrator(), set())


@case([OURS_TO_OURS], layout=OURS_ONLY, brief=False)
def adapter_is_removed_at_once_after_many_groups(_manager, ours):
    """The IB core would wait out each leave that unloading had left unanswered."""
    fabric.spoil()
    wanted, member = groups.many(ours, 1000), ours.new_socket(socket.AF_INET, socket.SOCK_DGRAM, 0)
    for group in wanted:
        join(ours, member, group)
    groups.wait_joined(ours, wanted)
    start = time.monotonic()
    run("rmmod", MODULE)
    unloaded = time.monotonic()
    opensm.stop()
    member.close()
    ours.adapter.remove()
    ksft_pr(f"unloading {unloaded - start:.1f} s, removal {time.monotonic() - unloaded:.1f} s")
    ksft_ge(3, time.monotonic() - unloaded)


if __name__ == "__main__":
    main()
