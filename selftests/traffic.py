#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Each kind of packet arrives intact, by the transport that is meant for it."""

import ipaddress
import re
import socket

from lib import site
from lib.cases import EVERY_WAY, FROM_OURS, IP_VERSIONS, case, main
from lib.kselftest import bkg, ksft_eq, ksft_in
from lib.packets import (
    ETH_P_ALL,
    ETH_P_IP,
    ETH_P_IPV6,
    HEADER_BYTES,
    NO_ADDRESS,
    ArpExchange,
    Tap,
    header,
    udp_packet,
)
from lib.traffic import (
    MULTICAST,
    RC,
    SIZES,
    UD,
    UDP_HEADERS,
    Flow,
    Stream,
    carried_by,
    join,
    new_group,
    payload,
)
from lib.wait import wait_for

HAS_IPV4 = 4 in site.VERSIONS
SMALL_SIZES = [1, 64, 1400, 1996]


def control_transport(sender):
    """The in-tree driver sends unicast ND and DHCP by RC, and we must accept them there."""
    return UD if sender.ours else RC


@case(EVERY_WAY, IP_VERSIONS, anywhere=True)
def udp_goes_by_rc(sender, receiver, version):
    Flow(sender, receiver, version).warm(RC).check(RC, SIZES)


@case(EVERY_WAY, IP_VERSIONS, anywhere=True)
def tcp_goes_by_rc(sender, receiver, version):
    Stream(sender, receiver, version).check(RC)


@case(EVERY_WAY, anywhere=True)
def receive_buffers_are_reused(sender, receiver):
    """More packets than the SRQ has entries, in sizes that leave a buffer used to varying depth."""
    flow = Flow(sender, receiver, site.VERSIONS[0]).warm(RC)
    sizes = [100, 9000, 200, 1400, 30000, 64, 4200, 700]
    rounds = 40
    with carried_by(RC, sender, receiver, rounds * len(sizes), rounds * sum(sizes)):
        for _ in range(rounds):
            flow.expect(flow.send(sizes))


@case(EVERY_WAY, IP_VERSIONS, anywhere=True)
def multicast_goes_by_ud(sender, receiver, version):
    Flow(sender, receiver, version, to=new_group(version)).warm().check(MULTICAST, SMALL_SIZES)


@case(EVERY_WAY, anywhere=HAS_IPV4)
def broadcast_goes_by_ud(sender, receiver):
    Flow(sender, receiver, to="255.255.255.255").warm().check(MULTICAST, SMALL_SIZES)


@case(FROM_OURS, anywhere=HAS_IPV4)
def own_multicast_does_not_come_back(sender, receiver):
    group = new_group(4)
    flow = Flow(sender, receiver, to=group)
    join(sender, flow.tx, group)
    flow.tx.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0)
    flow.warm()
    # A tap for one EtherType sees only what comes in.
    tap = Tap(sender, ETH_P_IP)
    datagrams = flow.send([500])
    flow.expect(datagrams)
    ksft_eq(tap.find(datagrams[0], 0.5), None)


@case(EVERY_WAY, IP_VERSIONS)
def neighbour_is_resolved(sender, receiver, version):
    """The receiver forgets first, or a probe of its old entry could tell the sender its address."""
    for host in receiver, sender:
        host.run("ip neighbour flush dev ib0")
    received = receiver.port.tally()
    flow = Flow(sender, receiver, version).warm(RC)
    received.wait("mcast_rx_packets")
    (neighbour,) = sender.query(f"neighbour show {receiver.addresses[version]}")
    ksft_eq(neighbour["lladdr"], receiver.read("address"))
    flow.check(RC, [64])


@case(EVERY_WAY, anywhere=HAS_IPV4)
def unicast_arp_goes_by_ud(sender, receiver):
    Flow(sender, receiver).warm(RC)
    Flow(receiver, sender).warm(RC)
    exchange = ArpExchange(sender, receiver)
    exchange.ask_until_answered()
    count = 16
    size = count * len(exchange.reply)
    with (
        carried_by(UD, sender, receiver, count, size),
        carried_by(UD, receiver, sender, count, size),
    ):
        for _ in range(count):
            exchange.tap.sock.send(exchange.request)
            exchange.tap.expect(exchange.reply)


@case(EVERY_WAY)
def neighbour_discovery_goes_by_ud(sender, receiver):
    """The receiver's stack ignores these messages, because their hop limit is not 255."""
    Flow(sender, receiver, 6).warm(RC)
    sock = sender.open(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
    tap = Tap(receiver, ETH_P_IPV6)
    for kind in 129, 133, 134, 135, 136, 137, 138:
        transport = control_transport(sender) if 133 <= kind <= 137 else RC
        body = payload(1200)
        with carried_by(transport, sender, receiver, 1, len(body)):
            sock.sendto(bytes([kind, 0, 0, 0]) + body, (receiver.addresses[6], 0))
            tap.expect(body)


@case(EVERY_WAY, {"request": (68, 67), "reply": (67, 68), "relay": (67, 67)})
def unicast_dhcp_goes_by_ud(sender, receiver, ports):
    Flow(sender, receiver).warm(RC)
    Flow(sender, receiver, ports=ports).warm().check(control_transport(sender), [300, 548, 1400])


@case(EVERY_WAY)
def broadcast_dhcp_goes_by_ud(sender, receiver):
    flow = Flow(sender, receiver, to="255.255.255.255", ports=(68, 67))
    flow.warm().check(MULTICAST, [300, 548])


@case(EVERY_WAY, anywhere=HAS_IPV4)
def raw_frame_is_sent(sender, receiver):
    flow = Flow(sender, receiver).warm(RC)
    tap = Tap(sender, ETH_P_IP)
    address = receiver.link_address()
    for transport, destination in (RC, address), (UD, b"\0" + address[1:]):
        data = payload(1400)
        with carried_by(transport, sender, receiver, 1, len(data)):
            tap.sock.send(header(destination, ETH_P_IP) + udp_packet(flow, data))
            flow.expect([data])


@case(EVERY_WAY, anywhere=HAS_IPV4)
def raw_broadcast_gets_the_pkey(sender, receiver):
    """keepalived leaves the P_Key in a multicast address for the driver to fill in."""
    flow = Flow(sender, receiver, to="255.255.255.255").warm()
    broadcast = sender.link_address("broadcast")
    data = payload(1400)
    frame = header(broadcast[:8] + bytes(2) + broadcast[10:], ETH_P_IP) + udp_packet(flow, data)
    with carried_by(MULTICAST, sender, receiver, 1, len(data)):
        Tap(sender, ETH_P_IP).sock.send(frame)
        flow.expect([data])


@case(EVERY_WAY, IP_VERSIONS, anywhere=True)
def raw_header_is_seen(sender, receiver, version):
    """Going out it holds the destination; coming in, by either transport, zeros."""
    ethertype = {4: ETH_P_IP, 6: ETH_P_IPV6}[version]
    unicast = Flow(sender, receiver, version).warm()
    multicast = Flow(sender, receiver, version, to=new_group(version)).warm()
    outgoing, incoming = Tap(sender, ETH_P_ALL), Tap(receiver, ETH_P_ALL)
    for flow, size in (unicast, 100), (unicast, 1400), (multicast, 1400):
        (data,) = flow.send([size])
        sent, received = outgoing.expect(data), incoming.expect(data)
        ksft_eq(len(sent), HEADER_BYTES + UDP_HEADERS[version] + size)
        ksft_eq(received[:HEADER_BYTES].hex(), header(NO_ADDRESS, ethertype).hex())
        ksft_eq(sent[20:HEADER_BYTES], received[20:HEADER_BYTES])
        ksft_eq(len(received), len(sent))
        if flow is unicast:
            ksft_eq(sent[:20].hex(), receiver.link_address().hex())
        else:
            ksft_eq(sent[:5].hex(), "00ffffffff")


@case(FROM_OURS, anywhere=True)
def tcpdump_decodes_both_directions(ours, peer):
    version = site.VERSIONS[0]
    flows = [Flow(ours, peer, version).warm(RC), Flow(peer, ours, version).warm(RC)]
    ports = " or ".join(str(flow.port) for flow in flows)
    command = f"tcpdump -Z root --immediate-mode -nqc 2 -i {ours.interface} udp dst port {ports}"
    with bkg(command, host=ours, exit_wait=True) as tcpdump:
        # It says so on its standard error once it listens.
        wait_for("tcpdump to listen", lambda: b"listening on" in tcpdump.proc.stderr.readline())
        for flow in flows:
            flow.check(RC, [1234])
        wait_for("tcpdump to see two packets", lambda: tcpdump.proc.poll() is not None)
    seen = re.findall(r"> (\S+)\.(\d+): UDP, length 1234", tcpdump.stdout)
    for flow in flows:
        ksft_in((str(ipaddress.ip_address(flow.destination[0])), str(flow.port)), seen)


if __name__ == "__main__":
    main()
