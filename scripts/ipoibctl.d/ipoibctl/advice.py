# SPDX-License-Identifier: GPL-2.0
"""The causes and cures that status names. In a cure, {name} is the interface."""

NO_CARRIER = {
    "adapter-failed": (
        "the adapter has reported a fatal error",
        "reset the adapter, or reload its driver",
    ),
    "interface-down": ("the interface is down", "run: ip link set {name} up"),
    "port-down": ("the port is down", "check the cable and the switch's port"),
    "no-sm": (
        "no subnet manager has activated the port, or it does not answer",
        "start opensm or the switch's subnet manager",
    ),
    "no-pkey": (
        "the P_Key is not on the port",
        "add the port to the partition in opensm's partitions.conf, and send opensm SIGHUP",
    ),
    "no-gid": (
        "the GID in the interface's address is not on the port",
        "have the subnet manager add the alias, or restore the port's own GUID",
    ),
    "no-broadcast-group": (
        "the partition has no broadcast group",
        "give the partition the flag ipoib in opensm's partitions.conf, and send opensm SIGHUP",
    ),
    "rate-or-mtu-mismatch": (
        "the broadcast group's rate or MTU is above the port's",
        "repair the link if it is slow, or lower rate= or mtu= in partitions.conf; restart opensm",
    ),
    "join-refused": (
        "the subnet manager refuses to let the port join the broadcast group",
        "look in the subnet manager's log",
    ),
    "joining": (
        "the broadcast group is being joined",
        "wait a second; if it lasts, dmesg says why",
    ),
}
UNKNOWN_CURE = "see dmesg, and send the file of: ipoibctl report"

# The other caps only pace the driver, or bound a cache, and reaching them does no harm.
CAPS = {
    "peers": "shorten net.ipv4.neigh.default.gc_interval, or spread the peers over more interfaces",
    "groups": "have programs leave groups, or spread them over more interfaces",
    "send-only-groups": "send to fewer groups, or spread them over more interfaces",
    "outgoing-connections": "use fewer channels: ethtool -L {name} combined 1",
    "incoming-connections": (
        "give the peers fewer channels; without an SRQ, raise the parameter max_nonsrq_conn_qp"
    ),
    "tx-memory": "find slow or dead peers in ipoibctl peers, or raise the parameter tx_memory_mib",
}

# By the peer's last_error.
STUCK_ON_UD = {
    "peer-full": "make room at the peer; if it has no SRQ, raise its max_nonsrq_conn_qp",
    "own-limit": CAPS["outgoing-connections"],
    "no-listener": "the peer has a new link address; correct any static neighbour entry",
    "no-answer": "check whether the peer hangs, or is short of memory",
    "retries-exceeded": "look for a bad link in the switches' error counters",
    "rnr-retries-exceeded": "raise the peer's recv_queue_size",
}
STUCK_CURE = "check the peer's log; to try again at once, run: ipoibctl forget ADDRESS"

_NO_PATH = "there is no path to a destination", "find it in: ipoibctl peers {name}"
_REBUILT = "the interface's queues were rebuilt", "dmesg gives the cause"
_NO_MEMORY = "allocations fail", "free memory, or raise vm.min_free_kbytes"
_ADAPTER = "the adapter reports errors", UNKNOWN_CURE
_SENDER = "a program sends frames that IPoIB cannot carry", "find it with tcpdump -i {name}"
_PEER = "a peer sends unsound messages", UNKNOWN_CURE

# The counters that should not grow.
COUNTERS = {
    "tx_drop_malformed": _SENDER,
    "tx_drop_protocol": _SENDER,
    "tx_drop_link_down": _REBUILT,
    "tx_drop_no_memory": _NO_MEMORY,
    "tx_drop_queue_full": ("outgoing packets take all of their memory", CAPS["tx-memory"]),
    "tx_drop_late": (
        "a peer is slower than what is sent to it",
        "slow the sender down, or check the peer's link",
    ),
    "tx_drop_table_full": ("there are too many peers or groups", CAPS["peers"]),
    "tx_drop_expired": _NO_PATH,
    "tx_drop_unreachable": _NO_PATH,
    "tx_drop_too_big": (
        "packets that may not be fragmented are too large for UD",
        "see why UD is used in: ipoibctl peers {name}; or lower the route's MTU",
    ),
    "tx_error_post": _ADAPTER,
    "tx_error_completion": _ADAPTER,
    "rx_drop_no_memory": _NO_MEMORY,
    "rx_drop_link_down": _REBUILT,
    "rx_port_out_of_buffer": (
        "datagrams come faster than this host takes them",
        "raise rx in ethtool -G {name}, or use RPS",
    ),
    "rx_error_length": _PEER,
    "rx_error_gso_header": _PEER,
    "rx_error_gso_checksum": (
        "data is damaged where the link's CRC does not cover it",
        "suspect the memory, the PCIe slot or the adapter, at either end",
    ),
    "rx_error_completion": _ADAPTER,
    "rc_rnr_errors": (
        "a peer runs out of receive buffers (RNR)",
        STUCK_ON_UD["rnr-retries-exceeded"],
    ),
}
