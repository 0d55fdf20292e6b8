#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Taking things away while packets are on their way in both directions."""

import contextlib

from lib.cases import case, main
from lib.fabric import MODULE, fabric, run
from lib.kselftest import defer, ksft_eq
from lib.traffic import Background, Flow, check_both_ways, new_group, payload
from lib.vhca import Port, set_latency, spare_adapter
from lib.wait import wait_equal

# With a delay, sends are sure to be outstanding when the QPs go.
LATENCIES = {"quick": 0, "slow": 20_000}


def flood(ours, peers, latency):
    """Returns once RC and multicast packets are crossing the port of `ours` both ways."""
    flows = []
    for peer in peers:
        for sender, receiver in (ours, peer), (peer, ours):
            flows.append((Flow(sender, receiver).warm(), [100, 30000]))
            group = Flow(sender, receiver, to=new_group(4)).warm()
            flows.append((group, [9000 if sender.ours else 1400]))
    packets = [(flow, payload(size)) for flow, sizes in flows for size in sizes]
    for flow, _ in flows:
        flow.tx.setblocking(False)
        flow.discard()

    def send_one_of_each():
        for flow, data in packets:
            with contextlib.suppress(OSError):
                flow.tx.sendto(data, flow.destination)

    defer(set_latency, 0)
    set_latency(latency)
    tally = ours.port.tally()
    background = Background(send_one_of_each)
    for name in "rc_tx_packets", "rc_rx_packets", "mcast_tx_packets", "mcast_rx_packets":
        tally.wait(name, 20)
    return background


def end(background):
    background.stop()
    set_latency(0)


def check_recovery(ours, peers):
    fabric.restart_links()
    for peer in peers:
        check_both_ways(ours, peer)


@case((), LATENCIES)
def link_goes_down(other, ours, intree, latency):
    background = flood(ours, [other, intree], latency)
    ours.set_link(up=False)
    ours.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    end(background)

    # The peers are left alone here, so they must find out for themselves.
    ours.set_link(up=True)
    ours.wait_carrier()
    for peer in other, intree:
        check_both_ways(ours, peer)


@case()
def link_flaps(other, ours, intree):
    """Each round meets the joins and connects of the last at another stage."""
    background = flood(ours, [other, intree], 1000)
    for number in range(8):
        ours.set_link(up=False)
        ours.set_link(up=True)
        if number % 2:
            ours.wait_carrier()
            background.wait_progress()
    end(background)
    check_recovery(ours, [other, intree])


@case()
def link_goes_down_while_connecting(other, ours, intree):
    """One connection waits for its REP with a backlog, and another for its RTU."""
    fabric.restart_links()
    ours.pin_neighbour(other)
    intree.pin_neighbour(ours)
    tally = ours.port.tally()
    ours.port.drop_cm("req")
    ours.port.drop_cm("rep")
    Flow(ours, other).forbid_fragments().send([9000] * 4)
    Flow(intree, ours).send([9000])
    tally.wait("cm_dropped_req")
    tally.wait("cm_dropped_rep")
    ours.set_link(up=False)
    ours.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    for kind in "req", "rep":
        ours.port.drop_cm(kind, 0)
    check_recovery(ours, [other, intree])


@case((), LATENCIES)
def module_is_removed(other, ours, intree, latency):
    # What the IB core holds on an adapter that no driver serves.
    bare = spare_adapter("vhca9")
    Port(bare).wait_active()
    background = flood(ours, [other, intree], latency)
    run("rmmod", MODULE)
    end(background)
    for host in other, ours:
        ksft_eq(host.attribute("mode").exists(), False)
        wait_equal(
            f"objects of {host.adapter.name} beyond the core's",
            lambda host=host: dict(host.adapter.objects().items() - bare.objects().items()),
            {},
        )

    run("modprobe", MODULE, "hcas=vhca0,vhca1")
    other, ours = fabric.attach({host.number: host.port for host in (other, ours)})
    check_recovery(ours, [other, intree])


@case((), LATENCIES)
def adapter_is_removed(other, ours, intree, latency):
    """vhca counts a violation for each object that is left on the adapter."""
    options = (ours.adapter.controls / "options").read_text()
    background = flood(ours, [other, intree], latency)
    ours.adapter.remove()
    end(background)
    ksft_eq(ours.attribute("mode").exists(), False)
    check_both_ways(other, intree)

    ours.adapter.add(options)
    (ours,) = fabric.attach({ours.number: ours.port})
    check_recovery(ours, [other, intree])


if __name__ == "__main__":
    main()
