#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Child interfaces: making them, their partitions, and what they share with their parent."""

import errno
import threading
import time

from lib import groups, links, mad, netlink, opensm, rdma_cm, scenarios
from lib.cases import BRIEF, OURS_TO_INTREE, OURS_TO_OURS, THOROUGH, case, main
from lib.ethtool import Statistics
from lib.fabric import MODULE, OURS_ONLY, fabric, run
from lib.host import CONNECTED_MTU
from lib.kernel import errno_of_write, free_bytes
from lib.kselftest import (
    defer,
    deferring,
    ksft_eq,
    ksft_ge,
    ksft_gt,
    ksft_in,
    ksft_ne,
    ksft_pr,
    ksft_true,
)
from lib.links import BLUE, FIRST, RED, Link, by_netlink, by_sysfs, new_namespace
from lib.load import Flood, Pulse
from lib.traffic import (
    MULTICAST,
    RC,
    UD,
    Background,
    Flow,
    Stream,
    check_both_ways,
    check_recovery,
    new_group,
)
from lib.vhca import ON_VHCA, UD_MTU
from lib.wait import settle, wait_equal, wait_for

KINDS = {"netlink": by_netlink, "sysfs": by_sysfs}
MIB = 1 << 20
ROUNDS = 2 if BRIEF else 40 if THOROUGH else 4


def child_case(*axes, **options):
    """Only one driver can own the link kind. The second host is the one without opensm."""
    return case([OURS_TO_OURS], *axes, layout=OURS_ONLY, **options)


def pair(near, far, pkey=RED, make=by_netlink, mode="connected"):
    """A running child of each host."""
    links.require_partitions()
    children = [make(host, pkey, mode) for host in (near, far)]
    for child, host in zip(children, (near, far), strict=True):
        child.set_addresses(pkey & 0xFF, host.number)
        child.set_link(up=True)
    for child in children:
        child.wait_carrier()
    return children


def is_up(link):
    return bool(int(link.read("flags"), 16) & 1)


def wait_srq_full(host):
    """The driver reposts in batches, so a full queue may lack part of one. It starts with 256."""

    def full():
        objects = host.adapter.objects()
        level = min(objects["srq_capacity"], 256)
        return objects["srq"] == 1 and 2 * objects["srq_receives"] > level

    wait_for(f"the one SRQ of {host} to be full", full)


# Making and deleting


@child_case(brief=False)
def child_costs_at_most_3_mib(peer, ours):
    """It comes first, so that no earlier child gives back its memory meanwhile."""
    links.require_partitions()
    check_both_ways(ours, peer)
    wait_srq_full(ours)
    before = free_bytes()
    children = [by_netlink(ours, RED) for _ in range(16)]
    for number, child in enumerate(children, 1):
        child.start(1, number)
    each = (before - free_bytes()) / len(children) / MIB
    ksft_pr(f"a child that is up costs {each:.2f} MiB")
    ksft_ge(3, each)
    ksft_gt(each, 0.25, "its receive buffers alone are more than that")


@child_case(KINDS, brief=".")
def child_describes_itself(_peer, ours, make):
    objects = ours.adapter.objects()["qp_ud"]
    child = make(ours, RED, None)
    files = {name: child.read(name) for name in ("mode", "pkey", "parent", "umcast", "iflink")}
    expected = {"mode": "datagram", "pkey": "0x8001", "parent": "ib0", "umcast": "0"}
    ksft_eq(files, expected | {"iflink": ours.read("ifindex")})
    ksft_eq(child.link_address()[4:], ours.port.gid())
    ksft_ne(child.link_address()[1:4], ours.link_address()[1:4])
    ksft_eq(child.link_address("broadcast")[8:10], RED.to_bytes(2))
    for name in "create_child", "delete_child", "device":
        ksft_true(not child.attribute(name).exists(), name)
    child.delete()
    ksft_true(not child.exists())
    ours.adapter.wait_objects(qp_ud=objects)


@child_case()
def sysfs_takes_what_people_type(_peer, ours):
    """The name has the key as it was written. Each write has done its work when it returns."""
    for created, name, deleted in (
        ("0x8001\n", "ib0.8001", "0x8001\n"),
        ("0x1", "ib0.0001", "0x1"),
        ("1\n", "ib0.0001", "0x8001"),
        ("32778", "ib0.800a", "0XA\n"),
    ):
        child = Link(ours.port, name, ours.name)
        ours.write("create_child", created)
        ksft_eq(int(child.read("pkey"), 16), int(created, 0) | 0x8000)
        ours.write("delete_child", deleted)
        ksft_true(not child.exists(), name)


@child_case()
def sysfs_refuses_bad_keys(_peer, ours):
    by_sysfs(ours, RED)
    kept = by_netlink(ours, BLUE)
    garbage = [b"\n", b"red\n", b"0x8003 0x8004\n", b"0x8003x", b"-1", b"0x10000", b"\xff" * 4000]
    refusals = [
        *(("create_child", data, errno.EINVAL) for data in [*garbage, b"0", b"0x8000"]),
        *(("delete_child", data, errno.EINVAL) for data in garbage),
        *(("umcast", data, errno.EINVAL) for data in (b"\n", b"maybe\n")),
        *(("create_child", data, errno.ENOTUNIQ) for data in (b"0x8001", b"0xffff")),
        *(("delete_child", data, errno.ENODEV) for data in (b"0x8002", b"0x8003", b"0xffff")),
    ]
    objects = ours.adapter.objects()["qp_ud"]
    for name, data, expected in refusals:
        ksft_eq(errno_of_write(ours.attribute(name), data), expected, f"{data[:20]} in {name}")
    ksft_eq((ours.adapter.objects()["qp_ud"], kept.exists()), (objects, True))


@child_case()
def netlink_refuses_bad_requests(_peer, ours):
    child = by_netlink(ours, RED)
    loopback = netlink.number(netlink.IFLA_LINK, 1)
    objects = ours.adapter.objects()["qp_ud"]
    for what, answer, expected in (
        ("no parent", netlink.add_link(ours, "bad", netlink.ipoib(pkey=RED)), errno.EINVAL),
        ("foreign parent", netlink.add_link(ours, "bad", loopback + netlink.ipoib()), errno.ENODEV),
        ("child's child", netlink.add_child(child, "bad", pkey=BLUE), errno.EINVAL),
        ("key 0", netlink.add_child(ours, "bad", pkey=0), errno.EINVAL),
        ("key 0x8000", netlink.add_child(ours, "bad", pkey=0x8000), errno.EINVAL),
        ("mode", netlink.add_child(ours, "bad", pkey=BLUE, mode=2), errno.EINVAL),
        ("new key", netlink.change_link(child, netlink.ipoib(pkey=BLUE)), errno.EINVAL),
    ):
        ksft_eq(answer.errno, expected, what)
        ksft_ne(answer.message, "", f"extack for {what}")
    ksft_eq(child.read("pkey"), "0x8001")
    ours.adapter.wait_objects(qp_ud=objects)


@child_case(brief=False)
def bond_is_no_parent(_peer, ours):
    """It has the type of its members, which is all that the in-tree driver looks at."""
    member = by_netlink(ours, RED)
    ours.run("ip link add bond9 type bond mode active-backup")
    bond = Link(ours.port, "bond9", ours.name)
    defer(bond.delete)
    ours.run(f"ip link set {member.interface} master bond9")
    ksft_eq(bond.read("type"), ours.read("type"))
    ksft_eq(netlink.add_child(bond, "bad", pkey=BLUE).errno, errno.ENODEV)


@child_case()
def mtu_and_address_can_be_given_at_creation(_peer, ours):
    links.require_partitions()
    foreign = netlink.attribute(netlink.IFLA_ADDRESS, ours.link_address()[:12] + b"invented")
    for mode, asked, given in (
        ("datagram", 1500, 1500),
        ("connected", 9000, 9000),
        ("datagram", 9000, UD_MTU),
    ):
        attributes = foreign + netlink.number(netlink.IFLA_MTU, asked)
        child = by_netlink(ours, RED, mode, attributes=attributes).start(1, 1)
        ksft_eq((child.mtu(), child.link_address()[4:]), (given, ours.port.gid()))
        child.delete()


# Partitions


@child_case(KINDS)
def traffic_goes_by_rc_and_ud(near, far, make):
    one, other = pair(near, far, make=make)
    check_both_ways(one, other)
    Flow(one, other, 6).warm(RC).check(RC, [60000])
    Flow(one, other, 6, to=new_group(6)).warm().check(MULTICAST, [1400])
    Stream(one, other).check(RC, chunks=1)
    netlink.set_mode(one, netlink.MODES["datagram"]).check()
    ksft_eq((one.mtu(), near.read("mode")), (UD_MTU, "connected"))
    Flow(one, other).warm().check(UD, [1400, 9000])
    check_both_ways(near, far)


@child_case()
def nothing_crosses_partitions(near, far):
    """Both ports are in both partitions, and the children have one subnet."""
    links.require_partitions()
    red = by_netlink(near, RED).start(1, 1)
    blue = by_netlink(far, BLUE).start(1, 2)
    witness = by_netlink(far, RED, namespace=new_namespace()).start(1, 3)
    broadcast = Flow(red, blue, to="255.255.255.255")
    Flow(red, witness, to="255.255.255.255", ports=(0, broadcast.port)).warm()

    unicast = Flow(red, blue)
    seen = far.port.tally()
    red.pin_neighbour(blue, flags=0)
    unicast.send([1400])
    seen.wait("drop_pkey")
    red.pin_neighbour(blue)
    unicast.send([1400])
    seen.wait("cm_tx_rej")
    settle()
    ksft_eq(blue.read("statistics/rx_packets"), "0")


@child_case()
def children_on_one_key_reach_each_other(near, far):
    links.require_partitions()
    parents = [far] * (2 if BRIEF else 4) + [near]
    children = [
        by_netlink(parent, RED, namespace=new_namespace()).start(1, number)
        for number, parent in enumerate(parents, 1)
    ]
    first, *others = children
    group = new_group(4)
    flows = [Flow(first, other, to=group, ports=(0, 4755)).warm() for other in others]
    datagrams = flows[0].send([1400])
    for flow in flows:
        flow.expect(datagrams)
    for other in others:
        check_both_ways(first, other)

    # The port stays in the group for the others.
    others[0].delete()
    datagrams = flows[0].send([1400])
    for flow in flows[1:]:
        flow.expect(datagrams)
        ksft_eq(flow.receive(0.1), None, "a second copy")


@child_case(brief=False)
def child_may_have_its_parents_key(peer, ours):
    child = by_netlink(ours, mad.DEFAULT_PKEY & 0x7FFF, namespace=new_namespace()).start(0, 9)
    for other in ours, peer:
        check_both_ways(child, other)


@child_case()
def carrier_follows_membership(near, far):
    opensm.require_partitions(links.DEFAULT_PARTITION, links.BLUE_PARTITION)
    children = [by_netlink(host, RED) for host in (near, far)]
    for number, child in enumerate(children, 1):
        child.set_addresses(1, number)
        child.set_link(up=True)
    settle()
    ksft_eq([child.read("carrier") for child in children], ["0", "0"])

    for members in "ALL=full", f"{near.port.guid()}=full", f"ALL=limited,{near.port.guid()}=full":
        opensm.require_partitions(links.DEFAULT_PARTITION, f"{links.RED_PARTITION}: {members}")
        children[0].wait_carrier()
        children[1].wait_carrier(present="ALL" in members)
        if "ALL" in members:
            check_both_ways(*children)
    check_both_ways(near, far)


@child_case()
def key_may_move_to_another_index(near, far):
    reds, blues = pair(near, far, RED), pair(near, far, BLUE)
    for children in reds, blues:
        check_both_ways(*children)
    table = pkeys_of(far.port)
    defer(mad.set_pkeys, far.port, *table)
    sent = far.port.tally()
    mad.set_pkeys(far.port, *({RED: BLUE, BLUE: RED}.get(key, key) for key in table))
    sent.wait("sa_tx_join_query", 2)
    for children in reds, blues:
        check_recovery(*children)


@child_case(brief=False)
def key_is_found_where_the_cores_cache_does_not_have_it(near, far):
    """The CM goes by that cache, so there can be no connections."""
    children = pair(near, far, RED, mode="datagram")
    flows = [Flow(*way).warm() for way in (children, children[::-1])]
    table = pkeys_of(far.port)
    defer(mad.set_pkeys, far.port, *table)
    lost = far.port.drop("port_event")
    mad.set_pkeys(far.port, *({RED: BLUE, BLUE: RED}.get(key, key) for key in table))
    lost.wait()
    for flow in flows:
        flow.warm()


def pkeys_of(port):
    table = [int(port.read(f"pkeys/{index}"), 16) for index in range(8)]
    return table[: max(index for index, key in enumerate(table) if key) + 1]


@child_case(brief=False)
def chosen_mtu_outlives_the_subnet_manager(near, far):
    pairs = {1500: pair(near, far, RED, mode="datagram"), 9000: pair(near, far, BLUE)}
    for mtu, (_, child) in pairs.items():
        netlink.set_mtu(child, mtu).check()
    sent = far.port.tally()
    scenarios.restart_sm(near, far)
    sent.wait("sa_tx_join_query", 3)
    for mtu, (peer, child) in pairs.items():
        Flow(peer, child, to=new_group(4)).warm()
        child.wait_carrier()
        ksft_eq(child.mtu(), mtu)


@child_case(brief=False)
def umcast_leaves_a_programs_groups_alone(peer, ours):
    sibling = by_netlink(ours, mad.DEFAULT_PKEY, namespace=new_namespace()).start(0, 9)
    taken, shared = new_group(4), new_group(4)
    rdma_cm.join(ours, taken)
    wait_for("the program's join", lambda: groups.mgid(taken) in groups.joined_by(ours))
    Flow(peer, sibling, to=shared).warm()

    defer(ours.write, "umcast", "0\n")
    ours.write("umcast", "1")
    ksft_eq((ours.read("umcast"), sibling.read("umcast")), ("1", "0"))
    ignored = Flow(peer, ours, to=taken)
    Flow(peer, ours, to=shared).warm()
    sent = peer.port.tally()
    for _ in range(3):
        ignored.send([8])
        ksft_eq(ignored.receive(0.2), None)
    ksft_gt(sent["mcast_tx_packets"], 0)

    ours.write("umcast", "0")
    ours.restart()
    ignored.warm()


# The parent and namespaces


@child_case()
def parent_takes_its_children_down_and_up(near, far):
    pairs = [pair(near, far, RED), pair(near, far, BLUE, by_sysfs)]
    pairs[0][1].move(new_namespace())
    defer(pairs[0][1].start(1, 2).delete)
    defer(far.restart)
    for up in False, True:
        far.set_link(up)
        wait_equal("children up", lambda: [is_up(child) for _, child in pairs], [up, up])
    for peer, child in pairs:
        child.wait_carrier()
        check_recovery(peer, child)


@child_case(brief=False)
def child_runs_while_its_parent_is_down(near, far):
    defer(far.restart)
    far.set_link(up=False)
    check_both_ways(*pair(near, far))


@child_case(KINDS)
def child_outlives_its_namespace(near, far, make):
    peer, child = pair(near, far, make=make)
    child.move(new_namespace())
    # Sockets would keep the namespace alive.
    with deferring():
        check_recovery(peer, child.start(1, 2))
    ksft_in("link_netnsid", child.query(f"link show {child.interface}")[0])
    run("ip", "netns", "delete", child.name)
    child.find_in(FIRST)
    wait_for("the child to return to the first namespace", child.exists)
    check_recovery(peer, child.start(1, 2))


@child_case(needs=ON_VHCA)
def family_outlives_its_namespace(near, far):
    links.require_partitions()
    (parent,) = links.plug_in("vhca9")
    family = [parent, by_netlink(parent, RED), by_sysfs(parent, BLUE)]
    namespace = new_namespace()
    for number, link in enumerate(family):
        link.move(namespace)
        link.start(number, 9)
    run("ip", "netns", "delete", namespace)
    for link in family:
        link.find_in(FIRST)
        wait_for(f"{link} to return", link.exists)
    check_both_ways(by_netlink(far, RED).start(1, 2), family[1].start(1, 9))


@child_case({"1_queue": 1, "8_queues": 8}, brief=".", needs=ON_VHCA)
def children_go_with_their_adapter(near, _far, queues):
    links.require_partitions()
    peer = by_netlink(near, RED).start(1, 1)
    (parent,) = links.plug_in("vhca9")
    kinds = netlink.IFLA_NUM_TX_QUEUES, netlink.IFLA_NUM_RX_QUEUES
    attributes = b"".join(netlink.number(kind, queues) for kind in kinds)
    child = by_netlink(parent, RED, namespace=new_namespace(), attributes=attributes).start(1, 9)
    family = [parent, child, by_sysfs(parent, BLUE)]
    flood = Flood(child, [peer], pause=0.02)
    parent.adapter.remove()
    flood.stop()
    ksft_eq([link.exists() for link in family], [False] * 3)


# The shared receive queue


ENDS = {"down": lambda child: child.set_link(up=False), "deleted": Link.delete}


@child_case(ENDS, brief=".", needs=ON_VHCA)
def child_that_ends_returns_its_receives(near, far, end):
    """Each ends with receives that the driver has not seen, and together they use up the SRQ."""
    peer, sibling = pair(near, far)
    ways = (peer, sibling), (sibling, peer), (near, far)
    flows = [Flow(*way).warm(RC) for way in ways]
    counts = [Statistics(link) for link in (far, sibling)]
    wait_srq_full(far)
    share = min(far.adapter.objects()["srq_capacity"] // 3, 100)
    pulse = Pulse(flows, 0.2)

    sender = by_netlink(near, BLUE).start(2, 1)
    for number in range(2, 5):
        child = by_netlink(far, BLUE).start(2, number)
        inward, outward = Flow(sender, child).warm(RC), Flow(child, sender).warm(RC)
        wait_srq_full(far)
        received = far.port.tally()
        late = far.port.hold("rc_recv_wc")
        inward.allow_bursts().send([1400] * share)
        received.wait("rc_rx_packets", share)
        outward.send([9000] * 8)
        release = threading.Timer(0.1, late.end)
        release.start()
        end(child)
        release.join()
        child.delete()

    pulse.expect_no_loss()
    wait_srq_full(far)
    ksft_eq([count["restarts"] for count in counts], [0, 0])


@child_case({kind: kind for kind in ("srq", "rc_recv_cq")}, brief=".", needs=ON_VHCA)
def broken_queue_is_rebuilt_for_the_whole_port(near, far, kind):
    pairs = [(near, far), pair(near, far, RED), pair(near, far, BLUE)]
    for peer, link in pairs:
        Flow(peer, link).warm(RC)
    wait_srq_full(far)
    far.port.wreck(kind)
    for peer, link in pairs:
        Flow(peer, link).warm(RC)
    for peer, link in pairs:
        check_recovery(peer, link)
    wait_srq_full(far)


# Races


def churn(parent, make):
    """A step that makes a child, and deletes it while it joins its groups."""
    child = Link(parent.port, "churned" if make is by_netlink else "ib0.8002", parent.name)

    def step():
        if make is by_netlink:
            netlink.add_child(parent, child.interface, pkey=BLUE, mode=1).check()
        else:
            parent.write("create_child", hex(BLUE))
        child.set_link(up=True)
        time.sleep(0.01)
        if make is by_netlink:
            netlink.delete_link(child).check()
        else:
            parent.write("delete_child", hex(BLUE))

    return step


@child_case()
def key_changes_meet_children_and_link_flaps(near, far):
    children = pair(near, far)
    table = pkeys_of(far.port)
    defer(mad.set_pkeys, far.port, *table)
    # The parent takes the first key, and sysfs refuses a child with its parent's.
    red_first = sorted(table, key=lambda key: key != RED)

    def flap():
        far.restart(wait=False)
        time.sleep(0.05)

    racers = [Background(flap), *(Background(churn(far, make)) for make in KINDS.values())]
    for _ in range(ROUNDS):
        for keys in table[:1], [table[0], *reversed(table[1:])], red_first, table:
            mad.set_pkeys(far.port, *keys)
        for racer in racers:
            racer.wait_progress()
    for racer in racers:
        racer.stop()
    if not ON_VHCA:
        # The core's updates of its cache may have overtaken each other. Have it make one in peace.
        time.sleep(1)
        mad.set_pkeys(far.port, *table, 0x8123)
    for one, other in (near, far), children:
        other.wait_carrier()
        check_recovery(one, other)
    far.adapter.wait_objects(qp_ud=2)


REMOVALS = {"adapter": lambda host: host.adapter.remove(), "module": lambda _: run("rmmod", MODULE)}


@child_case(REMOVALS, brief=".")
def removal_meets_new_children(_peer, ours, remove):
    """vhca counts a violation for each object that is left when the fabric is removed."""
    links.require_partitions()
    parent = Link(ours.port, ours.interface, ours.name)
    family = [parent, by_netlink(ours, RED).start(1, 1), by_sysfs(ours, RED)]
    removing = threading.Event()

    def until_removed(step):
        def attempt():
            try:
                step()
            except OSError:
                if not removing.is_set():
                    raise
                time.sleep(0.01)

        return attempt

    racers = [Background(until_removed(churn(ours, make))) for make in KINDS.values()]
    for racer in racers:
        racer.wait_progress()
    fabric.spoil()
    removing.set()
    remove(ours)
    for racer in racers:
        racer.stop()
    ksft_eq([link.exists() for link in family], [False] * 3)
    ksft_eq([path.name for path in ours.attribute("").parent.glob("*/pkey")], [])


# Beside the in-tree driver


@case([OURS_TO_INTREE], brief=False)
def children_of_both_drivers_meet(ours, intree):
    one, other = pair(ours, intree, make=by_sysfs)
    # The in-tree driver may leak the queues of a child that is deleted with its connections.
    defer(fabric.restart_links)
    check_both_ways(one, other)
    ksft_eq(one.mtu(), CONNECTED_MTU)


if __name__ == "__main__":
    main()
