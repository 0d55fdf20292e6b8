#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Changes of the fabric that cut hosts off, and from which traffic must come back unaided."""

import os
import threading
import time

from lib import groups, links, mad, opensm, scenarios
from lib.cases import BRIEF, OURS_TO_INTREE, OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import MIXED, OURS_ONLY, fabric
from lib.kernel import Log, idle_seconds, shorten_idle_time
from lib.kselftest import defer, deferring, ksft_eq, ksft_ge, ksft_gt
from lib.load import Pulse
from lib.scenarios import OF_ONE_PEER, OTHER_PKEY, REBOOTS, UPHEAVALS, first_flow
from lib.traffic import MULTICAST, RC, UD, UDP_HEADERS, Flow, check_both_ways, new_group
from lib.vhca import ON_VHCA
from lib.wait import settle, wait_for

# Only cases that the brief scope leaves out need the third host.
LAYOUT = f"{OURS_ONLY if BRIEF else MIXED};recv_queue_size=32"

INTERVAL = 0.05
LONGEST_OUTAGE = 1
# The adapter takes 2 s to give up on a connection.
LONGEST_SILENT_OUTAGE = 4
# The IB core's, which nothing can cut short.
JOIN_TIMEOUT = 3
LONGEST_LINK_DOWN = 1.5
GREATEST_PATH_AGE = 300


def check_outage(pulse, longest=LONGEST_OUTAGE):
    """Call it when the fabric has become usable."""
    since = time.time()
    # A fault can take a while to bite.
    time.sleep(LONGEST_OUTAGE)
    pulse.wait_flowing()
    pulse.stop()
    ksft_ge(longest, pulse.outage(since))


@case([OURS_TO_OURS], layout=LAYOUT)
def link_down_waits_for_nothing(ours, peer):
    with deferring():
        ksft_ge(LONGEST_LINK_DOWN, scenarios.time_link_down_with_nothing_answering(ours, peer))
        ours.adapter.wait_objects(qp_rc=0, mcast_attachments=0)
    ours.restart()
    check_both_ways(ours, peer)


@case([OURS_TO_OURS], layout=LAYOUT, needs=ON_VHCA)
def link_down_does_not_wait_for_qp1(ours, peer):
    """The IB core frees a CM ID only once the ID's last message has been sent."""
    check_both_ways(ours, peer)
    sent = peer.port.tally()
    stall = ours.port.hold("gsi_send_wc")
    # Without this, a driver that does wait would keep RTNL for ever.
    rescue = threading.Timer(2 * LONGEST_LINK_DOWN, stall.end)
    rescue.start()
    start = time.monotonic()
    ours.set_link(up=False)
    ksft_ge(LONGEST_LINK_DOWN, time.monotonic() - start)
    rescue.join()
    sent.wait("cm_tx_drep", 2)
    ours.restart()
    check_both_ways(ours, peer)


ODD_REPLIES = {"wrong_dgid": "path_dgid", "error": "path_reply", "silence": None}


@case([OURS_TO_OURS], ODD_REPLIES, layout=LAYOUT, brief=".")
def path_queries_back_off(sender, receiver, kind):
    flow = first_flow(sender, receiver)
    fault = sender.port.fail(kind) if kind else sender.port.drop("path_reply")
    counts = Statistics(sender)
    pulse = Pulse([flow], 0.5)
    time.sleep(8)
    early = counts["sa_path_failures"]
    time.sleep(8)
    ksft_gt(early, counts["sa_path_failures"] - early, "failures in 8 s, and in the next 8")
    if not kind:
        ksft_ge(4, counts["sa_path_failures"], "timeouts of 1, 2, 4 and 8 s")
    fault.end()
    pulse.wait_flowing()
    pulse.stop()
    flow = Flow(sender, receiver).warm(RC)
    ksft_eq(counts["cm_opened"], 1)


@case([OURS_TO_OURS], layout=LAYOUT)
def repeated_sa_replies_are_harmless(sender, receiver):
    faults = [sender.port.repeat(kind) for kind in ("path_reply", "join_reply")]
    flow = first_flow(sender, receiver)
    flow.check(RC, [60000])
    Flow(sender, receiver, to=new_group(4)).warm().check(MULTICAST, [1400])
    for fault in faults:
        fault.wait()


@case([OURS_TO_OURS], {"refused": "fail", "unanswered": "drop"}, layout=LAYOUT, brief=False)
def broadcast_join_is_tried_again(ours, peer, how):
    counts = Statistics(ours)
    ours.set_link(up=False)
    fault = getattr(ours.port, how)("join_reply")
    ours.set_link(up=True)
    counts.wait("sa_join_failures", 2)
    ksft_eq(ours.read("carrier"), "0")
    fault.end()
    ours.wait_carrier()
    check_both_ways(ours, peer)


@case([OURS_TO_INTREE], layout=LAYOUT, brief=False, needs=ON_VHCA)
def old_path_is_queried_again(ours, peer):
    """Nothing that goes by UD ever fails, so nothing else would show that a LID has changed.

    It waits for minutes, which the guest's clock skips only with vhca.
    """
    defer(ours.restart)
    ours.restart()
    ours.pin_neighbour(peer, flags=0)
    flow = Flow(ours, peer)
    flow.check(UD, [1400])
    time.sleep(5)
    sent = ours.port.tally()
    end = time.monotonic() + GREATEST_PATH_AGE
    while not sent["sa_tx_path_query"] and time.monotonic() < end:
        time.sleep(5)
        flow.expect(flow.send([64]))
    ksft_gt(sent["sa_tx_path_query"], 0)


WAITS = {"path": ("path_query", None), "join": ("join_query", "239.255.47.254")}


@case([OURS_TO_OURS], WAITS, layout=LAYOUT)
def waiting_packet_costs_no_processor(ours, peer, wait):
    query, group = wait
    defer(ours.write, "mode", "connected\n")
    ours.write("mode", "datagram\n")
    first_flow(ours, peer)
    silence = ours.port.drop(query)
    flow = Flow(ours, peer, to=group)
    flow.send([1400])
    silence.wait()
    start, idle = time.monotonic(), idle_seconds()
    time.sleep(2)
    busy = (time.monotonic() - start) * os.cpu_count() - (idle_seconds() - idle)
    ksft_gt(1, busy, "seconds of work in two of waiting")


def set_pkeys_for_now(host, *pkeys):
    defer(mad.set_pkeys, host.port, mad.DEFAULT_PKEY)
    mad.set_pkeys(host.port, *pkeys)


@case([OURS_TO_OURS], layout=LAYOUT)
def carrier_follows_the_pkey(near, far):
    pulse = scenarios.pulse_every_way(near, far, INTERVAL)
    set_pkeys_for_now(far, 0, mad.DEFAULT_PKEY)
    far.wait_carrier(present=False)
    far.set_link(up=False)
    far.set_link(up=True)
    sent = far.port.tally()
    settle()
    ksft_eq(far.read("carrier"), "0", "opened with no P_Key at index 0")
    ksft_eq((sent["ud_tx_packets"], sent["rc_tx_packets"]), (0, 0))
    mad.set_pkeys(far.port, mad.DEFAULT_PKEY)
    check_outage(pulse)


@case([OURS_TO_OURS], layout=LAYOUT)
def nothing_is_sent_in_the_wrong_partition(near, far):
    """The port stays a member of the old partition, but the interface follows index 0."""
    scenarios.put_first(mad.DEFAULT_PKEY)
    pulse = scenarios.pulse_every_way(near, far, INTERVAL)
    outward = [Flow(far, near).warm(), Flow(far, near, to="255.255.255.255").warm()]
    set_pkeys_for_now(far, OTHER_PKEY, mad.DEFAULT_PKEY)
    wait_for("the new P_Key", lambda: int(far.read("pkey"), 16) == OTHER_PKEY)
    far.wait_carrier()
    for flow in outward:
        flow.send([1400])
        ksft_eq(flow.receive(1), None)
    mad.set_pkeys(far.port, mad.DEFAULT_PKEY, OTHER_PKEY)
    check_outage(pulse)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def slow_first_message_does_not_hide_a_reboot(near, far):
    """Its time must not pass for the length of the path."""
    flow = first_flow(near, far)
    # The announcements after link-up would put the connection on probation.
    time.sleep(4)
    near.port.drop("rc", 5)
    flow.expect(flow.send([64]))
    pulse = Pulse([flow], 0.02)
    time.sleep(JOIN_TIMEOUT)
    scenarios.reboot(far, new_qp_numbers=False)
    check_outage(pulse)


@case([OURS_TO_OURS], UPHEAVALS, layout=LAYOUT)
def traffic_is_back_within_a_second(near, far, strike):
    pulse = scenarios.pulse_every_way(near, far, INTERVAL)
    # The last case may have left a join to a subnet manager that is gone.
    time.sleep(JOIN_TIMEOUT)
    strike(near, far)
    check_outage(pulse)
    check_both_ways(near, far)


@case([OURS_TO_INTREE], layout=LAYOUT, brief=False)
def groups_take_the_settings_of_the_broadcast_group(ours, peer):
    scenarios.change_broadcast_group(ours, peer, "Q_Key=0x4390,mtu=5")
    group = new_group(4)
    Flow(peer, ours, to=group).warm()
    flow = Flow(ours, peer, to=group).warm()
    ksft_eq(groups.settings(groups.mgid(group)), groups.settings(groups.BROADCAST_GROUP))
    ksft_eq(groups.settings(groups.mgid(group))["qkey"], "0x4390")
    flow.forbid_fragments().check(MULTICAST, [4092 - UDP_HEADERS[4]])


@case([OURS_TO_OURS], REBOOTS, layout=LAYOUT, brief=".")
def connections_of_a_rebooted_peer_are_reaped(near, far, reboot):
    fabric.restart_links()
    pulse = scenarios.pulse_every_way(near, far, 4 * INTERVAL)
    reboot(near, far)
    check_both_ways(near, far)
    shorten_idle_time()
    near.adapter.wait_objects(qp_rc=2)
    pulse.wait_flowing()


@case([OURS_TO_INTREE], OF_ONE_PEER, layout=LAYOUT, brief=False)
def peer_that_gives_no_sign_is_found_again(ours, peer, strike):
    """The stack's timers are the default ones, by which it would take 23 s or more to ask again."""
    ours.restart()
    pulse = Pulse([Flow(ours, peer).warm(RC)], INTERVAL)
    strike(ours, peer)
    check_outage(pulse, LONGEST_SILENT_OUTAGE)
    Flow(ours, peer).warm(RC).check(RC, [60000])


@case([OURS_TO_OURS], layout=LAYOUT)
def traffic_outlives_the_subnet_manager(near, far):
    """After a minute another one comes, with new LIDs, multicast LIDs and Q_Key."""
    ways = (near, far), (far, near)
    flows = [Flow(*way, version).warm(RC) for way in ways for version in (4, 6)]
    flows += [Flow(near, far, version, to=new_group(version)).warm() for version in (4, 6)]
    scenarios.renumber(*fabric.hosts())
    pulse = Pulse(flows, 1)
    time.sleep(60)
    pulse.expect_no_loss()

    opensm.set_partitions("Other=0x123,ipoib,Q_Key=0x4391", "Default=0x7fff,ipoib,Q_Key=0x4391")
    pulse = Pulse(flows, INTERVAL)
    opensm.start(near.port)
    check_outage(pulse)


@case([OURS_TO_OURS], layout=OURS_ONLY, brief=False)
def family_goes_down_together(ours, peer):
    """Each has a send that never completes, and the adapter gets 500 ms to flush that."""
    namespaces = [links.new_namespace() for _ in range(4)]
    children = [links.by_netlink(ours, mad.DEFAULT_PKEY, namespace=name) for name in namespaces]
    flows = [Flow(child.start(0, 9 + n), peer).warm(RC) for n, child in enumerate(children)]
    defer(ours.restart)
    sent = ours.port.tally()
    ours.port.hold("rc")
    for flow in flows:
        flow.send([1400])
    sent.wait("send_wrs", len(flows))
    start = time.monotonic()
    ours.set_link(up=False)
    ksft_ge(LONGEST_LINK_DOWN, time.monotonic() - start)
    ours.adapter.wait_objects(qp_rc=0)


@case([OURS_TO_OURS], layout=LAYOUT, brief=False)
def unread_packet_outlives_its_page_pool_in_silence(sender, receiver):
    flow, log = Flow(sender, receiver).warm(RC), Log()
    sent = flow.send([1000])
    settle()
    receiver.restart()
    # The kernel would warn after a minute.
    time.sleep(65)
    ksft_eq(log.lines_with("stalled pool"), [])
    flow.expect(sent)


if __name__ == "__main__":
    main()
