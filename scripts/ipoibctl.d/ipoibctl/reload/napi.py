# SPDX-License-Identifier: GPL-2.0
"""The settings of single NAPI instances, which a new driver's instances need not match."""

from __future__ import annotations

import errno
from pathlib import Path

from .. import netlink
from ..family import HEADER, describe, id_of
from ..netlink import number, parse, put

NAPI_GET = 11
IFINDEX, DEFER_HARD_IRQS, GRO_FLUSH_TIMEOUT, IRQ_SUSPEND_TIMEOUT, THREADED = 1, 5, 6, 7, 8
# These files of sysfs set all of an interface's instances.
FILES = {
    DEFER_HARD_IRQS: "napi_defer_hard_irqs",
    GRO_FLUSH_TIMEOUT: "gro_flush_timeout",
    THREADED: "threaded",
}


def _instances(index: int) -> list[netlink.Attributes]:
    channel = netlink.Socket(netlink.NETLINK_GENERIC)
    if not (netdev := describe(channel, "netdev")):
        return []
    try:
        replies = channel.dump(id_of(netdev), HEADER.pack(NAPI_GET, 1) + put(IFINDEX, index))
    except OSError as error:
        # The family is older than this command.
        if error.errno != errno.EOPNOTSUPP:
            raise
        return []
    return [parse(reply, HEADER.size) for reply in replies]


def has_own_settings(index: int, directory: Path) -> bool:
    """Whether an instance differs from `directory`, its interface in the current namespace."""
    common = {kind: int((directory / file).read_text()) for kind, file in FILES.items()}
    common[IRQ_SUSPEND_TIMEOUT] = 0
    return any(
        # An instance that is disabled, as an unused channel's is, says that it has no thread.
        number(instance[kind]) != value and (kind != THREADED or any(instance[kind]))
        for instance in _instances(index)
        for kind, value in common.items()
        if kind in instance
    )
