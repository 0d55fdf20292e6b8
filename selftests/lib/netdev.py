# SPDX-License-Identifier: GPL-2.0
"""The netdev netlink family: queue statistics and NAPI instances."""

import struct
from typing import NamedTuple

from . import netlink
from .host import Host

NETLINK_GENERIC = 16
CONTROLLER = 0x10
CTRL_CMD_GETFAMILY = 3
CTRL_ATTR_FAMILY_ID = 1
CTRL_ATTR_FAMILY_NAME = 2

NETDEV_CMD_NAPI_GET = 11
NETDEV_CMD_QSTATS_GET = 12
NETDEV_CMD_NAPI_SET = 14
NAPI_ID = 2
NAPI_SETTINGS = {"defer": 5, "flush": 6, "suspend": 7, "threaded": 8}
IFINDEX, QUEUE_TYPE, QUEUE_ID, SCOPE = 1, 2, 3, 4
SCOPE_QUEUE = 1
# The queue's type, and its attributes for packets and bytes.
SIDES = {"rx": (0, 8, 9), "tx": (1, 10, 11)}


class Volume(NamedTuple):
    packets: int
    bytes: int


def _dump(host: Host, family: int, command: int, attributes: bytes) -> list[dict[int, bytes]]:
    body = struct.pack("BB2x", command, 1) + attributes
    return [netlink.parse(reply[4:]) for reply in netlink.dump(host, family, body, NETLINK_GENERIC)]


def _family(host: Host) -> int:
    families = _dump(host, CONTROLLER, CTRL_CMD_GETFAMILY, b"")
    (netdev,) = (one for one in families if one[CTRL_ATTR_FAMILY_NAME] == b"netdev\0")
    return int(struct.unpack("H", netdev[CTRL_ATTR_FAMILY_ID])[0])


def _read(host: Host, command: int, wish: bytes = b"") -> list[dict[int, int]]:
    wish = netlink.number(IFINDEX, host.index()) + wish
    return [
        {
            kind: struct.unpack("I" if len(value) == 4 else "Q", value)[0]
            for kind, value in reply.items()
        }
        for reply in _dump(host, _family(host), command, wish)
    ]


def by_queue(host: Host, side: str) -> list[Volume]:
    kind, packets, size = SIDES[side]
    both_sides = _read(host, NETDEV_CMD_QSTATS_GET, netlink.number(SCOPE, SCOPE_QUEUE))
    queues = [queue for queue in both_sides if queue[QUEUE_TYPE] == kind]
    return [
        Volume(queue[packets], queue[size]) for queue in sorted(queues, key=lambda q: q[QUEUE_ID])
    ]


def total(host: Host, side: str) -> Volume:
    _, packets, size = SIDES[side]
    (device,) = _read(host, NETDEV_CMD_QSTATS_GET)
    return Volume(device[packets], device[size])


def napi_ids(host: Host) -> list[int]:
    return [napi[NAPI_ID] for napi in _read(host, NETDEV_CMD_NAPI_GET)]


def set_napi(host: Host, napi_id: int, setting: str, value: int) -> None:
    body = struct.pack("BB2x", NETDEV_CMD_NAPI_SET, 1) + netlink.number(NAPI_ID, napi_id)
    body += netlink.number(NAPI_SETTINGS[setting], value)
    netlink.request(host, _family(host), 0, body, NETLINK_GENERIC).check()
