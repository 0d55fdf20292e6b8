#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The commands of ipoibctl that look at the driver, as a user runs them."""

import json
import os
import re
import signal
import tempfile
import time
from pathlib import Path

from lib import groups, links, mad, netlink, opensm, tool
from lib.cases import OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import OURS_ONLY, fabric, run
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_in, ksft_not_in, ksft_true
from lib.load import Pulse
from lib.packets import phantom, send_to
from lib.tool import NOBODY, ask, call
from lib.traffic import RC, Background, Flow, new_group
from lib.wait import wait_for
from prometheus_client.parser import text_string_to_metric_families

OK, WARNING, CRITICAL, UNABLE = range(4)
# For so many seconds after an answer, the driver does not ask the subnet manager again.
FRESH_ANSWER = 1
# An interface's name may have any byte but a slash, a colon and white space.
ODD_NAME = b'a"\\\x1b$(x)\xff'


def problems(host, status, *arguments):
    found = ask(host, "status", "--interval=0", *arguments, status=status, user=NOBODY)["problems"]
    return {one["name"]: f"{one['cause']}. {one['cure']}" for one in found}


@case([OURS_TO_OURS])
def one_version_is_everywhere(ours, _peer):
    version = tool.version()
    ksft_true(re.fullmatch(r"\d+\.\d+\.\d+\.\w{7}", version), version)
    ksft_eq(run("modinfo", "-F", "version", "ib_ipoib_rs").stdout, f"{version}\n")
    ksft_in(f"version: ipoib-rs {version}\n", ours.run("ethtool -i ib0").stdout)
    ksft_in(f"ib_ipoib_rs: version {version}\n", run("dmesg").stdout)
    ksft_eq(ask(ours, "--version"), {"loaded": version, "installed": version})


@case()
def tables_are_by_ip_address(ours, other, intree):
    fabric.restart_links()
    defer(fabric.restart_links)
    ours.pin_neighbour(intree, flags=0)
    for flow in Flow(ours, other), Flow(ours, other, 6), Flow(ours, intree):
        flow.warm()
    Flow(ours, other).warm(RC)
    send_to(ours, other, [phantom(0)])
    status, output, _ = call(ours, "PEERS", "IB0", user=NOBODY)
    rows = [line.split() for line in output.splitlines()]
    ksft_eq((status, rows[0][:5]), (OK, "ADDRESS INTERFACE TRANSPORT MTU LANES".split()))
    ksft_eq(rows[1][:5], ["192.0.2.2", "ib0", "rc", "65520", "1"])
    ksft_eq(rows[2][:4] + rows[2][7:8], ["192.0.2.3", "ib0", "ud", "2044", "peer-has-no-rc"])
    ksft_eq(rows[-1][:3], ["gid:fe80::1", "ib0", "none"])
    ksft_eq(ask(ours, "peers")[0]["addresses"][:2], ["192.0.2.2", "2001:db8::2"])

    heard, told = new_group(6), new_group(4)
    Flow(other, ours, 6, to=heard).warm()
    Flow(ours, other, to=told).warm()
    rows = {row["gid"]: (row["addresses"], row["membership"]) for row in ask(ours, "groups")}
    ksft_eq(rows[groups.mgid(heard)], ([heard], "full"))
    ksft_eq(rows[groups.mgid(told)], ([told], "send-only"))
    ksft_in((["255.255.255.255"], "full"), rows.values())
    ksft_in((["ff02::1:ff00:2"], "send-only"), rows.values())


@case([OURS_TO_OURS], layout=OURS_ONLY)
def healthy_host_gets_one_line(ours, _peer):
    fabric.restart_links()
    links.by_netlink(ours, mad.DEFAULT_PKEY)
    status, output, errors = call(ours, "status", user=NOBODY)
    ksft_eq((status, errors), (OK, ""))
    child, parent = sorted(output.splitlines())
    ksft_in("ib0: ok: up, connected mode, MTU 65520, ", parent)
    ksft_in(": ok: down, ", child)


def pull_cable(_manager, ours):
    defer(ours.wait_carrier)
    defer(ours.port.set_cable, "up")
    ours.port.set_cable("down")
    ours.wait_carrier(False)


def set_down(_manager, ours):
    defer(ours.restart)
    ours.set_link(up=False)


def hang_sm(*_hosts):
    opensm.pause()
    time.sleep(FRESH_ANSWER)


def kill_sm(manager, _ours):
    opensm.stop()
    time.sleep(FRESH_ANSWER)
    defer(fabric.restart_links)
    defer(opensm.start, manager.port)


def limit_membership(manager, _ours):
    defer(opensm.require_partitions, links.DEFAULT_PARTITION)
    opensm.require_partitions(f"{links.DEFAULT_PARTITION}: ALL=limited, {manager.port.guid()}=full")


def fill_neighbour_table(manager, ours):
    ours.sysctl("ipv4/neigh/default/gc_thresh3", "100")
    defer(ours.restart)
    sock = Flow(ours, manager).tx
    for number in range(100, 190):
        sock.sendto(b"", (f"192.0.2.{number}", 9))


def refuse_connections(manager, ours):
    fabric.restart_links()
    defer(fabric.restart_links)
    manager.adapter.refuse("create_qp")
    counts = Statistics(ours)
    Pulse([Flow(ours, manager).warm()], 0.2)
    counts.wait("cm_rejected")


def fill_send_only_groups(manager, ours):
    defer(ours.restart)
    ours.port.drop("join_query")
    send_to(
        ours,
        manager,
        (b"\0\xff\xff\xff\xff\x12\x40\x1b\xff\xff" + n.to_bytes(10) for n in range(100, 1000)),
    )


FAULTS = {
    "cable": (pull_cable, CRITICAL, "no-carrier", "port is down. check the cable"),
    "down": (set_down, CRITICAL, "no-carrier", "ip link set ib0 up"),
    "sm_hangs": (hang_sm, CRITICAL, "sm-silent", "restart the subnet manager"),
    "sm_exits": (kill_sm, CRITICAL, "sm-silent", "restart the subnet manager"),
    "limited": (limit_membership, WARNING, "limited-member", "partition 0xffff.*=full"),
    "gc_thresh": (fill_neighbour_table, WARNING, "gc-thresh", "gc_thresh3 is 100.*sysctl"),
    "stuck": (refuse_connections, WARNING, "stuck-on-ud", "192.0.2.1 is stuck.*make room"),
    "cap": (fill_send_only_groups, WARNING, "cap", r"send-only-groups.*9\d\d of 1024"),
    "upgraded": (lambda *_: tool.upgrade(), WARNING, "stale-module", "older than.*ipoibctl reload"),
    "kernel": (lambda *_: tool.add_kernel("99.1"), WARNING, "kernel", "99.1 will boot.*KVER=99.1"),
    "old_kernel": (lambda *_: tool.add_kernel("5.1"), OK, "kernel", "5.1 will boot"),
}


@case([OURS_TO_OURS], FAULTS, brief="sm_hangs")
def status_names_cause_and_cure(manager, ours, fault):
    cause, status, name, words = fault
    cause(manager, ours)
    found = problems(ours, status, "--ignore=drops")
    ksft_eq(list(found), [name])
    ksft_true(re.search(words, found[name]), found[name])


@case(layout="ours:ports=2 ours:ports=2")
def status_of_a_bond_follows_the_bond_and_its_members(*hosts):
    fabric.spoil()
    members = [links.second_port(host) for host in hosts]
    bond = links.new_bond(members).start(0, 9)
    wait_for("both members to be ready", lambda: all(map(links.is_ready, members)))
    ksft_eq(problems(bond, OK, bond.interface), {})
    for member, status in zip(members, (WARNING, CRITICAL), strict=True):
        member.port.set_cable("down")
        member.wait_carrier(False)
        ksft_eq(list(problems(bond, status, bond.interface)), ["no-carrier"])
    for member in members:
        member.port.set_cable("up")
        member.wait_carrier()
    bond.set_link(up=False)
    ksft_in("its bond is down", problems(bond, CRITICAL, bond.interface)["no-carrier"])


@case()
def status_notices_the_in_tree_driver(_ours, _other, intree):
    ksft_eq(list(problems(intree, WARNING)), ["in-tree"])
    ksft_eq(problems(intree, OK, "--ignore", "IN_TREE,kernel"), {})


@case()
def status_reports_only_counts_that_grow(ours, _other, intree):
    def growing():
        found = ask(ours, "status", "--interval=2", "--ignore=stuck-on-ud", status=WARNING)
        return {(one["name"], one["cause"].split()[0]) for one in found["problems"]}

    fabric.restart_links()
    defer(fabric.restart_links)
    flow, counts = Flow(ours, intree).warm(RC), Statistics(ours)
    fault, pulse = intree.port.fail("rnr"), Pulse([flow], 0.05)
    strays = Background(lambda: (send_to(ours, intree, [bytes(20)]), pulse.wait_beats(3)))
    counts.wait("rc_rnr_errors")
    ksft_in(("drops", "tx_drop_malformed"), growing())
    strays.stop()
    # After each failure the driver waits longer before it connects again.
    forgetting = Background(lambda: call(ours, "forget", "192.0.2.3"))
    wait_for("growing RNR errors", lambda: "rnr" in call(ours, "status", "--interval=4")[1])
    for one in forgetting.stop, fault.end, pulse.stop, fabric.restart_links:
        one()
    ksft_eq(problems(ours, OK, "--interval=1"), {})


@case([OURS_TO_OURS])
def monitor_shows_changes_as_they_happen(ours, peer):
    def read_until(process, pattern):
        while not re.search(pattern, line := process.stdout.readline()):
            ksft_true(line, "it has ended")
            if not line:
                break
        return line

    flow = Flow(ours, peer).warm(RC)
    plain, as_json = tool.start(ours, "monitor", user=NOBODY), tool.start(ours, "-j", "monitor")
    Pulse([flow], 0.2)
    forgetting = Background(lambda: call(ours, "forget", "192.0.2.2"))
    read_until(plain, r" ib0 connection 192.0.2.2 lane \d closed \(operator\)$")
    event = json.loads(read_until(as_json, '"resolved"|"confirmed"'))
    forgetting.stop()
    ksft_eq(
        (event["interface"], event["subject"], event["addresses"][0]), ("ib0", "path", "192.0.2.2")
    )
    plain.send_signal(signal.SIGINT)
    ksft_eq((plain.wait(), plain.stderr.read()), (OK, ""))


@case([OURS_TO_OURS], layout=OURS_ONLY)
def names_stay_text(ours, peer):
    child = links.by_netlink(ours, mad.DEFAULT_PKEY)
    index = child.index()
    netlink.change_link(child, netlink.attribute(netlink.IFLA_IFNAME, ODD_NAME + b"\0")).check()
    child.interface = os.fsdecode(ODD_NAME)
    Flow(ours, peer).warm(RC)
    status, output, _ = call(ours, "metrics", user=NOBODY)
    families = list(text_string_to_metric_families(output))
    ksft_eq((status, len(families)), (OK, len({one.name for one in families})))
    samples = {(s.name, s.labels.get("interface")): s.value for f in families for s in f.samples}
    ksft_eq(samples["ipoib_carrier", 'a"\\\x1b$(x)\\xff'], 0)
    for name in "carrier", "sm_answers", "connections_out", "cm_opened_total":
        ksft_ge(samples[f"ipoib_{name}", "ib0"], 1)
    ksft_in(
        {"name": "ipoib_carrier", "labels": {"interface": "ib0"}, "value": 1}, ask(ours, "metrics")
    )

    status, output, _ = call(ours, "status", ODD_NAME)
    ksft_eq(status, CRITICAL)
    ksft_not_in("\x1b", output)
    ksft_in("ip link set 'a\"", output)
    ksft_eq(ask(ours, "status", ODD_NAME, status=CRITICAL)["interfaces"][0]["ifindex"], index)


@case([OURS_TO_OURS])
def report_is_one_private_file(ours, peer):
    Flow(ours, peer).warm(RC)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "report"
        ksft_eq(call(ours, "report", str(file))[0], OK)
        ksft_eq(file.stat().st_mode & 0o777, 0o600)
        for part in (
            tool.version(),
            "ib0: ok",
            '"192.0.2.2"',
            "cm_opened",
            "carrier is on",
            "fw_ver",
        ):
            ksft_in(part, file.read_text())
        ksft_in("File exists", call(ours, "report", str(file))[2])
    ksft_ge(len(ask(ours, "report", "-", user=NOBODY)["groups"]), 1)


def expect_one_line(host, words, arguments, user=0):
    status, output, errors = call(host, *arguments.split(), user=user)
    ksft_eq((status, output, errors.count("\n")), (UNABLE, "", 1), errors)
    ksft_in(words, errors)


@case()
def mistakes_get_one_line(ours, other, intree):
    Flow(ours, other).warm()
    for words, arguments in (
        ("name a command", ""),
        ("invalid choice", "statue"),
        ("does not exist", "peers ib9"),
        ("not an IPoIB interface", "status lo"),
        ("not a number of seconds", "status --interval nan"),
        ("neither an IP address nor a GID", "forget host2"),
        ("is not a peer", "forget 192.0.2.77"),
        ("NAME=VALUE", "reload ib0"),
        ("no parameter 'colour'", "reload colour=red"),
    ):
        expect_one_line(ours, words, arguments)
    expect_one_line(intree, "belongs to the in-tree driver", "groups ib0")
    expect_one_line(ours, "as root", "forget 192.0.2.2", NOBODY)
    expect_one_line(ours, "as root", "reload", NOBODY)


@case()
def missing_driver_gets_one_line(*_hosts):
    fabric.remove()
    for command in "peers", "monitor", "metrics", "reload":
        expect_one_line(None, "modprobe ib_ipoib", command)
    status, output, _ = call(None, "status", "ib0")
    ksft_eq((status, output.count("\n")), (CRITICAL, 1))


if __name__ == "__main__":
    main()
