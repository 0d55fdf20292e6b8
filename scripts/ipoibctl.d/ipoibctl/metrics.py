# SPDX-License-Identifier: GPL-2.0
"""The command metrics."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from . import OK, Failure, Row, modules, output, rtnl
from .host import Host, why_no_family

# With a thousand hosts, the subnet manager gets 17 queries a second for this.
SM_MAX_AGE_MS = 60_000

HELP = {
    "driver_info": "The versions of ib_ipoib_rs that are loaded and installed.",
    "module_stale": "1 if the loaded module is not the installed one.",
    "kernels_without_driver": "Installed kernels that would boot without the driver.",
    "neighbour_entries": "Entries in the kernel's neighbour table.",
    "neighbour_limit": "That table's gc_thresh3.",
    "interface_info": "An interface's driver, port, partition and mode.",
    "up": "1 if the interface is administratively up.",
    "carrier": "1 if the interface has a carrier.",
    "mtu_bytes": "The interface's MTU.",
    "no_carrier": "1, with the reason, while there is no carrier.",
    "sm_answers": "1 if the subnet manager answers.",
    "limited_member": "1 if the port is a limited member of the partition.",
    "lanes": "Channels in use.",
    "peers": "Peers in the driver's table.",
    "peers_ud": "Peers that are reached by UD.",
    "peers_stuck": "Peers on UD whose connection was refused or has failed.",
    "peers_unreachable": "Peers to which the subnet manager has no path.",
    "connections_out": "Connections to peers.",
    "connections_in": "Connections from peers.",
    "srq_level": "Buffers that the port's SRQ is kept filled with.",
    "srq_size": "The highest level that the SRQ can have.",
    "cap_used": "How much of a capped resource is in use.",
    "cap_limit": "The cap on that resource.",
}


class Sample(NamedTuple):
    name: str
    labels: Row
    value: int


def _host_samples(host: Host) -> Iterator[Sample]:
    loaded, installed = modules.loaded_version() or "", modules.installed_version() or ""
    yield Sample("driver_info", {"loaded": loaded, "installed": installed}, 1)
    is_stale = modules.is_loaded(modules.OURS) and installed not in ("", loaded)
    yield Sample("module_stale", {}, is_stale)
    yield Sample("kernels_without_driver", {}, len(modules.kernels_without_driver()))
    for table, (entries, most) in rtnl.neighbour_tables(host.rtnl).items():
        yield Sample("neighbour_entries", {"family": table}, entries)
        yield Sample("neighbour_limit", {"family": table}, most)


def _interface_samples(host: Host, link: rtnl.Link, state: Row | None) -> Iterator[Sample]:
    own, ethtool = {"interface": link.name}, host.ethtool(link)
    info = own | {"driver": modules.OURS if ethtool.is_ours() else modules.INTREE}
    if state:
        info |= {name: str(state[name]) for name in ("adapter", "port", "mode")}
        info["pkey"] = f"{state['pkey']:#06x}"
    yield Sample("interface_info", info, 1)
    yield Sample("up", own, link.is_up)
    yield Sample("carrier", own, link.has_carrier)
    yield Sample("mtu_bytes", own, link.mtu)
    if not state:
        return
    if state["no_carrier"]:
        yield Sample("no_carrier", own | {"reason": state["no_carrier"]}, 1)
    if state["sm_state"]:
        yield Sample("sm_answers", own, state["sm_state"] == "answers")
    for name in HELP:
        if isinstance(state.get(name), int):
            yield Sample(name, own, state[name])
    for resource, cap in state["caps"].items():
        yield Sample("cap_used", own | {"resource": resource}, cap["used"])
        yield Sample("cap_limit", own | {"resource": resource}, cap["limit"])
    for name, count in ethtool.counters().items():
        yield Sample(f"{name}_total", own, count)


def _quote(value: str) -> str:
    """A label's value must be UTF-8, which a name need not be."""
    value = os.fsencode(value).decode(errors="backslashreplace")
    return '"' + value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'


def _exposition(samples: list[Sample]) -> Iterator[str]:
    by_name: dict[str, list[Sample]] = {}
    for sample in samples:
        by_name.setdefault(sample.name, []).append(sample)
    for name, group in by_name.items():
        meaning = HELP.get(name, f"{name.removesuffix('_total')}, of ethtool -S.")
        yield f"# HELP ipoib_{name} {meaning}"
        yield f"# TYPE ipoib_{name} {'gauge' if name in HELP else 'counter'}"
        for sample in group:
            labels = ",".join(f"{key}={_quote(value)}" for key, value in sample.labels.items())
            yield f"ipoib_{name}{labels and '{' + labels + '}'} {sample.value:d}"


def metrics(options: Namespace) -> int:
    if not (modules.is_loaded(modules.OURS) or modules.is_loaded(modules.INTREE)):
        raise Failure(why_no_family())
    host = Host()
    links, states = host.interfaces(options.interfaces), host.states(SM_MAX_AGE_MS)
    samples = list(_host_samples(host))
    for link in links:
        samples += _interface_samples(host, link, states.get(link.index))
    if options.json:
        rows = [
            {"name": f"ipoib_{name}", "labels": labels, "value": int(n)}
            for name, labels, n in samples
        ]
        output.print_json(rows)
    else:
        print("\n".join(_exposition(samples)))
    return OK
