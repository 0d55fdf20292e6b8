#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The simulated fabric itself, judged by opensm, its tools and the in-tree driver."""

import errno
import re
import time
from pathlib import Path

from lib import vhca
from lib.cases import IP_VERSIONS, Pair, case, main
from lib.fabric import fabric, run
from lib.kernel import errno_of_write
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_in
from lib.traffic import MULTICAST, RC, SIZES, UD, Flow, Stream, check_both_ways, new_group
from lib.wait import settle, wait_for

LAYOUT = "intree intree intree:dma=virtual,srq=0"
PAIRS = [Pair("srq", 0, 1), Pair("to_no_srq", 0, 2), Pair("from_no_srq", 2, 0)]
ONE_PAIR = PAIRS[:1]

PATIENT = ["-C", "vhca0", "-t", "20000"]


def guid(host):
    return host.port.gid()[8:].hex()


@case(layout=LAYOUT)
def opensm_brings_the_subnet_up(*hosts):
    wait_for("SUBNET UP", lambda: "SUBNET UP" in Path("/run/fabric/opensm.log").read_text())
    ksft_eq(len({host.port.lid() for host in hosts} - {0}), len(hosts))
    ksft_in("SMINFO_MASTER", run("sminfo", *PATIENT).stdout)


@case(layout=LAYOUT)
def ibstat_shows_an_active_port(_sm, host, _other):
    report = run("ibstat", host.adapter.name).stdout
    for line in (
        "State: Active",
        "Physical state: LinkUp",
        "Link layer: InfiniBand",
        f"Base lid: {host.port.lid()}\n",
        f"Port GUID: 0x{guid(host)}",
    ):
        ksft_in(line, report)


@case(layout=LAYOUT)
def ibnetdiscover_finds_every_node(*hosts):
    report = run("ibnetdiscover", *PATIENT).stdout
    ksft_eq(len(re.findall(r"^Switch\s", report, re.MULTILINE)), 1)
    ksft_eq(len(re.findall(r"^Ca\s", report, re.MULTILINE)), len(hosts))
    for host in hosts:
        ksft_in(f"({guid(host).lstrip('0')})", report)


@case(layout=LAYOUT)
def saquery_gets_a_reply_of_several_segments(_sm, asker, _other):
    """A MAD holds 200 bytes of records, and a node's record takes 112."""
    received = asker.port.tally()
    report = run("saquery", "-C", asker.adapter.name, "-t", "20000", "NodeRecord").stdout
    ksft_eq(report.count("NodeRecord dump"), 4)
    for host in fabric.hosts():
        ksft_in(f"0x{guid(host)}", report)
    received.wait("mad_rx_packets", 3)


@case(PAIRS, IP_VERSIONS, layout=LAYOUT)
def carries_rc(sender, receiver, version):
    Flow(sender, receiver, version).warm().check(RC, SIZES)
    Stream(sender, receiver, version).check(RC, chunks=2)


@case(PAIRS, layout=LAYOUT)
def carries_ud(sender, receiver):
    defer(sender.run, "ip neighbour flush dev ib0 nud permanent")
    sender.pin_neighbour(receiver, flags=0)
    Flow(sender, receiver).warm().check(UD, [1, 1400, vhca.UD_MTU - 28])


@case((), IP_VERSIONS, layout=LAYOUT)
def multicast_reaches_only_members(sender, member, bystander, version):
    flow = Flow(sender, member, version, to=new_group(version)).warm()
    overheard = bystander.port.tally()
    flow.check(MULTICAST, [1900] * 16)
    settle()
    ksft_ge(1900 * 4, overheard["mcast_rx_bytes"])


@case(ONE_PAIR, layout=LAYOUT)
def latency_delays_a_packet(sender, receiver):
    """A slow machine only adds to the delay."""
    flow = Flow(sender, receiver, to="255.255.255.255").warm()
    defer(vhca.set_latency, 0)
    vhca.set_latency(500_000)
    start = time.monotonic()
    flow.expect(flow.send([64]))
    ksft_ge(time.monotonic() - start, 0.5)


@case(ONE_PAIR, layout=LAYOUT)
def link_switch_cuts_the_cable(sender, receiver):
    flow = Flow(sender, receiver).warm()
    sent = sender.port.tally()
    defer(receiver.port.set_cable, "up")
    receiver.port.set_cable("down")
    flow.send([64])
    wait_for("the port to go down", lambda: receiver.port.read("state") == "1: DOWN")
    receiver.wait_carrier(present=False)
    sent.wait("retry_exceeded")
    ksft_eq(flow.receive(0.1), None)

    receiver.port.set_cable("up")
    receiver.wait_carrier()
    check_both_ways(sender, receiver)


@case(ONE_PAIR, layout=LAYOUT)
def dropped_request_is_repeated(sender, receiver):
    fabric.restart_links()
    sender.pin_neighbour(receiver)
    sent = sender.port.tally()
    arrived = int(receiver.port.read("cm_rx_msgs/req"))
    sender.port.drop("req", 1)
    Flow(sender, receiver).check(RC, [9000])
    ksft_eq(sent["dropped_req"], 1)
    ksft_eq(int(receiver.port.read("cm_rx_msgs/req")) - arrived, sent["cm_tx_req"] - 1)


@case(ONE_PAIR, layout=LAYOUT)
def held_request_waits_for_release(sender, receiver):
    fabric.restart_links()
    sender.pin_neighbour(receiver)
    flow = Flow(sender, receiver)
    sent = sender.port.tally()
    sender.port.hold("req")
    datagrams = flow.send([9000])
    sent.wait("cm_tx_req")
    settle()
    ksft_eq(receiver.adapter.objects()["qp_rc"], 0)
    sender.port.release()
    flow.expect(datagrams)


@case(ONE_PAIR, layout=LAYOUT)
def srq_qp_raises_last_wqe_reached(sender, receiver):
    Flow(sender, receiver).warm().check(RC, [64])
    events = receiver.port.tally()
    fabric.restart_links()
    events.wait("last_wqe_events")


@case(layout=LAYOUT)
def controls_refuse_bad_values(host, *_others):
    for path, data, expected in (
        (vhca.CONTROLS / "add", b"vhca0", errno.EEXIST),
        (vhca.CONTROLS / "add", b"mlx5_0", errno.EINVAL),
        (vhca.CONTROLS / "add", b"vhca7 ports=3", errno.EINVAL),
        (vhca.CONTROLS / "add", b"vhca7 colour=red", errno.EINVAL),
        (vhca.CONTROLS / "remove", b"vhca7", errno.ENODEV),
        (vhca.CONTROLS / "latency_us", b"-1", errno.EINVAL),
        (vhca.CONTROLS / "latency_us", b"1000001", errno.EINVAL),
        (host.port.controls / "link", b"sideways", errno.EINVAL),
        (host.port.controls / "drop", b"req many", errno.EINVAL),
        (host.port.controls / "hold", b"\xff", errno.EINVAL),
    ):
        ksft_eq(errno_of_write(path, data), expected, f"{data!r} to {path.name}")
    ksft_eq((vhca.CONTROLS / "vhca7").exists(), False)
    ksft_eq(int((vhca.CONTROLS / "latency_us").read_text()), 0)
    ksft_eq((host.port.controls / "link").read_text(), "up\n")


if __name__ == "__main__":
    main()
