# SPDX-License-Identifier: GPL-2.0
"""Faults that the cases judge and outages.py measures.

Most take two hosts, of which the first has the subnet manager on its port.
"""

import ipaddress
import time
from collections.abc import Callable
from typing import NamedTuple

from . import connectx, features, mad, netlink, opensm
from .fabric import fabric
from .host import FabricHost
from .kernel import Log
from .kselftest import defer, ksft_eq
from .load import Pulse
from .traffic import RC, Flow, join, new_group
from .vhca import ON_MLX4, ON_MLX5, Fault, Port, on_vhca
from .wait import wait_for

OTHER_PKEY = 0x8123


class Mishap(NamedTuple):
    """A fault that leaves the fabric usable, and so must cost no packet."""

    strike: Callable[[Port, Port], Fault | None]
    # It meets the first packet to a peer, not a running connection.
    at_first_packet: bool = False
    # The sender cannot know whether a message arrived.
    may_duplicate: bool = False


MISHAPS = {
    "lost_path_query": Mishap(lambda near, far: near.drop("path_query", 1), at_first_packet=True),
    "lost_path_reply": Mishap(lambda near, far: near.drop("path_reply", 1), at_first_packet=True),
    "lost_req": Mishap(lambda near, far: near.drop("req", 1), at_first_packet=True),
    "lost_rep": Mishap(lambda near, far: far.drop("rep", 1), at_first_packet=True),
    "lost_rtu": Mishap(lambda near, far: near.drop("rtu", 1), at_first_packet=True),
    "repeated_req": Mishap(lambda near, far: near.repeat("req", 1), at_first_packet=True),
    "repeated_rep": Mishap(lambda near, far: far.repeat("rep", 1), at_first_packet=True),
    "repeated_rtu": Mishap(lambda near, far: near.repeat("rtu", 1), at_first_packet=True),
    "refused_connection": Mishap(
        lambda near, far: far.adapter.refuse("create_qp", 1), at_first_packet=True
    ),
    "rnr_nak": Mishap(lambda near, far: far.fail("rnr", 1)),
    "lost_rc_message": Mishap(lambda near, far: near.drop("rc", 1)),
    "lost_ack": Mishap(lambda near, far: far.drop("ack", 1)),
    "rc_qp_error": Mishap(lambda near, far: near.wreck("rc_qp"), may_duplicate=True),
}


def be_forgotten(host: FabricHost) -> None:
    """A stack probes a neighbour seconds after using it, and the answer opens a connection."""
    guid = int.from_bytes(host.link_address()[12:])
    link_local = ipaddress.IPv6Address("fe80::200:0:0:0") + (guid & ~(2 << 56))
    for other in fabric.hosts():
        if other is not host:
            for address in *host.addresses.values(), str(link_local):
                netlink.delete_neighbour(other, address)


def first_flow(sender: FabricHost, receiver: FabricHost, version: int = 4) -> Flow:
    """A flow for which the sender has neither a path nor a connection, and needs no ARP."""
    be_forgotten(sender)
    sender.restart()
    sender.pin_neighbour(receiver, version)
    return Flow(sender, receiver, version)


def meet(
    mishap: Mishap, sender: FabricHost, receiver: FabricHost, interval: float
) -> tuple[Pulse, float]:
    """Returns the traffic, which still runs, and the time at which the fault was set."""
    if mishap.at_first_packet:
        flow = first_flow(sender, receiver)
        since, fault = time.time(), mishap.strike(sender.port, receiver.port)
        pulse = Pulse([flow], interval)
    else:
        pulse = Pulse([Flow(sender, receiver).warm(RC)], interval)
        since, fault = time.time(), mishap.strike(sender.port, receiver.port)
    if fault:
        fault.wait()
    return pulse, since


def flap_cable(_near: FabricHost, far: FabricHost) -> None:
    defer(far.port.set_cable, "up")
    far.port.set_cable("down")
    far.wait_carrier(present=False)
    time.sleep(1)
    far.port.set_cable("up")
    far.port.wait_active()


def restart_sm(near: FabricHost, _far: FabricHost) -> None:
    opensm.stop()
    opensm.start(near.port)


def hand_sm_over(near: FabricHost, far: FabricHost) -> None:
    old = opensm.pid()
    defer(restart_sm, near, far)
    defer(opensm.stop, old)
    opensm.start(far.port, "--priority", "9")


def renumber(*moved: FabricHost) -> None:
    """Stops the subnet manager, and has the next one give these hosts LIDs that nobody has."""
    opensm.stop()
    lids = {host.port: host.port.lid() for host in fabric.hosts()}
    # The gap is for the switch.
    unused = max(lids.values()) + 2
    opensm.set_lids(lids | {host.port: unused + index for index, host in enumerate(moved)})


def change_every_lid(near: FabricHost, _far: FabricHost) -> None:
    renumber(*fabric.hosts())
    opensm.start(near.port)


def save_memberships(near: FabricHost, far: FabricHost) -> None:
    """A subnet manager that inherits them, by `--sadb_file`, asks nobody to join again."""
    opensm.MEMBERSHIPS.unlink(missing_ok=True)
    # It writes them at a sweep, if they have changed.
    Flow(near, far, to=new_group(4)).warm()
    opensm.sweep()
    wait_for("opensm to save its memberships", opensm.MEMBERSHIPS.exists)
    opensm.sweep()


def change_far_lid(near: FabricHost, far: FabricHost) -> None:
    save_memberships(near, far)
    renumber(far)
    opensm.start(near.port, "--sadb_file", str(opensm.MEMBERSHIPS))


def change_broadcast_group(near: FabricHost, far: FabricHost, settings: str) -> None:
    opensm.set_partitions(f"Default=0x7fff,ipoib,{settings}")
    restart_sm(near, far)


def change_qkey(near: FabricHost, far: FabricHost) -> None:
    change_broadcast_group(near, far, "Q_Key=0x4755")


def change_group_mtu(near: FabricHost, far: FabricHost) -> None:
    change_broadcast_group(near, far, "mtu=5")


def put_first(pkey: int) -> None:
    """Makes every port a member of two partitions, with this one at index 0."""
    opensm.set_partitions(
        *(
            f"P{key:x}={key & 0x7FFF:#x},ipoib{',indx0' if key == pkey else ''}"
            for key in (mad.DEFAULT_PKEY, OTHER_PKEY)
        )
    )
    opensm.sweep()


def change_pkey(_near: FabricHost, _far: FabricHost) -> None:
    defer(put_first, mad.DEFAULT_PKEY)
    put_first(OTHER_PKEY)


def reboot(host: FabricHost, new_qp_numbers: bool) -> None:
    """No peer is told that its connections are gone."""
    host.port.drop("cm")
    if new_qp_numbers:
        host.adapter.replace(qpn_seed=int(host.adapter.options()["qpn_seed"]) + 100)
    else:
        host.adapter.replace()
    fabric.configure(host)
    host.set_link(up=True)


# Each of these cuts the hosts off, and returns as soon as the fabric is usable again.
UPHEAVALS: dict[str, Callable[[FabricHost, FabricHost], None]] = {
    "cable_flap": flap_cable,
    "reboot_with_same_qps": lambda near, far: reboot(far, new_qp_numbers=False),
    **on_vhca({"reboot_with_new_qps": lambda near, far: reboot(far, new_qp_numbers=True)}),
    "new_pkey": change_pkey,
    "sm_restart": restart_sm,
    "sm_handover": hand_sm_over,
    "new_lids": change_every_lid,
    "new_lid_of_peer": change_far_lid,
    "new_qkey": change_qkey,
    "new_group_mtu": change_group_mtu,
}
REBOOTS = {name: strike for name, strike in UPHEAVALS.items() if name.startswith("reboot")}
# The first host's port sees no event.
OF_ONE_PEER = REBOOTS | {"new_lid_of_peer": change_far_lid}


def pulse_every_way(one: FabricHost, other: FabricHost, interval: float) -> Pulse:
    ways = (one, other), (other, one)
    return Pulse([Flow(*way, version).warm(RC) for way in ways for version in (4, 6)], interval)


def time_link_down_with_nothing_answering(host: FabricHost, peer: FabricHost) -> float:
    """The subnet manager is silent, a join is pending, and sends never complete."""
    flows = [Flow(host, peer).warm(RC), Flow(host, peer, to="255.255.255.255").warm()]
    opensm.pause()
    sent = host.port.tally()
    join(host, flows[0].tx, new_group(4))
    sent.wait("sa_tx_join_query")
    for kind in "ud", "rc":
        host.port.hold(kind)
    for flow in flows:
        flow.send([1400] * 8)
    sent.wait("send_wrs", 16)
    start = time.monotonic()
    host.set_link(up=False)
    return time.monotonic() - start


# mlx4_core recovers under its devlink lock, and holds that lock when an unbind waits for recovery.
# lockdep reports this once both have happened, and then checks nothing more.
MAY_CRASH = not (ON_MLX4 and features.CHECKS_LOCK_ORDER)


def crash(host: FabricHost, meanwhile: Callable[[], object] = lambda: None) -> None:
    """Returns once the vendor's driver has noticed, and has started the card again."""
    recovered = "health recovery succeeded" if ON_MLX5 else "mlx4_restart_one was ended, ret=0"
    # mlx5_core recovers from only one crash in half an hour.
    fabric.spoil()
    log = Log()
    host.port.wreck("device")
    with connectx.training(host.adapter.name):
        meanwhile()
        wait_for("the card to be back", lambda: log.lines_with(recovered))
    ksft_eq(log.lines_with("leak"), [])
