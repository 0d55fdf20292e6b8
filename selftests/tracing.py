#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The tracepoints of the system ipoib_rs, and the kernel's reason for each kind of drop."""

import re

from lib import debugfs, features, groups
from lib.cases import OURS_TO_OURS, Pair, case, main
from lib.ethtool import Statistics
from lib.fabric import OURS_ONLY, fabric
from lib.ftrace import Trace
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt
from lib.packets import ETH_P_IP, Tap, header, phantom, send_to
from lib.scenarios import first_flow
from lib.traffic import MULTICAST, RC, Flow, new_group, payload
from lib.vhca import UD_MTU
from lib.wait import wait_equal, wait_for

PAIR = [OURS_TO_OURS]
ODD = "ours:block_loopback=0 ours:srq=0"


def story(trace, host, event, **key):
    """What one tracepoint has said of one subject."""
    records = trace.read()
    place = f"{debugfs.directory(host).name} "
    all_fields = [
        r.fields() for r in records if r.event == f"ipoib_rs_{event}" and r.text.startswith(place)
    ]
    told = [fields for fields in all_fields if key.items() <= fields.items()]
    return [f"{fields['event']} {fields['cause']}".removesuffix(" none") for fields in told]


def wait_story(trace, host, event, expected, **key):
    """These steps must come in this order. A slow machine may add others."""

    def found():
        steps = iter(story(trace, host, event, **key))
        return all(step in steps for step in expected)

    try:
        wait_for(f"{expected} from {host}", found)
    except Exception as failure:
        raise AssertionError(story(trace, host, event, **key)) from failure


@case(PAIR, layout=OURS_ONLY)
def connection_and_its_path_are_traced(ours, peer):
    fabric.restart_links()
    flow, trace = first_flow(ours, peer), Trace("ipoib_rs")
    near, far = debugfs.identity(ours.link_address()), debugfs.identity(peer.link_address())
    flow.warm(RC)
    wait_story(trace, ours, "path", ["querying"], **far)
    wait_story(trace, ours, "path", ["resolved"], lid=f"{peer.port.lid():#06x}", **far)
    ours.port.wreck("rc_qp")
    flow.warm(RC)
    ours.restart()
    steps = [
        "dialing",
        "opened",
        "failed queue-failed",
        "closed error",
        "opened",
        "closed link-down",
    ]
    wait_story(trace, ours, "connection", steps, **far)
    wait_story(trace, peer, "connection", ["accepted", "established", "ended peer"], **near)


@case(PAIR, layout=OURS_ONLY)
def refusal_and_first_data_are_traced(ours, peer):
    fabric.restart_links()
    flow, trace = first_flow(ours, peer), Trace("ipoib_rs/ipoib_rs_connection")
    peer.adapter.refuse("create_qp", 1)
    ours.port.drop("rtu")
    flow.warm(RC)
    wait_story(trace, ours, "connection", ["dialing", "failed peer-full", "dialing", "opened"])
    wait_story(
        trace, peer, "connection", ["refused no-resources", "accepted", "first-data", "established"]
    )
    ksft_eq({record.event for record in trace.read()}, {"ipoib_rs_connection"})


@case(PAIR, layout=OURS_ONLY)
def group_is_traced(peer, ours):
    trace, group = Trace("ipoib_rs"), new_group(4)
    Flow(peer, ours, to=group).warm().rx.close()
    wait_story(trace, ours, "group", ["joining", "joined", "left unwanted"], gid=groups.mgid(group))


@case(PAIR, layout=OURS_ONLY)
def port_is_traced(_manager, ours):
    trace = Trace("ipoib_rs")
    defer(ours.port.set_cable, "up")
    ours.port.set_cable("down")
    ours.wait_carrier(present=False)
    ours.port.set_cable("up")
    ours.wait_carrier()
    ours.port.wreck("ud_qp")
    steps = [
        "inactive",
        "no-carrier port down",
        "active",
        "carrier",
        "restart the UD queue pair has failed",
    ]
    wait_story(trace, ours, "port", [*steps, "no-carrier joining", "carrier"])


def send_raw(address, ethertype):
    return lambda ours, peer: Tap(ours, 0).sock.send(
        header(address(peer), ethertype) + payload(100)
    )


def find_no_path(ours, peer, count=1, size=64):
    ours.port.drop("path_query")
    send_to(ours, peer, [phantom(0)] * count, size)


def wait_for_a_path_at_link_down(ours, peer):
    find_no_path(ours, peer, 5)
    ours.set_link(up=False)


def wait_for_the_adapter_at_link_down(ours, peer):
    flow = Flow(ours, peer).warm(RC)
    ours.port.hold("rc")
    flow.send([64] * 5)
    ours.set_link(up=False)


def exceed_the_mtu(ours, peer):
    ours.pin_neighbour(peer, flags=0)
    Flow(ours, peer).warm().forbid_fragments().send([9000])


def fill_the_table(ours, peer):
    prefix = ours.link_address("broadcast")[:16]
    ours.port.drop("join_query")
    send_to(ours, peer, (prefix + number.to_bytes(4) for number in range(0x1000, 0x1410)))


def meet(fault):
    def strike(ours, peer):
        flow = Flow(ours, peer).warm(RC)
        fault(ours)
        flow.send([1400])

    return strike


DROPS = {
    "malformed": (
        "tx_drop_malformed",
        "DEV_HDR",
        send_raw(lambda peer: bytes(4) + peer.port.gid(), ETH_P_IP),
    ),
    "protocol": (
        "tx_drop_protocol",
        "UNHANDLED_PROTO",
        send_raw(lambda peer: peer.link_address(), 0x88B5),
    ),
    "unreachable": (
        "tx_drop_unreachable",
        "NO_TX_TARGET",
        lambda *hosts: send_to(*hosts, [phantom(0)]),
    ),
    "expired": ("tx_drop_expired", "NEIGH_FAILED", find_no_path),
    "queue_full": (
        "tx_drop_queue_full",
        "FULL_RING",
        lambda *hosts: find_no_path(*hosts, 200, 60000),
    ),
    "link_down": ("tx_drop_link_down", "DEV_READY", wait_for_a_path_at_link_down),
    "stranded": ("tx_drop_link_down", "QUEUE_PURGE", wait_for_the_adapter_at_link_down),
    "too_big": ("tx_drop_too_big", "PKT_TOO_BIG", exceed_the_mtu),
    "table_full": ("tx_drop_table_full", "NEIGH_CREATEFAIL", fill_the_table),
    "no_memory": ("tx_drop_no_memory", "NOMEM", meet(lambda ours: ours.adapter.refuse("dma_map"))),
    "refused_post": (
        "tx_error_post",
        "DEV_READY",
        meet(lambda ours: ours.adapter.refuse("post_send", 1)),
    ),
    "failed_send": ("tx_error_completion", "DEV_READY", meet(lambda ours: ours.port.fail("rc", 1))),
}


@case(PAIR, DROPS, layout=OURS_ONLY)
def drop_has_its_counter_and_its_reason(ours, peer, drop):
    counter, reason, cause = drop

    def reasons():
        """Of the packets that a driver has freed."""
        texts = (record.text for record in trace.read())
        return re.findall(r"location=(?:dev_kfree_skb_any|_R)\S* .*reason: (\w+)", "\n".join(texts))

    defer(ours.restart)
    counts, trace = Statistics(ours), Trace("skb/kfree_skb")
    cause(ours, peer)
    counts.wait(counter)
    if not features.DROP_LOCATIONS:
        return
    wait_for(f"a drop for {reason}", lambda: reason in reasons())

    def uncounted():
        rises = counts.read()
        return len(reasons()) - rises["tx_dropped"] - rises["tx_errors"]

    wait_equal("the drops that were traced, less those that were counted", uncounted, 0)
    ksft_eq(reasons().count("NOT_SPECIFIED"), 0)


@case(PAIR, layout=OURS_ONLY)
def fragments_are_counted(ours, peer):
    flow = Flow(ours, peer, to=new_group(4)).warm()
    counts, fragment = Statistics(ours), (UD_MTU - 20) // 8 * 8
    flow.check(MULTICAST, [5 * fragment - 8, 5 * fragment - 7])
    ksft_eq((counts["tx_split"], counts["tx_fragments"]), (2, 11))


@case([OURS_TO_OURS, Pair("with_srq", 1, 0)], {"rc": None, "ud": "255.255.255.255"}, layout=ODD)
def messages_that_link_down_finds_are_counted(peer, ours, destination):
    flow = Flow(peer, ours, to=destination).warm(None if destination else RC)
    defer(ours.restart)
    # Their interrupt is put off.
    defer(ours.write, "gro_flush_timeout", "0")
    defer(ours.write, "napi_defer_hard_irqs", "0")
    ours.write("gro_flush_timeout", str(600 * 10**9))
    ours.write("napi_defer_hard_irqs", "2")
    counts, arrivals = Statistics(ours), ours.port.tally()
    for number in range(1, 9):
        flow.send([64])
        arrivals.wait("ud_rx_packets" if destination else "rc_rx_packets", number)
    ours.set_link(up=False)
    ksft_gt(counts["rx_drop_link_down"], 0)
    ksft_ge(counts["rx_packets"] + counts["rx_dropped"], 8)


@case(PAIR, layout=ODD)
def own_multicast_is_counted_and_is_no_drop(ours, peer):
    flow = Flow(ours, peer, to="255.255.255.255").warm()
    counts = Statistics(ours)
    flow.check(MULTICAST, [64] * 10)
    counts.wait("rx_own_multicast", 10)
    ksft_eq(counts["rx_dropped"], 0)


if __name__ == "__main__":
    main()
