# SPDX-License-Identifier: GPL-2.0
"""The command status."""

from __future__ import annotations

import os
import shlex
import socket
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import CRITICAL, OK, WARNING, Row, advice, modules, output, rtnl
from .host import Host
from .tables import label, read_peers

LEVELS = {OK: "note", WARNING: "warning", CRITICAL: "critical"}
VERDICTS = LEVELS | {OK: "ok"}

# The share of a cap at which it counts as nearly reached.
NEARLY = 0.8


class Problem(NamedTuple):
    level: int
    name: str
    interface: str | None
    cause: str
    cure: str


def _problem(level: int, name: str, link: rtnl.Link, cause: str, cure: str) -> Problem:
    return Problem(level, name, link.name, cause, cure.format(name=shlex.quote(link.name)))


def _module_problems(loaded: str | None, installed: str | None) -> Iterator[Problem]:
    if modules.is_loaded(modules.OURS) and installed and installed != loaded:
        old, new = (
            modules.numbers_in((one or "").rpartition(".")[0]) for one in (loaded, installed)
        )
        how = "is older than" if old < new else "is not the same as"
        cause = (
            f"the loaded module, {loaded or 'without a version'}, {how} the installed {installed}"
        )
        yield Problem(WARNING, "stale-module", None, cause, "run: ipoibctl reload")
    running = modules.numbers_in(os.uname().release)
    for release in modules.kernels_without_driver():
        # A boot loader chooses the newest kernel.
        level = WARNING if modules.numbers_in(release) >= running else OK
        cure = (
            "with DKMS, install its headers; or install its ipoib-rs-modules package; "
            f"or run: make install KVER={shlex.quote(release)}"
        )
        yield Problem(level, "kernel", None, f"Linux {release} will boot without the driver", cure)


def _neighbour_problems(host: Host) -> Iterator[Problem]:
    for table, (entries, most) in rtnl.neighbour_tables(host.rtnl).items():
        if entries >= NEARLY * most:
            # Static entries do not count against the limit.
            family = socket.AF_INET if table == "ipv4" else socket.AF_INET6
            own = (one for one in rtnl.neighbours(host.rtnl) if one.family == family)
            entries -= sum(one.state == rtnl.NUD_PERMANENT for one in own)
        if entries >= NEARLY * most:
            cause = f"the {table} neighbour table has {entries} entries, and gc_thresh3 is {most}"
            size = max(4 * entries, 8192)
            cure = f"run: sysctl net.{table}.neigh.default.gc_thresh{{2,3}}={size}"
            yield Problem(WARNING, "gc-thresh", None, cause, cure)


def _stuck_peers(host: Host, link: rtnl.Link) -> Iterator[Problem]:
    stuck = [row for row in read_peers(host, [link]) if row["ud_reason"] in ("refused", "failed")]
    for error, count in Counter(row["last_error"] for row in stuck).most_common():
        first = label(next(row for row in stuck if row["last_error"] == error))
        who = f"{first} is" if count == 1 else f"{count} peers, such as {first}, are"
        cure = advice.STUCK_ON_UD.get(error, advice.STUCK_CURE)
        yield _problem(WARNING, "stuck-on-ud", link, f"{who} stuck on UD: {error}", cure)


def _bond_of(host: Host, link: rtnl.Link) -> rtnl.Link | None:
    return next((one for one in host.links if (one.index, one.kind) == (link.master, "bond")), None)


def _state_problems(host: Host, link: rtnl.Link, state: Row) -> Iterator[Problem]:
    if reason := state["no_carrier"]:
        cause, cure = advice.NO_CARRIER.get(reason, (reason, advice.UNKNOWN_CURE))
        # A bond that has another member loses only its spare.
        is_covered = _bond_of(host, link) and any(
            one.master == link.master and one.has_carrier for one in host.links
        )
        yield _problem(
            WARNING if is_covered else CRITICAL, "no-carrier", link, f"no carrier: {cause}", cure
        )
    if state["sm_state"] == "silent" and reason != "no-sm":
        cause = "the subnet manager does not answer, so new peers and groups cannot be reached"
        yield _problem(CRITICAL, "sm-silent", link, cause, "restart the subnet manager")
    if state["limited_member"]:
        cause = (
            f"the port is a limited member of partition {state['pkey']:#06x}, "
            "so it reaches only the full members"
        )
        cure = "give it =full in opensm's partitions.conf, and send opensm SIGHUP"
        yield _problem(WARNING, "limited-member", link, cause, cure)
    for resource, cap in state["caps"].items():
        if resource in advice.CAPS and cap["used"] >= NEARLY * cap["limit"] and cap["used"]:
            cause = f"the cap on {resource} is nearly reached: {cap['used']} of {cap['limit']}"
            yield _problem(WARNING, "cap", link, cause, advice.CAPS[resource])
    if state["peers_stuck"]:
        yield from _stuck_peers(host, link)


def _growth_problems(link: rtnl.Link, before: Row, after: Row, seconds: float) -> Iterator[Problem]:
    for name, (cause, cure) in advice.COUNTERS.items():
        if (rise := after.get(name, 0) - before.get(name, 0)) > 0:
            cause = f"{name} grew by {rise} in {seconds:.1f} s: {cause}"
            yield _problem(
                WARNING, "rnr" if name == "rc_rnr_errors" else "drops", link, cause, cure
            )


def _foreign_problems(link: rtnl.Link, is_ours: bool, installed: str | None) -> Iterator[Problem]:
    """For an interface whose driver tells us nothing."""
    if not is_ours:
        cure = "run: ipoibctl reload"
        if modules.is_loaded(modules.OURS):
            cure = f"use {modules.OURS}'s interface on this port, and set this one down"
        elif not installed:
            cure = f"install {modules.OURS} for this kernel, then {cure}"
        yield _problem(WARNING, "in-tree", link, "the in-tree driver runs it", cure)
    if not (link.is_up and link.has_carrier):
        yield _problem(CRITICAL, "no-carrier", link, "no carrier", "check the port with ibstat")


def _has_driver() -> bool:
    return modules.is_loaded(modules.OURS) or modules.is_loaded(modules.INTREE)


def _usable_problems(links: Sequence[rtnl.Link]) -> Iterator[Problem]:
    if not _has_driver():
        cause = "no IPoIB driver is loaded"
        yield Problem(CRITICAL, "no-driver", None, cause, "run: modprobe ib_ipoib")
    elif not links:
        cause = "this network namespace has no IPoIB interface"
        cure = "check that rdma link shows an InfiniBand port, and that hcas= does not leave it out"
        yield Problem(CRITICAL, "no-interface", None, cause, cure)


def examine(host: Host, names: Sequence[str], interval: float) -> tuple[Row, list[Problem]]:
    """Returns the facts about the host and its interfaces, and the problems."""
    links = host.interfaces(names) if _has_driver() else []
    is_ours = {link.index: host.ethtool(link).is_ours() for link in links}
    watched = [link for link in links if is_ours[link.index] and link.is_up]
    start, before = time.monotonic(), [host.ethtool(link).counters() for link in watched]
    states = host.states(sm_max_age_ms=0)
    loaded, installed = modules.loaded_version(), modules.installed_version()

    problems = list(_usable_problems(links))
    # A port that the host does not use has an interface too, which stays down.
    are_all_meant = bool(names) or not any(link.is_up for link in links)
    for link in (link for link in links if link.is_up or are_all_meant):
        # Its members keep their carriers.
        if (bond := _bond_of(host, link)) and not bond.is_up:
            cure = f"run: ip link set {shlex.quote(bond.name)} up"
            problems.append(Problem(CRITICAL, "no-carrier", link.name, "its bond is down", cure))
        if link.index in states:
            problems += _state_problems(host, link, states[link.index])
        else:
            problems += _foreign_problems(link, is_ours[link.index], installed)
    if links:
        problems += [*_neighbour_problems(host), *_module_problems(loaded, installed)]
    if watched:
        time.sleep(max(0, start + interval - time.monotonic()))
    for link, counters in zip(watched, before):
        after = host.ethtool(link).counters()
        problems += _growth_problems(link, counters, after, time.monotonic() - start)

    interfaces = [
        {
            "interface": link.name,
            "ifindex": link.index,
            "driver": modules.OURS if is_ours[link.index] else modules.INTREE,
            "up": link.is_up,
            "carrier": link.has_carrier,
            "mtu": link.mtu,
            **states.get(link.index, {}),
        }
        for link in links
    ]
    return {"loaded": loaded, "installed": installed, "interfaces": interfaces}, problems


def summarise(facts: Row, problems: Sequence[Problem]) -> Row:
    for row in facts["interfaces"]:
        levels = (one.level for one in problems if one.interface == row["interface"])
        row["status"] = VERDICTS[max(levels, default=OK)]
    return {
        "status": VERDICTS[max((one.level for one in problems), default=OK)],
        **facts,
        "problems": [one._asdict() | {"level": LEVELS[one.level]} for one in problems],
    }


def _describe(row: Row) -> str:
    parts = ["up" if row["carrier"] else "no carrier" if row["up"] else "down"]
    if "mode" not in row:
        parts += [f"MTU {row['mtu']}", row["driver"]]
    else:
        parts += [
            f"{row['mode']} mode",
            f"MTU {row['mtu']}",
            f"{row['adapter']} port {row['port']}",
            f"P_Key {row['pkey']:#06x}",
            f"{row['peers']} peer{'s' * (row['peers'] != 1)} ({row['peers_ud']} on UD)",
        ]
    return f"{row['interface']}: {row['status']}: {', '.join(parts)}"


def lines(summary: Row) -> Iterator[str]:
    yield from map(_describe, summary["interfaces"])
    for one in summary["problems"]:
        where = f"{one['interface']}: " if one["interface"] else ""
        yield f"{one['level'].upper()} [{one['name']}] {where}{one['cause']}. Cure: {one['cure']}"


def status(options: Namespace) -> int:
    facts, problems = examine(Host(), options.interfaces, options.interval)
    problems = [one for one in problems if one.name not in options.ignore]
    summary = summarise(facts, problems)
    if options.json:
        output.print_json(summary)
    else:
        for line in lines(summary):
            print(output.printable(line))
    return max((one.level for one in problems), default=OK)
