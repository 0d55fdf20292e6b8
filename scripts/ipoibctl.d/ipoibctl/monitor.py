# SPDX-License-Identifier: GPL-2.0
"""The command monitor."""

from __future__ import annotations

import contextlib
import errno
import socket
import time
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime

from . import OK, Row, family, netlink, output, rtnl
from .addresses import Addresses
from .host import Host

# Reading the neighbour tables takes long on a large fabric, where events come in thousands.
LEAST_REREAD_INTERVAL = 0.2
BUFFER_BYTES = 8 << 20


def _changes(driver: family.Family) -> Iterator[Row]:
    """The driver's events, and its unloading and loading, after which its numbers are new."""
    channel = netlink.Socket(netlink.NETLINK_GENERIC)
    channel.raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
    channel.subscribe(family.GENL_ID_CTRL)
    channel.subscribe(driver.group)
    blank = dict.fromkeys(family.CHANGE)
    while True:
        try:
            messages = list(channel.receive())
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            yield blank | {"subject": "monitor", "event": "lost-events"}
            continue
        for kind, _, body in messages:
            if (kind, body[0]) == (driver.id, family.CHANGE_NTF):
                yield family.decode(family.CHANGE, body, family.HEADER.size)
            elif kind != family.GENL_ID_CTRL or family.name_of(body) != family.NAME:
                continue
            elif body[0] == family.CTRL_CMD_NEWFAMILY:
                driver = family.Family(channel, body)
                channel.subscribe(driver.group)
                yield blank | {"subject": "driver", "event": "loaded"}
            elif body[0] == family.CTRL_CMD_DELFAMILY:
                yield blank | {"subject": "driver", "event": "unloaded"}


class Names:
    """Gives events the names of their interfaces and the addresses of their peers."""

    def __init__(self, host: Host) -> None:
        self._channel = host.rtnl
        self._links = {link.index: link for link in host.links}
        self._addresses = Addresses(self._channel)
        self._read_at = 0.0

    def describe(self, change: Row) -> Row:
        if change["ifindex"] is None:
            return {"interface": None, "addresses": []}
        # An interface that is gone keeps the name that it had.
        with contextlib.suppress(OSError):
            self._links[change["ifindex"]] = rtnl.link(self._channel, change["ifindex"])
        link = self._links.get(change["ifindex"])
        if not link or change["subject"] == "port":
            return {"interface": link.name if link else f"if{change['ifindex']}", "addresses": []}
        find = Addresses.of_group if change["subject"] == "group" else Addresses.of_peer
        is_due = time.monotonic() > self._read_at + LEAST_REREAD_INTERVAL
        if is_due and not find(self._addresses, link, change):
            self._addresses, self._read_at = Addresses(self._channel), time.monotonic()
        return {"interface": link.name, "addresses": find(self._addresses, link, change)}


def _line(event: Row) -> str:
    has_gid = event["subject"] in ("path", "connection", "group")
    words = [
        event["time"],
        event["interface"],
        event["subject"],
        (event["addresses"] or [f"gid:{event['gid']}"])[0] if has_gid else None,
        None if event["lane"] is None else f"lane {event['lane']}",
        event["event"],
        event["cause"] and f"({event['cause']})",
    ]
    return output.printable(" ".join(filter(None, words)))


def monitor(options: Namespace) -> int:
    host = Host()
    chosen = {None, *(link.index for link in host.ours(options.interfaces))}
    names = Names(host)
    with contextlib.suppress(KeyboardInterrupt):
        for change in _changes(host.require_family()):
            if options.interfaces and change["ifindex"] not in chosen:
                continue
            now = datetime.now().astimezone().isoformat(timespec="milliseconds")
            event = {"time": now, **names.describe(change), **change}
            if options.json:
                output.print_json(event)
            else:
                print(_line(event), flush=True)
    return OK
