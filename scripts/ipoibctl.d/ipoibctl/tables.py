# SPDX-License-Identifier: GPL-2.0
"""The commands peers, groups and forget."""

from __future__ import annotations

import errno
import ipaddress
from argparse import Namespace
from collections.abc import Callable, Sequence

from . import OK, Failure, Row, output, rtnl
from .addresses import Addresses
from .host import Host

PEER_COLUMNS = "address interface transport mtu lanes accepted state ud_reason last_error".split()
GROUP_COLUMNS = "address interface membership state mtu tx_packets last_error".split()


def _order(row: Row) -> tuple[str, bool, int, int]:
    first = ipaddress.ip_address((row["addresses"] or [row["gid"]])[0])
    return row["interface"], not row["addresses"], first.version, int(first)


def _rows(
    links: Sequence[rtnl.Link],
    read: Callable[[int], list[Row]],
    name: Callable[[rtnl.Link, Row], list[str]],
) -> list[Row]:
    rows = [
        {"interface": link.name, "addresses": name(link, row), **row}
        for link in links
        for row in read(link.index)
    ]
    return sorted(rows, key=_order)


def read_peers(host: Host, links: Sequence[rtnl.Link]) -> list[Row]:
    return _rows(links, host.require_family().peers, Addresses(host.rtnl).of_peer)


def read_groups(host: Host, links: Sequence[rtnl.Link]) -> list[Row]:
    return _rows(links, host.require_family().groups, Addresses(host.rtnl).of_group)


def label(row: Row) -> str:
    """What to call a peer or a group: its first IP address, or else its GID."""
    return str(row["addresses"][0]) if row["addresses"] else f"gid:{row['gid']}"


def _show(rows: list[Row], columns: Sequence[str], options: Namespace) -> int:
    if options.json:
        output.print_json(rows)
    else:
        print(output.table((row | {"address": label(row)} for row in rows), columns))
    return OK


def peers(options: Namespace) -> int:
    host = Host()
    return _show(read_peers(host, host.ours(options.interfaces)), PEER_COLUMNS, options)


def groups(options: Namespace) -> int:
    host = Host()
    return _show(read_groups(host, host.ours(options.interfaces)), GROUP_COLUMNS, options)


def forget(options: Namespace) -> int:
    address, _, zone = options.peer.partition("%")
    try:
        wanted = ipaddress.ip_address(address.lower().removeprefix("gid:"))
    except ValueError:
        raise Failure(f"'{options.peer}' is neither an IP address nor a GID") from None
    host = Host()
    rows = read_peers(host, host.ours([zone] if zone else options.interfaces))
    rows = [
        row for row in rows if wanted in map(ipaddress.ip_address, [row["gid"], *row["addresses"]])
    ]
    if not rows:
        raise Failure(f"{wanted} is not a peer; see: ipoibctl peers")
    for row in rows:
        try:
            host.require_family().forget(row["ifindex"], row["gid"], row["qpn"])
        except PermissionError:
            raise Failure("forget needs CAP_NET_ADMIN; run it as root") from None
        except OSError as error:
            # The peer may have gone by itself meanwhile.
            if error.errno != errno.ENOENT:
                raise
        if not options.json:
            print(output.printable(f"{row['interface']}: forgot {label(row)}"))
    if options.json:
        output.print_json(rows)
    return OK
