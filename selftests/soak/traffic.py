# SPDX-License-Identifier: GPL-2.0
"""Traffic that may be lost, but must never be damaged and must always come back."""

import contextlib
import itertools
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from lib.host import FabricHost
from lib.kselftest import KsftFailEx
from lib.load import offer
from lib.traffic import (
    FIRST_LANE_PORT,
    MAX_LANES,
    PMTUDISC_PROBE,
    SIZES,
    Background,
    Flow,
    Stream,
    check_payload,
)
from lib.wait import wait_equal

NUMBER = struct.Struct("!I")
ANY_SIZES = [max(size, NUMBER.size) for size in SIZES]
# No UD MTU allows these, so an IPv4 datagram with DF that arrives has gone by RC.
RC_ONLY_SIZES = [4200, 8000, 8000, 60000]
GROUP_SIZES = [64, 1400, 1400, 9000, 30000]

NOISE = Random(0).randbytes(1 << 18)

# The stack drops a damaged packet before a socket can see it, and counts it as one of these.
DAMAGE_COUNTS = ("InCsumErrors", "InHdrErrors", "InTruncatedPkts")


class Datagrams:
    """A flow in which each datagram's number says what its size and its bytes must be."""

    def __init__(self, name: str, flow: Flow, sizes: Sequence[int], rng: Random) -> None:
        self.name = f"{name} from {flow.sender} to {flow.receiver}"
        self.sent = 0
        self.received = 0
        self.newest = -1
        self._flow = flow
        self._sizes = rng.choices(sizes, k=101)
        self._salt = rng.getrandbits(32)
        flow.tx.setblocking(False)
        flow.rx.setblocking(False)

    def _datagram(self, number: int) -> bytes:
        start = (self._salt + number * 7919) % (len(NOISE) // 2)
        size = self._sizes[number % len(self._sizes)]
        return NUMBER.pack(number) + NOISE[start : start + size - NUMBER.size]

    def send(self, count: int) -> None:
        for _ in range(count):
            self.sent += 1
            offer(self._flow, self._datagram(self.sent - 1))

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data = self._flow.rx.recv(1 << 16)
                number = int.from_bytes(data[: NUMBER.size])
                if number >= self.sent:
                    raise KsftFailEx("a datagram arrived that was never sent")
                check_payload(data, self._datagram(number))
                self.received += 1
                self.newest = max(self.newest, number)


class Bytes(Stream):
    """A TCP connection in which each byte's offset says what it must be."""

    # A prime, so that no block of a usual size can be mistaken for another.
    PERIOD = 131071
    CYCLES = 2 * NOISE[:PERIOD]
    WINDOW = 1 << 18

    def __init__(self, sender: FabricHost, receiver: FabricHost, version: int) -> None:
        super().__init__(sender, receiver, version)
        self.name = f"TCP from {sender} to {receiver}"
        self.sent = 0
        self.newest = -1
        self._tx.setblocking(False)
        self._rx.setblocking(False)

    def _at(self, offset: int, size: int) -> bytes:
        return self.CYCLES[offset % self.PERIOD : offset % self.PERIOD + size]

    def send(self, _count: int) -> None:
        if self.sent - self.newest < self.WINDOW:
            with contextlib.suppress(BlockingIOError):
                self.sent += self._tx.send(self._at(self.sent, self.PERIOD))

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := self._rx.recv(self.PERIOD):
                check_payload(data, self._at(self.newest + 1, len(data)))
                self.newest += len(data)
            raise KsftFailEx("the connection has ended")


class Traffic(Background):
    """UDP between every two hosts, and TCP around the ring."""

    def __init__(self, hosts: Sequence[FabricHost], rng: Random) -> None:
        self._hosts = hosts
        self._rng = Random(rng.random())
        self._lock = threading.Lock()
        self._groups: list[Datagrams] = []
        # A broadcast reaches every host, so it needs a port that none of them picks by itself.
        self._group_ports = itertools.cycle(range(1024, FIRST_LANE_PORT))
        self._unicast: list[Datagrams] = []
        for host in hosts:
            shorten_timers(host)
        for one, other in itertools.permutations(hosts, 2):
            for version in 4, 6:
                flow = Flow(one, other, version, lane=(rng.randrange(MAX_LANES), MAX_LANES))
                self._unicast.append(Datagrams(f"IPv{version}", flow, ANY_SIZES, rng))
            flow = Flow(one, other, lane=(rng.randrange(MAX_LANES), MAX_LANES))
            flow.discover_mtu(PMTUDISC_PROBE)
            self._unicast.append(Datagrams("RC", flow, RC_ONLY_SIZES, rng))
        self._streams = [
            Bytes(host, hosts[index - 1], 6 if index % 2 else 4) for index, host in enumerate(hosts)
        ]
        super().__init__(self._beat)

    def _flows(self) -> list[Datagrams | Bytes]:
        return [*self._unicast, *self._streams, *self._groups]

    def _beat(self) -> None:
        start = time.monotonic()
        with self._lock:
            for flow in self._flows():
                try:
                    flow.send(self._rng.choices([1, 16], [30, 1])[0])
                    flow.collect()
                except (KsftFailEx, OSError) as failure:
                    raise KsftFailEx(f"{flow.name}: {failure}") from None
        # However slow the guest, the driver's worker and opensm get their share of it.
        time.sleep(min(time.monotonic() - start, 1))

    @contextlib.contextmanager
    def to_groups(self, rng: Random) -> Iterator[None]:
        """Adds a broadcast flow, and one to a new group of each IP version."""
        number = rng.randint(1, 32)
        groups = []
        for version, to in (4, "192.0.2.255"), (4, f"239.0.0.{number}"), (6, f"ff02::47:{number}"):
            sender, receiver = rng.sample(self._hosts, 2)
            flow = Flow(sender, receiver, version, to, (0, next(self._group_ports)))
            groups.append(Datagrams(to, flow, GROUP_SIZES, rng))
        self._groups = groups
        try:
            yield
        finally:
            with self._lock:
                self._groups = []

    def wait_flowing(self) -> None:
        """Waits until every flow has carried something that is sent from now on."""
        marks = {flow: flow.sent for flow in self._flows()}

        def silent() -> list[str]:
            if self._failure:
                return []
            return [flow.name for flow, mark in marks.items() if flow.newest < mark]

        wait_equal("flows that are silent", silent, [])
        self._report()
        for host in self._hosts:
            if damage := count_damage(host):
                raise KsftFailEx(f"{host} has received damaged packets: {damage}")

    def summary(self) -> str:
        datagrams = sum(flow.received for flow in self._unicast)
        mebibytes = sum(stream.newest + 1 for stream in self._streams) >> 20
        return f"{datagrams} unicast datagrams and {mebibytes} MiB of TCP"


def shorten_timers(host: FabricHost) -> None:
    """Keeps the stack from prolonging an outage, by TCP's backoff or a full reassembly queue."""
    host.sysctl("ipv4/tcp_rto_max_ms", "1000")
    host.sysctl("ipv4/tcp_retries2", "255")
    host.sysctl("ipv4/ipfrag_time", "3")
    host.sysctl("ipv6/ip6frag_time", "3")


def count_damage(host: FabricHost) -> dict[str, int]:
    with host.entered():
        net = Path("/proc/thread-self/net")
        tables = "".join((net / name).read_text() for name in ("snmp", "netstat")).splitlines()
        words = (net / "snmp6").read_text().split()
    counts = dict(zip(words[::2], words[1::2], strict=True))
    for heading, row in zip(tables[::2], tables[1::2], strict=True):
        protocol, *names = heading.split()
        counts.update(zip((protocol + name for name in names), row.split()[1:], strict=True))
    return {name: int(n) for name, n in counts.items() if name.endswith(DAMAGE_COUNTS) and n != "0"}
