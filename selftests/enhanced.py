#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""This driver beside the in-tree one in mlx5's enhanced mode, which has only UD.

The cases between two enhanced hosts show that the model carries that mode without our help.
"""

import array
import errno
import fcntl
import os
import re
import socket
import struct

from lib import links, tool
from lib.cases import IP_VERSIONS, Pair, case, main
from lib.checksums import checksum_errors, expect_good_checksums, send_bad
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.host import CONNECTED_MTU, FLAG_RC
from lib.kernel import errno_of_write
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_in, ksft_not_in
from lib.traffic import LARGEST_DATAGRAM, MULTICAST, UD, Flow, Stream, new_group
from lib.vhca import UD_MTU

LAYOUT = "ours enhanced enhanced"
TO_ENHANCED = Pair("to_enhanced", 0, 1)
WITH_OURS = [TO_ENHANCED, Pair("from_enhanced", 1, 0)]
WITHOUT_OURS = [Pair("between_enhanced", 1, 2)]
EVERY_WAY = WITHOUT_OURS + WITH_OURS

SIZES = [1, 64, 1400, UD_MTU - 48, 9000, 60000]
MODES = {mode: mode for mode in ("connected", "datagram")}


@case([TO_ENHANCED], layout=LAYOUT)
def only_ours_has_connected_mode_on_that_firmware(ours, enhanced):
    ksft_eq(ours.adapter.options(), enhanced.adapter.options())
    ksft_eq((ours.link_address()[0], ours.mtu()), (FLAG_RC, CONNECTED_MTU))
    ksft_eq((enhanced.link_address()[0], enhanced.mtu()), (0, UD_MTU))
    ksft_eq(errno_of_write(enhanced.attribute("mode"), b"connected\n"), errno.EINVAL)


@case(EVERY_WAY, IP_VERSIONS, layout=LAYOUT, brief="ipv4")
def udp_goes_by_ud(sender, receiver, version):
    expect_good_checksums(receiver)
    sent = sender.port.tally()
    Flow(sender, receiver, version).warm().check(UD, SIZES)
    ksft_eq(sent["cm_tx_req"], 0)


@case(WITHOUT_OURS, IP_VERSIONS, layout=LAYOUT)
def card_cuts_tcp_for_enhanced_mode(sender, receiver, version):
    expect_good_checksums(receiver)
    sent = sender.port.tally()
    Stream(sender, receiver, version).check(UD)
    ksft_gt(sent["lso_segments"], 2 * sent["lso_sends"])
    ksft_gt(sent["lso_sends"], 0)


@case(WITH_OURS, MODES, IP_VERSIONS, layout=LAYOUT, brief="connected.ipv4")
def tcp_goes_by_ud(sender, receiver, mode, version):
    ours = sender if sender.ours else receiver
    defer(ours.write, "mode", "connected\n")
    ours.write("mode", f"{mode}\n")
    for host in sender, receiver:
        expect_good_checksums(host)
    counts = Statistics(ours)
    Stream(sender, receiver, version).check(UD)
    ksft_eq(counts["tx_dropped"], 0)


@case(EVERY_WAY, IP_VERSIONS, layout=LAYOUT, brief="ipv6")
def multicast_arrives(sender, receiver, version):
    flow = Flow(sender, receiver, version, to=new_group(version))
    flow.warm().check(MULTICAST, [*SIZES, LARGEST_DATAGRAM])


@case(EVERY_WAY, layout=LAYOUT)
def bad_checksum_is_dropped(sender, receiver):
    flow = Flow(sender, receiver).warm()
    before = checksum_errors(receiver)
    send_bad(flow, receiver)
    flow.check(UD, [1400])
    ksft_eq(checksum_errors(receiver), before + 1)


@case(EVERY_WAY[:2], layout=LAYOUT, needs=os.cpu_count() > 1)
def enhanced_mode_spreads_flows_over_its_queues(sender, receiver):
    def received():
        counts = receiver.run("ethtool -S ib0").stdout
        return list(map(int, re.findall(r" rx\d+_packets: (\d+)", counts)))

    flow, flows = Flow(sender, receiver).warm(), 64
    before = received()
    for _ in range(flows):
        flow.tx = sender.open(socket.AF_INET, socket.SOCK_DGRAM)
        flow.expect(flow.send([100]))
    ksft_eq(len(before), os.cpu_count())
    for old, new in zip(before, received(), strict=True):
        ksft_ge(new - old, flows // len(before) // 4)


@case([TO_ENHANCED], layout=LAYOUT)
def children_meet_in_their_partition(ours, enhanced):
    links.require_partitions()
    one = links.by_sysfs(ours, links.RED).start(1, 1)
    # create_child fails in enhanced mode, for a parent outside the first namespace.
    other = links.by_netlink(enhanced, links.RED, mode=None).start(1, 2)
    for way in (one, other), (other, one):
        Flow(*way).warm().check(UD, SIZES)
        Flow(*way, 6, to=new_group(6)).warm().check(MULTICAST, [1400])
        Stream(*way).check(UD, chunks=1)
    ksft_eq(other.link_address()[0], 0)


@case(WITH_OURS, layout=LAYOUT)
def traffic_returns_after_either_link_was_down(one, other):
    defer(fabric.restart_links)
    one.restart()
    for way in (one, other), (other, one):
        Flow(*way).warm().check(UD, SIZES)


def turn_timestamps_on(host):
    siocshwtstamp, config = 0x89B0, array.array("i", [0, 1, 0])
    request = struct.pack("16sP16x", host.interface.encode(), config.buffer_info()[0])
    fcntl.ioctl(host.open(socket.AF_INET, socket.SOCK_DGRAM), siocshwtstamp, request)


def add_flow_rule(host):
    host.run(f"ethtool -N {host.interface} flow-type tcp4 dst-port 1 action 0")


OWN_SETTINGS = {
    "timestamps": (turn_timestamps_on, "hardware timestamps"),
    "flow_rule": (add_flow_rule, "ethtool -N"),
    "hash": (lambda host: host.run("ethtool -N ib0 rx-flow-hash udp6 sd"), "rx-flow-hash"),
}


@case((), OWN_SETTINGS, layout="enhanced enhanced", brief=False)
def reload_would_not_lose_a_setting_of_enhanced_mode(enhanced, _other, setting):
    make, words = setting
    fabric.spoil()
    ksft_not_in(words, tool.call(None, "reload", "--dry-run")[1])
    make(enhanced)
    ksft_in(words, tool.call(None, "reload", "--dry-run")[1])


if __name__ == "__main__":
    main()
