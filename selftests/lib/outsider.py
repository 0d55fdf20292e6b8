# SPDX-License-Identifier: GPL-2.0
"""A source of packets that a host of the fabric must forward."""

from typing import Any

from .fabric import run
from .host import FabricHost, Host
from .kselftest import NetNSEnter, defer


class Outsider(Host):
    """A host on an Ethernet with a large MTU, which reaches the fabric through `router`."""

    def __init__(self, router: FabricHost, name: str = "outsider", network: int = 1) -> None:
        self._prefixes = {4: f"198.51.{99 + network}.", 6: f"2001:db8:{network}::"}
        super().__init__(name, "eth0", {key: f"{it}2" for key, it in self._prefixes.items()})
        run("ip", "netns", "add", self.name)
        defer(run, "ip", "netns", "delete", self.name)
        router.run(f"ip link add eth0 mtu 9000 type veth peer eth0 mtu 9000 netns {self.name}")
        defer(router.run, "ip link delete eth0")

    def entered(self) -> Any:
        return NetNSEnter(self.name)

    def route_through(self, router: FabricHost, *versions: int) -> None:
        for version in versions:
            gateway, length = f"{self._prefixes[version]}1", {4: "24", 6: "64 nodad"}[version]
            router.sysctl(f"ipv{version}/conf/all/forwarding", "1")
            for host, address in (router, gateway), (self, self.addresses[version]):
                host.run(f"ip address add {address}/{length} dev eth0")
                host.run("ip link set eth0 up")
            self.run(f"ip route add default via {gateway}")
