# SPDX-License-Identifier: GPL-2.0
"""A source of packets that a host of the fabric must forward."""

from typing import Any

from .fabric import run
from .host import FabricHost, Host
from .kselftest import NetNSEnter, defer


class Outsider(Host):
    """A host on an Ethernet with a large MTU, which reaches the fabric through `router`."""

    def __init__(self, router: FabricHost) -> None:
        super().__init__("outsider", "eth0", {4: "198.51.100.2", 6: "2001:db8:1::2"})
        run("ip", "netns", "add", self.name)
        defer(run, "ip", "netns", "delete", self.name)
        router.run(f"ip link add eth0 mtu 9000 type veth peer eth0 mtu 9000 netns {self.name}")
        defer(router.run, "ip link delete eth0")

    def entered(self) -> Any:
        return NetNSEnter(self.name)

    def route_through(self, router: FabricHost, version: int) -> None:
        gateway, prefix = {4: ("198.51.100.1", "24"), 6: ("2001:db8:1::1", "64 nodad")}[version]
        router.sysctl(f"ipv{version}/conf/all/forwarding", "1")
        for host, address in (router, gateway), (self, self.addresses[version]):
            host.run(f"ip address add {address}/{prefix} dev eth0")
            host.run("ip link set eth0 up")
        self.run(f"ip route add default via {gateway}")
