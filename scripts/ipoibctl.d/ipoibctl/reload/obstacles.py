# SPDX-License-Identifier: GPL-2.0
"""What a reload would lose, or could not survive."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import modules, netlink, rtnl
from ..addresses import PROC, joined_groups, to_text
from ..netlink import number, parse, text
from . import napi, tcx
from .interfaces import Interface, Ipoib
from .ip import RTM_GETROUTE, RTMSG, Route
from .namespaces import Namespace

RTM_GETQDISC, RTM_GETNEXTHOP = 38, 106
IFLA_AF_SPEC, IFLA_INET6_TOKEN, AF_MPLS = 26, 7, 28
TCA_KIND, NHA_OIF = 1, 5
IFLA_LINK_NETNSID, IFLA_XDP, IFLA_XDP_ATTACHED, IFLA_VXLAN_LINK = 37, 43, 2, 3
NFT_MSG_GETCHAIN, NFPROTO_NETDEV, NFPROTO_INET, NFTA_CHAIN_NAME, NFTA_CHAIN_HOOK = 0xA04, 5, 1, 3, 4
TCMSG = struct.Struct("4xiI8x")

# These keep only the index of the interface below them, which comes back.
TUNNELS = {
    "gre",
    "gretap",
    "erspan",
    "ip6gre",
    "ip6gretap",
    "ip6erspan",
    "ipip",
    "ip6tnl",
    "sit",
    "vti",
    "vti6",
    "xfrm",
}
NETWORK_FILESYSTEMS = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "fuse.glusterfs"}


def _lower(
    namespace: Namespace, link: rtnl.Link, candidates: Sequence[Interface]
) -> Interface | None:
    """Of `candidates`, the one that `link` is stacked on."""
    index = link.number(rtnl.IFLA_LINK)
    if link.kind == "vxlan":
        index = number(parse(link.info[rtnl.IFLA_INFO_DATA]).get(IFLA_VXLAN_LINK, b""))
    for one in (one for one in candidates if one.link.index == index):
        if IFLA_LINK_NETNSID not in link.attributes:
            if one.namespace is namespace:
                return one
        elif namespace.id_of(one.namespace) == link.number(IFLA_LINK_NETNSID):
            return one
    return None


def _stacked(namespaces: Sequence[Namespace], interfaces: Sequence[Interface]) -> Iterator[str]:
    known = {(one.namespace, one.link.index): one for one in interfaces}
    for namespace in namespaces:
        for link in namespace.links():
            if (namespace, link.index) in known:
                continue
            if master := known.get((namespace, link.master)):
                yield f"{master} has the member {link.name}, which another driver runs"
            elif not link.is_ipoib and link.kind not in TUNNELS:
                if lower := _lower(namespace, link, interfaces):
                    yield f"the {link.kind} interface {link.name} is stacked on {lower}"


def _nft_chains(namespace: Namespace) -> Iterator[tuple[str, bytes]]:
    """The name and the hook of each chain that can be attached to an interface."""
    if modules.is_loaded("nf_tables"):
        with namespace.entered():
            channel = netlink.Socket(netlink.NETLINK_NETFILTER)
        for family in NFPROTO_NETDEV, NFPROTO_INET:
            for message in channel.dump(NFT_MSG_GETCHAIN, bytes([family, 0, 0, 0])):
                chain = parse(message, 4)
                yield text(chain[NFTA_CHAIN_NAME]), chain.get(NFTA_CHAIN_HOOK, b"")


def _qdiscs(namespace: Namespace) -> list[bytes]:
    try:
        return list(namespace.rtnl.dump(RTM_GETQDISC, bytes(TCMSG.size)))
    except OSError as error:
        # The kernel was built without them.
        if error.errno != errno.EOPNOTSUPP:
            raise
        return []


def _tcx_programs(own: dict[int, Interface]) -> list[str]:
    try:
        return [f"{own[index]} has a tcx program" for index in own if tcx.has_program(index)]
    except PermissionError:
        return ["a security policy denies bpf(2), so tcx programs would be lost unnoticed"]


def _multicast_routing_names() -> set[str]:
    tables = (table.read_bytes().splitlines()[1:] for table in PROC.glob("ip*_mr_vif"))
    return {os.fsdecode(row.split()[1]) for rows in tables for row in rows}


def _attached(namespace: Namespace, own: dict[int, Interface]) -> Iterator[str]:
    for message in _qdiscs(namespace):
        index, handle = TCMSG.unpack_from(message)
        # The qdiscs that the kernel makes have no handle.
        if index in own and handle:
            yield f"{own[index]} has the qdisc {text(parse(message, TCMSG.size)[TCA_KIND])}"
    for message in namespace.rtnl.dump(RTM_GETNEXTHOP, bytes(8)):
        if one := own.get(number(parse(message, 8).get(NHA_OIF, b""))):
            yield f"{one} has a nexthop object"
    for route in map(Route, namespace.rtnl.dump(RTM_GETROUTE, bytes(RTMSG.size))):
        if route.family == AF_MPLS:
            yield from (f"{own[index]} has an MPLS route" for index in route.indexes & own.keys())
    for name, hook in _nft_chains(namespace):
        for one in own.values():
            if os.fsencode(one.link.name) + b"\0" in hook:
                yield f"{one} has the nftables chain {name}"
    with namespace.entered():
        yield from _tcx_programs(own)
        for index, one in own.items():
            if napi.has_own_settings(index, namespace.sysfs / one.link.name):
                yield f"{one} has a NAPI instance with settings of its own"
        routing = _multicast_routing_names()
        for one in (one for one in own.values() if one.link.name in routing):
            yield f"{one} is in use for multicast routing"
        for index, group in joined_groups():
            # The groups of link-local scope are the kernel's, or of daemons that follow interfaces.
            is_local = (
                group[:3] == b"\xe0\0\0"
                if len(group) == 4
                else group[1] & 0xF <= 2 or group[2:] == bytes(13) + b"\2"
            )
            if index in own and not is_local:
                yield f"a program would lose its group {to_text(group)} on {own[index]}"


def _own(one: Interface, to_intree: bool) -> Iterator[str]:
    link = one.link
    master = text(link.info.get(rtnl.IFLA_INFO_SLAVE_KIND, b""))
    if link.master and master not in ("bond", "vrf"):
        yield f"{one} is a port of a {master or 'device of another kind'}"
    if any(parse(link.attributes.get(IFLA_XDP, b"")).get(IFLA_XDP_ATTACHED, b"")):
        yield f"{one} has an XDP program"
    ipv6 = parse(link.attributes.get(IFLA_AF_SPEC, b"")).get(socket.AF_INET6, b"")
    if any(parse(ipv6).get(IFLA_INET6_TOKEN, b"")):
        yield f"{one} has an IPv6 token"
    if isinstance(one, Ipoib):
        # Only mlx5's enhanced mode has these, and the other drivers refuse the question.
        ethtool = one.namespace.ethtool(link.name)
        with contextlib.suppress(OSError):
            if ethtool.has_hardware_timestamps():
                yield f"{one} has hardware timestamps on"
        with contextlib.suppress(OSError):
            if ethtool.has_flow_rules():
                yield f"{one} has a rule of ethtool -N"
        with contextlib.suppress(OSError):
            if ethtool.has_other_hash_fields():
                yield f"{one} has its own rx-flow-hash"
        if one.state.get("no_carrier") == "adapter-failed":
            yield f"the adapter of {one} has failed, so no driver could make that interface again"
        if link.has_carrier and one.state.get("sm_state") == "silent":
            yield f"the subnet manager does not answer, so {one} would not get its carrier back"
        is_mlx5 = os.path.realpath(one.directory / "device/driver").endswith("/mlx5_core")
        if to_intree and is_mlx5 and one.mode == "connected":
            yield f"{one} is in connected mode, which the in-tree driver lacks on this adapter"


def _remote_files(files: Sequence[str]) -> Iterator[str]:
    mounts = [line.split() for line in os.fsdecode(Path("/proc/mounts").read_bytes()).splitlines()]
    kinds = {Path(place): kind for _, place, kind, *_ in mounts}
    for file in map(Path.resolve, map(Path, files)):
        kind = next((kinds[place] for place in file.parents if place in kinds), None)
        if kind in NETWORK_FILESYSTEMS:
            yield f"{file} is on {kind}, and cannot be read in the gap if that runs over IPoIB"
            return


def find_all(
    namespaces: Sequence[Namespace],
    interfaces: Sequence[Interface],
    to_intree: bool,
    module_file: str,
) -> list[str]:
    found = [
        *_stacked(namespaces, interfaces),
        *_remote_files([module_file, sys.executable, "/sbin/modprobe"]),
    ]
    for namespace in namespaces:
        if own := {one.link.index: one for one in interfaces if one.namespace is namespace}:
            found += _attached(namespace, own)
    for one in interfaces:
        found += _own(one, to_intree)
    return list(dict.fromkeys(found))
