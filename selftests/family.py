#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The generic netlink family, as the kernel's ynl reads it by its specification.

It asserts a bound on time, so run it with --icount.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys
import time
from pathlib import Path

from lib import debugfs, links, mad, netlink, opensm, tool
from lib.cases import BRIEF, FROM_OURS, OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import MODULE, OURS_ONLY, fabric, run
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_in, ksft_ne, ksft_not_in, ksft_pr
from lib.load import Pulse
from lib.netdev import NETLINK_GENERIC
from lib.packets import nobody_at, phantom, send_to
from lib.scenarios import first_flow
from lib.traffic import RC, Background, Flow, new_group
from lib.wait import wait_equal, wait_for
from net.ynl import NlError, YnlFamily, ynl

SPEC = Path(__file__).with_name("ipoib-rs.yaml")
PEER_GET = 2
MANY = 500 if BRIEF else 16000


def connect(host):
    # ynl remembers a family's number, which changes when the module is loaded again.
    ynl.GenlProtocol.genl_family_name_to_id = {}
    with host.entered():
        family = YnlFamily(str(SPEC), schema="")
    defer(family.sock.close)
    return family


def link(family, host, **more):
    return family.do("link-get", {"ifindex": host.index(), **more})


def gid_of(link_address):
    return str(ipaddress.IPv6Address(link_address[4:]))


def refusal(call, *arguments):
    try:
        call(*arguments)
    except NlError as error:
        return error.error
    return None


def as_in_debugfs(row, fields):
    shown = {name: str(row.get(name.replace("_", "-"), "none")) for name in fields}
    widths = {"lid": "#06x", "qpn": "#08x"}
    return shown | {name: format(row[name], how) for name, how in widths.items() if name in fields}


@case()
def tables_have_the_rows_of_debugfs(ours, other, intree):
    def both(table):
        listed = debugfs.rows(ours, f"{table}s")
        dumped = [as_in_debugfs(row, listed[0]) for row in family.dump(f"{table}-get", {})]
        return listed, dumped

    defer(fabric.restart_links)
    family = connect(ours)
    first_flow(intree, ours).forbid_fragments().check(RC, [9000])
    Flow(ours, other).warm(RC)
    Flow(ours, other, to=new_group(4)).warm()
    send_to(ours, other, [phantom(0), nobody_at(other, 0)])
    for address, error in (phantom(0), "sa-refused"), (nobody_at(other, 0), "no-listener"):
        debugfs.wait_peer(ours, address, last_error=error)
    for table in "peer", "group":
        # An age may tick between the two readings.
        wait_for(f"the two tables of {table}s to agree", lambda t=table: list.__eq__(*both(t)))
        ksft_ge(len(both(table)[1]), 4)


@case([OURS_TO_OURS])
def gauges_follow_the_peers(ours, peer):
    fabric.restart_links()
    defer(fabric.restart_links)
    family = connect(ours)
    for flow in Flow(ours, peer), Flow(peer, ours):
        flow.warm(RC)
    without_rc = b"\0" + nobody_at(peer, 9)[1:]
    send_to(ours, peer, [phantom(0), nobody_at(peer, 0), nobody_at(peer, 1), without_rc])
    expected = {"peers-ud": 3, "peers-stuck": 2, "peers-unreachable": 1, "peers": 5}
    expected |= {"connections-out": 1, "connections-in": 1, "srq-level": 256, "mode": "connected"}
    expected |= {"adapter": ours.adapter.name, "port": 1, "pkey": 0xFFFF, "origin": "port"}
    wait_equal(
        "the gauges", lambda: {name: link(family, ours)[name] for name in expected}, expected
    )
    caps = {cap["resource"]: (cap["used"], cap["limit"]) for cap in link(family, ours)["cap"]}
    ksft_eq(set(caps), set(family.consts["resource"].entries))
    ksft_eq(caps["peers"], (5, 16384))
    ksft_eq(caps["groups"], (len(debugfs.rows(ours, "groups")), 4096))
    ksft_eq(caps["incoming-connections"], (1, 20480))
    ksft_eq(caps["connections-from-one-peer"], (1, 16))
    ksft_eq(caps["tx-memory"][1], 64 << 20)


@case([OURS_TO_OURS])
def link_says_why_it_has_no_carrier(_peer, ours):
    family = connect(ours)
    ksft_not_in("no-carrier", link(family, ours))
    defer(ours.wait_carrier)
    defer(ours.port.set_cable, "up")
    ours.port.set_cable("down")
    wait_equal("the reason", lambda: link(family, ours).get("no-carrier"), "port-down")
    ksft_not_in("sm-state", link(family, ours))
    defer(ours.set_link, True)
    ours.set_link(up=False)
    ksft_eq(link(family, ours)["no-carrier"], "interface-down")
    ksft_eq(family.dump("peer-get", {}), [])


@case([OURS_TO_OURS])
def subnet_manager_is_probed_on_request_but_not_flooded(_manager, ours):
    def state():
        return link(family, ours, **{"sm-max-age-ms": 0})["sm-state"]

    ours.restart()
    time.sleep(4)
    family, sent = connect(ours), ours.port.tally()
    for _ in range(30):
        ksft_eq(state(), "answers")
        time.sleep(0.1)
    ksft_in(sent["sa_tx_path_query"], (3, 4))
    opensm.pause()
    wait_equal("the subnet manager", state, "silent")
    opensm.resume()
    wait_equal("the subnet manager", state, "answers")


@case()
def namespace_sees_only_its_own(ours, _other, intree):
    links.require_partitions()
    child = links.by_sysfs(ours, links.RED)
    child.move(links.new_namespace())
    families = {host: connect(host) for host in (ours, child, intree)}
    for host, family in families.items():
        family.ntf_subscribe("monitor")
        seen = [one["ifindex"] for one in family.dump("link-get", {})]
        ksft_eq(seen, [] if host is intree else [host.index()])
    ksft_eq(refusal(link, families[intree], intree), errno.ENODEV)
    ksft_eq(refusal(families[ours].dump, "peer-get", {"ifindex": 1}), errno.ENODEV)

    child.start(1, 1)
    for host, family in families.items():
        events = [one["msg"]["event"] for one in family.poll_ntf(0.5)]
        ksft_eq("carrier" in events, host is child)


@case([OURS_TO_OURS])
def changes_are_announced(ours, peer):
    flow, family = first_flow(ours, peer), connect(ours)
    family.ntf_subscribe("monitor")
    flow.warm(RC)
    changes = [one["msg"] for one in family.poll_ntf(0.5)]
    own = [one for one in changes if one["gid"] == gid_of(peer.link_address())]
    ksft_eq(
        [(one["subject"], one["event"]) for one in own[:4]],
        [
            ("path", "querying"),
            ("path", "resolved"),
            ("connection", "dialing"),
            ("connection", "opened"),
        ],
    )
    ksft_eq((own[1]["lid"], own[1]["ifindex"], own[3]["lane"]), (peer.port.lid(), ours.index(), 0))


@case(FROM_OURS)
def forgotten_peer_is_asked_for_and_connected_anew(ours, peer):
    fabric.restart_links()
    flows = [Flow(ours, peer).warm(RC), Flow(peer, ours).warm(RC)]
    # The stack's probes of the two neighbours are over by then.
    time.sleep(10)
    family, request = connect(ours), {"ifindex": ours.index(), "gid": gid_of(peer.link_address())}
    ksft_eq(refusal(family.do, "peer-forget", request | {"qpn": 1}), errno.ENOENT)
    sent = ours.port.tally()
    family.do("peer-forget", request)
    ours.adapter.wait_objects(qp_rc=0)
    wait_equal("the peer's row", lambda: debugfs.peer(ours, peer.link_address()), {})
    ksft_eq(sent["sa_tx_path_query"], 1)

    for flow in flows:
        flow.warm(RC)
    pulse, counts = Pulse(flows[:1], 0.01), Statistics(ours)
    family.do("peer-forget", request)
    counts.wait("cm_opened")
    pulse.expect_no_loss()


@contextlib.contextmanager
def as_nobody():
    os.seteuid(tool.NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@case([OURS_TO_OURS])
def only_forgetting_needs_privilege(ours, peer):
    Flow(ours, peer).warm(RC)
    request = {"ifindex": ours.index(), "gid": gid_of(peer.link_address())}
    with ours.entered(), as_nobody():
        family = YnlFamily(str(SPEC), schema="")
        family.ntf_subscribe("monitor")
        ksft_ge(min(len(family.dump(f"{name}-get", {})) for name in ("link", "peer", "group")), 1)
        ksft_eq(refusal(family.do, "peer-forget", request), errno.EPERM)
    family.sock.close()


@case([OURS_TO_OURS])
def bad_requests_are_refused(ours, _peer):
    family, index = connect(ours), {"ifindex": ours.index()}
    for name, request in (
        ("link-get", {}),
        ("link-get", index | {"lanes": 1}),
        ("peer-forget", index),
        ("peer-forget", index | {"gid": bytes(15)}),
    ):
        ksft_eq(refusal(family.do, name, request), errno.EINVAL, str(request))
    ksft_eq(refusal(family.do, "peer-forget", index | {"gid": bytes(17)}), errno.ERANGE)
    ksft_eq(refusal(family.do, "link-get", {"ifindex": 0xFFFFFFFF}), errno.ENODEV)


def raw_dump(family, host):
    """The QP numbers of all peers. ynl would take minutes."""
    request = struct.pack("BB2x", PEER_GET, 1)
    replies = netlink.dump(host, family.nlproto.family_id, request, NETLINK_GENERIC)
    return [struct.unpack_from("I", reply, 36)[0] for reply in replies]


@case(layout="ours ours ours;recv_queue_size=32")
def large_dump_holds_up_neither_traffic_nor_the_worker(ours, busy, fresh):
    defer(fabric.restart_links)
    ours.sysctl("ipv4/neigh/default/gc_interval", "600")
    family, sent, first = connect(ours), ours.port.tally(), first_flow(ours, fresh)
    addresses = [b"\0" + nobody_at(busy, number)[1:] for number in range(MANY)]
    for start in range(0, MANY, 500):
        send_to(ours, busy, addresses[start : start + 500])
        sent.wait("ud_tx_packets", start + 500)
    expected = sorted(int.from_bytes(address[1:4]) for address in addresses)

    def dump():
        ksft_eq(sorted(qpn for qpn in raw_dump(family, ours) if qpn >= expected[0]), expected)

    sys.setswitchinterval(0.001)
    pulse, dumps = Pulse([Flow(ours, busy).warm(RC)], 0.01), Background(dump)
    start = time.monotonic()
    first.forbid_fragments().expect(first.send([9000]))
    took = time.monotonic() - start
    dumps.wait_progress()
    pulse.expect_no_loss()
    ksft_pr(f"a new connection: {took:.3f} s; the slowest packet: {pulse.longest_delay():.3f} s")
    ksft_ge(0.1, max(took, pulse.longest_delay()))
    ksft_ge(link(family, ours)["peers-ud"], MANY)


@case(layout=OURS_ONLY)
def dump_that_is_not_read_holds_only_the_module(ours, peer):
    child = links.by_netlink(ours, mad.DEFAULT_PKEY, namespace=links.new_namespace()).start(0, 9)
    send_to(child, peer, (b"\0" + nobody_at(peer, number)[1:] for number in range(200)))
    wait_for("the peers", lambda: len(debugfs.rows(child, "peers")) >= 200)
    reader = child.open(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC)
    header = struct.pack("IHH8x", 20, connect(child).nlproto.family_id, netlink.NLM_F_REQUEST_DUMP)
    reader.send(header + struct.pack("BB2x", PEER_GET, 1))
    ksft_ne(run("rmmod", MODULE, fail=False).ret, 0)
    child.delete()
    reader.recv(1 << 16)
    ksft_eq(struct.unpack_from("4xH", reader.recv(1 << 16)), (3,), "the dump is done")


@case([OURS_TO_OURS])
def ipoibctl_decodes_as_the_specification_says(ours, _peer):
    sys.path.insert(0, f"{tool.PROGRAM}.d")
    from ipoibctl import family as decoder

    for name, attributes in connect(ours).attr_sets.items():
        layout = getattr(decoder, name.upper())
        ksft_eq(list(layout), [one.replace("-", "_") for one in attributes.attrs])
        for read, attribute in zip(layout.values(), attributes.attrs.values(), strict=True):
            if "enum" in attribute:
                entries = attribute.family.consts[attribute["enum"]].entries
                ksft_eq([read(struct.pack("I", n)) for n in range(len(entries))], list(entries))


if __name__ == "__main__":
    main()
