# SPDX-License-Identifier: GPL-2.0
"""All that the commands of comparison.txt show to differ between the drivers.

Documentation/compatibility.md gives the reason for each key.
"""

from typing import NamedTuple

from . import features


class Difference(NamedTuple):
    """The lines that only one driver prints for a command."""

    key: str
    section: str
    part: str
    """Part of a line of that section, or after "=" the whole line."""
    intree: list[str]
    ours: list[str]

    def is_about(self, line: str) -> bool:
        return self.part[1:] == line if self.part.startswith("=") else self.part in line


EINVAL = ["EINVAL", "failed"]
UNSUPPORTED = ["netlink error: Operation not supported", "failed"]
INVALID = "printf: write error: Invalid argument"
MISSING = "printf: write error: No such device"
TAKEN = "printf: write error: Name not unique on network"
TOO_LARGE = ["netlink error: rx-usecs and rx-frames are at most 65535"]

MTU_RANGE = ['"min_mtu": 0,', '"max_mtu": 65520,'], ['"min_mtu": 68,', '"max_mtu": 4092,']
GATHERING = ["tx-scatter-gather: on [fixed]"], ["tx-scatter-gather: on"]
ADAPTIVE = ["Adaptive RX: n/a TX: n/a"], ["Adaptive RX: off TX: n/a"]
REASON = ["link_state_reason 444"]
FLAGS = ["supports-priv-flags: no"], ["supports-priv-flags: yes"]
SPEED = ["Speed: 40000Mb/s", "Duplex: Full", "Auto-negotiation: on", "Port: Other", "PHYAD: 255"]
NO_SPEED = [
    "Speed: Unknown!",
    "Duplex: Unknown! (255)",
    "Auto-negotiation: off",
    "Port: Twisted Pair",
    "PHYAD: 0",
    "MDI-X: Unknown",
]


def _queues(count: int) -> list[str]:
    return [f'"num_{side}_queues": {count},' for side in ("rx", "tx")]


def _queue_directories(count: int) -> list[str]:
    return [" ".join(f"ib0/queues/{side}-{n}" for side in ("rx", "tx") for n in range(count))]


def _features(*names: str, ours: str = "off [requested on]") -> tuple[list[str], list[str]]:
    """Transmit features that the in-tree driver cannot have."""
    return [f"tx-{name}: off [fixed]" for name in names], [f"tx-{name}: {ours}" for name in names]


_SUM, _TSO, _TSO6 = "checksum-ip-generic", "tcp-segmentation", "tcp6-segmentation"
_MORE_GSO = [
    f"{kind}-segmentation"
    for kind in ("tcp-ecn", "udp", "gre", "gre-csum", "udp_tnl", "udp_tnl-csum")
]

_ROWS: list[tuple[str, str, str, list[str], list[str]]] = [
    ("parameters", "module", "stat -c", [], ["connected 444", "hcas 444", "tx_memory_mib 444"]),
    ("queues", "parent", "ib0/queues", _queue_directories(1), _queue_directories(2)),
    ("queues", "parent", "=show ib0", _queues(1), _queues(2)),
    ("queues", "sysfs_children", "show ib0.8001", _queues(1), _queues(8)),
    ("queues", "netlink_children", "=show red", _queues(1), _queues(8)),
    ("mtu-range", "parent", "=show ib0", *MTU_RANGE),
    ("mtu-range", "sysfs_children", "show ib0.8001", *MTU_RANGE),
    ("mtu-range", "netlink_children", "=show red", *MTU_RANGE),
    ("mtu-range", "mode_and_mtu", "mtu=71", EINVAL, []),
    ("mtu-range", "mode_and_mtu", "=request change ib0 mtu=67", [], EINVAL),
    ("mtu-range", "mode_and_mtu", "mtu=4092", [], EINVAL),
    (
        "debugfs",
        "parent",
        "debug/ipoib",
        ["ib0_mcg", "ib0_path", "ib1_mcg", "ib1_path"],
        ["ls: cannot access '/sys/kernel/debug/ipoib': No such file or directory", "failed"],
    ),
    ("reason", "parent", "stat -c", [], REASON),
    ("reason", "sysfs_children", "stat -c", [], REASON),
    ("typing", "mode_and_mtu", "mode 'datagram'", [INVALID, "failed"], []),
    ("typing", "mode_and_mtu", "DATAGRAM", [INVALID, "failed"], []),
    ("garbage", "mode_and_mtu", "maybe", [], [INVALID, "failed"]),
    ("garbage", "sysfs_children", "and more", [], [INVALID, "failed"]),
    ("garbage", "sysfs_children", "delete_child '0\\n'", [MISSING], [INVALID]),
    ("new-key", "mode_and_mtu", "pkey=0x8001", [], EINVAL),
    ("membership-bit", "sysfs_children", "'0x0001", [], [TAKEN, "failed"]),
    ("membership-bit", "sysfs_children", "'0x7fff", [], [TAKEN, "failed"]),
    ("membership-bit", "sysfs_children", "delete_child '2", [MISSING, "failed"], []),
    (
        "child-files",
        "netlink_children",
        "stat -c",
        [],
        ["mode 644", "parent 444", "pkey 444", "umcast 644", *REASON],
    ),
    ("child-mtu", "netlink_children", "small", [r"small/mtu: 4092\n"], [r"small/mtu: 1500\n"]),
    ("child-address", "netlink_children", "odd", ["12"], ["11"]),
    ("child-namespace", "netlink_children", "link-netns", ["failed"], ["link-netnsid 0"]),
    ("child-namespace", "netlink_children", "test -e ib1.8002", [], ["failed"]),
    ("version", "ethtool", "load", ["version: RELEASE"], ["version: ipoib-rs VERSION"]),
    ("flags", "ethtool", "load", *FLAGS),
    ("flags", "ethtool", "create_child", *FLAGS),
    ("flags", "adapters", "vhca1", *FLAGS),
    ("speed", "ethtool", "=ethtool ib0", SPEED, NO_SPEED),
    ("gathering", "ethtool", "-k", *GATHERING),
    ("gathering", "adapters", "=offloads ib2", *GATHERING),
    ("gathering", "adapters", "ib2/mode", *GATHERING),
    ("gathering", "adapters", "vhca2", *GATHERING),
    ("gathering", "adapters", "vhca3", *GATHERING),
    ("gso", "ethtool", "-k", *_features(_SUM, _TSO, _TSO6, *_MORE_GSO)),
    ("gso", "ethtool", "-k", *_features("tcp-mangleid-segmentation", ours="off")),
    ("gso", "adapters", "=offloads ib2", *_features(_SUM, _TSO6)),
    ("gso", "adapters", "ib2/mode", *_features(_SUM, _TSO6, ours="on")),
    ("gso", "adapters", "ib2/mode", [f"tx-{_TSO}: off [requested on]"], [f"tx-{_TSO}: on"]),
    ("gso", "adapters", "vhca2", *_features(_SUM, _TSO6)),
    ("gso", "adapters", "vhca3", *_features(_SUM, _TSO, _TSO6)),
    ("gso", "adapters", "vhca5", *_features(_TSO, _TSO6)),
    ("gso", "adapters", "vhca5", *_features(_SUM, ours="on")),
    ("hash", "ethtool", "-k", ["receive-hashing: off [fixed]"], ["receive-hashing: on"]),
    ("messages", "ethtool", "rx-usecs 65536", [], TOO_LARGE),
    ("messages", "ethtool", "rx-frames 65536", [], TOO_LARGE),
    ("tuning", "ethtool", "=ethtool -c ib0", *ADAPTIVE),
    ("tuning", "ethtool", "-g", UNSUPPORTED, []),
    ("tuning", "ethtool", "-l", UNSUPPORTED, []),
    ("timestamps", "ethtool", "-T", [], ["software-transmit"]),
    ("checksums", "adapters", "vhca3", ["tx-checksum-ipv4: on"], ["tx-checksum-ipv4: off [fixed]"]),
]

if not features.DEFAULT_QUEUE_LENGTH:
    _SHOWN = ['"txqlen": 256,'], ['"txqlen": 1000,']
    _INTREE, _OURS = ([rf"ib{n}/tx_queue_len: {size}\n" for n in (0, 1)] for size in (256, 1000))
    _ROWS += [
        ("queue-length", "parent", "tx_queue_len", _INTREE, _OURS),
        ("queue-length", "parent", "=show ib0", *_SHOWN),
        ("queue-length", "sysfs_children", "show ib0.8001", *_SHOWN),
        ("queue-length", "netlink_children", "=show red", *_SHOWN),
    ]

DIFFERENCES = [Difference(*row) for row in _ROWS]
