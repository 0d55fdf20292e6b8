# SPDX-License-Identifier: GPL-2.0
"""Frames as AF_PACKET sockets see them: a 20-byte link address, an EtherType, two zero bytes."""

import contextlib
import socket
import struct
import time
from collections.abc import Iterable
from typing import Any

from .host import FabricHost, Host
from .kselftest import KsftFailEx
from .traffic import BUFFER_BYTES, SO_RCVBUFFORCE, SO_SNDBUFFORCE, Flow, payload, receive_within
from .wait import DEADLINE, wait_for

ETH_P_ALL = 0x0003
ETH_P_IP = 0x0800
ETH_P_ARP = 0x0806
ETH_P_IPV6 = 0x86DD

ARPHRD_INFINIBAND = 32
ARP_REQUEST = 1
ARP_REPLY = 2

HEADER_BYTES = 24
NO_ADDRESS = bytes(20)


def header(destination: bytes, ethertype: int) -> bytes:
    return struct.pack("!20sH2x", destination, ethertype)


def phantom(number: int, flags: int = 0) -> bytes:
    """The link address of a port that the fabric does not have."""
    return struct.pack("!B3sH10xI", flags, b"\0\x47\x55", 0xFE80, number + 1)


def udp_packet(flow: Flow, data: bytes) -> bytes:
    """An IPv4 packet, without a UDP checksum, that the flow's receiver will take for its own."""
    source = socket.inet_aton(flow.sender.addresses[4])
    destination = socket.inet_aton(flow.destination[0])

    def ip_header(checksum: int) -> bytes:
        return struct.pack(
            "!BxH4xBBH4s4s", 0x45, 28 + len(data), 64, 17, checksum, source, destination
        )

    checksum = -sum(struct.unpack("!10H", ip_header(0))) % 0xFFFF
    return ip_header(checksum) + struct.pack("!HHH2x", flow.port, flow.port, 8 + len(data)) + data


def arp_packet(operation: int, source: bytes, asker: Host, target: bytes, asked: Host) -> bytes:
    fixed = struct.pack("!HHBBH", ARPHRD_INFINIBAND, ETH_P_IP, 20, 4, operation)
    source += socket.inet_aton(asker.addresses[4])
    target += socket.inet_aton(asked.addresses[4])
    return fixed + source + target


def announcement(host: Host) -> bytes:
    """The end of a gratuitous ARP: its sender's addresses, and its target's."""
    address = socket.inet_aton(host.addresses[4])
    return host.link_address() + address + bytes(len(host.link_address())) + address


class Tap:
    """A raw packet socket on a host's interface."""

    def __init__(self, host: Host, ethertype: int) -> None:
        self.host = host
        self.sock: Any = host.open(socket.AF_PACKET, socket.SOCK_RAW)
        self.sock.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
        self.sock.bind((host.interface, ethertype))

    def find(self, ending: bytes, seconds: float) -> bytes | None:
        end = time.monotonic() + seconds
        while (frame := receive_within(self.sock, seconds)) is not None:
            if frame.endswith(ending):
                return frame
            if time.monotonic() > end:
                break
        return None

    def expect(self, ending: bytes) -> bytes:
        """The next frame that ends so."""
        frame = self.find(ending, DEADLINE)
        if frame is None:
            raise KsftFailEx(f"{self.host} saw no frame that ends in {ending[-16:].hex()}")
        return frame


class ArpExchange:
    """Unicast ARP requests, which the asker's own stack knows nothing of."""

    def __init__(self, asker: Host, asked: Host, flags: int | None = None) -> None:
        source, target = asker.link_address(), asked.link_address()
        if flags is not None:
            source = bytes([flags]) + source[1:]
        request = arp_packet(ARP_REQUEST, source, asker, NO_ADDRESS, asked)
        self.request = header(target, ETH_P_ARP) + request
        self.reply = arp_packet(ARP_REPLY, target, asked, source, asker)
        self.tap = Tap(asker, ETH_P_ARP)

    def ask_until_answered(self) -> None:
        def answered() -> bool:
            self.tap.sock.send(self.request)
            return self.tap.find(self.reply, 0.2) is not None

        wait_for("an ARP reply", answered)


def nobody_at(peer: FabricHost, number: int) -> bytes:
    """An address with the RC flag, to which there is a path, and at which nothing listens."""
    return (0x80E00000 + number).to_bytes(4) + peer.port.gid()


def send_to(ours: Host, peer: Host, addresses: Iterable[bytes], size: int = 64) -> None:
    """Sends a packet for `peer` to each link address."""
    packet = udp_packet(Flow(ours, peer), payload(size))
    sock = Tap(ours, 0).sock
    sock.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 4 * BUFFER_BYTES)
    for address in addresses:
        with contextlib.suppress(BlockingIOError):
            sock.send(header(address, ETH_P_IP) + packet)
