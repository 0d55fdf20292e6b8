#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The kernel's RDS over RDMA, and so rdma_cm, between our interfaces in the first namespace.

rdma_cm asks the driver which interface a request is for, and rejects it if the answer has no route
to the sender. So the interface under test is the one that accepts the connection.
"""

import os

from lib import links, netlink, rds
from lib.cases import IP_VERSIONS, case, main
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_gt, ksft_true
from lib.links import RED, is_ready, new_bond, second_port
from lib.wait import settle, wait_for

# Each adapter's second port is left in the first namespace.
LAYOUT = "ours:ports=2 ours:ports=2,max_inline=956 ours:ports=2,dma=virtual;recv_queue_size=32"
SIZES = [1, 4096, 4097, 60000]
# More pages than one work request of RDS takes.
REGION = 100_000
CHILDREN = {"by_pkey": (RED, 4), "by_ipv4_address": (0xFFFF, 4), "by_ipv6_address": (0xFFFF, 6)}


def start(link, subnet, number):
    """The peer is on this machine too, and must still be reached across the fabric."""
    link.sysctl(f"ipv4/conf/{link.interface}/accept_local", "1")
    link.sysctl(f"ipv4/conf/{link.interface}/arp_ignore", "1")
    link.sysctl(f"ipv4/conf/{link.interface}/rp_filter", "0")
    # With the usual link-local address, every interface would have a route to every peer.
    link.sysctl(f"ipv6/conf/{link.interface}/addr_gen_mode", "1")
    defer(link.set_link, up=False)
    link.start(subnet, number)
    # rdma_cm would loop any other local IPv6 address back inside one adapter.
    link.addresses[6] = f"fe80::{subnet}:{number}"
    netlink.add_address(link, link.addresses[6], 112).check()
    defer(netlink.delete_address, link, link.addresses[4], 24)
    return link


def pair(one, other):
    return [start(second_port(host), 1, number) for number, host in enumerate((one, other), 1)]


def exchange(caller, callee, data=b"hello"):
    for sender, receiver in (caller, callee), (callee, caller):
        sender.send(receiver, data)
        ksft_true(receiver.receive().data == data, f"a message of {len(data)} bytes differs")


def connect(near, far, version=4):
    """Fails unless the request goes from one link's port to the other's, and is accepted."""
    caller, callee = rds.Endpoint(near, version), rds.Endpoint(far, version)
    sent, received = near.port.tally(), far.port.tally()
    exchange(caller, callee)
    ksft_ge(sent["cm_tx_req"], 1)
    ksft_ge(received["cm_tx_rep"], 1)
    return caller, callee


def check_write(writer, owner, port):
    """`port` is the owner's."""
    data, lent = os.urandom(REGION), rds.Memory(bytes(REGION))
    counts = port.tally()
    cookie = owner.lend(writer, lent)
    writer.transfer(owner, cookie, rds.Memory(data), rds.WRITE, then=b"written")
    ksft_eq(owner.receive().data, b"written")
    ksft_true(lent.read() == data, "the message came before the data")
    ksft_eq(writer.transfer_status(), 0)
    owner.take_back(cookie)

    def is_invalidated():
        """RDS keeps the region until its offer is acknowledged, and only a message does that."""
        exchange(owner, writer)
        return counts["invalidations"]

    wait_for("the region's invalidation", is_invalidated)
    expected = {"rdma_write_bytes": REGION, "rdma_read_bytes": 0, "registrations": 1}
    ksft_eq({name: counts[name] for name in expected}, expected)


@case((), IP_VERSIONS, layout=LAYOUT)
def messages_pass_the_interfaces_by(one, other, _third, version):
    near, far = pair(one, other)
    rds.load(near, far)
    caller, callee = connect(near, far, version)
    tallies = [link.port.tally() for link in (near, far)]
    before = int(far.read("statistics/rx_bytes"))
    for size in SIZES:
        exchange(caller, callee, os.urandom(size))
    for tally in tallies:
        ksft_gt(tally["rc_rx_bytes"], sum(SIZES))
    ksft_gt(4096, int(far.read("statistics/rx_bytes")) - before)


@case(layout=LAYOUT)
def write_lands_before_its_message(one, _other, third):
    near, far = pair(one, third)
    rds.load(near, far)
    caller, callee = connect(near, far)
    check_write(caller, callee, far.port)
    check_write(callee, caller, near.port)
    for link in near, far:
        link.adapter.wait_objects(mr_registered=0)


@case((), {"fenced": rds.FENCE, "unfenced": 0}, layout=LAYOUT)
def message_waits_for_a_late_read_only_behind_a_fence(one, other, _third, fence):
    """The owner reuses its memory as soon as it hears that it has been read."""
    near, far = pair(one, other)
    rds.load(near, far)
    reader, owner = connect(near, far)
    data, reused = os.urandom(REGION), os.urandom(REGION)
    lent, fetched = rds.Memory(data), rds.Memory(bytes(REGION))
    cookie = owner.lend(reader, lent)
    counts = far.port.tally()

    delay = near.port.hold("read")
    reader.transfer(owner, cookie, fetched, rds.READ | fence, then=b"done")
    delay.wait()
    if fence:
        settle()
        ksft_true(owner.is_quiet(), "the message overtook the READ")
        ksft_eq(counts["rdma_read_bytes"], 0)
        delay.end()
    ksft_eq(owner.receive().data, b"done")
    lent.write(reused)
    delay.end()

    ksft_eq(reader.transfer_status(), 0)
    ksft_true(fetched.read() == (data if fence else reused), "the READ got other data")
    ksft_eq((counts["rdma_read_bytes"], counts["rdma_refused"]), (REGION, 0))


@case((), CHILDREN, layout=LAYOUT)
def child_and_parent_are_told_apart(one, other, _third, variant):
    pkey, version = variant
    links.require_partitions()
    parents = pair(one, other)
    near, far = (start(links.by_netlink(link, pkey), 2, n) for n, link in enumerate(parents, 1))
    rds.load(near, far, *parents)
    check_write(*connect(near, far, version), far.port)
    connect(*parents, version)


@case(layout=LAYOUT)
def bond_is_found_and_the_connection_follows_a_failover(one, other, third):
    members = [second_port(host) for host in (other, third)]
    near, bond = start(second_port(one), 1, 1), start(new_bond(members), 1, 9)
    wait_for("both members to be ready", lambda: all(map(is_ready, members)))
    name = bond.read("bonding/active_slave")
    active, backup = sorted(members, key=lambda member: member.interface != name)
    bond.port = active.port
    rds.load(near, bond, *members)
    caller, callee = connect(near, bond)
    check_write(caller, callee, active.port)

    # With another interface on its P_Key, the member is found only by the bond's address.
    links.by_netlink(backup, 0xFFFF)
    accepted = backup.port.tally()
    defer(active.port.set_cable, "up")
    active.port.set_cable("down")
    wait_for("the failover", lambda: bond.read("bonding/active_slave") == backup.interface)
    exchange(caller, callee)
    check_write(caller, callee, backup.port)
    ksft_gt(accepted["rc_rx_packets"], 0)

    # Either end may have made that connection. This one the bond has to accept.
    bond.port = backup.port
    near.addresses[4] = "198.18.1.5"
    netlink.add_address(near, near.addresses[4], 24).check()
    defer(netlink.delete_address, near, near.addresses[4], 24)
    connect(near, bond)


if __name__ == "__main__":
    main()
