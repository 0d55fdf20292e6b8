# SPDX-License-Identifier: GPL-2.0
"""What the running kernel's stack can do, where that decides which cases make sense on it."""

import os
import re
from pathlib import Path

_VERSION = tuple(int(part) for part in re.findall(r"\d+", os.uname().release)[:2])

# netlink lists a device's NAPI instances and the page pools.
NAPI_NETLINK = _VERSION >= (6, 8)
# netlink sets a NAPI instance's timeouts, and whether it has a thread.
NAPI_SETTINGS = _VERSION >= (6, 17)
QUEUE_STATISTICS = _VERSION >= (6, 9)
# UDP_SEGMENT works on a device that has no checksum offload.
UDP_SEGMENT_IN_SOFTWARE = _VERSION >= (6, 11)
# A packet socket can send a UDP GSO packet.
VIRTIO_UDP_SEGMENT = _VERSION >= (6, 2)
# Each received packet needs the slab allocator. Before, its head came from a page fragment, and its
# sk_buff mostly from NAPI's cache.
RECEIVING_USES_SLAB = _VERSION >= (6, 14)
# The in-tree driver has the stack's default tx_queue_len, as ours does.
DEFAULT_QUEUE_LENGTH = _VERSION > (6, 12)
# The tracepoint kfree_skb names the function that dropped the packet.
DROP_LOCATIONS = _VERSION >= (6, 3)
# BPF programs can be attached to an interface without a qdisc.
TCX = _VERSION >= (6, 6)

_PROVE_LOCKING = Path("/proc/sys/kernel/prove_locking")
CHECKS_LOCK_ORDER = _PROVE_LOCKING.exists() and _PROVE_LOCKING.read_text() != "0\n"
