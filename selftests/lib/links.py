# SPDX-License-Identifier: GPL-2.0
"""Interfaces that a case makes for itself, children above all. They end with the case."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import netlink, opensm
from .fabric import run
from .host import FabricHost, Host, mount_sysfs
from .kselftest import defer
from .vhca import Adapter, Port
from .wait import wait_for

NAMESPACES = Path("/run/netns")
FIRST = "first"

RED = 0x8001
BLUE = 0x8002
DEFAULT_PARTITION = "Default=0x7fff,ipoib"
RED_PARTITION = "Red=0x1,ipoib"
BLUE_PARTITION = "Blue=0x2,ipoib"

_numbers = itertools.count(1)


def require_partitions() -> None:
    """Makes every port a full member of RED and BLUE too."""
    opensm.require_partitions(DEFAULT_PARTITION, RED_PARTITION, BLUE_PARTITION)


def new_namespace() -> str:
    name = f"guest{next(_numbers)}"
    run("ip", "netns", "add", name)
    defer(_end_namespace, name)
    return name


def _end_namespace(name: str) -> None:
    if (NAMESPACES / name).exists():
        run("ip", "netns", "delete", name)


@contextlib.contextmanager
def _destination(namespace: str) -> Iterator[bytes]:
    path = "/proc/self/ns/net" if namespace == FIRST else NAMESPACES / namespace
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield netlink.number(netlink.IFLA_NET_NS_FD, descriptor)
    finally:
        os.close(descriptor)


class Link(FabricHost):
    """Any interface that uses a port, in any namespace."""

    def __init__(self, port: Port, interface: str, namespace: str = FIRST) -> None:
        Host.__init__(self, namespace, interface, {})
        self.port = port
        self.adapter = port.adapter
        self.ours = True
        self._mount()
        defer(self.close)

    def __str__(self) -> str:
        return f"{self.interface} in {self.name}"

    def _mount(self) -> None:
        with self.entered():
            self._sysfs = mount_sysfs()

    def entered(self) -> Any:
        return contextlib.nullcontext() if self.name == FIRST else super().entered()

    def exists(self) -> bool:
        return self.attribute("ifindex").exists()

    def find_in(self, namespace: str) -> None:
        """Follows an interface that has moved."""
        self.close()
        self.name = namespace
        self._mount()

    def move(self, namespace: str) -> None:
        with _destination(namespace) as destination:
            netlink.change_link(self, destination).check()
        self.find_in(namespace)

    def set_addresses(self, subnet: int, number: int) -> None:
        """Subnet 0 is that of the fabric's hosts."""
        prefix = f"198.18.{subnet}" if subnet else "192.0.2"
        self.addresses = {4: f"{prefix}.{number}", 6: f"2001:db8:{subnet}::{number}"}
        settings = Path("/proc/sys/net/ipv6/conf") / self.interface
        with self.entered():
            # As fabric.sh does. Interfaces with one GID also have one link-local address.
            (settings / "accept_dad").write_text("0")
            (settings / "router_solicitations").write_text("0")
            (settings / "keep_addr_on_down").write_text("1")
        for version, prefix_length in (4, 24), (6, 64):
            netlink.add_address(self, self.addresses[version], prefix_length).check()

    def start(self, subnet: int, number: int) -> "Link":
        self.set_addresses(subnet, number)
        self.set_link(up=True)
        self.wait_carrier()
        return self

    def delete(self) -> None:
        if self.exists():
            netlink.delete_link(self).check()


def by_netlink(
    parent: FabricHost,
    pkey: int,
    mode: str | None = "connected",
    namespace: str | None = None,
    attributes: bytes = b"",
) -> Link:
    name = f"child{next(_numbers)}"
    namespace = namespace or parent.name
    settings = {"mode": netlink.MODES[mode]} if mode else {}
    with _destination(namespace) as destination:
        netlink.add_child(parent, name, attributes + destination, pkey=pkey, **settings).check()
    child = Link(parent.port, name, namespace)
    defer(child.delete)
    return child


def by_sysfs(parent: FabricHost, pkey: int, mode: str | None = "connected") -> Link:
    parent.write("create_child", f"{pkey:#x}\n")
    defer(_delete_by_sysfs, parent, pkey)
    child = Link(parent.port, f"{parent.interface}.{pkey:04x}", FIRST)
    child.ours = parent.ours
    # The in-tree driver makes it in the first namespace, wherever its parent is.
    if child.exists() and parent.name != FIRST:
        child.move(parent.name)
    child.find_in(parent.name)
    if mode:
        child.write("mode", f"{mode}\n")
    return child


def _delete_by_sysfs(parent: FabricHost, pkey: int) -> None:
    # Either may be gone.
    with contextlib.suppress(OSError):
        parent.write("delete_child", f"{pkey | 0x8000:#x}\n")


def plug_in(name: str, options: str = "") -> list[Link]:
    """Adds an adapter, and returns its ports' interfaces as the driver has made them."""
    adapter = Adapter(name)
    adapter.add(options)
    defer(_unplug, adapter)
    paths = adapter.interfaces()
    links = [Link(Port(adapter, number), path.name) for number, path in enumerate(paths, 1)]
    for link in links:
        link.port.wait_active()
    return links


def _unplug(adapter: Adapter) -> None:
    if adapter.sysfs.exists():
        adapter.remove()


def find(port: Port, interface: str) -> Link:
    """Waits for an interface that a program makes in the first namespace."""
    link = Link(port, interface)
    wait_for(f"{interface} to be made", link.exists)
    return link


def second_port(host: FabricHost) -> Link:
    """Of an adapter with two. fabric.sh leaves its interface in the first namespace."""
    # Nothing keeps the in-tree driver off a real card, so it may have interfaces there too.
    (interface,) = (it for it in host.adapter.interfaces() if (it / "link_state_reason").exists())
    return Link(Port(host.adapter, 2), interface.name)


def new_bond(members: Sequence[Link]) -> Link:
    """An active-backup bond in connected mode. Its `port` is the caller's to keep true."""
    members[0].run("ip link add bond9 type bond mode active-backup miimon 100")
    bond = Link(members[0].port, "bond9", members[0].name)
    defer(bond.delete)
    for member in members:
        member.write("mode", "connected\n")
        member.run(f"ip link set {member.interface} master {bond.interface}")
    return bond


def is_ready(member: Link) -> bool:
    return member.read("bonding_slave/mii_status") == "up"
