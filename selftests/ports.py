#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Two ports on one function, which share its vectors, its firmware and its fate."""

from lib.cases import case, main
from lib.fabric import fabric
from lib.kselftest import defer, ksft_eq
from lib.load import Flood, Pulse
from lib.scenarios import MAY_CRASH, crash
from lib.traffic import MULTICAST, RC, Flow, Stream, check_both_ways, check_recovery, new_group
from lib.vhca import ON_MLX4, Port

LAYOUT = "intree ours ours:ports=2"
SECOND = 9
PAUSE = 0.02


def both_ports(ours):
    """The second one becomes a host of its own."""
    if SECOND not in [host.number for host in fabric.hosts()]:
        fabric.attach({SECOND: Port(ours.adapter, 2)})
    return fabric.hosts()[-2:]


@case(layout=LAYOUT)
def both_carry_traffic_at_once(intree, other, ours, *_):
    first, second = both_ports(ours)
    ksft_eq([host.read("dev_port") for host in (first, second)], ["0", "1"])
    flood = Flood(first, [other, intree], pause=PAUSE)
    for peer in intree, other:
        check_both_ways(second, peer)
        Stream(peer, second).check(RC, chunks=1)
    flood.wait_progress()


@case(layout=LAYOUT)
def they_reach_each_other(_intree, _other, ours, *_):
    first, second = both_ports(ours)
    check_both_ways(first, second)
    for way in (first, second), (second, first):
        Flow(*way, to=new_group(4)).warm().check(MULTICAST, [1400, 9000])


@case(layout=LAYOUT)
def group_is_heard_on_each_port_that_has_joined(_intree, other, ours, *_):
    """mlx4 keeps one list of QPs for a group, whichever port they are on."""
    group = new_group(4)
    first, second = (Flow(other, host, to=group).warm() for host in both_ports(ours))
    for flow in first, second:
        received = flow.receiver.port.tally()
        flow.check(MULTICAST, [1400] * 20)
        ksft_eq(received["ud_rx_packets"] // 20, 1)
    defer(fabric.restart_links)
    first.receiver.set_link(up=False)
    second.check(MULTICAST, [1400])


def pull_cable(host):
    defer(host.port.set_cable, "up")
    host.port.set_cable("down")
    host.wait_carrier(False)
    host.port.set_cable("up")


@case(
    (),
    {"first": 0, "second": 1},
    {"cable": pull_cable, "link": lambda it: it.restart()},
    layout=LAYOUT,
)
def one_goes_down_and_the_other_loses_nothing(intree, other, ours, *rest):
    *_, index, interrupt = rest
    ports = both_ports(ours)
    victim, bystander = ports[index], ports[1 - index]
    ways = [way for peer in (other, intree) for way in ((bystander, peer), (peer, bystander))]
    check_both_ways(victim, other)
    pulse, sent = Pulse([Flow(*way).warm(RC) for way in ways], 0.05), bystander.port.tally()
    interrupt(victim)
    check_recovery(victim, other)
    pulse.expect_no_loss()
    ksft_eq((sent["cm_tx_dreq"], sent["cm_tx_req"]), (0, 0))


def unbind(host):
    fabric.spoil()
    host.adapter.replace()


LOSSES = ({"crash": crash} if MAY_CRASH else {}) | {"unbind": unbind}


@case((), LOSSES, layout=LAYOUT, needs=ON_MLX4)
def card_is_lost_under_load_on_both(intree, other, ours, *rest):
    ports = both_ports(ours)
    floods = [Flood(host, [other, intree], 20_000, PAUSE) for host in ports]
    rest[-1](ours)
    for flood in floods:
        flood.stop()
    for host in fabric.attach({host.number: host.port for host in ports}):
        check_recovery(host, other)


if __name__ == "__main__":
    main()
