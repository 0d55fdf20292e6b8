#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""ipoibctl reload. It asserts a bound on time, so run it with --icount.

The brief scope leaves out what needs qdiscs or multipath routes, which the debug kernel lacks.
"""

import ctypes
import os
import re
import shutil
import signal
import socket
import struct
import time
from functools import partial
from pathlib import Path

from lib import debugfs, features, links, netdev, opensm, tool
from lib.cases import case, main
from lib.fabric import MIXED, OURS_ONLY, fabric, run
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_in, ksft_ne, ksft_pr, ksft_true
from lib.links import BLUE, RED
from lib.load import Pulse
from lib.tool import ask, call
from lib.traffic import RC, Flow, Stream, join
from lib.vhca import OFFLOADS, Adapter
from lib.wait import wait_equal, wait_for

OK, WARNING, CRITICAL, UNABLE = range(4)
LONGEST_GAP = 3
OURS, INTREE = "ib_ipoib_rs", "ib_ipoib"

NOBODY = "80:00:00:09:fe:80:00:00:00:00:00:00:00:00:00:00:00:00:00:09"
SETTINGS = f"""
link set ib0 mtu 9000 txqueuelen 77 alias storage group 5 allmulticast on gso_max_size 32000
link property add dev ib0 altname fabric-a
link add side type veth
link set side up
address add 198.51.100.1/24 dev side
address add 2001:db8:51::1/64 dev side nodad
address add 192.0.2.77/24 dev ib0 label ib0:vip
address add 203.0.113.1 peer 203.0.113.2 dev ib0 valid_lft 9000 preferred_lft 8000
address add 2001:db8:77::1/64 dev ib0 metric 9
address add 203.0.113.129/25 dev ib0
route delete 203.0.113.128/25
route add default via 192.0.2.2 metric 7 mtu 1400
route append default via 198.51.100.2 metric 7
route add 10.1.0.0/16 via 10.9.9.9 dev ib0 onlink table 100
route add 10.2.0.0/16 nexthop via 192.0.2.2 weight 3 nexthop via 198.51.100.2
route add 10.3.0.0/16 dev side src 192.0.2.77
route add 2001:db8:1::/48 via 2001:db8::2 expires 9000
route add 2001:db8:2::/48 nexthop via 2001:db8::2 nexthop via 2001:db8:51::2
route add 2001:db8:3::/48 dev side src 2001:db8::1
neighbour add 192.0.2.99 dev ib0 lladdr {NOBODY}
neighbour add proxy 192.0.2.98 dev ib0
"""
VIEWS = [
    "ip -details link",
    "ip address",
    "ip route show table all",
    "ip neighbour show nud permanent",
    "ip neighbour show proxy",
]
# What may differ: lifetimes, the QP number, the counts of a bond's members, and the default qdisc
# of a child, which comes up with its parent for a moment.
VARYING = r"\d+sec|(infiniband|perm_hwaddr|permaddr) \S{11}|link_failure_count \d+|qdisc (noop|mq)"


def view(host, *more):
    text = "".join(host.run(command).stdout for command in (*VIEWS, *more))
    return sorted(re.sub(VARYING, "", text).splitlines())


def expect_view(host, expected, *more):
    """An interface's operational state follows its carrier after a moment."""
    wait_equal(f"what differs at {host}", lambda: set(view(host, *more)) ^ set(expected), set())
    ksft_eq(view(host, *more), expected)


def configure(host, batch):
    Path("/tmp/batch").write_text(batch)
    host.run("ip -batch /tmp/batch")
    wait_for(
        "duplicate address detection",
        lambda: "tentative" not in host.run("ip address show ib0").stdout,
    )
    # The veth's routes show its lack of a carrier only after a moment.
    subnet = "ip route show 198.51.100.0/24"
    wait_for("the veth's state", lambda: "linkdown" in host.run(subnet).stdout)


def loaded():
    return [name for name in (OURS, INTREE) if Path("/sys/module", name).exists()]


def parameter(name):
    return Path(f"/sys/module/{OURS}/parameters/{name}").read_text().strip()


def prepare():
    fabric.spoil()
    defer(shutil.rmtree, tool.KEPT_MODULES, ignore_errors=True)


def reload_under_traffic(ways, *arguments, status=OK):
    streams = [Stream(*way, version) for way in ways for version in (4, 6)]
    flows = [Flow(*way, version).warm() for way in ways for version in (4, 6)]
    # The clock runs on while the guest waits for the host's files, so have them read before.
    call(None, "reload", "--dry-run", *arguments)
    run("rmmod", "--version")
    pulse, since = Pulse(flows, 0.1), time.time()
    result = ask(None, "reload", *arguments, status=status)
    pulse.wait_flowing()
    pulse.stop()
    ksft_pr(f"the gap: {result['gap_seconds']} s; the outage: {pulse.outage(since):.2f} s")
    ksft_ge(LONGEST_GAP, max(pulse.outage(since), result["gap_seconds"]))
    ksft_eq(result["not_restored"], [])
    for stream in streams:
        stream.move_chunk()
    return result


@case(layout=f"ours:{OFFLOADS} ours", brief=False)
def everything_is_put_back(ours, peer):
    prepare()
    links.require_partitions()
    red = [links.by_sysfs(ours, RED).start(1, 1), links.by_netlink(peer, RED).start(1, 2)]
    container = links.by_netlink(ours, BLUE, "datagram", links.new_namespace()).start(2, 1)
    idle = links.by_netlink(ours, RED)
    idle.set_addresses(3, 1)
    configure(ours, SETTINGS)
    for options in (
        "-G ib0 tx 256",
        "-C ib0 rx-usecs 9",
        "-K ib0 gro off",
        "--set-priv-flags ib0 negotiate-gso off",
    ):
        ours.run(f"ethtool {options}")
    files = "queues/rx-0/rps_cpus", "threaded", "napi_defer_hard_irqs", "gro_flush_timeout"
    for file in files:
        ours.write(file, "1")
    ours.write("umcast", "1")
    ours.sysctl("ipv4/conf/ib0/arp_ignore", "1")
    ours.sysctl("ipv6/neigh/ib0/base_reachable_time_ms", "77000")
    more = [f"ethtool {option} ib0" for option in ("-g", "-l", "-c", "-k", "--show-priv-flags")]
    more += ["sysctl --pattern ib0 net", "sysctl --pattern ib0.8001 net"]
    ours.wait_carrier()
    # These would not outlast the loss of carrier that the settings above cause.
    ours.run(f"ip neighbour add 192.0.2.97 dev ib0 lladdr {NOBODY} nud noarp protocol static")
    ours.run("ip neighbour add 192.0.2.96 dev ib0 managed")
    before, inside, old_address = view(ours, *more), view(container), ours.link_address()

    later = tool.upgrade()
    result = reload_under_traffic([(ours, peer), red])
    ksft_eq((result["loaded"]["version"], tool.version()), (later, later))
    ksft_ne(ours.link_address(), old_address)
    expect_view(ours, before, *more)
    expect_view(container, inside)
    ksft_in("NOARP proto static", ours.run("ip neighbour show nud all 192.0.2.97").stdout)
    ksft_in("managed", ours.run("ip neighbour show nud all 192.0.2.96").stdout)
    ksft_in("dev ib0", ours.run("ip route get 10.99.0.1").stdout)
    ksft_eq(({ours.read(file) for file in files}, idle.read("operstate")), ({"1"}, "down"))
    ours.write("delete_child", f"{RED:#x}")
    ksft_eq((red[0].exists(), idle.exists()), (False, True))


@case(layout="ours:ports=2 ours:ports=2 intree;recv_queue_size=32")
def bond_is_put_back_beside_the_in_tree_driver(ours, other, intree):
    prepare()
    members = [links.second_port(host) for host in (ours, other)]
    bond = links.new_bond(members)
    first, second = (member.interface for member in members)
    configure_bond = f"link set bond9 mtu 9000 type bond updelay 200 primary {second}\n"
    Path("/tmp/batch").write_text(configure_bond)
    run("ip", "-batch", "/tmp/batch")
    bond.start(0, 9)
    wait_equal("the active member", lambda: bond.read("bonding/active_slave"), second)
    wait_for("both members to be ready", lambda: all(map(links.is_ready, members)))
    bond.port = members[1].port
    bond.run(f"ip neighbour add 192.0.2.99 dev bond9 lladdr {NOBODY}")
    before, untouched = view(bond), intree.link_address()
    reload_under_traffic([(bond, intree), (intree, bond), (ours, intree)])
    expect_view(bond, before)
    ksft_eq((intree.link_address(), parameter("recv_queue_size")), (untouched, "32"))
    ksft_in(first, bond.read("bonding/slaves"))


@case(layout="intree intree", brief=False)
def in_tree_driver_is_replaced_and_comes_back(one, other):
    def addressing():
        return [line for line in view(one) if not re.search(r"^\d+:|ipoib|link/", line)]

    prepare()
    links.require_partitions()
    red = [links.by_sysfs(one, RED).start(1, 1), links.by_netlink(other, RED).start(1, 2)]
    configure(one, SETTINGS)
    before = addressing()
    for driver, arguments in (OURS, []), (INTREE, ["--in-tree"]):
        reload_under_traffic([(one, other), red], *arguments)
        ksft_eq(
            (loaded(), one.read("mode"), one.mtu(), addressing()),
            ([driver], "connected", 9000, before),
        )
    for link in one, other, *red:
        link.set_link(up=False)


@case(layout=OURS_ONLY)
def parameters_come_from_the_old_module_then_modprobe_d_then_the_command(ours, _peer):
    prepare()
    rules = Path("/run/modprobe.d/site.conf")
    rules.parent.mkdir(exist_ok=True)
    rules.write_text("options ib_ipoib send_queue_size=512 tx_memory_mib=9 ipoib_enhanced=0\n")
    defer(rules.unlink)
    Path(f"/sys/module/{OURS}/parameters/debug_level").write_text("2")
    result = ask(None, "reload", "TX-Memory-MiB=10")
    expected = {"debug_level": "2", "send_queue_size": "512", "tx_memory_mib": "10"}
    ksft_eq(
        (result["new"]["parameters"], {name: parameter(name) for name in expected}),
        (expected, expected),
    )
    ksft_true(re.search(r"Current.*TX:\s+512", ours.run("ethtool -g ib0").stdout, re.S))


def upgrade_badly(keeps_copy):
    if keeps_copy:
        tool.KEPT_MODULES.mkdir(parents=True)
        shutil.copy(run("modinfo", "-F", "filename", OURS).stdout.strip(), tool.KEPT_MODULES)
    tool.upgrade((b"\0ib_sa_path_rec_get\0", b"\0ib_sa_path_rec_gut\0"))
    return []


BAD_MODULES = {
    "symbol": (lambda: upgrade_badly(True), OURS),
    "symbol_and_no_copy": (lambda: upgrade_badly(False), INTREE),
    "parameter": (lambda: ["send_queue_size=many"], OURS),
    "no_interface": (lambda: ["hcas=vhca1"], OURS),
}


@case((), BAD_MODULES, layout="intree intree")
def module_that_does_not_start_gives_way_to_the_old(ours, peer, variant):
    """The in-tree driver shuns the adapters that the fabric has given to ours."""
    prepare()
    ask(None, "reload")
    shutil.rmtree(tool.KEPT_MODULES)
    (spoil, driver), version = variant, tool.version()
    result = reload_under_traffic([(ours, peer)], *spoil(), status=CRITICAL)
    ksft_eq(loaded(), [driver])
    ksft_eq(result["loaded"], {"module": driver, "version": version if driver == OURS else None})
    for host in ours, peer:
        host.set_link(up=False)


@case(layout=OURS_ONLY)
def failed_adapter_does_not_take_the_others_along(ours, broken):
    prepare()
    broken.port.wreck("device")
    broken.wait_carrier(False)
    ksft_in("has failed", call(None, "reload")[2])
    result = ask(None, "reload", "--force", "hcas=vhca0", status=CRITICAL)
    ksft_eq((result["loaded"]["module"], len(result["not_restored"]) > 0), (OURS, True))
    ksft_in("192.0.2.1/24", ours.run("ip address show ib0 up").stdout)


@case(layout=OURS_ONLY)
def newly_served_port_does_not_take_an_old_name(_other, ours):
    prepare()
    run("rmmod", OURS)
    run("modprobe", OURS, "hcas=vhca1")
    link = links.find(ours.port, "ib0").start(0, 2)
    ksft_eq(ask(None, "reload", "hcas=")["not_restored"], [])
    ksft_eq(link.link_address()[4:], ours.port.gid())
    ksft_eq([path.name == "ib0" for path in Adapter("vhca0").interfaces()], [False])


def add(host, command, undo):
    host.run(command)
    defer(host.run, undo)


def set_token(ours):
    ours.sysctl("ipv6/conf/ib0/router_solicitations", "1")
    add(ours, "ip token set ::7 dev ib0", "ip token set :: dev ib0")


def open_table(ours):
    defer(os.close, os.open(debugfs.directory(ours) / "peers", os.O_RDONLY))


def bpf(command, attributes):
    number = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
    result = ctypes.CDLL(None).syscall(number, command, attributes, len(attributes))
    ksft_ge(result, 0)
    defer(os.close, result)
    return result


def attach_by_tcx(ours, hook):
    prog_load, link_create, sched_cls, index = 5, 28, 3, ours.index()
    # r0 = TCX_PASS; exit
    code = ctypes.create_string_buffer(struct.pack("=B7xB7x", 0xB7, 0x95))
    licence = ctypes.create_string_buffer(b"GPL")
    addresses = map(ctypes.addressof, (code, licence))
    program = bpf(prog_load, struct.pack("IIQQ", sched_cls, 2, *addresses))
    with ours.entered():
        bpf(link_create, struct.pack("III", program, index, hook))


def route_multicast(ours):
    mrt_init, mrt_add_vif, by_index = 200, 202, 8
    router = ours.open(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_IGMP)
    router.setsockopt(socket.IPPROTO_IP, mrt_init, 1)
    interface = struct.pack("HBBIi4x", 0, by_index, 1, 0, ours.index())
    router.setsockopt(socket.IPPROTO_IP, mrt_add_vif, interface)


def tune_one_napi(ours, setting):
    napi_id = min(netdev.napi_ids(ours))
    netdev.set_napi(ours, napi_id, setting, 1)
    defer(netdev.set_napi, ours, napi_id, setting, 0)


def stack_in_container(ours):
    vxlan = "type vxlan id 1 dev ib0 dstport 4789 remote 192.0.2.2"
    ours.run(f"ip link add overlay netns {links.new_namespace()} {vxlan}")


OBSTACLES = {
    "qdisc": (
        lambda ours: add(ours, "tc qdisc add dev ib0 root prio", "tc qdisc del dev ib0 root"),
        "qdisc prio",
    ),
    "nexthop": (
        lambda ours: add(ours, "ip nexthop add id 1 dev ib0", "ip nexthop flush"),
        "nexthop object",
    ),
    "token": (set_token, "IPv6 token"),
    "group": (
        lambda ours: join(ours, ours.open(socket.AF_INET, socket.SOCK_DGRAM), "239.1.1.1"),
        "239.1.1.1",
    ),
    "sm": (lambda _: (opensm.pause(), time.sleep(1)), "subnet manager does not answer"),
    "mroute": (route_multicast, "multicast routing"),
    "in_use": (open_table, "is in use"),
    "other_kernel": (lambda _: tool.upgrade((b" mod_unload ", b" mod_reload ")), "kernel refuses"),
    "vxlan": (stack_in_container, "vxlan interface overlay is stacked on ib0"),
}
if features.TCX:
    OBSTACLES["tcx_ingress"] = (lambda ours: attach_by_tcx(ours, 46), "tcx program")
    OBSTACLES["tcx_egress"] = (lambda ours: attach_by_tcx(ours, 47), "tcx program")
if features.NAPI_SETTINGS:
    for name in netdev.NAPI_SETTINGS:
        OBSTACLES[f"napi_{name}"] = (partial(tune_one_napi, setting=name), "NAPI instance")


@case((), OBSTACLES, layout=OURS_ONLY, brief="in_use")
def reload_is_refused_beforehand(ours, _peer, obstacle):
    (cause, words), address = obstacle, ours.link_address()
    cause(ours)
    status, output, errors = call(None, "reload")
    ksft_eq((status, output, errors.count("\n"), ours.link_address()), (UNABLE, "", 1, address))
    ksft_in(words, errors)


@case(layout=MIXED, brief=False)
def dry_run_changes_nothing_and_force_goes_on(ours, _other, _intree):
    prepare()
    ours.run("tc qdisc add dev ib0 root prio")
    address = ours.link_address()
    status, output, _ = call(None, "reload", "-n")
    for words in (
        "Would replace",
        "ib0: in the namespace host1, connected mode",
        "192.0.2.1/24",
        "qdisc prio",
    ):
        ksft_in(words, output)
    ksft_eq((status, ours.link_address()), (UNABLE, address))
    ksft_eq(call(ours, "reload", "--force")[0], OK)
    ksft_ne(ours.link_address(), address)


@case(layout=OURS_ONLY)
def module_that_stays_loaded_is_a_failure(ours, _peer):
    """The table is opened after the check, and before rmmod."""
    address, kmod = ours.link_address(), os.path.realpath(shutil.which("rmmod"))
    real, trap = shutil.copy(kmod, "/tmp/kmod"), Path("/tmp/trap")
    opening = f"[[ $0 != *rmmod ]] || exec <{debugfs.directory(ours)}/peers"
    trap.write_text(f'#!/bin/bash\n{opening}\nexec -a "$0" {real} "$@"\n')
    trap.chmod(0o755)
    run("mount", "--bind", str(trap), kmod)
    defer(run, "umount", kmod)
    status, _, errors = call(None, "reload")
    ksft_eq((status, ours.link_address()), (CRITICAL, address))
    ksft_in("stays loaded", errors)


@case(layout=OURS_ONLY)
def reload_outlives_the_login_that_began_it(ours, peer):
    prepare()
    stream, address = Stream(ours, peer), ours.link_address()
    process = tool.start(ours, "reload")
    wait_for("the interface to go", lambda: not ours.attribute("mtu").exists(), longest_pause=0.01)
    for number in signal.SIGHUP, signal.SIGKILL:
        os.killpg(process.pid, number)
    process.stdout.close()
    stream.move_chunk()
    Flow(ours, peer).warm(RC)
    ksft_ne(ours.link_address(), address)
    ksft_eq(process.stderr.read(), "")


if __name__ == "__main__":
    main()
