#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Receivers that are not ready, and receive queues that size themselves."""

import os
import time

from lib import ethtool, pressure
from lib.cases import FROM_OURS, INTREE_TO_OURS, OURS_TO_INTREE, OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.kernel import free_bytes
from lib.kselftest import defer, deferring, ksft_eq, ksft_ge, ksft_gt, ksft_pr
from lib.load import Pulse
from lib.traffic import RC, Flow
from lib.vhca import ON_VHCA
from lib.wait import settle, wait_equal, wait_for

LEAST = 256
BUFFER_BYTES = 64 << 10
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES


@case(FROM_OURS, {"one": 1, "five": 5}, brief=False)
def rnr_naks_cost_no_packet_and_little_time(sender, receiver, naks):
    """One thread sends and receives, since a second would take the CPU from it for milliseconds."""
    fabric.restart_links()
    flow = pressure.warm_both_ways(sender, receiver)
    # So would the announcements that follow a link-up.
    time.sleep(4)
    fault, start = receiver.port.fail("rnr", naks), time.monotonic()
    flow.expect(flow.send([1200] * 3))
    seconds = time.monotonic() - start
    ksft_pr(f"{seconds * 1000:.1f} ms")
    ksft_eq((fault.strikes(), flow.receive(1)), (naks, None))
    ksft_ge(naks * (0.002 if receiver.ours else 0.03), seconds)


@case([INTREE_TO_OURS])
def intree_sender_survives_an_rnr_nak(sender, receiver):
    pulse = Pulse([pressure.warm_both_ways(sender, receiver)], 0.01)
    receiver.port.fail("rnr", 1).wait()
    pulse.expect_no_loss()


@case(FROM_OURS)
def receiver_that_is_never_ready_is_reached_by_ud(sender, receiver):
    defer(fabric.restart_links)
    flow = pressure.warm_both_ways(sender, receiver)
    counts, pulse = Statistics(sender), Pulse([flow], 0.1)
    receiver.port.fail("rnr")
    pulse.wait_flowing()
    ksft_gt(counts["tx_ud_fallback"], 0)


@case([OURS_TO_INTREE, OURS_TO_OURS], brief=False)
def small_segments_do_not_stall(sender, receiver):
    seconds = pressure.time_small_segments(sender, receiver)
    ksft_pr(f"{seconds:.3f} s")
    ksft_ge(0.1, seconds)


def posted(host):
    return host.adapter.objects()["srq_receives"]


def starve(flow):
    """Uses up the receiver's buffers while it sees no completion. No datagram may be lost."""
    counts, sent = Statistics(flow.receiver), []
    with deferring():
        flow.receiver.port.hold("rc_recv_wc")
        while not counts["srq_low_events"]:
            sent += flow.send([64] * 32)
            time.sleep(0.02)
    flow.expect(sent)
    settle()


@case([OURS_TO_OURS], needs=ON_VHCA)
def srq_grows_to_its_share_of_memory_and_gives_it_back(sender, receiver):
    fabric.restart_links()
    flow = Flow(sender, receiver).warm(RC).allow_bursts()
    most = receiver.adapter.objects()["srq_capacity"]
    ksft_eq(most, min(MEMORY_BYTES // 16 // BUFFER_BYTES, 4095))
    wait_for("the SRQ to be filled", lambda: posted(receiver) > LEAST - 32)
    level, before = LEAST, free_bytes()
    while level < most:
        starve(flow)
        level = min(2 * level, most)
        ksft_ge(posted(receiver), level - 32)
        ksft_ge(level, posted(receiver))
    growth = (most - LEAST) * BUFFER_BYTES
    ksft_ge(before - free_bytes(), 0.8 * growth)

    counts, grown = Statistics(receiver), free_bytes()
    wait_for("the idle SRQ to shrink", lambda: posted(receiver) <= LEAST)
    wait_for("its memory to be freed", lambda: free_bytes() - grown > 0.8 * growth)
    flow.check(RC, [60000] * 4)
    ksft_eq((counts["restarts"], counts["rx_packets"] < 20), (0, True))


@case(
    [OURS_TO_OURS],
    {"parameter": False, "ethtool": True},
    layout="ours ours;recv_queue_size=128",
    needs=ON_VHCA,
)
def srq_keeps_a_size_that_was_set(sender, receiver, by_ethtool):
    size = 512 if by_ethtool else 128
    if by_ethtool:
        receiver.run(f"ethtool -G ib0 rx {size}")
        fabric.restart_links()
    flow = Flow(sender, receiver).warm(RC).allow_bursts()
    starve(flow)
    time.sleep(12)
    receiver.adapter.wait_objects(srq_capacity=size)
    ksft_ge(posted(receiver), size - 32)


@case([OURS_TO_OURS], layout="ours ours", needs=ON_VHCA)
def ud_ring_is_sized_by_memory_and_its_overruns_are_counted(sender, receiver):
    """The first interface may take a quarter of a sixteenth."""
    affordable = min(MEMORY_BYTES // 64 // PAGE_BYTES, 4096)
    ksft_eq(ethtool.rings(sender)[0], max(1 << affordable.bit_length() - 1, LEAST))
    size = ethtool.rings(receiver)[0]
    sender.pin_neighbour(receiver, flags=0)
    flow = Flow(sender, receiver).warm()
    flow.discard()
    counts, tally = Statistics(receiver), receiver.port.tally()
    with deferring():
        receiver.port.hold("ud_recv_wc")
        flow.send([64] * (size + 100))
        tally.wait("drop_no_buffer", 100)
        settle()
    ksft_ge(tally["ud_rx_packets"], size - 32)
    wait_equal("the overruns", lambda: counts["rx_port_out_of_buffer"], tally["drop_no_buffer"])


if __name__ == "__main__":
    main()
