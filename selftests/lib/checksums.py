# SPDX-License-Identifier: GPL-2.0
"""What a receiving stack is told of checksums, and what it finds."""

import struct
from pathlib import Path

from .host import Host
from .kselftest import defer, ksft_eq
from .packets import ETH_P_IP, ETH_P_IPV6, Tap, udp_packet
from .traffic import Flow, payload

SOL_PACKET = 263
PACKET_AUXDATA = 8

# Bits of a packet socket's status.
UNFINISHED = 0x08
VALID = 0x80

UDP_CHECKSUM = slice(26, 28)


def checksum_errors(host: Host) -> int:
    with host.entered():
        text = Path("/proc/thread-self/net/snmp").read_text()
    rows = [line.split() for line in text.splitlines()]
    return sum(
        int(values[names.index("InCsumErrors")])
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        if "InCsumErrors" in names
    )


def expect_good_checksums(host: Host) -> None:
    """TCP would hide a bad one by sending again."""
    before = checksum_errors(host)
    defer(lambda: ksft_eq(checksum_errors(host), before, f"bad checksums at {host}"))


def state_at_arrival(flow: Flow, at: Host | None = None) -> int:
    """Sends a datagram, and returns UNFINISHED, VALID or 0, as its receiver or `at` gets it."""
    host = at or flow.receiver
    tap = Tap(host, ETH_P_IP if flow.version == 4 else ETH_P_IPV6)
    tap.sock.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)
    # GRO would verify the checksum itself, whenever another packet came in the same poll.
    host.run(f"ethtool -K {host.interface} gro off")
    with defer(host.run, f"ethtool -K {host.interface} gro on"):
        (sent,) = flow.send([1400])
        flow.expect([sent])
    while True:
        frame, ((_, _, details),), _, _ = tap.sock.recvmsg(1 << 17, 64)
        if frame.endswith(sent):
            tap.sock.close()
            ksft_eq(frame[22:24], bytes(2), "the header's reserved bytes")
            return int(struct.unpack_from("I", details)[0]) & (UNFINISHED | VALID)


def send_bad(flow: Flow, next_hop: Host, reserved: bytes = bytes(2)) -> None:
    """Sends a raw frame whose UDP checksum is wrong."""
    packet = bytearray(udp_packet(flow, payload(1400)))
    packet[UDP_CHECKSUM] = b"\x47\x55"
    header = next_hop.link_address() + ETH_P_IP.to_bytes(2, "big") + reserved
    Tap(flow.sender, ETH_P_IP).sock.send(header + packet)
