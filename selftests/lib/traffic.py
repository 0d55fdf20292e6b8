# SPDX-License-Identifier: GPL-2.0
"""Traffic whose every byte is checked, and checks of the transport that carried it."""

import contextlib
import errno
import ipaddress
import itertools
import os
import random
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .host import FAMILIES, FabricHost, Host
from .kselftest import KsftFailEx, defer
from .vhca import Port
from .wait import DEADLINE, wait_for

RC = "rc"
UD = "ud"
MULTICAST = "mcast"

LARGEST_DATAGRAM = 65507
UDP_HEADERS = {4: 28, 6: 48}
# Around the limits of a copied receive, a page, UD and the connected-mode MTU.
SIZES = [1, 64, 255, 1400, 2017, 4096, 9000, 32768, 60000, 65472, 65492, LARGEST_DATAGRAM]

SO_SNDBUFFORCE = 32
SO_RCVBUFFORCE = 33
UDP_SEGMENT = 103
BUFFER_BYTES = 64 << 20

LEVELS = {4: socket.IPPROTO_IP, 6: socket.IPPROTO_IPV6}
MTU_DISCOVER = {4: 10, 6: 23}
PMTUDISC_DONT = 0
PMTUDISC_DO = 2
# As PMTUDISC_DO, but the socket ignores what the stack has learnt of the path.
PMTUDISC_PROBE = 3

PROBE = b"probe"
# Far more than an ARP or a TCP acknowledgement, and within every MTU.
RC_PROBE_BYTES = 1200

MAX_LANES = 8

FIRST_LANE_PORT = 10000
# Below the ephemeral ones, and from another start in each program.
_LANE_PORTS = range(FIRST_LANE_PORT, 32000)
_ports = itertools.islice(itertools.cycle(_LANE_PORTS), random.randrange(len(_LANE_PORTS)), None)
_random = random.Random(4755)
_group_numbers = itertools.count(1)


def payload(size: int) -> bytes:
    """Differs at each call, so that a stale buffer cannot pass for a fresh one."""
    return _random.randbytes(size)


def check_payload(received: bytes, sent: bytes) -> None:
    if len(received) != len(sent):
        raise KsftFailEx(f"expected {len(sent)} bytes, received {len(received)}")
    if received != sent:
        offset = next(at for at in range(len(sent)) if received[at] != sent[at])
        raise KsftFailEx(f"{len(sent)} bytes differ from those sent, first at offset {offset}")


def lane_offset(local_port: int, remote_port: int = 0, lanes: int = MAX_LANES) -> int:
    """How far a socket's lane is from the one that its peer's ARP and ICMP use."""
    return ((remote_port << 16 | local_port) * 0x9E3779B1 & 0xFFFFFFFF) * lanes >> 32


def bind_for_lane(sock: Any, address: str, fits: Callable[[int], bool]) -> None:
    """Binds to a free port that `fits`."""
    for port in filter(fits, _ports):
        try:
            sock.bind((address, port))
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def new_group(version: int) -> str:
    number = next(_group_numbers)
    return f"239.255.{number >> 8}.{number & 0xFF}" if version == 4 else f"ff02::4755:{number:x}"


def join(member: Host, sock: Any, group: str) -> None:
    address = ipaddress.ip_address(group)
    if address.version == 4:
        request = struct.pack("4s4xi", address.packed, member.index())
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
    else:
        request = struct.pack("16si", address.packed, member.index())
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)


def receive_within(sock: Any, seconds: float) -> bytes | None:
    sock.settimeout(seconds)
    try:
        return bytes(sock.recv(1 << 17))
    except TimeoutError:
        return None
    finally:
        sock.settimeout(DEADLINE)


@contextlib.contextmanager
def carried_by(
    transport: str, sender: Host, receiver: Host, packets: int, size: int
) -> Iterator[None]:
    """Checks by both ports' counters how the enclosed traffic went. Without vhca it does nothing.

    The hosts also talk unasked (ARP, MLD, a last TCP ACK), so the counts are lower bounds.
    """
    if not (isinstance(sender, FabricHost) and isinstance(receiver, FabricHost)):
        yield
        return
    sent, received = sender.port.tally(), receiver.port.tally()
    yield
    if transport != RC and sent["rc_tx_bytes"] >= size:
        raise KsftFailEx(f"{sender} sent by RC what should go by UD")
    for tally, way in (sent, "tx"), (received, "rx"):
        tally.wait(f"{transport}_{way}_packets", packets)
        tally.wait(f"{transport}_{way}_bytes", size)


class Flow:
    """UDP from one host to another: to its own address, or to a group or broadcast address.

    The sending socket has default options, but for SO_BROADCAST. All flows to a peer use one
    connection, but for those that are given another `lane`, as an offset and the number of lanes.
    """

    def __init__(
        self,
        sender: Host,
        receiver: Host,
        version: int = 4,
        to: str | None = None,
        ports: tuple[int, int] = (0, 0),
        lane: tuple[int, int] = (0, MAX_LANES),
    ) -> None:
        self.sender = sender
        self.receiver = receiver
        self.version = version
        self.tx = sender.open(FAMILIES[version], socket.SOCK_DGRAM)
        self.rx = receiver.open(FAMILIES[version], socket.SOCK_DGRAM)
        source, (offset, lanes) = sender.addresses[version], lane
        if ports[0]:
            self.tx.bind((source, ports[0]))
        else:
            bind_for_lane(self.tx, source, lambda port: lane_offset(port, 0, lanes) == offset)
        self.rx.bind(("", ports[1]))
        self.rx.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
        self.port = self.rx.getsockname()[1]
        self.destination: tuple[Any, ...] = (to or receiver.addresses[version], self.port)
        if to and version == 6:
            self.destination += (0, sender.index())
        if to and ipaddress.ip_address(to).is_multicast:
            join(receiver, self.rx, to)
        elif to:
            self.tx.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)

    def _arrives(self, probe: bytes, seconds: float) -> bool:
        self.tx.sendto(probe, self.destination)
        while (datagram := receive_within(self.rx, seconds)) not in (probe, None):
            pass
        return datagram == probe

    def _goes_by_rc(self, port: Port) -> bool:
        sent = port.tally()
        arrived = self._arrives(PROBE + payload(RC_PROBE_BYTES), 1)
        counts = sent.read()
        by_ud = counts["ud_tx_bytes"] - counts["mcast_tx_bytes"]
        return arrived and by_ud < RC_PROBE_BYTES <= counts["rc_tx_bytes"]

    def warm(self, transport: str | None = None) -> "Flow":
        """Probes until one arrives, and if `transport` is RC, until one arrives that way.

        The first packets may be lost to a join, or go by UD while a connection is being made.
        """
        what = f"a probe from {self.sender} to {self.destination[0]} at {self.receiver}"
        probe = PROBE + payload(4)
        wait_for(what, lambda: self._arrives(probe, 0.1))
        if transport == RC and isinstance(self.sender, FabricHost):
            port = self.sender.port
            wait_for(f"{what} by RC", lambda: self._goes_by_rc(port))
        return self

    def discover_mtu(self, how: int) -> "Flow":
        self.tx.setsockopt(LEVELS[self.version], MTU_DISCOVER[self.version], how)
        return self

    def forbid_fragments(self) -> "Flow":
        """What is too large for UD then has to wait for a connection."""
        return self.discover_mtu(PMTUDISC_DO)

    def allow_bursts(self) -> "Flow":
        """Lets the sending socket have more on its way than any queue of the driver holds."""
        self.tx.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, BUFFER_BYTES)
        return self

    def discard(self) -> None:
        """Lets the receiving socket overflow at once, for traffic that nobody reads."""
        self.rx.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 0)

    def send(self, sizes: Iterable[int]) -> list[bytes]:
        datagrams = [payload(size) for size in sizes]
        for datagram in datagrams:
            self.tx.sendto(datagram, self.destination)
        return datagrams

    def receive(self, seconds: float = DEADLINE) -> bytes | None:
        while (datagram := receive_within(self.rx, seconds)) and datagram.startswith(PROBE):
            pass
        return datagram

    def expect(self, datagrams: list[bytes]) -> None:
        """Each must arrive whole and in order."""
        for number, sent in enumerate(datagrams, 1):
            received = self.receive()
            if received is None:
                raise KsftFailEx(
                    f"datagram {number} of {len(datagrams)} ({len(sent)} bytes) "
                    f"from {self.sender} did not reach {self.receiver}"
                )
            check_payload(received, sent)

    def expect_in_any_order(self, datagrams: list[bytes], repeats: bool = False) -> None:
        """Each must arrive whole, and only once unless `repeats`."""
        missing = set(datagrams)
        while missing:
            received = self.receive()
            if received is None:
                raise KsftFailEx(
                    f"{len(missing)} of {len(datagrams)} datagrams "
                    f"from {self.sender} did not reach {self.receiver}"
                )
            if received not in (datagrams if repeats else missing):
                raise KsftFailEx(f"{self.receiver} got a datagram twice, or one that was not sent")
            missing.discard(received)

    def check(self, transport: str, sizes: list[int]) -> None:
        """Sends one datagram of each size, once, and checks its payload and its transport."""
        with carried_by(transport, self.sender, self.receiver, len(sizes), sum(sizes)):
            for size in sizes:
                self.expect(self.send([size]))


class Stream:
    """A TCP connection that carries data one way, on the lanes of a default Flow."""

    CHUNK = 256 << 10

    def __init__(self, sender: Host, receiver: Host, version: int = 4, mss: int = 0) -> None:
        self.sender = sender
        self.receiver = receiver
        # Resolves both directions first, so that the handshake does not sit out a lost SYN.
        self._probes = Flow(sender, receiver, version).warm()
        Flow(receiver, sender, version).warm()
        listener = receiver.open(FAMILIES[version], socket.SOCK_STREAM)
        listener.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 4 * self.CHUNK)
        listener.bind((receiver.addresses[version], 0))
        listener.listen()
        self._tx = sender.open(FAMILIES[version], socket.SOCK_STREAM)
        self._tx.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 4 * self.CHUNK)
        self._tx.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss)
        far = listener.getsockname()[1]
        bind_for_lane(
            self._tx,
            sender.addresses[version],
            lambda port: lane_offset(port, far) == lane_offset(far, port) == 0,
        )
        self._tx.connect(listener.getsockname())
        self._rx = listener.accept()[0]
        defer(self._rx.close)
        self._rx.settimeout(DEADLINE)
        # A reset leaves nothing behind that would retransmit during a later case.
        for end in self._tx, self._rx:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def set_option(self, level: int, name: int, value: bytes) -> None:
        self._tx.setsockopt(level, name, value)

    def move_chunk(self, size: int = CHUNK) -> None:
        self.expect(self.write(size))

    def write(self, size: int) -> bytes:
        sent = payload(size)
        self._tx.sendall(sent)
        return sent

    def send_file(self, descriptor: int, size: int) -> None:
        os.sendfile(self._tx.fileno(), descriptor, 0, size)

    def expect(self, sent: bytes) -> None:
        received = bytearray()
        while len(received) < len(sent) and (part := self._rx.recv(len(sent))):
            received += part
        check_payload(bytes(received), sent)

    def check(self, transport: str, chunks: int = 4) -> None:
        self._probes.warm(transport)
        with carried_by(transport, self.sender, self.receiver, chunks, chunks * self.CHUNK):
            for _ in range(chunks):
                self.move_chunk()


def check_both_ways(one: Host, other: Host) -> None:
    """Checks that RC and multicast work between two hosts in connected mode."""
    for sender, receiver in (one, other), (other, one):
        Flow(sender, receiver).warm(RC).check(RC, [64, 60000])
        # Other flows may be running, so the port's counters say nothing of this one.
        broadcast = Flow(sender, receiver, to="255.255.255.255").warm()
        broadcast.expect(broadcast.send([1400]))


def check_recovery(one: Host, other: Host) -> None:
    """As check_both_ways, for when either host may not yet have noticed what has happened."""
    for sender, receiver in (one, other), (other, one):
        Flow(sender, receiver).warm(RC)
    check_both_ways(one, other)


class Background:
    """Repeats a step in a thread, until stop() or the case's end. Its failure fails the case."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        self._steps = 0
        self._failure: Exception | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()
        defer(self.stop)

    def _repeat(self) -> None:
        try:
            while not self._stopping:
                self._step()
                self._steps += 1
        except Exception as failure:
            self._failure = failure

    def _report(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def wait_progress(self) -> None:
        """Waits for a whole step that begins after this call."""
        goal = self._steps + 2
        wait_for("background traffic", lambda: self._steps >= goal or self._failure)
        self._report()

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()
        self._report()
