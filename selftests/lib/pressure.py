# SPDX-License-Identifier: GPL-2.0
"""Loads that the cases judge and loaded.py measures. Times are in seconds."""

import itertools
import math
import re
import resource
import time
from collections.abc import Callable, Sequence

from . import netlink, scenarios, vhca
from .fabric import fabric
from .host import FabricHost
from .kselftest import defer
from .load import Bulk, Pulse, offer_steadily
from .outsider import Outsider
from .packets import nobody_at, send_to
from .traffic import RC, Flow, Stream

# How long a load runs before it is measured.
RUN_UP = 1


def use_root_qdisc(host: FabricHost, qdisc: str) -> None:
    host.run(f"tc qdisc replace dev {host.interface} root {qdisc}")
    defer(host.run, f"tc qdisc delete dev {host.interface} root")


def use_qdisc(host: FabricHost, qdisc: str) -> None:
    """For the first transmit queue. Above several, a qdisc dequeues 8 packets at a time."""
    use_root_qdisc(host, "handle 1: mq" if host.ours else qdisc)
    if host.ours:
        host.run(f"tc qdisc replace dev {host.interface} parent 1:1 {qdisc}")


def set_round_trip(seconds: float) -> None:
    vhca.lengthen_links(round(seconds * 500_000))


def use_mtu(mtu: int, *hosts: FabricHost) -> None:
    for host in hosts:
        defer(netlink.set_mtu, host, host.mtu())
        netlink.set_mtu(host, mtu).check()


def warm_both_ways(one: FabricHost, other: FabricHost) -> Flow:
    Flow(other, one).warm(RC)
    return Flow(one, other).warm(RC)


def slowest_ping(sender: FabricHost, receiver: FabricHost, is_urgent: bool = False) -> float:
    """Of ten pings. A lost one takes for ever. An urgent one is in prio's first band."""
    command = f"ping -nq -c 10 -i 0.1 -w 5 -Q {0x10 * is_urgent} {receiver.addresses[4]}"
    report = sender.run(command, fail=False).stdout
    times = re.search(r" 10 received.* = [\d.]+/[\d.]+/([\d.]+)/", report, re.DOTALL)
    return float(times[1]) / 1000 if times else math.inf


def saturate_port(near: FabricHost, far: FabricHost) -> None:
    near.port.limit_rate(20)
    offer_steadily(Flow(near, far), 2500)


def saturate_port_by_tcp(near: FabricHost, far: FabricHost) -> None:
    near.port.limit_rate(800)
    Bulk(near, far)


def overload_peer(near: FabricHost, far: FabricHost) -> None:
    far.port.limit_rate(20)
    offer_steadily(Flow(near, far), 2500)


def flood_long_link(near: FabricHost, far: FabricHost) -> None:
    """A send queue carries 3,200 packets a second here."""
    set_round_trip(0.04)
    offer_steadily(Flow(near, far), 4500)


def forward_tcp_on_long_link(near: FabricHost, far: FabricHost) -> None:
    use_mtu(1500, near, far)
    outsider = Outsider(near)
    outsider.route_through(near, 4)
    far.run(f"ip route replace {outsider.addresses[4]} via {near.addresses[4]}")
    set_round_trip(0.04)
    for _ in range(4):
        Bulk(outsider, far)


Load = Callable[[FabricHost, FabricHost], None]


def ping_under(load: Load, near: FabricHost, far: FabricHost, qdisc: str = "fq_codel") -> float:
    """The slowest ping to the peer that the load is for."""
    defer(near.restart)
    warm_both_ways(near, far)
    load(near, far)
    # fq_codel takes its quantum from the MTU, which the load may have changed.
    use_qdisc(near, qdisc)
    time.sleep(RUN_UP)
    return slowest_ping(near, far, is_urgent=qdisc == "prio")


def share_beside_slow_peer(near: FabricHost, far: FabricHost, slow: FabricHost) -> float:
    """The rate of TCP to `far` while `slow` is flooded, over its rate before."""
    defer(near.restart)
    flooded = warm_both_ways(near, slow)
    far.port.limit_rate(200)
    slow.port.limit_rate(2)
    bulk = Bulk(near, far)
    time.sleep(RUN_UP / 2)
    alone = bulk.mbps(0.5)
    offer_steadily(flooded, 1000)
    return bulk.mbps(1.5) / alone


def lost_by_blocking_socket(flow: Flow, count: int) -> int:
    flow.tx.settimeout(None)
    sent = set(flow.send([1400] * count))
    while sent and (received := flow.receive(3)):
        sent.discard(received)
    return len(sent)


def lost_on_long_link(near: FabricHost, far: FabricHost) -> int:
    """Of 2,000 datagrams from a blocking socket, under a qdisc that drops nothing."""
    defer(near.restart)
    flow = warm_both_ways(near, far)
    use_qdisc(near, "pfifo limit 100000")
    set_round_trip(0.3)
    return lost_by_blocking_socket(flow, 2000)


def tcp_on_long_link(near: FabricHost, far: FabricHost) -> float:
    """Mbit/s of one stream, at an MTU of 1500 and a round trip of 20 ms."""
    defer(near.restart)
    use_mtu(1500, near, far)
    warm_both_ways(near, far)
    set_round_trip(0.02)
    bulk = Bulk(near, far)
    time.sleep(RUN_UP)
    return bulk.mbps(1)


def time_small_segments(sender: FabricHost, receiver: FabricHost) -> float:
    """100 kB at an MSS of 88, which are more messages than the receiver has buffers."""
    warm_both_ways(sender, receiver)
    stream, start = Stream(sender, receiver, mss=88), time.monotonic()
    stream.move_chunk(100_000)
    return time.monotonic() - start


def greet_dead_peers(near: FabricHost, dead: FabricHost, count: int = 1000) -> None:
    """Starts connections to addresses that have a path, and at which nobody answers."""
    defer(near.restart)
    dead.port.stall()
    send_to(near, dead, (nobody_at(dead, number) for number in range(count)))


def time_first_connection(near: FabricHost, live: FabricHost) -> float:
    """Until a datagram arrives that only a connection can carry, or for ever."""
    near.pin_neighbour(live)
    flow, start = Flow(near, live).forbid_fragments(), time.monotonic()
    flow.send([9000])
    return time.monotonic() - start if flow.receive(30) else math.inf


def _path_queries(hosts: Sequence[FabricHost]) -> Callable[[], int]:
    tallies = [host.port.tally() for host in hosts]
    return lambda: sum(tally["sa_tx_path_query"] for tally in tallies)


def queries_at_start(hosts: Sequence[FabricHost]) -> tuple[float, Pulse]:
    """Path queries for each ordered pair as all begin to talk, and the traffic, which goes on."""
    # Each pair has two sockets.
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    queries = _path_queries(hosts)
    fabric.restart_links()
    pairs = list(itertools.permutations(hosts, 2))
    # The datagrams are read at the end, and must all fit the kernel's memory for UDP.
    pulse = Pulse([Flow(*pair) for pair in pairs], 4)
    pulse.wait_flowing()
    time.sleep(5)
    return queries() / len(pairs), pulse


def queries_after_restart(hosts: Sequence[FabricHost]) -> list[float]:
    """Path queries for each ordered pair, in each quarter of a second after opensm restarts."""
    queries, totals = _path_queries(hosts), [0]
    scenarios.restart_sm(*hosts[:2])
    # The in-tree driver asks only when the stack next probes a neighbour.
    for _ in range(4 * 60):
        time.sleep(0.25)
        totals.append(queries())
    return [(new - old) / math.perm(len(hosts), 2) for old, new in itertools.pairwise(totals)]
