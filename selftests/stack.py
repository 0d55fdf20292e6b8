#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The stack's features that need the driver's help: zero copy, NAPI and the choice of a queue."""

import select
import socket
import time
from pathlib import Path

from lib import features, netdev
from lib.cases import OURS_TO_INTREE, OURS_TO_OURS, case, main
from lib.ethtool import channels, rings, use_channels
from lib.fabric import fabric
from lib.ftrace import Trace
from lib.host import FLAG_RC
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_in, ksft_ne, ksft_pr
from lib.load import Pulse
from lib.pressure import use_root_qdisc, warm_both_ways
from lib.traffic import MULTICAST, RC, UD, Flow, check_payload, payload

SO_BUSY_POLL = 46
SO_INCOMING_NAPI_ID = 56
SO_ZEROCOPY = 60
MSG_ZEROCOPY = 0x4000000

TRANSPORTS = {"rc": RC, "ud": UD}


def flow_by(transport, sender, receiver):
    sender.pin_neighbour(receiver, flags=FLAG_RC if transport == RC else 0)
    return Flow(sender, receiver).warm(transport)


def set_attribute(host, name, value):
    defer(host.write, name, host.read(name))
    host.write(name, value)


@case([OURS_TO_OURS], TRANSPORTS)
def zero_copy_buffer_is_released_at_its_completion(sender, receiver, transport):
    flow, errors = flow_by(transport, sender, receiver), select.poll()
    flow.tx.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    flow.tx.setblocking(False)
    errors.register(flow.tx, 0)
    for size in 100, 1400, 8000:
        data, start = payload(size), time.monotonic()
        flow.tx.sendto(data, MSG_ZEROCOPY, flow.destination)
        errors.poll(1000)
        ksft_ge(0.005, time.monotonic() - start)
        flow.tx.recvmsg(0, 256, socket.MSG_ERRQUEUE)
        flow.expect([data])
        time.sleep(0.2)


@case([OURS_TO_OURS], {str(size): size for size in (9000, 33000, 48000)})
def sctp_is_charged_for_one_copy_of_a_packet(sender, receiver, size):
    """SCTP makes each packet linear, and drops what overflows its socket's backlog by truesize."""
    fabric.restart_links()
    warm_both_ways(sender, receiver)
    tx, rx = (
        host.open(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_SCTP)
        for host in (sender, receiver)
    )
    trace, data = Trace("net/napi_gro_receive_entry", condition=f"len > {size}"), payload(size)
    tx.sendto(data, (receiver.addresses[4], 0))
    check_payload(rx.recv(1 << 16)[20:], data)
    (packet,) = (record.fields() for record in trace.read())
    ksft_eq(packet["data_len"], "0")
    ksft_ge((1 << size.bit_length()) + 1024, int(packet["truesize"]))


CHANGES = {
    "channels": lambda host: ("-L ib0 combined", channels(host)[0], 2),
    "rings": lambda host: ("-G ib0 tx", rings(host)[1], 256),
    "checksums": lambda host: ("--set-priv-flags ib0 negotiate-checksums", "off", "on"),
}


@case([OURS_TO_INTREE, OURS_TO_OURS], CHANGES, brief=False)
def reconfiguring_costs_a_peer_little(ours, peer, change):
    command, old, new = change(ours)
    defer(fabric.restart_links)
    pulse = Pulse([warm_both_ways(ours, peer), Flow(peer, ours)], 0.01)
    for value in new, old:
        ours.run(f"ethtool {command} {value}")
        time.sleep(1)
        pulse.wait_flowing()
    ksft_pr(f"{pulse.outage(0):.3f} s, {pulse.lost()} lost")
    ksft_ge(0.25, pulse.outage(0))


@case([OURS_TO_OURS], TRANSPORTS)
def socket_learns_its_napi_instance(sender, receiver, transport):
    flow = flow_by(transport, sender, receiver)
    napi_id = flow.rx.getsockopt(socket.SOL_SOCKET, SO_INCOMING_NAPI_ID)
    ksft_gt(napi_id, 0)
    if features.NAPI_NETLINK:
        ksft_in(napi_id, netdev.napi_ids(receiver))


def busy_polled_packets(host):
    with host.entered():
        names, values = Path("/proc/thread-self/net/netstat").read_text().splitlines()[:2]
    return int(values.split()[names.split().index("BusyPollRxPackets")])


@case([OURS_TO_OURS], TRANSPORTS)
def busy_polling_needs_no_interrupt(sender, receiver, transport):
    """After one packet, NAPI keeps interrupts off and polls only once a second."""
    flow = flow_by(transport, sender, receiver)
    defer(receiver.restart)
    # The announcements after a link-up cause polls too.
    time.sleep(4)
    set_attribute(receiver, "gro_flush_timeout", "1000000000")
    set_attribute(receiver, "napi_defer_hard_irqs", "10")
    flow.expect(flow.send([64]))
    flow.rx.setsockopt(socket.SOL_SOCKET, SO_BUSY_POLL, 50)
    before = busy_polled_packets(receiver)
    for _ in range(5):
        sent = flow.send([64])
        time.sleep(0.01)
        flow.rx.setblocking(False)
        ksft_eq([flow.rx.recv(100)], sent)
    ksft_ge(busy_polled_packets(receiver) - before, 3, "a neighbour probe may cause a poll")


@case()
def adapters_start_at_different_vectors(first, second, intree):
    """Each mlx5 port is an adapter of its own, and its vectors interrupt the same CPUs."""

    def vector_of(host):
        flow, counts = Flow(intree, host, to="255.255.255.255").warm(), host.adapter.interrupts()
        flow.check(MULTICAST, [64] * 20)
        return max((n, name) for name, n in counts.read().items() if name != "total")[1]

    ksft_ne(vector_of(first), vector_of(second))


def napi_thread_wakeups():
    threads = [path for path in Path("/proc").glob("[0-9]*") if is_napi_thread(path)]
    lines = (line for path in threads for line in (path / "status").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))


def is_napi_thread(path):
    try:
        return (path / "comm").read_text().startswith("napi/")
    except OSError:
        return False


@case([OURS_TO_OURS], TRANSPORTS)
def threaded_napi_receives(sender, receiver, transport):
    set_attribute(receiver, "threaded", "1")
    receiver.restart()
    flow, before = flow_by(transport, sender, receiver), napi_thread_wakeups()
    for _ in range(20):
        flow.check(transport, [1400])
        time.sleep(0.01)
    ksft_ge(napi_thread_wakeups() - before, 20)


def queues_taken(flows):
    """The transmit queues that carry these flows."""
    before = netdev.by_queue(flows[0].sender, "tx")
    for flow in flows:
        flow.expect(flow.send([1000] * 10))
    after = netdev.by_queue(flows[0].sender, "tx")
    return [queue for queue, old in enumerate(before) if after[queue].bytes - old.bytes > 5000]


def flows_on_two_lanes(sender, receiver):
    use_channels(sender, 2)
    return [Flow(sender, receiver, lane=(lane, 2)).warm(RC) for lane in (0, 1)]


@case([OURS_TO_OURS], needs=features.QUEUE_STATISTICS)
def xps_chooses_the_queue(sender, receiver):
    flows = flows_on_two_lanes(sender, receiver)
    for queue in 0, 1:
        sender.write(f"queues/tx-{queue}/xps_cpus", "1")
        ksft_eq(queues_taken(flows), [queue])
        sender.write(f"queues/tx-{queue}/xps_cpus", "0")
    ksft_eq(queues_taken(flows), [0, 1])


@case([OURS_TO_OURS], needs=features.QUEUE_STATISTICS, brief=False)
def mqprio_chooses_the_queue(sender, receiver):
    flows = flows_on_two_lanes(sender, receiver)
    use_root_qdisc(sender, "mqprio num_tc 2 map 0 0 0 0 1 1 1 1 queues 1@0 1@1 hw 0")
    for queue, priority in enumerate([0, 4]):
        for flow in flows:
            flow.tx.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, priority)
        ksft_eq(queues_taken(flows), [queue])


if __name__ == "__main__":
    main()
