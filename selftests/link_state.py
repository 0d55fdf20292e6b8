#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Each reason for having no carrier: its word, its one line in the log, and its cure."""

import socket
import time

from lib import ftrace, links, netlink, opensm
from lib.alias import add_alias
from lib.cases import case, main
from lib.fabric import OURS_ONLY
from lib.kernel import Log
from lib.kselftest import defer, ksft_eq, ksft_true
from lib.scenarios import restart_sm
from lib.vhca import ON_VHCA
from lib.wait import wait_equal

GREEN = 0x8003
ALIAS = 0x0002C90300004755
# 100 Gb/s, where the links have 40.
TOO_FAST = 16

NETLINK_RDMA = 20
LOCAL_SERVICE_GROUP = 1 << 2


class Watch:
    """A new child, which has a name of its own in the log."""

    def __init__(self, parent, pkey=0xFFFF):
        self.child = links.by_netlink(parent, pkey)
        self._log = Log()

    def told(self):
        lines = self._log.lines_with(f"{self.child.interface}: ")
        return [line.partition(": ")[2] for line in lines if "carrier" in line]

    def wait(self, reason):
        wait_equal("the reason", lambda: self.child.read("link_state_reason"), reason)
        ksft_eq(self.child.read("carrier"), "1" if reason == "none" else "0")
        return self

    def start(self, reason):
        self.child.set_link(up=True)
        return self.wait(reason)

    def check_steady(self, reason):
        """It stands through the driver's further attempts, and is not told again."""
        told = self.wait(reason).told()
        time.sleep(12)
        ksft_eq((self.child.read("link_state_reason"), self.told()), (reason, told))
        ksft_eq(told.count(f"no carrier: {reason}"), 1, told)


def set_green(rule):
    opensm.require_partitions(links.DEFAULT_PARTITION, *filter(None, [rule]))


@case(layout=OURS_ONLY)
def way_to_a_carrier_and_back(_manager, ours):
    ksft_eq(ours.read("link_state_reason"), "none")
    watch = Watch(ours)
    ksft_eq(watch.child.read("link_state_reason"), "interface down")
    delay = ours.port.hold("join_query")
    watch.start("joining")
    delay.end()
    watch.wait("none").child.set_link(up=False)
    ksft_eq(watch.child.read("link_state_reason"), "interface down")
    ksft_eq(watch.told(), ["no carrier: joining", "carrier is on", "no carrier: interface down"])


@case(layout=OURS_ONLY)
def cable_is_out(_manager, ours):
    watch = Watch(ours).start("none")
    defer(ours.wait_carrier)
    defer(ours.port.set_cable, "up")
    ours.port.set_cable("down")
    watch.check_steady("port down")
    ksft_eq(ours.read("link_state_reason"), "port down")
    ours.port.set_cable("up")
    watch.wait("none")


@case(layout=OURS_ONLY)
def no_subnet_manager_activates_the_port(manager, ours):
    watch = Watch(ours).start("none")
    opensm.stop()
    ours.port.set_cable("down")
    watch.wait("port down")
    ours.port.set_cable("up")
    # With no help from a reader of the file.
    wait_equal("the log", lambda: watch.told()[-1], "no carrier: no SM")
    watch.check_steady("no SM")
    opensm.start(manager.port)
    watch.wait("none")


@case((), {"ended": opensm.stop, "silent": opensm.pause}, layout=OURS_ONLY)
def subnet_manager_of_an_active_port_is_gone(manager, ours, end):
    """What has a carrier keeps it."""
    set_green("Green=0x3,ipoib")
    watch = Watch(ours, GREEN)
    end()
    watch.start("no SM").check_steady("no SM")
    ksft_eq(ours.read("link_state_reason"), "none")
    if end == opensm.pause:
        opensm.stop()
    opensm.start(manager.port)
    watch.wait("none")


@case(
    (),
    {
        "no_pkey": (None, "P_Key not on the port"),
        "no_group": ("Green=0x3", "no broadcast group"),
        "too_fast": (f"Green=0x3,ipoib,rate={TOO_FAST}", "rate or MTU mismatch"),
    },
    layout=OURS_ONLY,
    brief="too_fast",
)
def partition_is_wrong(manager, ours, fault):
    rule, reason = fault
    # opensm changes no group that exists.
    set_green(rule)
    restart_sm(manager, ours)
    watch = Watch(ours, GREEN)
    watch.start(reason).check_steady(reason)
    set_green("Green=0x3,ipoib")
    if "rate" in reason:
        restart_sm(manager, ours)
    watch.wait("none")


@case(layout=OURS_ONLY, brief=False, needs=ON_VHCA)
def absent_key_is_looked_for_once_a_minute(_manager, ours):
    """Each search costs the adapter a command for every entry of the port's table."""
    Watch(ours, GREEN + 1).start("P_Key not on the port")
    time.sleep(10)
    ftrace.add_probe("ipoib_pkey/search", "ib_core:ib_find_pkey")
    trace = ftrace.Trace("ipoib_pkey")
    time.sleep(140)
    ksft_eq(len(trace.read()), 2)


@case(layout=OURS_ONLY, brief=False)
def missing_group_is_found_beside_a_path_resolver(manager, ours):
    """The core first asks ibacm, here a silent one, and warns of a query that it cannot pass on."""
    set_green("Green=0x3")
    restart_sm(manager, ours)
    resolver = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA)
    defer(resolver.close)
    resolver.bind((0, LOCAL_SERVICE_GROUP))
    log = Log()
    Watch(ours, GREEN).start("no broadcast group")
    ksft_true(resolver.recv(4096, socket.MSG_DONTWAIT))
    ksft_eq(log.lines_with("WARNING"), [])


@case(layout=OURS_ONLY)
def join_is_refused_for_another_cause(_manager, ours):
    set_green("Green=0x3,ipoib")
    watch, refusal = Watch(ours, GREEN), ours.port.fail("join_reply")
    watch.start("join refused").check_steady("join refused")
    refusal.end()
    watch.wait("none")


@case(layout=OURS_ONLY, needs=ON_VHCA)
def address_has_a_guid_that_the_port_lacks(_manager, _ours):
    set_green("Green=0x3,ipoib")
    (parent,) = links.plug_in("vhca8", "intree=0 guids=2")
    watch = Watch(parent, GREEN)
    address = watch.child.link_address()[:12] + ALIAS.to_bytes(8)
    netlink.set_link_address(watch.child, address).check()
    watch.start("GID not on the port").check_steady("GID not on the port")
    add_alias(parent.port, ALIAS)
    # opensm keeps an alias that is in a group.
    defer(watch.child.set_link, False)
    watch.wait("none")


@case(layout=OURS_ONLY, needs=ON_VHCA)
def adapter_has_failed(_manager, _ours):
    (parent,) = links.plug_in("vhca9", "intree=0")
    watch = Watch(parent).start("none")
    parent.port.wreck("device")
    watch.check_steady("adapter failed")


if __name__ == "__main__":
    main()
