#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The simulated fabric itself, judged by opensm, its tools and the in-tree driver.

The in-tree driver asks for no retries, so ours sends in the cases that need them.
"""

import copy
import errno
import re
import time
from pathlib import Path

from lib import opensm, vhca
from lib.alias import add_alias
from lib.cases import IP_VERSIONS, Pair, case, main
from lib.fabric import fabric, run
from lib.kernel import errno_of, errno_of_write
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_in
from lib.traffic import MULTICAST, RC, SIZES, UD, Flow, Stream, check_both_ways, new_group
from lib.wait import settle, wait_for

LAYOUT = "intree intree intree:dma=virtual,srq=0"
PAIRS = [Pair("srq", 0, 1), Pair("to_no_srq", 0, 2), Pair("from_no_srq", 2, 0)]
ONE_PAIR = PAIRS[:1]

OFFLOADING = f"intree:{vhca.OFFLOADS} intree:{vhca.OFFLOADS},vfs=2 intree"

RETRYING = "ours intree"
# That of our driver, in seconds.
ACK_TIMEOUT = 0.27
BURST = [1400] * 8
LATENCIES = {"at_once": 0, "with_latency": 20_000}

MODES = {mode: mode for mode in ("connected", "datagram")}

PATIENT = ["-C", "vhca0", "-t", "20000"]


def guid(host):
    return host.port.gid()[8:].hex()


@case(layout=LAYOUT)
def opensm_brings_the_subnet_up(*hosts):
    wait_for("SUBNET UP", lambda: "SUBNET UP" in Path("/run/fabric/opensm.log").read_text())
    ksft_eq(len({host.port.lid() for host in hosts} - {0}), len(hosts))
    ksft_in("SMINFO_MASTER", run("sminfo", *PATIENT).stdout)


@case(layout=LAYOUT)
def ibstat_shows_an_active_port(_sm, host, _other):
    report = run("ibstat", host.adapter.name).stdout
    for line in (
        "State: Active",
        "Physical state: LinkUp",
        "Link layer: InfiniBand",
        f"Base lid: {host.port.lid()}\n",
        f"Port GUID: 0x{guid(host)}",
    ):
        ksft_in(line, report)


@case(layout=LAYOUT)
def ibnetdiscover_finds_every_node(*hosts):
    report = run("ibnetdiscover", *PATIENT).stdout
    ksft_eq(len(re.findall(r"^Switch\s", report, re.MULTILINE)), 1)
    ksft_eq(len(re.findall(r"^Ca\s", report, re.MULTILINE)), len(hosts))
    for host in hosts:
        ksft_in(f"({guid(host).lstrip('0')})", report)


@case(layout=LAYOUT)
def saquery_gets_a_reply_of_several_segments(_sm, asker, _other):
    """A MAD holds 200 bytes of records, and a node's record takes 112."""
    received = asker.port.tally()
    report = run("saquery", "-C", asker.adapter.name, "-t", "20000", "NodeRecord").stdout
    ksft_eq(report.count("NodeRecord dump"), 4)
    for host in fabric.hosts():
        ksft_in(f"0x{guid(host)}", report)
    received.wait("mad_rx_packets", 3)


@case(PAIRS, IP_VERSIONS, layout=LAYOUT)
def carries_rc(sender, receiver, version):
    Flow(sender, receiver, version).warm().check(RC, SIZES)
    Stream(sender, receiver, version).check(RC, chunks=2)


@case(PAIRS, layout=LAYOUT)
def carries_ud(sender, receiver):
    defer(sender.run, "ip neighbour flush dev ib0 nud permanent")
    sender.pin_neighbour(receiver, flags=0)
    Flow(sender, receiver).warm().check(UD, [1, 1400, vhca.UD_MTU - 28])


@case((), IP_VERSIONS, layout=LAYOUT)
def multicast_reaches_only_members(sender, member, bystander, version):
    flow = Flow(sender, member, version, to=new_group(version)).warm()
    overheard = bystander.port.tally()
    flow.check(MULTICAST, [1900] * 16)
    settle()
    ksft_ge(1900 * 4, overheard["mcast_rx_bytes"])


@case(ONE_PAIR, layout=LAYOUT)
def latency_delays_a_packet(sender, receiver):
    """A slow machine only adds to the delay."""
    flow = Flow(sender, receiver, to="255.255.255.255").warm()
    vhca.lengthen_links(500_000)
    start = time.monotonic()
    flow.expect(flow.send([64]))
    ksft_ge(time.monotonic() - start, 0.5)


@case(ONE_PAIR, {"sender": 0, "receiver": 1}, layout=LAYOUT)
def rate_limits_a_port(sender, receiver, end):
    """A slow machine only adds to the time."""
    flow = Flow(sender, receiver).warm(RC).allow_bursts()
    (sender, receiver)[end].port.limit_rate(1)
    start = time.monotonic()
    flow.expect(flow.send([6250] * 10))
    ksft_ge(time.monotonic() - start, 0.5)


@case(ONE_PAIR, layout=LAYOUT)
def link_switch_cuts_the_cable(sender, receiver):
    flow = Flow(sender, receiver).warm()
    sent = sender.port.tally()
    defer(receiver.port.set_cable, "up")
    receiver.port.set_cable("down")
    flow.send([64])
    wait_for("the port to go down", lambda: receiver.port.read("state") == "1: DOWN")
    receiver.wait_carrier(present=False)
    sent.wait("retry_exceeded")
    ksft_eq(flow.receive(0.1), None)

    receiver.port.set_cable("up")
    receiver.wait_carrier()
    check_both_ways(sender, receiver)


@case(ONE_PAIR, layout=LAYOUT)
def dropped_request_is_repeated(sender, receiver):
    fabric.restart_links()
    sender.pin_neighbour(receiver)
    sent = sender.port.tally()
    arrived = int(receiver.port.read("cm_rx_msgs/req"))
    sender.port.drop("req", 1)
    Flow(sender, receiver).check(RC, [9000])
    ksft_eq(sent["dropped_req"], 1)
    ksft_eq(int(receiver.port.read("cm_rx_msgs/req")) - arrived, sent["cm_tx_req"] - 1)


@case(ONE_PAIR, layout=LAYOUT)
def held_request_waits_for_release(sender, receiver):
    fabric.restart_links()
    sender.pin_neighbour(receiver)
    flow = Flow(sender, receiver)
    sent = sender.port.tally()
    sender.port.hold("req")
    datagrams = flow.send([9000])
    sent.wait("cm_tx_req")
    settle()
    ksft_eq(receiver.adapter.objects()["qp_rc"], 0)
    sender.port.release()
    flow.expect(datagrams)


@case(ONE_PAIR, layout=LAYOUT)
def srq_qp_raises_last_wqe_reached(sender, receiver):
    Flow(sender, receiver).warm().check(RC, [64])
    events = receiver.port.tally()
    fabric.restart_links()
    events.wait("last_wqe_events")


@case(layout=LAYOUT)
def controls_refuse_bad_values(host, *_others):
    for path, data, expected in (
        (vhca.CONTROLS / "add", b"vhca0", errno.EEXIST),
        (vhca.CONTROLS / "add", b"mlx5_0", errno.EINVAL),
        (vhca.CONTROLS / "add", b"vhca7 ports=3", errno.EINVAL),
        (vhca.CONTROLS / "add", b"vhca7 colour=red", errno.EINVAL),
        (vhca.CONTROLS / "add", b"vhca7 dma=none", errno.EINVAL),
        (vhca.CONTROLS / "add", b"vhca7 vf=1 vfs=1", errno.EINVAL),
        (vhca.CONTROLS / "remove", b"vhca7", errno.ENODEV),
        (vhca.CONTROLS / "latency_us", b"-1", errno.EINVAL),
        (vhca.CONTROLS / "latency_us", b"1000001", errno.EINVAL),
        (host.port.controls / "link", b"sideways", errno.EINVAL),
        (host.port.controls / "rate_mbps", b"fast", errno.EINVAL),
        (host.port.controls / "drop", b"req many", errno.EINVAL),
        (host.port.controls / "hold", b"\xff", errno.EINVAL),
    ):
        ksft_eq(errno_of_write(path, data), expected, f"{data!r} to {path.name}")
    ksft_eq((vhca.CONTROLS / "vhca7").exists(), False)
    ksft_eq(int((vhca.CONTROLS / "latency_us").read_text()), 0)
    ksft_eq((host.port.controls / "link").read_text(), "up\n")


def use_datagram_mode(*hosts):
    for host in hosts:
        defer(host.write, "mode", "connected\n")
        host.write("mode", "datagram\n")


@case(ONE_PAIR, layout=OFFLOADING)
def offloads_satisfy_the_receivers_stack(sender, receiver):
    use_datagram_mode(sender, receiver)
    defer(receiver.run, "ethtool -K ib0 rx on")
    receiver.run("ethtool -K ib0 rx off")
    stream = Stream(sender, receiver)
    sent, received = sender.port.tally(), receiver.port.tally()
    stream.check(UD, chunks=1)
    Flow(sender, receiver).check(UD, [1, 64, vhca.UD_MTU - 28])
    counts = sent.read()
    ksft_gt(counts["lso_segments"], counts["lso_sends"])
    ksft_ge(counts["csum_inserted"], counts["lso_segments"] + 3)
    ksft_ge(received["csum_verified"], Stream.CHUNK // vhca.UD_MTU)


@case(layout=OFFLOADING)
def moderation_is_shown_and_traffic_goes_on(sender, receiver, _other):
    ksft_eq(receiver.adapter.moderation(), [])
    defer(receiver.run, "ethtool -C ib0 rx-frames 0 rx-usecs 0")
    receiver.run("ethtool -C ib0 rx-frames 16 rx-usecs 50")
    ksft_eq(receiver.adapter.moderation(), [(16, 50)])
    Flow(sender, receiver).warm(RC).check(RC, [64, 60000])


@case(layout=OFFLOADING)
def virtual_functions_keep_their_settings(without, host, _other):
    node, port = "02:00:00:00:00:00:00:0a", "02:00:00:00:00:00:00:0b"
    host.run(f"ip link set ib0 vf 1 state disable node_guid {node}")
    host.run(f"ip link set ib0 vf 1 port_guid {port}")
    report = host.run("ip -stats link show ib0").stdout
    ksft_in(f"NODE_GUID {node}, PORT_GUID {port}, link-state disable", report)
    first, second = host.adapter.vfs()
    ksft_eq((first["link_state"], second["link_state"]), ("auto", "disable"))
    ksft_eq(second["node_guid"], "0x020000000000000a")
    ksft_gt(int(second["stats_reads"]), 0)
    ksft_in("Invalid argument", host.run("ip link set ib0 vf 2 state auto", fail=False).stderr)
    ksft_in("not supported", without.run("ip link set ib0 vf 0 state auto", fail=False).stderr)


@case(layout=OFFLOADING)
def an_interface_can_take_an_alias_guid(peer, host, _other):
    def set_address(address):
        host.set_link(up=False)
        host.run(f"ip link set ib0 address {address.hex(':')}")
        fabric.restart_links()

    own = host.link_address()
    alias = own[:4] + add_alias(host.port, 0x0200000000004755)
    defer(set_address, own)
    set_address(alias)
    check_both_ways(peer, host)
    ksft_in(alias.hex(":"), peer.run("ip neighbour show dev ib0").stdout)


def add_child(parent, pkey, mode, home, address):
    """A child of `parent`'s interface, in the namespace of `home`."""
    child = copy.copy(home)
    child.port, child.interface, child.addresses = parent.port, "child", {4: address}
    parent.run(f"ip link add child netns {home} link ib0 type ipoib pkey {pkey} mode {mode}")
    defer(home.run, "ip link delete child")
    # The home's own interface may be in the same partition, and must not answer for the child.
    home.sysctl("ipv4/conf/ib0/arp_ignore", "1")
    home.run(f"ip address add {address}/24 dev child")
    return child


@case((), {"default_pkey": 0xFFFF, "other_pkey": 0x8001}, MODES, layout=OFFLOADING)
def children_of_one_port_reach_each_other(first, parent, second, pkey, mode):
    """Modes are set while all is quiet: the in-tree driver loses the RTNL if another wants it."""
    if pkey != 0xFFFF:
        opensm.set_partitions("Default=0x7fff,ipoib", f"Other={pkey & 0x7FFF:#x},ipoib")
        opensm.sweep()
    settle()
    one = add_child(parent, pkey, mode, first, "198.51.100.1")
    other = add_child(parent, pkey, "connected", second, "198.51.100.2")
    for child in one, other:
        child.set_link(up=True)
        child.wait_carrier()
    if mode == "connected":
        check_both_ways(one, other)
    else:
        Flow(one, other).warm().check(UD, [64, 1400])


@case(layout=OFFLOADING)
def adapter_with_more_ports_is_another_node(*_hosts):
    """opensm would write past the end of its record of the first."""
    adapter, guids = vhca.Adapter("vhca9"), set()
    for ports in 1, 2:
        adapter.add(f"intree=0 ports={ports}")
        guids |= {(adapter.sysfs / "node_guid").read_text(), vhca.Port(adapter).guid()}
        adapter.remove()
    ksft_eq(len(guids), 4)


@case(layout=OFFLOADING)
def options_read_back_as_they_are_written(*_hosts):
    adapter = vhca.Adapter("vhca7")
    adapter.add("csum=1 lso=1 cq_moderation=1 guids=8 vf=1")
    defer(adapter.remove)
    options = adapter.options()
    adapter.replace()
    ksft_eq((adapter.options(), len(adapter.interfaces())), (options, 1))
    adapter.replace(intree=0)
    ksft_eq(adapter.interfaces(), [])


@case(layout=OFFLOADING)
def open_file_outlives_its_adapter_and_keeps_the_module(*_hosts):
    users = Path("/sys/module/ib_vhca/refcnt")
    adapter = vhca.Adapter("vhca7")
    adapter.add("intree=0")
    before = int(users.read_text())
    with open(adapter.controls / "port1/counters", "rb", buffering=0) as counters:
        ksft_eq(int(users.read_text()), before + 1)
        adapter.remove()
        ksft_eq(errno_of(counters.read), errno.EIO)
    ksft_eq(int(users.read_text()), before)


def queue_burst(flow):
    """Stops the send queue and fills it, so that the guest's speed cannot spread the burst."""
    posted = flow.sender.port.tally()
    flow.sender.port.hold("rc")
    datagrams = flow.send(BURST)
    posted.wait("send_wrs", len(BURST))
    settle()
    return datagrams


def quiet_flow(sender, receiver):
    """A flow on a new connection, which ARP does not share."""
    fabric.restart_links()
    for one, other in (sender, receiver), (receiver, sender):
        one.pin_neighbour(other)
    return Flow(sender, receiver).warm(RC)


@case((), LATENCIES, layout=RETRYING)
def gap_draws_one_nak_and_needs_no_timeout(sender, receiver, latency):
    flow = quiet_flow(sender, receiver)
    vhca.lengthen_links(latency)
    sent, received = sender.port.tally(), receiver.port.tally()
    datagrams = queue_burst(flow)
    sender.port.drop("rc", 1, after=2)
    sender.port.release()
    flow.expect(datagrams)
    ksft_eq((sent["dropped_rc"], sent["ack_timeouts"]), (1, 0))
    ksft_eq(received["sequence_naks_sent"], 1)
    # All that follow the gap arrive while the NAK is on its way.
    ksft_ge(received["drop_psn"], len(BURST) - 3 if latency else 1)


@case(layout=RETRYING)
def lost_last_message_waits_for_the_timeout(sender, receiver):
    flow = quiet_flow(sender, receiver)
    sent = sender.port.tally()
    datagrams = queue_burst(flow)
    sender.port.drop("rc", 1, after=len(BURST) - 1)
    sender.port.release()
    flow.expect(datagrams)
    ksft_eq((sent["dropped_rc"], sent["ack_timeouts"]), (1, 1))


@case((), LATENCIES, layout=RETRYING)
def later_ack_covers_lost_ones(sender, receiver, latency):
    flow = quiet_flow(sender, receiver)
    vhca.lengthen_links(latency)
    sent, received = sender.port.tally(), receiver.port.tally()
    datagrams = queue_burst(flow)
    receiver.port.drop("ack", len(BURST) - 1)
    sender.port.release()
    flow.expect(datagrams)
    time.sleep(2 * ACK_TIMEOUT)
    ksft_eq(received["dropped_ack"], len(BURST) - 1)
    ksft_eq((sent["ack_timeouts"], received["drop_psn"]), (0, 0))


@case(layout=RETRYING)
def messages_behind_an_rnr_nak_are_discarded_unanswered(sender, receiver):
    flow = quiet_flow(sender, receiver)
    vhca.lengthen_links(20_000)
    sent, received = sender.port.tally(), receiver.port.tally()
    datagrams = queue_burst(flow)
    receiver.port.fail("rnr", 1)
    sender.port.release()
    flow.expect(datagrams)
    ksft_eq((sent["rnr_naks_received"], sent["ack_timeouts"]), (1, 0))
    ksft_ge(received["drop_psn"], len(BURST) - 1)
    ksft_eq(received["sequence_naks_sent"], 0)


@case(layout=RETRYING)
def whole_window_arrives_with_no_ack(receiver, sender):
    flow = quiet_flow(sender, receiver)
    sent = sender.port.tally()
    datagrams = queue_burst(flow)
    receiver.port.drop("ack")
    sender.port.release()
    flow.expect(datagrams)
    sent.wait("retry_exceeded")


@case(layout=RETRYING)
def sends_complete_together_after_a_round_trip(receiver, sender):
    """The in-tree driver asks for every completion. One at a time, they would miss the deadline."""
    flow = quiet_flow(sender, receiver)
    sent = sender.port.tally()
    # Multicast would add completions of its own.
    sender.port.hold("ud")
    vhca.lengthen_links(1_000_000)
    start = time.monotonic()
    datagrams = flow.send([64] * 64)
    sent.wait("send_completions")
    ksft_ge(time.monotonic() - start, 2)
    sent.wait("send_completions", len(datagrams))
    ksft_eq(sent["ack_timeouts"], 0)
    flow.expect(datagrams)


if __name__ == "__main__":
    main()
