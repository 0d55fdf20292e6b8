# SPDX-License-Identifier: GPL-2.0
"""The ICMP errors that a flow's sender gets."""

import socket
import struct

from .kselftest import ksft_eq
from .traffic import LEVELS, Flow
from .wait import DEADLINE, wait_for

RECVERR = {4: 11, 6: 25}
# As sock_extended_err has them: origin, type and code.
TOO_BIG = {4: (2, 3, 4), 6: (3, 2, 0)}


def report_errors(flow: Flow) -> None:
    flow.tx.setsockopt(LEVELS[flow.version], RECVERR[flow.version], 1)


def take_error(flow: Flow) -> int:
    return int(flow.tx.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def expect_too_big(flow: Flow, mtu: int) -> None:
    wait_for("an ICMP error", lambda: take_error(flow))
    flow.tx.setblocking(False)
    _, ((_, _, error),), _, _ = flow.tx.recvmsg(0, 256, socket.MSG_ERRQUEUE)
    flow.tx.settimeout(DEADLINE)
    ksft_eq(struct.unpack_from("4xBBBxI", error), (*TOO_BIG[flow.version], mtu))


def check_too_big(flow: Flow, size: int, mtu: int) -> None:
    """Sends one datagram, which must draw the error that quotes `mtu`."""
    report_errors(flow)
    flow.send([size])
    expect_too_big(flow, mtu)
