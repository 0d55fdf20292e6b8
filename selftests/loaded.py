#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""loaded.py DRIVER: prints the benchmark's loaded cases as lines of JSON. It needs --icount."""

import json
import math
import sys

from lib import pressure
from lib.fabric import fabric
from lib.kselftest import deferring


def ping(load):
    return lambda near, far, _third: 1000 * pressure.ping_under(load, near, far)


def connection_beside_dead_peers(near, live, dead):
    pressure.greet_dead_peers(near, dead)
    return 1000 * pressure.time_first_connection(near, live)


def queries(*hosts):
    at_start, _pulse = pressure.queries_at_start(hosts)
    return at_start + sum(pressure.queries_after_restart(hosts))


# The third host always has the in-tree driver.
CASES = {
    "saturated_port": ping(pressure.saturate_port),
    "saturated_by_tcp": ping(pressure.saturate_port_by_tcp),
    "overloaded_peer": ping(pressure.overload_peer),
    "long_link": ping(pressure.flood_long_link),
    "forwarded_tcp": ping(pressure.forward_tcp_on_long_link),
    "slow_peer": lambda *hosts: 100 * pressure.share_beside_slow_peer(*hosts),
    "blocking_socket": lambda near, far, _third: pressure.lost_on_long_link(near, far),
    "long_tcp": lambda near, far, _third: pressure.tcp_on_long_link(near, far),
    "small_segments": lambda near, _far, third: 1000 * pressure.time_small_segments(near, third),
    "dead_peers": connection_beside_dead_peers,
}


def measure(driver, name, function):
    fabric.restart_links()
    with deferring():
        value = function(*fabric.hosts())
    record = {"kind": "loaded", "link": driver, "case": name}
    print(json.dumps(record | {"value": value if math.isfinite(value) else None}), flush=True)


def main():
    if sys.argv[1:] not in (["ours"], ["intree"]):
        sys.exit("usage: loaded.py ours|intree")
    driver = sys.argv[1]
    try:
        fabric.require(f"{driver} {driver} intree")
        for name, function in CASES.items():
            measure(driver, name, function)
        fabric.require(f"{driver} " * 8)
        measure(driver, "path_queries", queries)
    finally:
        fabric.remove()


if __name__ == "__main__":
    main()
