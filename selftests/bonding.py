#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""An active-backup bond of two ports. It asserts a bound on time, so run it with --icount."""

import time

from lib import netlink
from lib.cases import case, main
from lib.fabric import fabric
from lib.host import CONNECTED_MTU
from lib.kselftest import defer, ksft_eq, ksft_gt, ksft_in, ksft_pr
from lib.links import Link, is_ready, new_bond, second_port
from lib.load import Pulse
from lib.packets import ETH_P_ARP, Tap, announcement
from lib.traffic import RC, Flow
from lib.vhca import ON_VHCA
from lib.wait import wait_for

# The second port of each of the first two adapters is left in the first namespace.
LAYOUT = "ours:ports=2 ours:ports=2 intree;recv_queue_size=32"
LONGEST_OUTAGE = 2
INTERVAL = 0.05
ANNOUNCEMENTS_END = 4


def make_bond(members):
    bond = new_bond(members)
    netlink.set_mtu(bond, CONNECTED_MTU).check()
    return bond.start(0, 9)


def of_two_adapters(ours, other):
    return [second_port(host) for host in (ours, other)]


def of_one_adapter(_ours, other):
    fabric.spoil()
    other.set_link(up=False)
    other.run("ip address flush dev ib0")
    second = second_port(other)
    second.run(f"ip link set {second.interface} name second")
    second.interface = "second"
    second.move(other.name)
    return [Link(other.port, other.interface, other.name), second]


@case((), {"one_adapter": of_one_adapter, "two_adapters": of_two_adapters}, layout=LAYOUT)
def fails_over_and_back_in_time(ours, other, intree, ports):
    members = ports(ours, other)
    bond = make_bond(members)
    ksft_eq(bond.read("type"), ours.read("type"))
    ways = [way for peer in (ours, intree) for way in ((bond, peer), (peer, bond))]

    for _ in members:
        wait_for("both members to be ready", lambda: all(map(is_ready, members)))
        name = bond.read("bonding/active_slave")
        active, backup = sorted(members, key=lambda member: member.interface != name)
        bond.port = active.port
        flows = [Flow(*way, version).warm(RC) for way in ways for version in (4, 6)]
        pulse = Pulse(flows, INTERVAL)

        since = time.time()
        defer(active.port.set_cable, "up")
        active.port.set_cable("down")
        pulse.wait_flowing()
        time.sleep(LONGEST_OUTAGE)
        pulse.wait_flowing()
        pulse.stop()
        ksft_pr(f"outage: {pulse.outage(since):.2f} s")
        ksft_gt(LONGEST_OUTAGE, pulse.outage(since))
        ksft_eq(bond.read("bonding/active_slave"), backup.interface)
        ksft_eq(bond.link_address(), backup.link_address())

        bond.port = backup.port
        for way in ways:
            Flow(*way).warm(RC).check(RC, [60000])
        active.port.set_cable("up")


@case(layout=LAYOUT, needs=ON_VHCA)
def bond_takes_a_members_new_address(ours, other, _intree):
    member = second_port(ours)
    bond = make_bond([member])
    bond.write("bonding/downdelay", "1000")
    old = bond.link_address()
    refused = member.run(f"ethtool -G {member.interface} rx 64", fail=False)
    ksft_in("busy", refused.stderr)

    pulse = Pulse([Flow(*way).warm(RC) for way in ((bond, other), (other, bond))], INTERVAL)
    since = time.time()
    member.port.wreck("ud_recv_cq")
    wait_for("the bond's new address", lambda: bond.link_address() != old)
    pulse.wait_flowing()
    pulse.stop()
    ksft_gt(LONGEST_OUTAGE, pulse.outage(since))
    ksft_eq(bond.link_address(), member.link_address())


@case(layout=LAYOUT, needs=ON_VHCA)
def member_announces_its_bond(ours, other, _intree):
    member = second_port(ours)
    bond = make_bond([member])
    Flow(other, bond).warm(RC)
    # Or the bond might notice the restart, and announce itself.
    bond.write("bonding/miimon", "0")
    time.sleep(ANNOUNCEMENTS_END)
    tap = Tap(other, ETH_P_ARP)
    member.port.wreck("srq")
    tap.expect(announcement(bond))


if __name__ == "__main__":
    main()
