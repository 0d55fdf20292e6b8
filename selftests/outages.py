#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Measures what each fault costs with this driver and with the in-tree one."""

import argparse
import sys
import time

from lib import scenarios
from lib.fabric import fabric
from lib.kselftest import KsftFailEx, deferring
from lib.load import Pulse, press
from lib.traffic import RC, Flow

DRIVERS = ["ours", "intree"]
INTERVAL = 0.01
# Traffic that has not come back by then counts as gone for good.
PATIENCE = 90
# Traffic must flow for this long, since a fault can take a while to bite.
STEADY = 3


def watch(pulse, since):
    """Returns the datagrams lost and the outage, which is None if it did not end."""
    time.sleep(STEADY)
    moment = time.time()
    while not (back := pulse.flows_since(moment)) and time.time() < since + PATIENCE:
        time.sleep(0.5)
    pulse.stop()
    time.sleep(1)
    return pulse.lost(), pulse.outage(since) if back else None


def mishap(fault):
    return lambda near, far, _third: watch(*scenarios.meet(fault, near, far, INTERVAL))


def upheaval(strike):
    def measure(near, far, _third):
        pulse = scenarios.pulse_every_way(near, far, INTERVAL)
        time.sleep(STEADY)
        strike(near, far)
        return watch(pulse, time.time())

    return measure


def silent_upheaval(strike):
    """It strikes an in-tree peer, which announces nothing and sends nothing."""

    def measure(near, _far, third):
        pulse = Pulse([Flow(near, third).warm(RC)], INTERVAL)
        time.sleep(STEADY)
        strike(near, third)
        return watch(pulse, time.time())

    return measure


def another_peer_dies(near, far, third):
    press(Flow(near, third).warm(RC), INTERVAL)
    pulse = Pulse([Flow(near, far).warm(RC)], INTERVAL)
    third.port.stall()
    return watch(pulse, time.time())


def link_down(near, far, _third):
    return None, scenarios.time_link_down_with_nothing_answering(far, near)


FAULTS = (
    {name: mishap(fault) for name, fault in scenarios.MISHAPS.items()}
    | {"another_peer_dies": another_peer_dies}
    | {name: upheaval(strike) for name, strike in scenarios.UPHEAVALS.items()}
    | {f"silent_{name}": silent_upheaval(strike) for name, strike in scenarios.OF_ONE_PEER.items()}
    | {"link_down": link_down}
)


def cells(driver, fault):
    """Each measurement has a new fabric, so that none inherits another's damage."""
    fabric.require(f"{driver} {driver} intree")
    try:
        with deferring():
            lost, outage = FAULTS[fault](*fabric.hosts())
    finally:
        fabric.remove()
    return ["" if lost is None else lost, "no end" if outage is None else f"{outage * 1000:.0f}"]


def print_row(first, rest):
    print(f"| {first:<27} |" + "".join(f" {cell:>14} |" for cell in rest), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join([*DRIVERS, *FAULTS])}")
    names = [name.lower().replace("in-tree", "intree") for name in parser.parse_args().names]
    names = [name.replace("-", "_") for name in names]
    for name in set(names) - {*DRIVERS, *FAULTS}:
        parser.error(f"'{name}' is neither a driver nor a fault")
    drivers = [driver for driver in DRIVERS if driver in names] or DRIVERS
    faults = [fault for fault in FAULTS if fault in names] or FAULTS

    headings = [f"{driver}: {unit}" for driver in drivers for unit in ("lost", "ms")]
    print_row("Fault", headings)
    print_row("-" * 27, ["-" * 13 + ":"] * len(headings))
    for fault in faults:
        try:
            print_row(fault, [cell for driver in drivers for cell in cells(driver, fault)])
        except KsftFailEx as failure:
            sys.exit(f"{fault}: {failure}")


if __name__ == "__main__":
    main()
