#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Taking things away while packets are on their way in both directions."""

from lib.cases import case, main
from lib.fabric import MODULE, fabric, run
from lib.kselftest import ksft_eq
from lib.load import Flood
from lib.traffic import Flow, check_both_ways
from lib.vhca import ON_VHCA, Port, spare_adapter
from lib.wait import wait_equal

# With a delay, sends are sure to be outstanding when the QPs go.
LATENCIES = {"quick": 0, "slow": 20_000}


def check_recovery(ours, peers):
    fabric.restart_links()
    for peer in peers:
        check_both_ways(ours, peer)


@case((), LATENCIES)
def link_goes_down(other, ours, intree, latency):
    flood = Flood(ours, [other, intree], latency)
    ours.set_link(up=False)
    ours.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    flood.stop()

    # The peers are left alone here, so they must find out for themselves.
    ours.set_link(up=True)
    ours.wait_carrier()
    for peer in other, intree:
        check_both_ways(ours, peer)


@case()
def link_flaps(other, ours, intree):
    """Each round meets the joins and connects of the last at another stage."""
    flood = Flood(ours, [other, intree], 1000)
    for number in range(8):
        ours.set_link(up=False)
        ours.set_link(up=True)
        if number % 2:
            ours.wait_carrier()
            flood.wait_progress()
    flood.stop()
    check_recovery(ours, [other, intree])


@case()
def link_goes_down_while_connecting(other, ours, intree):
    """One connection waits for its REP with a backlog, and another for its RTU."""
    fabric.restart_links()
    ours.pin_neighbour(other)
    intree.pin_neighbour(ours)
    tally = ours.port.tally()
    ours.port.drop("req")
    ours.port.drop("rep")
    Flow(ours, other).forbid_fragments().send([9000] * 4)
    Flow(intree, ours).send([9000])
    tally.wait("dropped_req")
    tally.wait("dropped_rep")
    ours.set_link(up=False)
    ours.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    for kind in "req", "rep":
        ours.port.drop(kind, 0)
    check_recovery(ours, [other, intree])


@case((), LATENCIES, needs=ON_VHCA)
def module_is_removed(other, ours, intree, latency):
    # What the IB core holds on an adapter that no driver serves.
    bare = spare_adapter("vhca9")
    Port(bare).wait_active()
    flood = Flood(ours, [other, intree], latency)
    run("rmmod", MODULE)
    flood.stop()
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
    flood = Flood(ours, [other, intree], latency)
    ours.adapter.remove()
    flood.stop()
    ksft_eq(ours.attribute("mode").exists(), False)
    check_both_ways(other, intree)

    ours.adapter.add(options)
    (ours,) = fabric.attach({ours.number: ours.port})
    check_recovery(ours, [other, intree])


if __name__ == "__main__":
    main()
