#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""For a kernel that was booted with ipv6.disable=1, where IPv6's functions must not be called."""

import socket
import struct
import sys
import time
from pathlib import Path

from lib.cases import OURS_TO_OURS, case, main
from lib.ethtool import Statistics
from lib.fabric import OURS_ONLY
from lib.packets import ETH_P_IPV6, Tap, header
from lib.traffic import check_both_ways

# The last announcement follows the carrier by this many seconds.
ANNOUNCING = 3


@case([OURS_TO_OURS], layout=OURS_ONLY)
def ipv4_works(ours, peer):
    time.sleep(ANNOUNCING)
    check_both_ways(ours, peer)


@case([OURS_TO_OURS], layout=OURS_ONLY)
def oversize_ipv6_frame_is_dropped(ours, peer):
    addresses = [socket.inet_pton(socket.AF_INET6, host.addresses[6]) for host in (ours, peer)]
    packet = struct.pack("!IHBB16s16s9000x", 6 << 28, 9000, socket.IPPROTO_UDP, 64, *addresses)
    counts = Statistics(ours)
    Tap(ours, 0).sock.send(header(b"\0" + peer.link_address()[1:], ETH_P_IPV6) + packet)
    counts.wait("tx_dropped")
    check_both_ways(ours, peer)


if __name__ == "__main__":
    if Path("/proc/sys/net/ipv6").exists():
        sys.exit("boot with ipv6.disable=1")
    main()
