# SPDX-License-Identifier: GPL-2.0
"""Strikes rounds of random faults under traffic, which must come back after each."""

import argparse
import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from random import Random

from lib import ethtool, vhca
from lib.fabric import fabric
from lib.kselftest import KsftFailEx, ksft_exit, ksft_pr, ksft_run

from .faults import Hosts, Step, plan
from .scope import scope
from .traffic import Traffic

LAYOUT = "ours ours ours:srq=0"
# Seconds after each step, and before the faults are lifted. The longest outlasts a stalled queue's
# and a connection attempt's limits in the driver.
GAPS = [0, 0, 0.05, 0.5]
DURATIONS = [0.1, 0.5, 0.5, 1, 1, 3, 6]


def nonzero(counts: dict[str, int]) -> str:
    return " ".join(f"{name}={count}" for name, count in counts.items() if count)


def describe(hosts: Hosts) -> None:
    for host in hosts:
        with contextlib.suppress(OSError):
            ksft_pr(f"{host}: port {host.port.read('state')}, {nonzero(host.adapter.objects())}")
            ksft_pr(f"  vhca: {nonzero(vhca.read_counts(host.port.controls / 'counters'))}")
            ksft_pr(f"  {host.read('operstate')}: {nonzero(ethtool.Statistics(host).totals())}")
            ksft_pr(f"  address {host.read('address')}", host.run("ip neighbour").stdout)


@contextlib.contextmanager
def described_on_failure(hosts: Hosts) -> Iterator[None]:
    try:
        yield
    except Exception:
        describe(hosts)
        raise


def strike_and_lift(steps: list[Step], rng: Random) -> None:
    with scope():
        for step in steps:
            ksft_pr(f"  {step.name}")
            step.strike()
            time.sleep(rng.choice(GAPS))
        time.sleep(rng.choice(DURATIONS))


def play_round(hosts: Hosts, traffic: Traffic, rng: Random) -> float:
    """Returns the time from the end of the faults until every flow was back."""
    steps = plan(rng, hosts)
    with scope(), contextlib.ExitStack() as groups:
        groups.enter_context(traffic.to_groups(rng))
        strike_and_lift(steps, rng)
        if repair := steps[-1].repair:
            # The sockets' memberships went with the interface.
            groups.close()
            repair()
            groups.enter_context(traffic.to_groups(rng))
        for host in hosts:
            host.set_link(up=True)
        lifted = time.monotonic()
        traffic.wait_flowing()
        outage = time.monotonic() - lifted
    if violations := nonzero(vhca.violations()):
        raise KsftFailEx(f"vhca counted violations: {violations}")
    return outage


def traffic_outlives_random_faults(settings: argparse.Namespace) -> None:
    fabric.require(LAYOUT)
    hosts = fabric.hosts()
    traffic = Traffic(hosts, Random(settings.seed))
    outages = []
    with described_on_failure(hosts):
        traffic.wait_flowing()
        start = time.monotonic()
        for number in itertools.count(settings.round):
            ksft_pr(f"round {number} of seed {settings.seed}, at {time.monotonic() - start:.0f} s")
            outages.append(play_round(hosts, traffic, Random(f"{settings.seed} {number}")))
            ksft_pr(f"  all flows are back after {outages[-1]:.1f} s")
            is_late = time.monotonic() - start >= 60 * settings.minutes
            if is_late or len(outages) == settings.rounds:
                break
        traffic.stop()
        for host in hosts:
            host.set_link(up=False)
            host.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    ksft_pr(f"{len(outages)} rounds; the slowest recovery took {max(outages):.1f} s")
    ksft_pr(f"checked {traffic.summary()}")


def fabric_is_removed_cleanly(_settings: argparse.Namespace) -> None:
    fabric.remove()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m soak", description=__doc__)
    parser.add_argument("--minutes", type=int, required=True, help="start no round after this")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--round", type=int, default=1, help="the round to start with")
    parser.add_argument("--rounds", type=int, default=0, help="the most rounds; 0 is no limit")
    settings = parser.parse_args()
    # ksft_run() would take them for its own.
    del sys.argv[1:]
    ksft_run([traffic_outlives_random_faults, fabric_is_removed_cleanly], args=(settings,))
    ksft_exit()


main()
