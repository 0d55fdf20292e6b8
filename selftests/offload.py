#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Checksum offload and LSO sends, on adapters with the quirks of real ones.

Asking for either on RC is a violation, which fails the case.
"""

from lib.cases import Pair, case, main
from lib.checksums import VALID, checksum_errors, expect_good_checksums, send_bad, state_at_arrival
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_in
from lib.scenarios import first_flow
from lib.traffic import MULTICAST, RC, UD, Background, Flow, Stream, check_both_ways
from lib.vhca import HCA, OFFLOADS, ON_MLX4, UD_MTU, lengthen_links

# The last adapter advertises checksums but has no LSO. On mlx5 the first has the basic offloads
# alone, the second both kinds, and the last only the enhanced ones.
LAYOUT = {
    "vhca": f"ours:csum=1,lso=1 ours:{OFFLOADS} intree:{OFFLOADS} ours:csum=1",
    "mlx4": "ours ours intree ours:lso=0",
    "mlx5": "ours:enhanced=0,deth_sqpn=0 ours intree ours:basic_offloads=0",
}[HCA]
PLAIN = "csum=0,lso=0" if ON_MLX4 else "basic_offloads=0,enhanced=0"
BETWEEN_OURS = [Pair("first_to_second", 0, 1), Pair("second_to_first", 1, 0)]
WITH_INTREE = [
    Pair("first_to_intree", 0, 2),
    Pair("second_to_intree", 1, 2),
    Pair("intree_to_first", 2, 0),
    Pair("intree_to_second", 2, 1),
]
WITHOUT_LSO = [Pair("from_it", 3, 0)]

SMALL_SIZES = [1, 2, 63, 1400, UD_MTU - 28]


def use_datagram_mode(*hosts):
    for host in hosts:
        defer(host.write, "mode", "connected\n")
        host.write("mode", "datagram\n")


def offloads_used(sender, receiver, transport, version=4):
    """Moves TCP and UDP, and names what the sender's adapter was asked to do."""
    expect_good_checksums(receiver)
    stream = Stream(sender, receiver, version)
    flow = Flow(sender, receiver, version).warm(transport)
    sent = sender.port.tally()
    stream.check(transport, chunks=1)
    flow.check(transport, [*SMALL_SIZES[:-1], 9000])
    return {name for name in ("csum_inserted", "csum_ignored", "lso_sends") if sent[name]}


@case(BETWEEN_OURS + WITH_INTREE, layout=LAYOUT)
def datagram_mode_offloads(sender, receiver):
    use_datagram_mode(sender, receiver)
    sent = sender.port.tally()
    ksft_eq(offloads_used(sender, receiver, UD), {"csum_inserted", "lso_sends"})
    ksft_gt(sent["lso_segments"], 2 * sent["lso_sends"])

    for to, transport in (None, UD), ("255.255.255.255", MULTICAST):
        flow = Flow(sender, receiver, to=to).warm()
        sent = sender.port.tally()
        flow.check(transport, SMALL_SIZES)
        ksft_ge(sent["csum_inserted"], len(SMALL_SIZES))
        ksft_eq(state_at_arrival(flow), VALID)


@case(BETWEEN_OURS, layout=LAYOUT)
def ipv6_is_left_to_the_stack(sender, receiver):
    use_datagram_mode(sender, receiver)
    ksft_eq(offloads_used(sender, receiver, UD, 6), set())


@case(BETWEEN_OURS, {"ud": UD, "rc": RC}, layout=LAYOUT)
def bad_checksum_is_dropped(sender, receiver, transport):
    if transport == UD:
        use_datagram_mode(sender)
    flow = Flow(sender, receiver).warm(transport)
    before = checksum_errors(receiver)
    send_bad(flow, receiver)
    flow.check(transport, [1400])
    ksft_eq(checksum_errors(receiver), before + 1)


@case(BETWEEN_OURS, layout=LAYOUT)
def rc_has_no_offloads(sender, receiver):
    ksft_eq(offloads_used(sender, receiver, RC), set())
    ksft_eq(state_at_arrival(Flow(sender, receiver).warm(RC)), 0)


@case(BETWEEN_OURS, layout=LAYOUT)
def mode_flips_under_tcp(sender, receiver):
    """The delay keeps LSO sends waiting in the queues when the mode changes."""
    use_datagram_mode(sender)
    expect_good_checksums(receiver)
    traffic = Background(Stream(sender, receiver).move_chunk)
    lengthen_links(2000)
    for mode, counter in [("datagram", "lso_sends"), ("connected", "rc_tx_packets")] * 3:
        sender.write("mode", f"{mode}\n")
        sender.port.tally().wait(counter, 4)
    traffic.wait_progress()


@case(BETWEEN_OURS[1:], layout=LAYOUT)
def packet_that_waits_through_a_mode_change_gets_its_checksum(sender, receiver):
    use_datagram_mode(sender)
    expect_good_checksums(receiver)
    defer(fabric.restart_links)
    flow = first_flow(sender, receiver)
    reply = sender.port.hold("path_reply")
    datagrams = flow.send(SMALL_SIZES)
    reply.wait()
    sender.write("mode", "connected\n")
    reply.end()
    flow.expect_in_any_order(datagrams)


@case(BETWEEN_OURS[1:], layout=LAYOUT)
def segments_above_the_mtu_are_cut_again(sender, receiver):
    """A route, like a bond, can promise TCP more than the interface carries."""
    use_datagram_mode(sender)
    route = f"{receiver.addresses[4]} dev ib0 mtu lock 9000"
    sender.run(f"ip route add {route}")
    defer(sender.run, f"ip route delete {route}")
    counts = Statistics(sender)
    Stream(sender, receiver).check(UD, chunks=1)
    ksft_gt(counts["tx_split"], 0)
    ksft_eq(counts["tx_drop_too_big"], 0)


@case(BETWEEN_OURS[1:], layout=LAYOUT)
def ethtool_turns_them_off(sender, receiver):
    use_datagram_mode(sender, receiver)
    defer(sender.run, "ethtool -K ib0 tx on tso on")
    for feature, left in ("tso", {"csum_inserted"}), ("tx", set()):
        sender.run(f"ethtool -K ib0 {feature} off")
        ksft_eq(offloads_used(sender, receiver, UD), left)
    defer(receiver.run, "ethtool -K ib0 rx on")
    receiver.run("ethtool -K ib0 rx off")
    ksft_eq(state_at_arrival(Flow(sender, receiver).warm()), 0)


@case(WITHOUT_LSO, layout=LAYOUT)
def no_checksum_offload_without_lso(sender, receiver):
    """mlx5 advertises it, but would ignore the flag."""
    use_datagram_mode(sender, receiver)
    ksft_in("tx-checksum-ipv4: off [fixed]", sender.run("ethtool -k ib0").stdout)
    ksft_eq(offloads_used(sender, receiver, UD), set())
    ksft_eq(offloads_used(receiver, sender, UD), {"csum_inserted", "lso_sends"})


@case([Pair("plain", 0, 1)], layout=f"ours:{PLAIN} ours")
def firmware_without_offloads_carries_all(plain, other):
    check_both_ways(plain, other)
    use_datagram_mode(plain, other)
    ksft_eq(offloads_used(plain, other, UD), set())
    ksft_eq(state_at_arrival(Flow(other, plain).warm()), 0)


if __name__ == "__main__":
    main()
