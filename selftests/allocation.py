#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Allocations, verbs and DMA mappings that fail: each in turn, or all for a while."""

import contextlib
import ctypes
import errno
import itertools
import os
import time

from lib import allocator
from lib.allocator import PAGES, SLAB, WHOLE_STACK, Injector
from lib.cases import BRIEF, OURS_TO_OURS, THOROUGH, case, main
from lib.ethtool import Statistics
from lib.fabric import MODULE, fabric, run
from lib.features import RECEIVING_USES_SLAB
from lib.kernel import Log
from lib.kselftest import defer, deferring, ksft_eq, ksft_gt, ksft_in, ksft_ne, ksft_pr, ksft_true
from lib.scenarios import first_flow
from lib.traffic import MULTICAST, RC, UD, Flow, check_both_ways
from lib.vhca import spare_adapter
from lib.wait import wait_equal, wait_for

QUEUE = 8
PARAMETERS = f"recv_queue_size={QUEUE}"
LAYOUT = f"ours ours;{PARAMETERS}"
PAIR = [OURS_TO_OURS]
BROADCAST = "255.255.255.255"
TRANSPORTS = {"ud": MULTICAST, "rc": RC}

# The default takes the driver's own allocations and those of what it calls, but not the hundreds
# that lie deep below, in sysfs and the IP stack.
DEPTH = WHOLE_STACK if THOROUGH else 7
# A round takes seconds on a kernel with KASAN.
STRIDE = 13 if BRIEF else 1
SYS_FINIT_MODULE = {"x86_64": 313}.get(os.uname().machine, 273)


class Verbs:
    """Does for an adapter's verbs what an Injector does for memory."""

    def __init__(self, adapter):
        self._adapter = adapter

    def fail_nth(self, number):
        self._fault = self._adapter.refuse("any", 1, after=number - 1)

    def has_struck(self):
        return self._fault.strikes() > 0

    def end(self):
        self._fault.end()


RESOURCES = {
    "slab": lambda adapter, code: Injector(SLAB, code(), DEPTH),
    "pages": lambda adapter, code: Injector(PAGES, code(), WHOLE_STACK),
    "verbs": lambda adapter, code: Verbs(adapter),
}


def our_code():
    return allocator.code_of(MODULE)


def fail_each_in_turn(injector, step, prepare=lambda: None, stride=STRIDE):
    for number in itertools.count(1, stride):
        with deferring():
            prepare()
            injector.fail_nth(number)
            try:
                step()
            except Exception:
                ksft_pr(f"while failing number {number}")
                raise
            finally:
                injector.end()
            if not injector.has_struck():
                break
    ksft_pr(f"failed {(number - 1) // stride} in turn")
    ksft_gt(number, 1)


def arrives_or_is_counted(flow, size):
    counts = [Statistics(flow.sender), Statistics(flow.receiver)]
    sent, received = flow.send([size]), []

    def accounted_for():
        received.extend(filter(None, [flow.receive(0.05)]))
        return received or counts[0]["tx_dropped"] or counts[1]["rx_dropped"]

    wait_for("a datagram to arrive or be counted as dropped", accounted_for)
    ksft_in(received, ([], sent))


@case(PAIR, RESOURCES, layout=LAYOUT, brief="slab|pages")
def each_fails_at_link_up(ours, peer, resource):
    peer.set_link(up=False)

    def bring_up():
        try:
            ours.set_link(up=True)
        except OSError as error:
            ksft_eq(error.errno, errno.ENOMEM)
            ours.set_link(up=True)
        ours.wait_carrier()
        wait_for("the groups", lambda: ours.adapter.objects()["mcast_attachments"] >= groups)

    ours.restart()
    time.sleep(1)
    groups = ours.adapter.objects()["mcast_attachments"]
    fail_each_in_turn(resource(ours.adapter, our_code), bring_up, lambda: ours.set_link(up=False))
    peer.restart()
    check_both_ways(ours, peer)


@case(PAIR, RESOURCES | {"verbs_of_the_peer": None}, layout=LAYOUT, brief="slab|pages")
def each_fails_while_connecting(ours, peer, resource):
    """Memory fails at either end, since both run one module."""
    flows = []

    def prepare():
        peer.restart()
        flows[:] = [first_flow(ours, peer)]

    def connect():
        arrives_or_is_counted(flows[0], 9000)
        flows[0].warm(RC)

    injector = resource(ours.adapter, our_code) if resource else Verbs(peer.adapter)
    fail_each_in_turn(injector, connect, prepare)


@case(PAIR, TRANSPORTS if RECEIVING_USES_SLAB else {"ud": MULTICAST}, layout=LAYOUT, brief=".")
def each_fails_while_sending_and_receiving(ours, peer, transport):
    """Small packets are copied, large ones keep their pages, and multicast is fragmented."""
    flow = Flow(ours, peer, to=None if transport == RC else BROADCAST).warm(transport)

    def exchange():
        for size in 64, 1400, 5000:
            arrives_or_is_counted(flow, size)

    # Deep enough for fragmenting, and not for the receiving stack, whose drops are not ours.
    fail_each_in_turn(Injector(SLAB, our_code(), 9), exchange, stride=1)
    flow.check(transport, [1400] * 2 * QUEUE)


FAMINES = {"pages": PAGES} | ({"slab": SLAB} if RECEIVING_USES_SLAB else {})


@case(PAIR, TRANSPORTS, FAMINES, layout=LAYOUT, brief="rc.pages|ud.slab")
def receive_queue_refills_after_a_famine(peer, ours, transport, kind):
    fabric.restart_links()
    flow = Flow(peer, ours, to=None if transport == RC else BROADCAST).warm(transport)
    flow.allow_bursts()
    counts = Statistics(ours)
    famine = Injector(kind, our_code(), DEPTH if kind == SLAB else WHOLE_STACK)
    famine.fail_all()

    def starves():
        # Nobody reads them, so their pages cannot be used again.
        flow.send([60000 if transport == RC else 1900] * (QUEUE // 2))
        return counts["rx_drop_no_memory"] or counts["refill_failures"]

    wait_for("the driver to run out of memory", starves)
    famine.end()
    fresh = Flow(peer, ours, to=None if transport == RC else BROADCAST).warm(transport)
    fresh.check(transport, [1900] * 2 * QUEUE)


@case(PAIR, layout=LAYOUT)
def filling_does_not_sleep_with_softirqs_off(ours, peer):
    """A page pool records its mappings in an xarray, which sleeps for a node if it may."""
    ours.set_link(up=False)
    log = Log()
    famine = Injector(SLAB, our_code(), only_cache="radix_tree_node")
    famine.fail_all()
    with contextlib.suppress(OSError):
        ours.set_link(up=True)
    ksft_true(famine.has_struck())
    famine.end()
    ksft_eq(log.lines_with("sleeping function"), [])
    ours.restart()
    check_both_ways(ours, peer)


@case(PAIR, layout=LAYOUT)
def dma_mappings_fail_for_a_while(ours, peer):
    flows = [Flow(ours, peer).warm(RC), Flow(ours, peer, to=BROADCAST).warm()]
    inward = Flow(peer, ours).warm(RC)
    counts = Statistics(ours)
    famine = ours.adapter.refuse("dma_map")
    for flow in flows:
        flow.send([1400] * 2 * QUEUE)
    inward.send([60000] * 2)
    wait_for("counted drops", lambda: counts["tx_dropped"] + counts["tx_errors"] >= 4 * QUEUE)
    famine.end()
    check_both_ways(ours, peer)


@case(PAIR, layout=LAYOUT)
def traffic_flows_while_the_cm_has_no_memory(ours, peer):
    """As when reclaim waits for writeback over this link, and the connection has just broken."""
    flow = Flow(ours, peer).warm(RC)
    famine = Injector(SLAB, allocator.code_of("ib_cm"), DEPTH)
    famine.fail_all()
    ours.port.wreck("rc_qp")
    flow.expect_in_any_order(flow.send([1400] * 4))
    wait_for("the CM to be refused memory", famine.has_struck)
    flow.check(UD, [1400, 9000])
    famine.end()
    flow.warm(RC).check(RC, [60000])


@case(PAIR, layout=LAYOUT)
def works_without_contiguous_pages(ours, peer):
    for host in ours, peer:
        host.set_link(up=False)
    # Slabs fall back to single pages too, where an object fits one.
    Injector(PAGES, our_code()).fail_all(least_order=1)
    fabric.restart_links()
    check_both_ways(ours, peer)


@case((), RESOURCES, layout=LAYOUT, brief="slab|pages")
def each_fails_while_loading(first, _other, resource):
    """The module fails to load, or says that it cannot serve the adapter, or serves it."""
    libc = ctypes.CDLL(None, use_errno=True)
    image = os.open(run("modinfo", "-n", MODULE).stdout.strip(), os.O_RDONLY)
    defer(os.close, image)
    adapter = first.adapter
    bare = spare_adapter("vhca9")
    fabric.spoil()

    def unload():
        libc.delete_module(MODULE.encode(), 0)
        wait_equal("what the driver has left", lambda: held(adapter), held(bare))

    def held(owner):
        return {name: count for name, count in owner.objects().items() if name != "ah"}

    def load():
        log = Log()
        if libc.syscall(SYS_FINIT_MODULE, image, f"{PARAMETERS} hcas=vhca0".encode(), 0):
            ksft_eq(ctypes.get_errno(), errno.ENOMEM)
        elif not adapter.interfaces():
            ksft_ne(log.lines_with("cannot serve"), [], "the log says why there is no interface")

    fail_each_in_turn(resource(adapter, allocator.code_of_any_module), load, unload)
    ksft_eq(len(adapter.interfaces()), 1)


if __name__ == "__main__":
    main()
