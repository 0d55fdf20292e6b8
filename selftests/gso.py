#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""GSO packets that cross a connection whole, the peers that get segments, and GRO on UD."""

import copy
import os
import socket
import sys

from lib import features
from lib.cases import IP_VERSIONS, OURS_TO_OURS, case, main
from lib.checksums import checksum_errors, expect_good_checksums, send_bad
from lib.ethtool import Statistics
from lib.fabric import fabric, run
from lib.host import FAMILIES
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_in
from lib.outsider import Outsider
from lib.packets import ETH_P_ALL, ETH_P_IP, HEADER_BYTES, Tap
from lib.segments import (
    ACK,
    CWR,
    FIN,
    PSH,
    TCP,
    UDP,
    Packet,
    arrivals,
    interleaved,
    ones_sum,
    send_together,
)
from lib.traffic import RC, UD, UDP_SEGMENT, Flow, Stream, check_payload, payload
from lib.vhca import ON_VHCA
from lib.wait import settle, wait_for

MSS = 1000
ETHERNET_BYTES = 14
ERRORS = "rx_error_gso_header", "rx_error_gso_checksum"

# Each kind's options for `ip link add`, by the outer IP version where they differ.
TUNNELS = {
    "vxlan": "vxlan id 1 dstport 4789 noudpcsum udp6zerocsumtx udp6zerocsumrx",
    "vxlan_checksum": "vxlan id 1 dstport 4789 udpcsum",
    "geneve": "geneve id 1 udpcsum",
    "gre": {4: "gre", 6: "ip6gre encaplimit none"},
    "gre_checksum": {4: "gre key 1 csum", 6: "ip6gre key 1 csum encaplimit none"},
    "gretap": {4: "gretap", 6: "ip6gretap encaplimit none"},
}


def set_flag(host, name, state):
    """Until the case ends. It is called before there is a connection."""
    command = f"ethtool --set-priv-flags ib0 negotiate-{name}"
    defer(fabric.restart_links)
    defer(host.run, f"{command} {'on' if state == 'off' else 'off'}")
    host.run(f"{command} {state}")
    fabric.restart_links()


def send_segments(flow, count, size=MSS):
    """Returns the datagrams, of which the last is short."""
    data = payload(count * size - 1)
    option = socket.SOL_UDP, UDP_SEGMENT, size.to_bytes(2, sys.byteorder)
    flow.tx.sendmsg([data], [option], 0, flow.destination)
    return [data[at : at + size] for at in range(0, len(data), size)]


def check_whole(stream, sender, receiver):
    """Nearly all of a chunk must cross in GSO messages."""
    stream.move_chunk()
    sent, received, wire = Statistics(sender), Statistics(receiver), sender.port.tally()
    stream.move_chunk()
    ksft_gt(sent["tx_packets"], 4 * wire["rc_tx_packets"])
    ksft_gt(received["rx_gso_messages"], 0)
    ksft_eq(received["rx_gso_segmented"], 0)
    ksft_eq([sent["tx_gso_segmented"], *(received[name] for name in ERRORS)], [0, 0, 0])


@case([OURS_TO_OURS], IP_VERSIONS, {"summed": False, "negotiated": True})
def tcp_and_udp_cross_whole(sender, receiver, version, skips_checksums):
    ksft_in("negotiate-gso      : on", sender.run("ethtool --show-priv-flags ib0").stdout)
    for host in (sender, receiver) if skips_checksums else ():
        set_flag(host, "checksums", "on")
    expect_good_checksums(receiver)
    flow = Flow(sender, receiver, version).warm(RC)
    check_whole(Stream(sender, receiver, version, MSS), sender, receiver)
    counts = Statistics(receiver)
    flow.expect(send_segments(flow, 40))
    counts.wait("rx_gso_messages")


def add_tunnel(host, remote, outer, kind):
    options = kind if isinstance(kind, str) else kind[outer]
    local = "" if "geneve" in options else f"local {host.addresses[outer]}"
    if "gre" in options and host.number == 1:
        # These modules put devices of their own in every namespace.
        defer(run, "modprobe", "-r", "ip_gre", "ip6_gre")
    host.run(f"ip link add tunnel0 mtu 1400 up type {options} remote {remote} {local}")
    defer(host.run, "ip link delete tunnel0")
    end = copy.copy(host)
    end.interface = "tunnel0"
    end.addresses = {4: f"203.0.113.{host.number}", 6: f"2001:db8:2::{host.number}"}
    host.run(f"ip address add {end.addresses[4]}/24 dev tunnel0")
    host.run(f"ip address add {end.addresses[6]}/64 dev tunnel0 nodad")
    return end


@case([OURS_TO_OURS], TUNNELS, IP_VERSIONS, brief="vxlan.ipv4")
def tunnels_cross_whole(sender, receiver, kind, outer):
    for way in (sender, receiver), (receiver, sender):
        Flow(*way, outer).warm(RC)
    near = add_tunnel(sender, receiver.addresses[outer], outer, kind)
    far = add_tunnel(receiver, sender.addresses[outer], outer, kind)
    expect_good_checksums(receiver)
    for inner in 4, 6:
        check_whole(Stream(near, far, inner), sender, receiver)
        flow = Flow(near, far, inner).warm()
        flow.expect(send_segments(flow, 10))


@case([OURS_TO_OURS], IP_VERSIONS)
def tunnel_that_ends_in_a_program_gets_datagrams(sender, receiver, outer):
    Flow(sender, receiver, outer).warm(RC)
    near = add_tunnel(sender, receiver.addresses[outer], outer, TUNNELS["vxlan_checksum"])
    near.run("ip link set tunnel0 arp off")
    program = receiver.open(FAMILIES[outer], socket.SOCK_DGRAM)
    program.bind(("", 4789))
    data, counts = payload(20 * MSS), Statistics(receiver)
    Packet((near.addresses[4], "203.0.113.9"), TCP, data).send_as_gso(near, bytes(6), MSS)
    for number in range(20):
        segment = data[number * MSS :][:MSS]
        while (datagram := program.recv(1 << 17))[20:22] != ETH_P_IP.to_bytes(2):
            pass
        check_payload(datagram[8 + ETHERNET_BYTES + 40 :], segment)
    counts.wait("rx_gso_segmented")


class Line:
    """A source, two routers on the fabric, and a sink behind a veth that has no offloads.

    A second such veth joins the routers, to show what the stack itself makes of a packet.
    """

    def __init__(self, near, far, version):
        self.near, self.far, self.version = near, far, version
        self.source, self.sink = Outsider(near), Outsider(far, "sink", 3)
        near.run(f"ip link add plain mtu 9000 up type veth peer plain mtu 9000 netns {far.name}")
        defer(near.run, "ip link delete plain")
        far.run("ip link set plain up")
        for host, interface in (near, "plain"), (far, "eth0"):
            host.run(f"ethtool -K {interface} tx off")
        self.source.route_through(near, 4, 6)
        self.sink.route_through(far, 4, 6)
        self.hops = {"ib0": far.addresses[version], "plain": "fe80::2"}
        far.run("ip address add fe80::2/64 dev plain nodad")
        near.run("ip address add fe80::1/64 dev plain nodad")
        far.run(f"ip route add {self.source.addresses[version]} via {near.addresses[version]}")
        defer(far.run, f"ip route delete {self.source.addresses[version]}")
        defer(near.run, f"ip route delete {self.sink.addresses[version]}", fail=False)
        self.gateway = bytes.fromhex(near.query("link show eth0")[0]["address"].replace(":", ""))
        self.route_by("ib0")
        Flow(near, far, version).warm(RC)
        Flow(self.source, self.sink, version).warm()

    def route_by(self, interface):
        family = "inet6" if ":" in self.hops[interface] else "inet"
        hop = f"via {family} {self.hops[interface]} dev {interface}"
        hop += f" src {self.near.addresses[self.version]}"
        self.near.run(f"ip route replace {self.sink.addresses[self.version]} {hop}")

    def carry(self, packet, data):
        """Returns the segments as they reach the sink."""
        tap = Tap(self.sink, ETH_P_ALL)
        packet.send_as_gso(self.source, self.gateway, MSS)
        return arrivals(tap, data[-16:], ETHERNET_BYTES)


def with_relative_ids(packets):
    """A tunnel draws the first of its IPv4 identifiers at random."""
    if packets[0][0] >> 4 == 6:
        return packets
    ksft_eq({ones_sum(packet[:20]) for packet in packets}, {0xFFFF})
    ids = [(int.from_bytes(it[4:6]) - int.from_bytes(packets[0][4:6])) % 65536 for it in packets]
    return [(it[:4], id, it[6:10], it[12:]) for it, id in zip(packets, ids, strict=True)]


@case([OURS_TO_OURS], {"plain": None} | TUNNELS, IP_VERSIONS, brief="plain.ipv4")
def forwarded_segments_equal_those_of_a_veth_without_offloads(near, far, kind, outer):
    line = Line(near, far, outer)
    targets = {outer: line.sink.addresses[outer]}
    if kind:
        add_tunnel(near, line.sink.addresses[outer], outer, kind)
        near.run("ip link set tunnel0 arp off")
        # With a socket for that tunnel, the far router forwards the packet whole.
        if kind != TUNNELS["vxlan"]:
            add_tunnel(far, near.addresses[outer], outer, kind)
        targets = {4: "203.0.113.9", 6: "2001:db8:2::9"}
    protocols = [(TCP, ACK), (TCP, ACK | CWR | PSH | FIN)]
    protocols += [(UDP, 0)] * features.VIRTIO_UDP_SEGMENT
    for inner, target in targets.items():
        for protocol, flags in protocols:
            data = payload(20 * MSS + 333)
            packet = Packet((line.source.addresses[inner], target), protocol, data, flags, number=7)
            counts, seen = Statistics(far), []
            for interface in line.hops:
                line.route_by(interface)
                segments = line.carry(packet, data)
                seen.append(with_relative_ids(segments) if kind else segments)
            ksft_eq((len(seen[0]), counts["rx_gso_messages"]), (21, 1))
            ksft_eq(counts["rx_gso_segmented"], kind == TUNNELS["vxlan"])
            ksft_eq(seen[0] == seen[1], True, f"protocol {protocol} in IPv{inner}, flags {flags}")


@case([OURS_TO_OURS])
def counters_are_those_of_the_segments(sender, receiver):
    def are_exact():
        sent, received = Statistics(sender), Statistics(receiver)
        datagrams = send_segments(flow, 60)
        flow.expect(datagrams)
        size = sum(28 + len(datagram) for datagram in datagrams)
        names = "packets", "bytes", "gso_messages"
        counts = [sent[f"tx_{name}"] for name in names], [received[f"rx_{name}"] for name in names]
        return counts == ([60, size + 4 * 60, 1], [60, size, 1])

    flow = Flow(sender, receiver).warm(RC)
    # A try is spoilt if the hosts talk unasked meanwhile.
    wait_for("the counts of 60 segments", are_exact)


@case([OURS_TO_OURS], IP_VERSIONS)
def path_mtu_applies_to_the_segments(near, far, version):
    line = Line(near, far, version)
    stream = Stream(line.source, line.sink, version, 2000)
    check_whole(stream, near, far)
    for host, command in (far, "ip link set eth0 mtu 1500"), (near, "ip link set ib0 mtu 1400"):
        host.run(command)
        check_whole(stream, near, far)
        route = line.source.query(f"route get {line.sink.addresses[version]}")[0]
        ksft_eq(route["metrics"][0]["mtu"], int(command.split()[-1]))
    near.run("ip link set ib0 mtu 65520")


def intree(_sender, _ours, other):
    return other, RC


def flag_off(_sender, ours, _other):
    set_flag(ours, "gso", "off")
    return ours, RC


def own_flag_off(sender, ours, _other):
    set_flag(sender, "gso", "off")
    return ours, RC


def only_checksums(sender, ours, other):
    for host in sender, ours:
        set_flag(host, "checksums", "on")
    return flag_off(sender, ours, other)


def ud_only(sender, ours, _other):
    defer(fabric.restart_links)
    for version in 4, 6:
        sender.pin_neighbour(ours, version, flags=0)
    return ours, UD


PEERS = {it.__name__: it for it in (intree, flag_off, own_flag_off, only_checksums, ud_only)}


@case((), PEERS)
def other_peers_get_segments(sender, ours, other, choose):
    receiver, transport = choose(sender, ours, other)
    expect_good_checksums(receiver)
    counts = Statistics(sender)
    for version in 4, 6:
        Flow(sender, receiver, version).warm(transport)
        wire = receiver.port.tally()
        Stream(sender, receiver, version, MSS).check(transport, chunks=1)
        ksft_ge(wire[f"{transport}_rx_packets"], Stream.CHUNK // MSS)
        if choose != own_flag_off or features.UDP_SEGMENT_IN_SOFTWARE:
            flow = Flow(sender, receiver, version).warm(transport)
            flow.expect(send_segments(flow, 40))
    ksft_eq((counts["tx_gso_messages"], counts["tx_dropped"]), (0, 0))


@case([OURS_TO_OURS], {"ud": True, "rc": False}, IP_VERSIONS)
def packets_in_flight_survive_their_connection(sender, receiver, goes_by_ud, version):
    defer(fabric.restart_links)
    expect_good_checksums(receiver)
    flow = Flow(sender, receiver, version).warm(RC)
    stream = Stream(sender, receiver, version, MSS)
    stream.move_chunk()
    settle()
    counts = Statistics(sender)
    if goes_by_ud:
        sender.port.drop("req")
    hold = sender.port.hold("rc")
    # The second kind of segment is too large for UD.
    datagrams = send_segments(flow, 40) + send_segments(flow, 5, 5000)
    chunk = stream.write(20 * MSS)
    counts.wait("tx_gso_messages", 3)
    sender.port.wreck("rc_qp")
    hold.end()
    flow.expect_in_any_order(datagrams)
    stream.expect(chunk)
    ksft_ge(counts["tx_gso_segmented"], 2 if goes_by_ud else 0)
    ksft_eq(counts["tx_dropped"], 0)


@case([OURS_TO_OURS], layout="ours:max_send_sge=2 ours")
def packet_in_more_pieces_than_the_adapter_gathers_is_segmented(sender, receiver):
    Flow(sender, receiver).warm(RC)
    counts = Statistics(sender)
    Stream(sender, receiver, mss=MSS).check(RC)
    ksft_gt(counts["tx_gso_segmented"], 0)
    ksft_eq(counts["tx_dropped"], 0)


@case([OURS_TO_OURS], needs=not ON_VHCA, brief=False)
def tunnel_keeps_its_checksum_though_plain_packets_skip_theirs(sender, receiver):
    for host in sender, receiver:
        set_flag(host, "checksums", "on")
    Flow(sender, receiver).warm(RC)
    near = add_tunnel(sender, receiver.addresses[4], 4, TUNNELS["gretap"])
    counts = Statistics(receiver)
    packet = Packet((near.addresses[4], "203.0.113.9"), TCP, payload(4 * MSS))
    receiver.port.fail("bit")
    for _ in range(8):
        packet.send_as_gso(near, bytes(6), MSS)
    wait_for("each to be refused", lambda: sum(counts[name] for name in ERRORS) >= 8)
    ksft_eq(counts["rx_gso_messages"], 0)


@case([OURS_TO_OURS], needs=not ON_VHCA)
def any_wrong_bit_is_caught_and_counted(sender, receiver):
    """The fault strikes each of a message's first and last 128 bits in turn."""
    defer(fabric.restart_links)
    for way in (sender, receiver), (receiver, sender):
        way[0].pin_neighbour(way[1])
    flow = Flow(sender, receiver).warm(RC)
    counts, fault, sent = Statistics(receiver), receiver.port.fail("bit"), 256
    for _ in range(sent):
        send_segments(flow, 2)
    wait_for("each to be refused", lambda: sum(counts[name] for name in ERRORS) >= sent)
    fault.end()
    flow.expect(send_segments(flow, 2))
    ksft_eq(sum(counts[name] for name in ERRORS), sent)
    ksft_gt(min(counts[name] for name in ERRORS), 32)
    ksft_ge(int(receiver.read("statistics/rx_errors")), sent)


@case([OURS_TO_OURS])
def file_that_changes_while_it_is_sent_breaks_no_checksum(sender, receiver):
    Flow(sender, receiver).warm(RC)
    stream, counts = Stream(sender, receiver, mss=MSS), Statistics(receiver)
    stream.move_chunk()
    data, file = payload(8 * MSS), os.memfd_create("sent")
    defer(os.close, file)
    os.write(file, data)
    sent, hold = Statistics(sender), sender.port.hold("rc")
    stream.send_file(file, len(data))
    sent.wait("tx_gso_messages")
    os.pwrite(file, payload(len(data)), 0)
    hold.end()
    stream.expect(data)
    ksft_eq(counts["rx_error_gso_checksum"], 0)


@case()
def bad_segment_is_forwarded_as_it_came(router, receiver, sender):
    """GRO merges the good ones around it, and those cross whole."""
    defer(fabric.restart_links)
    router.sysctl("ipv4/conf/ib0/forwarding", "1")
    for way in (sender, router), (router, receiver):
        Flow(*way).warm(RC)
    packets = list(interleaved((sender.addresses[4], receiver.addresses[4]), 1, 1, 9, MSS))
    packets[4] = packets[4][:-1] + bytes([packets[4][-1] ^ 1])
    before, counts = checksum_errors(receiver), Statistics(receiver)
    tap = Tap(receiver, ETH_P_IP)
    send_together(sender, router.link_address(), packets)
    arrivals(tap, packets[-1][-16:], HEADER_BYTES)
    counts.wait("rx_gso_messages")
    ksft_eq(checksum_errors(receiver), before + 1)


@case([OURS_TO_OURS])
def raw_frame_cannot_pass_for_a_gso_message(sender, receiver):
    flow = Flow(sender, receiver).warm(RC)
    before, counts = checksum_errors(receiver), Statistics(receiver)
    send_bad(flow, receiver, bytes([0, 6]))
    flow.check(RC, [1400])
    ksft_eq((checksum_errors(receiver), counts[ERRORS[0]]), (before + 1, 0))


@case()
def gro_merges_many_flows_on_ud(receiver, _other, sender):
    def packets_after_gro():
        packets = list(interleaved((sender.addresses[4], "192.0.2.99"), 64, 32, 2, 1400))
        tap, count = Tap(receiver, ETH_P_IP), 0
        for part in packets[:64], packets[64:]:
            send_together(sender, b"\0" + receiver.link_address()[1:], part)
            left = len(part) * 1400
            while left > 0:
                left -= len(tap.sock.recv(1 << 17)) - HEADER_BYTES - 40
                count += 1
        return count

    Flow(sender, receiver).warm(RC)
    merged = packets_after_gro()
    defer(receiver.run, "ethtool -K ib0 rxhash on")
    receiver.run("ethtool -K ib0 rxhash off")
    ksft_gt(80, merged)
    ksft_gt(packets_after_gro(), 110)


if __name__ == "__main__":
    main()
