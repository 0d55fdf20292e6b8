#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Checksum negotiation: between whom a checksum stays unfinished, and who finishes it then."""

import struct

from lib.cases import IP_VERSIONS, case, main
from lib.checksums import (
    SOL_PACKET,
    UNFINISHED,
    checksum_errors,
    expect_good_checksums,
    send_bad,
    state_at_arrival,
)
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.host import FLAG_RC
from lib.kselftest import defer, ksft_eq, ksft_in
from lib.packets import ETH_P_IP, HEADER_BYTES, Tap, header, udp_packet
from lib.segments import NEEDS_CHECKSUM, PACKET_VNET_HDR
from lib.traffic import MULTICAST, RC, UD, Flow, Stream, new_group, payload
from lib.vhca import OFFLOADS, ON_VHCA

# On vhca the third is the only one whose adapter could finish a checksum.
LAYOUT = f"ours ours ours{f':{OFFLOADS}' if ON_VHCA else ''} intree"
SIZES = [1, 2, 200, 1400, 9000, 60000]
# The header's reserved bytes, when a checksum is unfinished.
MARK = bytes([0, 1])


def set_flag(host, state):
    host.run(f"ethtool --set-priv-flags ib0 negotiate-checksums {state}")


def negotiate(*hosts):
    defer(fabric.restart_links)
    for host in hosts:
        defer(set_flag, host, "off")
        set_flag(host, "on")
    fabric.restart_links()


def routed(sender, router, receiver):
    router.sysctl("ipv4/conf/ib0/forwarding", "1")
    for name in "all", "ib0":
        router.sysctl(f"ipv4/conf/{name}/send_redirects", "0")
    route = f"{receiver.addresses[4]} via {router.addresses[4]}"
    sender.run(f"ip route add {route}")
    defer(sender.run, f"ip route delete {route}")
    for hop in (sender, router), (router, receiver):
        Flow(*hop).warm(RC)
    return Flow(sender, receiver).warm()


@case((), IP_VERSIONS, layout=LAYOUT)
def checksum_stays_unfinished_between_two_that_agree(one, other, _third, _intree, version):
    ksft_in("negotiate-checksums: off", one.run("ethtool --show-priv-flags ib0").stdout)
    negotiate(one, other)
    for sender, receiver in (one, other), (other, one):
        expect_good_checksums(receiver)
        flow = Flow(sender, receiver, version).warm(RC)
        ksft_eq(state_at_arrival(flow), UNFINISHED)
        flow.check(RC, SIZES)
        Stream(sender, receiver, version).check(RC, chunks=1)

    set_flag(other, "off")
    other.wait_carrier()
    ksft_eq(state_at_arrival(Flow(one, other, version).warm(RC)), 0)


@case((), IP_VERSIONS, layout=LAYOUT)
def it_is_finished_for_any_other_peer(ours, other, _third, intree, version):
    negotiate(ours)
    for way in (ours, other), (other, ours), (ours, intree), (intree, ours):
        flow = Flow(*way, version).warm(RC)
        ksft_eq(state_at_arrival(flow), 0)
        flow.check(RC, SIZES)


@case((), IP_VERSIONS, layout=LAYOUT, brief=".")
def it_is_finished_for_ud(plain, receiver, offloading, _intree, version):
    negotiate(plain, receiver, offloading)
    for sender in plain, offloading:
        Flow(sender, receiver, version, to=new_group(version)).warm().check(MULTICAST, SIZES)

        # These were on their way by RC, and take UD when the connection breaks.
        flow = Flow(sender, receiver, version).warm(RC)
        sender.port.drop("req")
        sender.port.hold("rc")
        datagrams = flow.send([1400, 9000])
        sender.port.wreck("rc_qp")
        sender.port.release()
        flow.expect_in_any_order(datagrams)
        sender.port.drop("req")
        flow.check(UD, SIZES)
        ksft_eq(state_at_arrival(flow) & UNFINISHED, 0)


@case(layout=LAYOUT)
def forwarded_packet_leaves_with_its_checksum(sender, router, third, intree):
    negotiate(sender, router, third)
    for receiver in third, intree:
        expect_good_checksums(receiver)
        flow = routed(sender, router, receiver)
        ksft_eq([state_at_arrival(flow, at) for at in (router, receiver)], [UNFINISHED, 0])
        flow.expect(flow.send(SIZES))


@case(layout=LAYOUT)
def bad_checksum_is_never_made_good(ours, router, receiver, intree):
    """Not by a router, nor by a header that claims an agreement."""
    negotiate(ours, router, receiver)
    for sender in ours, intree:
        for flow in Flow(sender, router).warm(RC), routed(sender, router, receiver):
            before = checksum_errors(flow.receiver)
            for reserved in bytes(2), MARK:
                send_bad(flow, router, reserved)
            flow.expect(flow.send([1400]))
            ksft_eq(checksum_errors(flow.receiver), before + 2)


def send_unfinished(sender, address, packet, start, offset):
    """`start` counts from the link header."""
    sock = Tap(sender, ETH_P_IP).sock
    sock.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    request = struct.pack("=BBHHHH", NEEDS_CHECKSUM, 0, 0, 0, start, offset)
    sock.send(request + header(address, ETH_P_IP) + packet)


@case((), {"rc": FLAG_RC, "ud": 0}, layout=LAYOUT, brief=".")
def checksum_in_another_place_is_finished(_one, receiver, sender, _intree, flags):
    """As a tunnel's would be. Neither the peer nor the adapter is asked for it."""
    negotiate(sender, receiver)
    flow = Flow(sender, receiver).warm(RC)
    address = bytes([flags]) + receiver.link_address()[1:]
    send_unfinished(sender, address, udp_packet(flow, b"\x47\x55\0\0"), HEADER_BYTES + 28, 2)
    flow.expect([b"\x47\x55\xb8\xaa"])


@case(layout=LAYOUT)
def checksum_in_the_link_header_is_refused(sender, receiver, _third, _intree):
    """The packet must be cut up for UD, and so loses that header first."""
    negotiate(sender)
    flow = Flow(sender, receiver).warm(RC)
    counts = Statistics(sender)
    address = b"\0" + receiver.link_address()[1:]
    send_unfinished(sender, address, udp_packet(flow, payload(9000)), 20, 2)
    counts.wait("tx_dropped")
    flow.check(RC, [1400])


if __name__ == "__main__":
    main()
