#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""A route is given up when the subnet administrator says no, and kept when it says nothing."""

import time

from lib import debugfs, links, mad, opensm, scenarios
from lib.cases import OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import fabric
from lib.kernel import Log, shorten_idle_time
from lib.kselftest import defer, ksft_eq
from lib.load import Pulse
from lib.packets import ETH_P_IP, Tap, header, udp_packet
from lib.traffic import RC, UD, Flow, check_recovery, payload
from lib.wait import settle, wait_equal

LAYOUT = "ours ours ours;recv_queue_size=32"

MODES = {"datagram": UD, "connected": RC}
SILENT = "the subnet manager does not answer"
BACK = "the subnet manager answers again"


def use_transport(transport, *hosts):
    for host in hosts:
        defer(host.write, "mode", "connected\n")
        host.write("mode", "connected\n" if transport == RC else "datagram\n")


def kill_sm(near):
    """Its host then refuses every request."""
    opensm.stop()
    return defer(opensm.start, near.port)


def hang_sm(_near):
    opensm.pause()
    return defer(opensm.resume)


SM_FAULTS = {"killed": kill_sm, "hung": hang_sm}


def pass_lid_on(near, gone, heir, *options):
    """Unplugs `gone`, and has a new subnet manager give its LID to `heir`."""
    ksft_eq(gone.link_address()[:4], heir.link_address()[:4], "equal QP numbers")
    fabric.spoil()
    lid = gone.port.lid()
    opensm.stop()
    gone.port.set_cable("down")
    opensm.set_lids({near.port: near.port.lid(), heir.port: lid})
    opensm.start(near.port, *options)
    heir.wait_carrier()
    ksft_eq(heir.port.lid(), lid)


def check_nothing_reaches(heir, flow):
    tap = Tap(heir, ETH_P_IP)
    for _ in range(10):
        (datagram,) = flow.send([1000])
        ksft_eq(tap.find(datagram, 0.3), None)


@case((), MODES, layout=LAYOUT, brief="connected")
def refused_route_is_not_used(near, gone, heir, transport):
    use_transport(transport, near)
    near.pin_neighbour(gone)
    flow = Flow(near, gone).warm(transport)
    pass_lid_on(near, gone, heir)
    check_nothing_reaches(heir, flow)
    debugfs.wait_peer(near, gone.link_address(), state="unreachable", last_error="sa-refused")
    near.adapter.wait_objects(qp_rc=0)
    kill_sm(near)
    check_nothing_reaches(heir, flow)


@case(layout=LAYOUT, brief=False)
def route_is_not_used_while_a_new_subnet_manager_is_asked(near, gone, heir):
    use_transport(UD, near)
    near.pin_neighbour(gone)
    flow, tap = Flow(near, gone).warm(), Tap(heir, ETH_P_IP)
    pulse = Pulse([flow], 0.01)
    late = near.port.hold("path_reply")
    pass_lid_on(near, gone, heir)
    late.end()
    debugfs.wait_peer(near, gone.link_address(), state="unreachable")
    pulse.stop()
    ksft_eq(tap.find(b"", 0.1), None)


@case(layout=LAYOUT)
def route_is_not_used_once_its_lid_is_another_ports(near, gone, heir):
    """No event tells `near` of the change, and the SA answers only its query for `heir`."""
    use_transport(UD, near)
    near.pin_neighbour(gone)
    flow = Flow(near, gone).warm()
    scenarios.save_memberships(near, gone)
    pass_lid_on(near, gone, heir, "--sadb_file", str(opensm.MEMBERSHIPS))
    near.pin_neighbour(heir)
    near.port.drop("path_query", after=1)
    Flow(near, heir).check(UD, [1000])
    check_nothing_reaches(heir, flow)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def qp_number_that_another_partition_has_now_gets_nothing(sender, receiver):
    """The port is still in the old partition, so the path and the LID are right."""
    links.require_partitions()
    source = links.by_netlink(sender, links.RED).start(1, 1)
    heir = links.by_netlink(receiver, links.BLUE).start(1, 2)
    flow, counts, tap = Flow(source, heir), Statistics(heir), Tap(heir, ETH_P_IP)
    sock, sent = Tap(source, 0).sock, Statistics(source)
    for flags in 0x80, 0:
        address = bytes([flags]) + heir.link_address()[1:]
        sock.send(header(address, ETH_P_IP) + udp_packet(flow, payload(1000)))
    counts.wait("cm_refused")
    sent.wait("tx_ud_fallback")
    ksft_eq(tap.find(b"", 1), None)


@case([OURS_TO_OURS], MODES, SM_FAULTS, layout=LAYOUT)
def idle_peers_talk_with_no_subnet_manager(near, far, transport, strike):
    def remembered():
        groups = [row for host in (near, far) for row in debugfs.rows(host, "groups")]
        peers = debugfs.rows(near, "peers") + debugfs.rows(far, "peers")
        return peers + [row for row in groups if row["membership"] == "send-only"]

    use_transport(transport, near, far)
    fabric.restart_links()
    flows = [Flow(*way, version) for way in ((near, far), (far, near)) for version in (4, 6)]
    for flow in flows:
        flow.warm(transport)
    # The announcements are over by then.
    time.sleep(4)
    strike(near)
    for host in near, far:
        host.run("ip neighbour flush dev ib0")
    shorten_idle_time()
    wait_equal("the peers and the send-only groups", remembered, [])
    for flow in flows:
        flow.expect(flow.send([1000]))
        flow.warm(transport).check(transport, [1400])


@case((), SM_FAULTS, layout=LAYOUT, brief=".")
def lost_subnet_manager_is_reported_once(near, asker, asked, strike):
    """The first host's ARP gets no answer, since the second can get no path to it."""

    def reports(text):
        return len(log.lines_with(text))

    fabric.restart_links()
    time.sleep(4)
    log, repair = Log(), strike(near)
    pulse = Pulse([Flow(asker, asked)], 0.5)
    debugfs.wait_peer(asked, asker.link_address(), state="resolving", last_error="sa-silent")
    wait_equal("the reports", lambda: reports(SILENT), 2)
    time.sleep(30)
    debugfs.wait_peer(asked, asker.link_address(), state="resolving", last_error="sa-silent")
    ksft_eq((reports(SILENT), reports(BACK)), (2, 0))
    repair.exec()
    pulse.wait_flowing()
    wait_equal("the reports of its return", lambda: reports(BACK), 2)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def absent_peer_is_not_blamed_on_the_subnet_manager(ours, peer):
    log = Log()
    defer(fabric.restart_links)
    defer(peer.port.set_cable, "up")
    flow = scenarios.first_flow(ours, peer)
    peer.port.set_cable("down")
    opensm.sweep()
    flow.send([64])
    debugfs.wait_peer(ours, peer.link_address(), state="unreachable", last_error="sa-refused")
    settle()
    ksft_eq(log.lines_with(SILENT), [])


@case([OURS_TO_OURS], layout=LAYOUT)
def parent_prefers_the_full_members_key(one, other):
    """Two limited members cannot talk."""
    defer(fabric.restart_links)
    for host in one, other:
        defer(mad.set_pkeys, host.port, mad.DEFAULT_PKEY)
        mad.set_pkeys(host.port, mad.DEFAULT_PKEY & 0x7FFF, mad.DEFAULT_PKEY)
    check_recovery(one, other)


if __name__ == "__main__":
    main()
