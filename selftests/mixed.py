#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""A site in the middle of moving over: both drivers, on both kinds of card."""

import itertools

from lib.cases import IP_VERSIONS, Pair, case, main
from lib.checksums import expect_good_checksums
from lib.ethtool import Statistics
from lib.kselftest import ksft_eq
from lib.traffic import MULTICAST, RC, UD, Flow, Stream, new_group
from lib.vhca import UD_MTU
from lib.wait import wait_for

HOSTS = {
    "ours_mlx4": "ours",
    "ours_mlx5": "ours:hca=mlx5",
    "intree_mlx4": "intree",
    "enhanced": "enhanced:hca=mlx5",
}
LAYOUT = " ".join(HOSTS.values())
PAIRS = [
    Pair(f"{one}_to_{other}", sender, receiver)
    for (sender, one), (receiver, other) in itertools.permutations(enumerate(HOSTS), 2)
]
ENHANCED = len(HOSTS)
LARGE = 60000


def best_transport(*hosts):
    return UD if ENHANCED in [host.number for host in hosts] else RC


def is_connected_in_tree(host):
    return not host.ours and host.number != ENHANCED


def mixed_case(function):
    return case(PAIRS, IP_VERSIONS, layout=LAYOUT, brief="ipv4")(function)


@mixed_case
def tcp(sender, receiver, version):
    transport = best_transport(sender, receiver)
    expect_good_checksums(receiver)
    Flow(sender, receiver, version).warm(transport)
    counts = Statistics(sender)
    Stream(sender, receiver, version).check(transport, chunks=1)
    if sender.ours:
        ksft_eq(counts["tx_dropped"], 0)


@mixed_case
def large_udp(sender, receiver, version):
    transport = best_transport(sender, receiver)
    expect_good_checksums(receiver)
    flow = Flow(sender, receiver, version).warm(transport)
    if is_connected_in_tree(sender) and transport == UD:
        # That driver drops the first large datagram, and only then tells the stack of the MTU.
        flow.send([LARGE])
        route = f"ip route get {receiver.addresses[version]}"
        wait_for("the path MTU", lambda: f"mtu {UD_MTU}" in sender.run(route).stdout)
    flow.check(transport, [1400, 9000, LARGE])


@mixed_case
def multicast(sender, receiver, version):
    # In connected mode the in-tree driver drops what is above the UD MTU.
    sizes = [1, UD_MTU - 48] + [LARGE] * (not is_connected_in_tree(sender))
    Flow(sender, receiver, version, to=new_group(version)).warm().check(MULTICAST, sizes)


if __name__ == "__main__":
    main()
