# SPDX-License-Identifier: GPL-2.0
"""Traffic that runs in the background while a case does something to the fabric."""

import contextlib
import functools
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from .host import FabricHost, Host
from .kselftest import KsftFailEx
from .traffic import PROBE, Background, Flow, Stream, new_group, payload
from .vhca import lengthen_links, set_latency
from .wait import DEADLINE, wait_equal, wait_for

SO_TIMESTAMPNS = 35


def offer(flow: Flow, data: bytes) -> None:
    """Sends, unless the stack refuses for want of a route or of room."""
    with contextlib.suppress(OSError):
        flow.tx.sendto(data, flow.destination)


class Flood(Background):
    """RC and multicast packets that nobody reads, both ways through the port of `ours`."""

    def __init__(
        self, ours: FabricHost, peers: Sequence[FabricHost], latency: int = 0, pause: float = 0
    ) -> None:
        self._pause = pause
        flows = []
        for peer in peers:
            for sender, receiver in (ours, peer), (peer, ours):
                flows.append((Flow(sender, receiver).warm(), [100, 30000]))
                group = Flow(sender, receiver, to=new_group(4)).warm()
                flows.append((group, [9000 if sender.ours else 1400]))
        self._packets = [(flow, payload(size)) for flow, sizes in flows for size in sizes]
        for flow, _ in flows:
            flow.tx.setblocking(False)
            flow.discard()

        lengthen_links(latency)
        tally = ours.port.tally()
        super().__init__(self._send_one_of_each)
        for name in "rc_tx_packets", "rc_rx_packets", "mcast_tx_packets", "mcast_rx_packets":
            tally.wait(name, 20)

    def _send_one_of_each(self) -> None:
        start = time.monotonic()
        for flow, data in self._packets:
            offer(flow, data)
        # However slow the guest, the case itself gets its share of it.
        time.sleep(max(self._pause, time.monotonic() - start))

    def stop(self) -> None:
        super().stop()
        set_latency(0)


def press(flow: Flow, interval: float) -> Background:
    """Offers bursts that nobody reads, and that soon fill any queue which does not drain."""
    data = payload(1400)
    flow.allow_bursts().discard()
    flow.tx.setblocking(False)

    def burst() -> None:
        for _ in range(16):
            offer(flow, data)
        time.sleep(interval)

    return Background(burst)


def offer_steadily(flow: Flow, per_second: int) -> Background:
    """Offers datagrams of 1,400 bytes that nobody reads, however few of them get through."""
    data, start, offered = payload(1400), time.monotonic(), 0
    flow.allow_bursts().discard()
    flow.tx.setblocking(False)

    def catch_up() -> None:
        nonlocal offered
        for _ in range(int((time.monotonic() - start) * per_second) - offered):
            offer(flow, data)
            offered += 1
        time.sleep(0.002)

    return Background(catch_up)


class Bulk(Stream):
    """TCP as fast as it will go, until the case ends. Nobody reads the data."""

    def __init__(self, sender: Host, receiver: Host) -> None:
        super().__init__(sender, receiver)
        self._data = bytearray(self.CHUNK)
        self._received = 0
        for end in self._tx, self._rx:
            end.setblocking(False)
        Background(self._pump)

    def _pump(self) -> None:
        readable, writable, _ = select.select([self._rx], [self._tx], [], 0.1)
        if writable:
            self._tx.send(self._data)
        if readable:
            self._received += self._rx.recv_into(self._data, 0, socket.MSG_TRUNC)

    def mbps(self, seconds: float) -> float:
        """The rate over the next `seconds`."""
        start, before = time.monotonic(), self._received
        time.sleep(seconds)
        return (self._received - before) * 8e-6 / (time.monotonic() - start)


def _receive_with_time(sock: Any, size: int) -> tuple[bytes, float]:
    data, ((_, _, stamp),), _, _ = sock.recvmsg(size, 64)
    seconds, nanoseconds = struct.unpack("qq", stamp)
    return data, seconds + nanoseconds / 1e9


@functools.cache
def _keep_timestamps_on() -> socket.socket:
    """The kernel turns them on from a workqueue, and till then gives the time of reading."""
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    sock.bind(("127.0.0.1", 0))

    def is_stamped_on_arrival() -> bool:
        sock.sendto(PROBE, sock.getsockname())
        read_at = time.time()
        return _receive_with_time(sock, len(PROBE))[1] < read_at

    wait_for("the kernel to stamp packets", is_stamped_on_arrival)
    return sock


class Pulse(Background):
    """A datagram on each flow at a steady rate, with a record of when each left and arrived."""

    SIZE = 1200

    def __init__(self, flows: Sequence[Flow], interval: float) -> None:
        self._interval = interval
        self._sent: dict[Flow, dict[bytes, float]] = {flow: {} for flow in flows}
        self._arrived: dict[bytes, float] = {}
        self.duplicates = 0
        _keep_timestamps_on()
        for flow in flows:
            flow.tx.setblocking(False)
            flow.allow_bursts()
            flow.rx.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        super().__init__(self._beat)

    def _beat(self) -> None:
        for flow, sent in self._sent.items():
            data = payload(self.SIZE)
            sent[data] = time.time()
            offer(flow, data)
        time.sleep(self._interval)

    def _collect(self) -> None:
        for flow, sent in self._sent.items():
            flow.rx.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    data, arrived_at = _receive_with_time(flow.rx, 2 * self.SIZE)
                    if data.startswith(PROBE):
                        continue
                    if data not in sent:
                        raise KsftFailEx(f"{flow.receiver} received what was never sent")
                    self.duplicates += data in self._arrived
                    self._arrived.setdefault(data, arrived_at)
            flow.rx.settimeout(DEADLINE)

    def wait_beats(self, beats: int) -> None:
        time.sleep(max(beats - 2, 0) * self._interval)
        self.wait_progress()

    def flows_since(self, moment: float) -> bool:
        """Whether each flow has carried a datagram that left after that."""
        self._collect()
        return all(
            any(at > moment and data in self._arrived for data, at in list(sent.items()))
            for sent in self._sent.values()
        )

    def wait_flowing(self) -> None:
        now = time.time()
        wait_for("every flow to carry a datagram", lambda: self.flows_since(now))

    def lost(self) -> int:
        """Counts those that are still on their way too."""
        self._collect()
        return sum(map(len, self._sent.values())) - len(self._arrived)

    def expect_no_loss(self) -> None:
        self.stop()
        wait_equal("datagrams lost", self.lost, 0)

    def longest_delay(self, since: float = 0) -> float:
        """Of the datagrams that left after `since` and have arrived."""
        self._collect()
        left = {data: at for sent in self._sent.values() for data, at in sent.items()}
        return max(at - left[data] for data, at in self._arrived.items() if left[data] > since)

    def outage(self, since: float) -> float:
        """The longest that a datagram waited after `since` for itself or a later one to arrive."""
        self._collect()
        longest = 0.0
        for sent in self._sent.values():
            served = None
            for data, at in reversed(sent.items()):
                if data in self._arrived:
                    served = min(self._arrived[data], served or float("inf"))
                if served:
                    longest = max(longest, served - max(at, since))
        return longest
