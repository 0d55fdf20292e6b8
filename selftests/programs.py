#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""A site's own programs, unchanged, configure the driver and run on it."""

import re
from pathlib import Path

from lib import links, netlink
from lib.cases import case, main
from lib.daemons import Machine
from lib.fabric import INTREE_STANDS_IN, OURS_ONLY
from lib.host import CONNECTED_MTU
from lib.kselftest import defer, ksft_eq
from lib.links import RED
from lib.traffic import RC, Flow, check_both_ways
from lib.wait import wait_equal, wait_for

DNSMASQ = [
    "--no-daemon",
    "--port=0",
    "--no-ping",
    "--leasefile-ro",
    "--dhcp-range=192.0.2.100,192.0.2.199",
    "--dhcp-range=198.18.1.100,198.18.1.199",
    # No default route.
    "--dhcp-option=option:router",
]

BUS = """<busconfig>
<listen>unix:path=/run/dbus/system_bus_socket</listen>
<policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
</policy>
</busconfig>
"""


def network_manager(parent, child):
    profiles = "/etc/NetworkManager/system-connections"

    def profile(name, more):
        return (
            f"[connection]\nid={name}\ntype=infiniband\ninterface-name={name}\n"
            f"[infiniband]\ntransport-mode=connected\nmtu={CONNECTED_MTU}\n{more}"
            "[ipv4]\nmethod=auto\ndhcp-timeout=2147483647\n[ipv6]\nmethod=link-local\n"
        )

    files = {
        "/run/dbus/bus.conf": BUS,
        "/etc/NetworkManager/NetworkManager.conf": (
            "[main]\nplugins=keyfile\ndns=none\nhostname-mode=none\nauth-polkit=false\n"
            "no-auto-default=*\n[keyfile]\n"
            f"unmanaged-devices=*,except:interface-name:{parent.interface},"
            f"except:interface-name:{child}\n"
        ),
        f"{profiles}/parent": profile(parent.interface, ""),
        f"{profiles}/child": profile(child, f"parent={parent.interface}\np-key={RED}\n"),
    }
    machine = Machine(parent, files)
    for path in machine.path(profiles).iterdir():
        path.chmod(0o600)
    machine.start("dbus-daemon", "--config-file=/run/dbus/bus.conf")
    wait_for("the bus", machine.path("/run/dbus/system_bus_socket").exists)
    machine.start("NetworkManager", "--debug")
    return machine


def networkd(parent, child):
    directory = "/etc/systemd/network"
    # Version 257 ignores [IPoIB] in a .network file, so a udev rule has to set the parent's mode.
    parent.write("mode", "connected\n")
    # networkd invents a GUID for a child. The in-tree driver takes it, and then cannot join.
    generated = "MACAddress=none\n" if INTREE_STANDS_IN else ""

    def network(name):
        return (
            f"[Match]\nName={name}\n[DHCPv4]\nUseHostname=no\n"
            "[Network]\nDHCP=ipv4\nIPv6AcceptRA=no\n"
        )

    files = {
        "/etc/systemd/networkd.conf": (
            "[Network]\nManageForeignRoutingPolicyRules=no\nManageForeignNextHops=no\n"
        ),
        f"{directory}/1-parent.network": f"{network(parent.interface)}IPoIB={child}\n",
        f"{directory}/2-child.netdev": (
            f"[NetDev]\nName={child}\nKind=ipoib\n{generated}"
            f"[IPoIB]\nMode=connected\nPartitionKey={RED}\n"
        ),
        f"{directory}/2-child.network": network(child),
    }
    machine = Machine(parent, files)
    machine.path("/run/systemd").mkdir()
    machine.start("/usr/lib/systemd/systemd-networkd")
    return machine


def take_lease(link, server, log):
    """Waits until the interface has an address that the server has given out on its own."""

    def granted():
        return set(re.findall(rf"DHCPACK\({server.interface}\) (\S+)", log.read_text()))

    wait_for(f"a lease for {link}", granted)
    wait_for(f"{link} to use its lease", lambda: granted() & netlink.addresses(link))
    (link.addresses[4],) = granted() & netlink.addresses(link)


@case((), {"network_manager": network_manager, "networkd": networkd}, layout=OURS_ONLY)
def parent_and_child_get_a_lease(server, _other, manager):
    (parent,) = links.plug_in("vhca9")
    links.require_partitions()
    red_server = links.by_sysfs(server, RED).start(1, 1)
    ksft_eq((parent.read("mode"), parent.read("operstate")), ("datagram", "down"))

    child_name = f"{parent.interface}.{RED:x}"
    with Machine(server, {}) as dhcp:
        dhcp.start("dnsmasq", *DNSMASQ)
        with manager(parent, child_name):
            child = links.find(parent.port, child_name)
            for link, peer in (parent, server), (child, red_server):
                take_lease(link, peer, dhcp.path("dnsmasq.log"))
            for link, peer in (parent, server), (child, red_server):
                ksft_eq((link.read("mode"), link.mtu()), ("connected", CONNECTED_MTU))
                ksft_eq(link.read("pkey"), peer.read("pkey"))
                check_both_ways(link, peer)


# Only IPv4: keepalived 2.3.3 sends its neighbour advertisements to an MGID that no host joins.
SHARED = "192.0.2.99"


def keepalived(host, priority):
    text = (
        "global_defs {\nvrrp_version 3\n}\n"
        f"vrrp_instance shared {{\ninterface {host.interface}\nvirtual_router_id 47\n"
        f"priority {priority}\nadvert_int 0.5\nvirtual_ipaddress {{\n{SHARED}/24\n}}\n}}\n"
    )
    defer(host.run, f"ip address delete {SHARED}/24 dev {host.interface}", fail=False)
    # Debian's build does not start without the file that lists its build options.
    files = {str(path): path.read_text() for path in Path("/etc/keepalived").glob("*.config-opts")}
    machine = Machine(host, files | {"/etc/keepalived/keepalived.conf": text})
    return machine, machine.start("keepalived", "--dont-fork", "--log-console", "--vrrp")


@case()
def keepalived_moves_an_address(master, backup, client):
    def owners():
        return [host for host in (master, backup) if SHARED in netlink.addresses(host)]

    def known_to_client():
        return client.query(f"neighbour show {SHARED}")[0].get("lladdr")

    def check_served_by(owner):
        flow = Flow(client, owner)
        flow.destination = (SHARED, flow.port)
        flow.warm(RC).check(RC, [60000])

    # Only an announcement can then change what the client knows.
    client.sysctl("ipv4/neigh/ib0/base_reachable_time_ms", "3600000")
    (first, daemon), (second, _) = keepalived(master, 200), keepalived(backup, 100)
    with first, second:
        wait_equal("the owners", owners, [master])
        check_served_by(master)
        daemon.terminate()
        wait_equal("the owners", owners, [backup])
        wait_equal("the client's neighbour", known_to_client, backup.read("address"))
        check_served_by(backup)


if __name__ == "__main__":
    main()
