# SPDX-License-Identifier: GPL-2.0
"""Multicast groups, as a host's stack and the subnet administrator each know them."""

import ipaddress
import re
from pathlib import Path

from . import debugfs
from .fabric import run
from .host import FabricHost
from .traffic import new_group
from .vhca import adapter_at
from .wait import wait_equal

BROADCAST_GROUP = "ff12:401b:ffff::ffff:ffff"


def mgid(group: str) -> str:
    """RFC 4391, section 4, for the default P_Key."""
    address = ipaddress.ip_address(group)
    signature, bits = {4: ("401b", 28), 6: ("601b", 80)}[address.version]
    return str(ipaddress.IPv6Address(f"ff12:{signature}:ffff::") + int(address) % (1 << bits))


def wanted_by(host: FabricHost) -> set[str]:
    with host.entered():
        lines = Path("/proc/thread-self/net/dev_mcast").read_text().splitlines()
    addresses = [words[-1] for words in map(str.split, lines) if words[1] == host.interface]
    # The stack does not update an address when the P_Key changes.
    groups = [int(f"{text[8:16]}ffff{text[20:]}", 16) for text in addresses]
    return {BROADCAST_GROUP} | {str(ipaddress.IPv6Address(group)) for group in groups}


def many(host: FabricHost, count: int) -> list[str]:
    """New IPv4 groups, all of which one socket of the host may join."""
    host.sysctl("ipv4/igmp_max_memberships", str(count))
    host.sysctl("core/optmem_max", str(1 << 20))
    return [new_group(4) for _ in range(count)]


def wait_joined(host: FabricHost, wanted: list[str]) -> None:
    gids = set(map(mgid, wanted))

    def missing() -> int:
        rows = debugfs.rows(host, "groups")
        return len(gids - {row["gid"] for row in rows if row["state"] == "joined"})

    wait_equal("the groups that are not joined", missing, 0)


def _records(*selection: str) -> list[dict[str, str]]:
    """Only the subnet manager's key shows the members."""
    query = ["-C", adapter_at(0).name, "-t", "20000", "--smkey", "1", *selection, "MCMR"]
    records = run("saquery", *query).stdout.split("MCMember Record dump:")[1:]
    return [dict(re.findall(r"(\w+)\.\.+(\S+)", record)) for record in records]


def joined_by(host: FabricHost) -> set[str]:
    """Those of which it is a full member."""
    records = _records("--gid", str(ipaddress.IPv6Address(host.port.gid())))
    return {record["MGID"] for record in records if int(record["JoinState"], 16) & 1}


def lid(group_gid: str) -> str:
    return _records("--mgid", group_gid)[0]["mlid"].lower()


def settings(group_gid: str) -> dict[str, str]:
    record = _records("--mgid", group_gid)[0]
    return {name: record[name] for name in ("qkey", "pkey", "mtu", "SL", "HopLimit")}


def known_to_the_administrator() -> set[str]:
    """With or without members."""
    listing = run("saquery", "-C", adapter_at(0).name, "-t", "20000", "-g").stdout
    return set(re.findall(r"MGID\.+(\S+)", listing))
