# SPDX-License-Identifier: GPL-2.0
"""What can happen in a round. Every choice is made before it starts, so the seed alone decides.

A step defers whatever lifts it.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from lib import allocator, links, netlink, opensm, scenarios, vhca
from lib.fabric import MODULE, fabric, run
from lib.host import CONNECTED_MTU, FabricHost
from lib.kselftest import KsftFailEx, defer

Hosts = Sequence[FabricHost]

CM = "req rej rep rtu dreq drep".split()
SA = "path_query path_reply join_query join_reply leave_reply".split()
COMPLETIONS = "ud_send_wc ud_recv_wc rc_send_wc rc_recv_wc unarmed_wc".split()
EVENTS = ["comm_est", "last_wqe"]
SET_UP_VERBS = "any create_cq create_srq create_qp modify_qp create_ah attach_mcast".split()

# Two faults are absent because no driver could notice them: a lost port event, and a leave that
# reaches the subnet administrator after the next join.
CONTROL_FAULTS = {
    "drop": [*CM, *SA, *EVENTS, "leave_query"],
    "hold": [*CM, *SA, *EVENTS],
    "repeat": [*CM, *SA],
    "fail": ["path_reply", "path_dgid", "join_reply", "leave_reply"],
    "refuse": SET_UP_VERBS,
}
DATA_FAULTS = {
    "drop": ["ud", "rc", "ack"],
    "fail": ["ud", "rc", "rnr"],
    "refuse": ["post_send", "post_recv", "post_srq_recv", "req_notify_cq"],
}
COUNTS: list[vhca.Count] = [1, 2, 8, "all"]
BREAKABLE = "ud_qp rc_qp ud_send_cq ud_recv_cq rc_send_cq rc_recv_cq srq".split()

# The last host's adapter may come back as any of these.
ADAPTERS = ["", "srq=0", "srq_limit=0", "dma=virtual", "vectors=1", "max_srq_sge=4 max_send_sge=4"]


class Step(NamedTuple):
    name: str
    strike: Callable[[], object]
    # For a step that removes interfaces: brings them back, once every other fault is lifted.
    repair: Callable[[], None] | None = None


def vhca_fault(host: FabricHost, file: str, kind: str, count: vhca.Count) -> Step:
    control = getattr(host.adapter if file == "refuse" else host.port, file)
    return Step(f"{host}: {file} {kind} {count}", lambda: control(kind, count))


def any_fault(rng: Random, host: FabricHost, table: dict[str, list[str]]) -> Step:
    file, kind = rng.choice([(file, kind) for file, kinds in table.items() for kind in kinds])
    return vhca_fault(host, file, kind, rng.choice(COUNTS))


def restart(host: FabricHost) -> Step:
    def strike() -> None:
        host.set_link(up=False)
        # A fault may make this fail. The round tries again once there is none.
        with contextlib.suppress(OSError):
            host.set_link(up=True)

    return Step(f"{host}: down and up", strike)


def control_fault(rng: Random, hosts: Hosts) -> list[Step]:
    """These meet nothing on a settled fabric, so a host has to start again."""
    return [any_fault(rng, rng.choice(hosts), CONTROL_FAULTS), restart(rng.choice(hosts))]


def data_fault(rng: Random, hosts: Hosts) -> list[Step]:
    return [any_fault(rng, rng.choice(hosts), DATA_FAULTS)]


def stopped_queue(rng: Random, hosts: Hosts) -> list[Step]:
    return [vhca_fault(rng.choice(hosts), "hold", rng.choice(["ud", "rc", *COMPLETIONS]), "all")]


def failing_dma(rng: Random, hosts: Hosts) -> list[Step]:
    # The last host may have no DMA device.
    return [vhca_fault(rng.choice(hosts[:-1]), "refuse", "dma_map", "all")]


def broken_object(rng: Random, hosts: Hosts) -> list[Step]:
    host, kind = rng.choice(hosts), rng.choice(BREAKABLE)

    def strike() -> None:
        # An earlier step may have left none to break.
        with contextlib.suppress(FileNotFoundError):
            host.port.wreck(kind)

    return [Step(f"{host}: break {kind}", strike)]


def bad_cable(rng: Random, hosts: Hosts) -> list[Step]:
    host, state = rng.choice(hosts), rng.choice(["down", "stalled"])

    def strike() -> None:
        defer(host.port.set_cable, "up")
        host.port.set_cable(state)

    return [Step(f"{host}: cable {state}", strike)]


def slow_fabric(rng: Random, _hosts: Hosts) -> list[Step]:
    microseconds = rng.choice([100, 2_000, 20_000])

    def strike() -> None:
        vhca.lengthen_links(microseconds)

    return [Step(f"latency {microseconds} us", strike)]


def silent_sm(_rng: Random, _hosts: Hosts) -> list[Step]:
    return [Step("pause opensm", opensm.pause)]


def link_change(rng: Random, hosts: Hosts) -> list[Step]:
    host = rng.choice(hosts)
    return [rng.choice([restart(host), Step(f"{host}: down", lambda: host.set_link(up=False))])]


def mode_or_mtu(rng: Random, hosts: Hosts) -> list[Step]:
    host, mode = rng.choice(hosts), rng.choice(["datagram", "connected"])
    mtu = rng.choice([1280, vhca.UD_MTU] if mode == "datagram" else [1500, 4096, 9000, 32768])

    def configure(mode: str, mtu: int) -> None:
        host.write("mode", f"{mode}\n")
        # An adapter that scatters to few pages has a lower limit.
        (link,) = json.loads(host.run("ip -json -details link show ib0").stdout)
        if (answer := netlink.set_mtu(host, min(mtu, link["max_mtu"]))).errno:
            raise KsftFailEx(f"{host} refused MTU {mtu} in {mode} mode: {answer}")

    def restore() -> None:
        # A later step may have removed the interface.
        if host.attribute("mode").exists():
            configure("connected", CONNECTED_MTU)

    def strike() -> None:
        defer(restore)
        configure(mode, mtu)

    return [Step(f"{host}: {mode}, MTU {mtu}", strike)]


def new_queues(rng: Random, hosts: Hosts) -> list[Step]:
    host = rng.choice(hosts)
    rings = f"-G ib0 rx {rng.choice([32, 128, 256])} tx {rng.choice([128, 512])}"
    change = rng.choice([rings, f"-L ib0 combined {rng.randint(1, 3)}"])
    # A fault may make it fail, and so may an adapter with one vector.
    return [Step(f"{host}: ethtool {change}", lambda: host.run(f"ethtool {change}", fail=False))]


def checksum_negotiation(rng: Random, hosts: Hosts) -> list[Step]:
    states = [rng.choice(["on", "on", "off"]) for _ in hosts]

    def strike() -> None:
        for host, state in zip(hosts, states, strict=True):
            host.run(f"ethtool --set-priv-flags ib0 negotiate-checksums {state}", fail=False)

    return [Step(f"checksum negotiation: {', '.join(states)}", strike)]


def passing_child(rng: Random, hosts: Hosts) -> list[Step]:
    host = rng.choice(hosts)

    def strike() -> None:
        # A fault may make any of this fail.
        with contextlib.suppress(OSError):
            child = links.by_netlink(host, int(host.read("pkey"), 16))
            # Or it would answer for its parent's address, and take that traffic away with it.
            # Not host.sysctl(), since the child may be gone before that restores the value.
            with host.entered():
                Path("/proc/sys/net/ipv4/conf", child.interface, "arp_ignore").write_text("1")
            child.set_link(up=True)

    return [Step(f"{host}: a child comes and goes", strike)]


def subnet_change(rng: Random, hosts: Hosts) -> Step:
    near, far = hosts[0], rng.choice(hosts[1:])
    group = f"Q_Key={rng.randint(1, 0xFFFF):#x},mtu={rng.choice([4, 5])}"
    if rng.random() < 0.25:
        return Step(
            f"broadcast group {group}", lambda: scenarios.change_broadcast_group(near, far, group)
        )
    name = rng.choice(["sm_restart", "sm_handover", "new_lids", "new_pkey"])
    return Step(name, lambda: scenarios.UPHEAVALS[name](near, far))


def new_adapter(rng: Random, hosts: Hosts) -> Step:
    # The first host's adapter carries the subnet manager.
    host = rng.choice(hosts[1:])
    cause = rng.choice(["unplug", "reboot", "fatal error"])
    kind = rng.choice(ADAPTERS) if host is hosts[-1] else ""
    options = f"qpn_seed={rng.choice([0, 100])} {kind}".strip()

    def strike() -> None:
        if cause == "reboot":
            host.port.drop("cm")
        elif cause == "fatal error":
            host.port.wreck("device")
        host.adapter.remove()
        host.adapter.add(options)

    return Step(f"{host}: {cause}, back with {options}", strike, lambda: fabric.configure(host))


def new_module(rng: Random, hosts: Hosts) -> Step:
    sizes = [f"{queue}_queue_size={rng.choice([32, 128, 512])}" for queue in ("send", "recv")]

    def repair() -> None:
        run("modprobe", MODULE, *sizes)
        fabric.configure(*hosts)

    return Step(f"rmmod, back with {' '.join(sizes)}", lambda: run("rmmod", MODULE), repair)


def no_memory(rng: Random, _hosts: Hosts) -> Step:
    kind = rng.choice([allocator.SLAB, allocator.PAGES])

    def strike() -> None:
        allocator.Injector(kind, allocator.code_of(MODULE)).fail_all()

    return Step(f"{kind.name} under the driver", strike)


WEIGHTS = {
    control_fault: 6,
    data_fault: 4,
    stopped_queue: 3,
    broken_object: 4,
    bad_cable: 2,
    link_change: 2,
    mode_or_mtu: 3,
    new_queues: 1,
    checksum_negotiation: 1,
    passing_child: 2,
    failing_dma: 1,
    slow_fabric: 1,
    silent_sm: 1,
}


def plan(rng: Random, hosts: Hosts) -> list[Step]:
    """The order matters: the subnet changes on a sound fabric, and nothing follows a removal."""
    steps = [subnet_change(rng, hosts)] if rng.random() < 0.2 else []
    for draw in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=rng.randint(1, 4)):
        steps += draw(rng, hosts)
    if rng.random() < 0.08:
        steps += [no_memory(rng, hosts), restart(rng.choice(hosts))]
    if rng.random() < 0.15:
        steps.append(rng.choice([new_adapter, new_adapter, new_module])(rng, hosts))
    return steps
