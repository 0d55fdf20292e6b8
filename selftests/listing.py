#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""debugfs's tables of peers and groups, and the names of their directories."""

import errno
import os
import time

from lib import debugfs, groups, links, netlink
from lib.cases import FROM_OURS, OURS_TO_OURS, TO_OURS, case, main
from lib.debugfs import ROOT, wait_group, wait_peer
from lib.ethtool import Statistics
from lib.fabric import MODULE, fabric, run
from lib.host import CONNECTED_MTU
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_in, ksft_ne
from lib.load import Pulse
from lib.packets import nobody_at, phantom, send_to
from lib.scenarios import first_flow
from lib.traffic import MULTICAST, RC, UD, Flow, join, new_group
from lib.vhca import UD_MTU
from lib.wait import wait_equal

MANY = 250


def lid_of(host):
    return f"{host.port.lid():#06x}"


@case(FROM_OURS)
def connected_peer_has_its_line(ours, peer):
    fabric.restart_links()
    start = time.monotonic()
    flows = [Flow(ours, peer).warm(RC), Flow(peer, ours).warm(RC)]
    before = debugfs.peer(ours, peer.link_address())
    time.sleep(2)
    for flow, count in zip(flows, (100, 50), strict=True):
        flow.check(RC, [64] * count)
    row = debugfs.peer(ours, peer.link_address())
    rises = {name: int(row.pop(name)) - int(before[name]) for name in ("tx_packets", "rx_packets")}
    # The stack may probe its neighbour.
    ksft_in(rises["tx_packets"], range(100, 105))
    ksft_eq(rises["rx_packets"], 50)
    ksft_in(int(row.pop("age")), range(2, int(time.monotonic() - start) + 2))
    (expected,) = debugfs.parse(
        f"lid={lid_of(peer)} transport=rc state=connected mtu={CONNECTED_MTU} lanes=1 accepted=1 "
        "reconnects=0 last_error=none ud_reason=none"
    )
    expected |= debugfs.identity(peer.link_address())
    ksft_eq(row, expected)


@case(TO_OURS)
def peer_that_only_sends_has_a_line(peer, ours):
    fabric.restart_links()
    first_flow(peer, ours).forbid_fragments().check(RC, [9000] * 3)
    wait_peer(
        ours, peer.link_address(), lid=lid_of(peer), state="receiving", accepted=1, rx_packets=3
    )


def use_datagram_mode(ours, _peer):
    defer(ours.write, "mode", "connected\n")
    ours.write("mode", "datagram\n")


UD_CAUSES = {
    "datagram-mode": (use_datagram_mode, "none"),
    "peer-has-no-rc": (lambda ours, peer: ours.pin_neighbour(peer, flags=0), "none"),
    "connecting": (lambda ours, peer: ours.port.hold("req"), "none"),
    "refused": (lambda ours, peer: peer.adapter.refuse("create_qp"), "peer-full"),
    "failed": (lambda ours, peer: ours.port.drop("req"), "no-answer"),
}


@case([OURS_TO_OURS], {name: name for name in UD_CAUSES}, brief="refused")
def peer_on_ud_says_why(ours, peer, reason):
    cause, error = UD_CAUSES[reason]
    defer(fabric.restart_links)
    flow = first_flow(ours, peer)
    cause(ours, peer)
    flow.check(UD, [1400])
    Pulse([flow], 0.2)
    wait_peer(
        ours,
        peer.link_address(),
        transport="ud",
        mtu=UD_MTU,
        lanes=0,
        ud_reason=reason,
        last_error=error,
    )


@case([OURS_TO_OURS])
def peer_that_was_only_asked_is_idle(ours, peer):
    fabric.restart_links()
    Flow(ours, peer, ports=(68, 67)).tx.sendto(b"dhcp", (peer.addresses[4], 67))
    wait_peer(ours, peer.link_address(), transport="ud", state="resolved", ud_reason="idle")


@case(
    (),
    {
        "qp": (lambda ours, peer: ours.port.wreck("rc_qp"), "queue-failed", "cm_failed"),
        "retries": (lambda ours, peer: ours.port.drop("rc"), "retries-exceeded", "rc_retry_errors"),
        "rnr": (lambda ours, peer: peer.port.fail("rnr"), "rnr-retries-exceeded", "rc_rnr_errors"),
    },
)
def reconnection_is_counted_with_its_cause(ours, other, intree, fault):
    """Only toward another driver is there a limit on RNR retries."""
    strike, error, counter = fault
    peer = intree if counter == "rc_rnr_errors" else other
    fabric.restart_links()
    # Our announcements are over by then, and the peer's, which would put it on probation.
    time.sleep(4)
    flow = Flow(ours, peer).warm(RC)
    counts, striking = Statistics(ours), strike(ours, peer)
    flow.send([64])
    wait_peer(ours, peer.link_address(), last_error=error)
    if striking:
        striking.end()
    flow.warm(RC)
    wait_peer(ours, peer.link_address(), transport="rc", last_error=error)
    ksft_eq(int(debugfs.peer(ours, peer.link_address())["reconnects"]), counts["cm_opened"])
    ksft_ge(min(counts["cm_opened"], counts[counter]), 1)


@case([OURS_TO_OURS])
def peer_with_no_path_says_why(ours, peer):
    defer(ours.restart)
    send_to(ours, peer, [phantom(0)])
    wait_peer(ours, phantom(0), transport="none", state="unreachable", last_error="sa-refused")
    ours.port.drop("path_query")
    send_to(ours, peer, [phantom(1)])
    wait_peer(ours, phantom(1), transport="none", state="resolving", last_error="sa-silent")


@case([OURS_TO_OURS])
def groups_have_their_lines(ours, peer):
    fabric.restart_links()
    heard, told = new_group(4), new_group(4)
    Flow(peer, ours, to=heard).warm()
    flow = Flow(ours, peer, to=told).warm()
    before = debugfs.group(ours, groups.mgid(told))
    flow.check(MULTICAST, [64] * 10)
    wait_group(
        ours, groups.mgid(heard), membership="full", state="joined", tx_packets=0, mtu=UD_MTU
    )
    wait_group(
        ours, groups.mgid(told), membership="send-only", tx_packets=int(before["tx_packets"]) + 10
    )
    ksft_eq(before["lid"], groups.lid(groups.mgid(told)))
    full = {row["gid"] for row in debugfs.rows(ours, "groups") if row["membership"] == "full"}
    ksft_eq(full, groups.joined_by(ours))

    refusal, refused = ours.port.fail("join_reply"), new_group(4)
    join(ours, flow.tx, refused)
    wait_group(ours, groups.mgid(refused), state="refused", last_error="sa-refused", lid="0x0000")
    refusal.end()
    wait_group(ours, groups.mgid(refused), state="joined", last_error="sa-refused", rejoins=0)


@case([OURS_TO_OURS], brief=False)
def tables_hold_many(ours, peer):
    """A reader that takes small bites gets each line once."""

    def read(table):
        with open(debugfs.directory(ours) / table, "rb", buffering=0) as file:
            return debugfs.parse(b"".join(iter(lambda: file.read(1000), b"")).decode())

    def listed_peers():
        return sorted(row["qpn"] for row in read("peers") if row["last_error"] == "no-listener")

    def listed_groups():
        return sorted(
            row["gid"] for row in read("groups") if row["gid"] in gids and row["state"] == "joined"
        )

    defer(fabric.restart_links)
    addresses = [nobody_at(peer, number) for number in range(MANY)]
    send_to(ours, peer, addresses)
    wait_equal("the peers", listed_peers, [debugfs.identity(one)["qpn"] for one in addresses])

    ours.sysctl("ipv4/igmp_max_memberships", str(MANY))
    member, wanted = Flow(ours, peer).tx, [new_group(4) for _ in range(MANY)]
    for group in wanted:
        join(ours, member, group)
    gids = sorted(map(groups.mgid, wanted))
    wait_equal("the groups", listed_groups, gids)


def directories(adapter):
    return sorted(path.name for path in ROOT.glob(f"{adapter}-*"))


def rename(link, name):
    netlink.change_link(link, netlink.attribute(netlink.IFLA_IFNAME, name.encode() + b"\0")).check()
    link.interface = name


def partition_of(name):
    """The broadcast group has its P_Key."""
    (row,) = (
        row
        for row in debugfs.parse((ROOT / name / "groups").read_text())
        if row["gid"].endswith(":ffff:ffff")
    )
    return int(row["gid"].split(":")[2], 16)


@case(layout="ours ours")
def directory_follows_the_names(_manager, _other):
    first, second = links.plug_in("vhca9", "ports=2")
    rename(first, "left")
    rename(second, "right")
    child = links.by_sysfs(first, links.RED)
    ksft_eq(directories("vhca9"), ["vhca9-1-left", "vhca9-1-left.8001", "vhca9-2-right"])
    child.move(links.new_namespace())
    rename(child, "red")
    run("rdma", "dev", "set", "vhca9", "name", "spare")
    ksft_eq(directories("vhca9"), [])
    ksft_eq(directories("spare"), ["spare-1-left", "spare-1-red", "spare-2-right"])
    first.write("delete_child", f"{links.RED:#x}")
    ksft_eq(directories("spare"), ["spare-1-left", "spare-2-right"])
    run("rdma", "dev", "set", "spare", "name", "a/b")
    ksft_eq(directories("a!b"), ["a!b-1-left", "a!b-2-right"])
    first.adapter.remove()
    ksft_eq(directories("a!b"), [])


@case(layout="ours ours")
def same_name_in_several_namespaces(_manager, ours):
    links.require_partitions()
    children, expected = [], {}
    for pkey in links.RED, links.BLUE, 0xFFFF:
        child = links.by_netlink(ours, pkey, namespace=links.new_namespace())
        rename(child, "twin")
        child.set_link(up=True)
        child.wait_carrier()
        suffix = f"@{(links.NAMESPACES / child.name).stat().st_ino}" if children else ""
        expected[f"{ours.adapter.name}-1-twin{suffix}"] = pkey
        children.append(child)
    found = {name: partition_of(name) for name in directories(ours.adapter.name) if "twin" in name}
    ksft_eq(found, expected)
    children[0].delete()
    twins = [name for name in directories(ours.adapter.name) if "twin" in name]
    ksft_eq(twins, sorted(expected)[1:])


@case(layout="ours ours")
def open_file_outlives_its_interface_and_holds_the_module(_manager, ours):
    child = links.by_netlink(ours, 0xFFFF)
    descriptor = os.open(debugfs.directory(child) / "groups", os.O_RDONLY)
    defer(os.close, descriptor)
    child.delete()
    try:
        found = os.read(descriptor, 100)
    except OSError as error:
        found = error.errno
    ksft_eq(found, errno.EIO)
    ksft_ne(run("rmmod", MODULE, fail=False).ret, 0)
    ksft_ge(len(debugfs.rows(ours, "groups")), 1)


if __name__ == "__main__":
    main()
