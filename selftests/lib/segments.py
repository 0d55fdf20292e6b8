# SPDX-License-Identifier: GPL-2.0
"""TCP and UDP packets that are made by hand, so that each byte of their segments is known."""

import ipaddress
import socket
import struct
from collections.abc import Iterable, Iterator

from .checksums import SOL_PACKET
from .host import FabricHost, Host
from .packets import ETH_P_IP, ETH_P_IPV6, Tap, header
from .traffic import BUFFER_BYTES, SO_SNDBUFFORCE, payload

TCP, UDP = socket.IPPROTO_TCP, socket.IPPROTO_UDP
FIN, PSH, ACK, CWR = 0x01, 0x08, 0x10, 0x80
ECT = 2
# The first port of every packet here, and the second too unless it is given another.
PORT = 4755

PACKET_VNET_HDR = 15
NEEDS_CHECKSUM = 1
# virtio's numbers for the kinds of GSO, by protocol and IP version.
GSO_TYPES = {(TCP, 4): 1, (TCP, 6): 4, (UDP, 4): 5, (UDP, 6): 5}
GSO_ECN = 0x80


def ones_sum(data: bytes) -> int:
    return int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF or 0xFFFF


class Packet:
    """An IP packet with TCP or UDP in it."""

    def __init__(
        self,
        ends: tuple[str, str],
        protocol: int,
        data: bytes,
        flags: int = ACK,
        port: int = PORT,
        number: int = 0,
    ) -> None:
        """`number` says how many such packets the flow has had."""
        source, destination = map(ipaddress.ip_address, ends)
        self.version, self.protocol, self.flags = source.version, protocol, flags
        self._addresses, self._number = source.packed + destination.packed, number
        if protocol == TCP:
            fields = PORT, port, number * len(data), 1, 5 << 4, flags, 1000
            self._transport, self._field = struct.pack("!HHIIBBH4x", *fields) + data, 16
        else:
            self._transport = struct.pack("!HHH2x", PORT, port, 8 + len(data)) + data
            self._field = 6

    def _ip_header(self) -> bytes:
        size, protocol = len(self._transport), self.protocol
        if self.version == 6:
            return struct.pack("!IHBB", 6 << 28 | ECT << 20, size, protocol, 64) + self._addresses
        start = struct.pack("!BBHHHBB", 0x45, ECT, 20 + size, self._number, 0x4000, 64, protocol)
        return start + (0xFFFF - ones_sum(start + self._addresses)).to_bytes(2) + self._addresses

    def _pseudo_header(self) -> bytes:
        return self._addresses + struct.pack("!HH", self.protocol, len(self._transport))

    def _with_checksum(self, checksum: int) -> bytes:
        before, after = self._transport[: self._field], self._transport[self._field + 2 :]
        return self._ip_header() + before + checksum.to_bytes(2) + after

    def finished(self) -> bytes:
        return self._with_checksum(0xFFFF - ones_sum(self._pseudo_header() + self._transport))

    def send_as_gso(self, source: Host, gateway: bytes, segment_size: int) -> None:
        """Sends it on an Ethernet, as a virtual machine's driver would."""
        ethertype = ETH_P_IP if self.version == 4 else ETH_P_IPV6
        link = gateway + bytes([2] * 6) + ethertype.to_bytes(2)
        kind = GSO_TYPES[self.protocol, self.version] | (GSO_ECN if self.flags & CWR else 0)
        start = len(link) + len(self._ip_header())
        request = struct.pack("=BBHHHH", NEEDS_CHECKSUM, kind, 0, segment_size, start, self._field)
        with source.new_socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as sock:
            sock.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
            frame = link + self._with_checksum(ones_sum(self._pseudo_header()))
            sock.sendto(request + frame, (source.interface, ethertype))


def interleaved(
    ends: tuple[str, str], flows: int, at_once: int, each: int, size: int
) -> Iterator[bytes]:
    """Yields `each` segments of every TCP flow, as a switch merges `at_once` senders."""
    for first in range(0, flows, at_once):
        for number in range(each):
            for flow in range(first, first + at_once):
                yield Packet(ends, TCP, payload(size), port=1000 + flow, number=number).finished()


def send_together(sender: FabricHost, address: bytes, packets: Iterable[bytes]) -> None:
    """Has IPv4 packets arrive before the receiver can poll. They must fit a send queue."""
    with sender.new_socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as sock:
        sock.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, BUFFER_BYTES)
        hold = sender.port.hold("rc" if address[0] else "ud")
        for packet in packets:
            sock.sendto(header(address, ETH_P_IP) + packet, (sender.interface, ETH_P_IP))
        hold.end()


def arrivals(tap: Tap, last: bytes, link_bytes: int) -> list[bytes]:
    """The packets from `PORT`, or tunnelled ones, up to the one that ends in `last`."""
    packets: list[bytes] = []
    while not (packets and packets[-1].endswith(last)):
        frame, (_, _, kind, *_) = tap.sock.recvfrom(1 << 17)
        if kind == socket.PACKET_HOST and PORT.to_bytes(2) in frame[link_bytes:160]:
            packets.append(frame[link_bytes:])
    return packets
