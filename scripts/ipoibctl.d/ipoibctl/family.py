# SPDX-License-Identifier: GPL-2.0
"""The driver's generic netlink family, as Documentation/netlink/specs/ipoib-rs.yaml defines it."""

from __future__ import annotations

import socket
import struct
import time
from collections.abc import Callable

from . import Row, netlink
from .netlink import number, put, text

NAME = "ipoib-rs"
LINK_GET, PEER_GET, GROUP_GET, PEER_FORGET, CHANGE_NTF = range(1, 6)

GENL_ID_CTRL = 0x10
CTRL_CMD_NEWFAMILY, CTRL_CMD_DELFAMILY, CTRL_CMD_GETFAMILY = 1, 2, 3
CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_ATTR_MCAST_GROUPS = 1, 2, 7
CTRL_ATTR_MCAST_GRP_ID = 2

# A probe of the subnet manager times out after a second.
LONGEST_PROBE = 3

HEADER = struct.Struct("BBxx")

# The attributes of a set, in the order of their numbers, and how to decode each.
Layout = dict[str, Callable[[bytes], object]]


def _enum(names: str) -> Callable[[bytes], object]:
    """A value that only a newer driver knows is given as its number."""
    known = dict(enumerate(names.split()))
    return lambda value: known.get(number(value), str(number(value)))


def _gid(value: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET6, value)


def _flag(_value: bytes) -> bool:
    return True


def _numbers(names: str) -> Layout:
    return dict.fromkeys(names.split(), number)


ERROR = _enum(
    "sa-refused sa-silent bad-reply no-listener stale peer-full rejected no-answer "
    "retries-exceeded rnr-retries-exceeded queue-failed forgotten own-limit local-error"
)
CAP: Layout = {
    "resource": _enum(
        "peers unused-paths groups send-only-groups outgoing-connections incoming-connections "
        "connections-from-one-peer half-open-connections waiting-reqs reqs-in-flight "
        "path-queries-in-flight joins-in-flight tx-memory"
    ),
    **_numbers("used limit"),
}
LINK: Layout = {
    **_numbers("ifindex sm_max_age_ms"),
    "adapter": text,
    **_numbers("port pkey"),
    "limited_member": _flag,
    "origin": _enum("port sysfs netlink"),
    "mode": _enum("datagram connected"),
    "lanes": number,
    "no_carrier": _enum(
        "adapter-failed interface-down port-down no-sm no-pkey no-gid no-broadcast-group "
        "rate-or-mtu-mismatch join-refused joining"
    ),
    "sm_state": _enum("answers silent"),
    "sm_probing": _flag,
    **_numbers("peers peers_ud peers_stuck peers_unreachable connections_out connections_in"),
    **_numbers("srq_level srq_size"),
    "cap": lambda value: decode(CAP, value),
}
PEER: Layout = {
    "ifindex": number,
    "gid": _gid,
    **_numbers("qpn lid"),
    "transport": _enum("none ud rc"),
    "state": _enum("resolving unreachable resolved connecting connected receiving"),
    **_numbers("mtu lanes accepted age tx_packets rx_packets reconnects"),
    "last_error": ERROR,
    "ud_reason": _enum("datagram-mode peer-has-no-rc connecting refused failed idle"),
}
GROUP: Layout = {
    "ifindex": number,
    "gid": _gid,
    "lid": number,
    "membership": _enum("full send-only"),
    "state": _enum("joining joined refused"),
    **_numbers("mtu age tx_packets rejoins"),
    "last_error": ERROR,
}
CHANGE: Layout = {
    "ifindex": number,
    "subject": _enum("port path connection group"),
    "gid": _gid,
    **_numbers("qpn lid lane"),
    "event": text,
    "cause": text,
}


def decode(layout: Layout, data: bytes, offset: int = 0) -> Row:
    """An attribute that is absent gives None."""
    found = netlink.parse(data, offset)
    return {
        name: read(found[kind]) if kind in found else None
        for kind, (name, read) in enumerate(layout.items(), 1)
    }


def _number_of(layout: Layout, name: str) -> int:
    return list(layout).index(name) + 1


def _request(command: int, layout: Layout, **values: bytes | int | None) -> bytes:
    given = (put(_number_of(layout, name), one) for name, one in values.items() if one is not None)
    return HEADER.pack(command, 1) + b"".join(given)


def _decode_link(reply: bytes) -> Row:
    link, kind = decode(LINK, reply, HEADER.size), _number_of(LINK, "cap")
    caps = [decode(CAP, value) for one, value in netlink.each(reply, HEADER.size) if one == kind]
    del link["cap"], link["sm_max_age_ms"]
    link["caps"] = {cap.pop("resource"): cap for cap in caps}
    return link | {name: bool(link[name]) for name in ("limited_member", "sm_probing")}


class Family:
    """The family in the current network namespace. `description` is the controller's message."""

    def __init__(self, channel: netlink.Socket, description: bytes) -> None:
        attributes = netlink.parse(description, HEADER.size)
        (_, first), *_ = netlink.each(attributes[CTRL_ATTR_MCAST_GROUPS])
        self.id = id_of(description)
        self.group = number(netlink.parse(first)[CTRL_ATTR_MCAST_GRP_ID])
        self._channel = channel

    @staticmethod
    def find() -> Family | None:
        channel = netlink.Socket(netlink.NETLINK_GENERIC)
        description = describe(channel, NAME)
        return Family(channel, description) if description else None

    def links(self, sm_max_age_ms: int | None = None) -> dict[int, Row]:
        """By interface index."""
        request = _request(LINK_GET, LINK, sm_max_age_ms=sm_max_age_ms)
        links = map(_decode_link, self._channel.dump(self.id, request))
        return {link["ifindex"]: link for link in links}

    def checked_links(self, sm_max_age_ms: int) -> dict[int, Row]:
        """The same, once it is known whether the subnet manager answers."""
        links, end = self.links(sm_max_age_ms), time.monotonic() + LONGEST_PROBE
        while any(link["sm_probing"] for link in links.values()) and time.monotonic() < end:
            time.sleep(0.05)
            links = self.links()
        return links

    def _list(self, command: int, layout: Layout, ifindex: int) -> list[Row]:
        replies = self._channel.dump(self.id, _request(command, layout, ifindex=ifindex))
        return [decode(layout, reply, HEADER.size) for reply in replies]

    def peers(self, ifindex: int) -> list[Row]:
        return self._list(PEER_GET, PEER, ifindex)

    def groups(self, ifindex: int) -> list[Row]:
        return self._list(GROUP_GET, GROUP, ifindex)

    def forget(self, ifindex: int, gid: str, qpn: int) -> None:
        packed = socket.inet_pton(socket.AF_INET6, gid)
        request = _request(PEER_FORGET, PEER, ifindex=ifindex, gid=packed, qpn=qpn)
        self._channel.request(self.id, request)


def name_of(description: bytes) -> str:
    """The name of the family that a message of the controller is about."""
    return text(netlink.parse(description, HEADER.size).get(CTRL_ATTR_FAMILY_NAME, b""))


def id_of(description: bytes) -> int:
    return number(netlink.parse(description, HEADER.size)[CTRL_ATTR_FAMILY_ID])


def describe(channel: netlink.Socket, name: str) -> bytes | None:
    """The controller's message about a family. Asking by name would run modprobe."""
    families = channel.dump(GENL_ID_CTRL, HEADER.pack(CTRL_CMD_GETFAMILY, 1))
    return next((one for one in families if name_of(one) == name), None)
