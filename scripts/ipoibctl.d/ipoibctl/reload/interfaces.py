# SPDX-License-Identifier: GPL-2.0
"""The interfaces that unloading a driver destroys: its own, and the bonds over them."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterator, Sequence

from .. import Failure, Row, rtnl
from ..family import Family
from ..netlink import NLM_F_APPEND, NLM_F_CREATE, each, nest, number, parse, put
from ..rtnl import IFLA_ADDRESS, IFLA_BROADCAST, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO
from .attempts import Attempts
from .namespaces import Namespace
from .tunables import Tunables

RTM_NEWLINKPROP = 108
IFLA_PERM_ADDRESS = 54
PLAIN_ATTRIBUTES = {
    13: "txqueuelen",
    17: "link mode",
    20: "alias",
    27: "group",
    40: "gso_max_segs",
    41: "gso_max_size",
    58: "gro_max_size",
    63: "gso_ipv4_max_size",
    64: "gro_ipv4_max_size",
}
# IFF_UP, IFF_NOARP, IFF_PROMISC, IFF_ALLMULTI, IFF_MULTICAST and IFF_DYNAMIC.
SETTABLE_FLAGS = 0x1 | 0x80 | 0x100 | 0x200 | 0x1000 | 0x8000
IFLA_IPOIB_PKEY, IFLA_IPOIB_MODE, IFLA_IPOIB_UMCAST = 1, 2, 3
FILES = {IFLA_IPOIB_PKEY: "pkey", IFLA_IPOIB_MODE: "mode", IFLA_IPOIB_UMCAST: "umcast"}
MODES = "datagram", "connected"
IFLA_NUM_TX_QUEUES, IFLA_NUM_RX_QUEUES = 31, 32
IFLA_BOND_MODE, IFLA_BOND_ACTIVE_SLAVE, IFLA_BOND_PRIMARY, IFLA_BOND_AD_INFO = 1, 2, 11, 23
IFLA_BOND_SLAVE_QUEUE_ID, IFLA_BOND_SLAVE_PRIO = 5, 9
GUID = slice(12, 20)

# The adapter's place on its bus, and the number of its port. Both drivers give the same.
Port = tuple[str, str]


def port_of(namespace: Namespace, name: str) -> Port | None:
    """It is None for a child."""
    directory = namespace.sysfs / name
    port = (directory / "dev_port").read_text()
    if not (directory / "create_child").exists():
        return None
    return os.path.basename(os.readlink(directory / "device")), port


def _ipoib_option(kind: int, value: int) -> bytes:
    option = nest(IFLA_INFO_DATA, put(kind, struct.pack("H", value)))
    return nest(IFLA_LINKINFO, put(IFLA_INFO_KIND, "ipoib"), option)


def _bond_options(*options: bytes) -> bytes:
    return nest(IFLA_LINKINFO, put(IFLA_INFO_KIND, "bond"), nest(IFLA_INFO_DATA, *options))


class Interface:
    """How an interface was before the reload, and the steps that make its successor the same."""

    def __init__(self, namespace: Namespace, link: rtnl.Link) -> None:
        self.namespace, self.link = namespace, link
        self.tunables = Tunables(namespace, link.name)
        self.change = functools.partial(namespace.change, link.index)

    def __str__(self) -> str:
        where = f" in the namespace {self.namespace.name}" if self.namespace.name else ""
        return self.link.name + where

    def now(self) -> rtnl.Link:
        return self.namespace.link(self.link.index)

    def describe(self) -> Row:
        return {
            "interface": self.link.name,
            "namespace": self.namespace.name or None,
            "up": self.link.is_up,
            "mtu": self.link.mtu,
        }

    def restore_attributes(self, attempts: Attempts) -> None:
        old, now = self.link.attributes, self.now()
        for kind, name in PLAIN_ATTRIBUTES.items():
            if kind in old and old[kind] != now.attributes.get(kind):
                with attempts.to(f"the {name} of {self}"):
                    self.change(put(kind, old[kind]))
        for name in set(self.link.altnames()) - set(now.altnames()):
            request = rtnl.IFINFOMSG.pack(0, self.link.index, 0, 0)
            request += nest(rtnl.IFLA_PROP_LIST, put(rtnl.IFLA_ALT_IFNAME, name))
            with attempts.to(f"the name {name} of {self}"):
                self.namespace.rtnl.request(RTM_NEWLINKPROP, request, NLM_F_CREATE | NLM_F_APPEND)

    def restore_mtu(self) -> None:
        if self.now().mtu != self.link.mtu:
            self.change(put(rtnl.IFLA_MTU, self.link.mtu))

    def restore_master(self) -> None:
        # A child comes up with its parent, and a bond takes no member that is up.
        self.change(mask=rtnl.IFF_UP)
        self.change(put(rtnl.IFLA_MASTER, self.link.master))
        options = parse(self.link.info.get(rtnl.IFLA_INFO_SLAVE_DATA, b""))
        is_member = self.link.info[rtnl.IFLA_INFO_SLAVE_KIND] == b"bond\0"
        for kind in (IFLA_BOND_SLAVE_QUEUE_ID, IFLA_BOND_SLAVE_PRIO) if is_member else ():
            if any(options.get(kind, b"")):
                self.change(
                    nest(IFLA_LINKINFO, nest(rtnl.IFLA_INFO_SLAVE_DATA, put(kind, options[kind])))
                )

    def restore_flags(self) -> None:
        self.change(flags=self.link.flags & SETTABLE_FLAGS, mask=SETTABLE_FLAGS)

    def announce(self) -> None:
        """Tells peers the new link address, which the in-tree driver does not do."""
        with self.tunables.notifying():
            self.change(put(IFLA_BROADCAST, self.now().attributes[IFLA_BROADCAST]))


class Ipoib(Interface):
    def __init__(self, namespace: Namespace, link: rtnl.Link, state: Row) -> None:
        super().__init__(namespace, link)
        self.directory = namespace.sysfs / link.name
        self.state, self.port = state, port_of(namespace, link.name)
        self.options = self._read_options(link)
        self.mode, self.pkey = MODES[self.options[IFLA_IPOIB_MODE]], self.options[IFLA_IPOIB_PKEY]
        # In-tree, only the children that sysfs has made have this file.
        self.is_by_sysfs = state.get("origin") != "netlink" and (self.directory / "parent").exists()
        self.parent: Ipoib | None = None

    def _read_options(self, link: rtnl.Link) -> dict[int, int]:
        """In-tree, a child of netlink's has no files. Beside that driver, ours have no kind."""
        if link.kind:
            return {kind: number(value) for kind, value in each(link.info[IFLA_INFO_DATA])}
        pkey, mode, umcast = ((self.directory / file).read_text() for file in FILES.values())
        return dict(zip(FILES, (int(pkey, 16), MODES.index(mode.strip()), int(umcast))))

    def describe(self) -> Row:
        parent = self.parent.link.name if self.parent else None
        return super().describe() | {"mode": self.mode, "pkey": self.pkey, "parent": parent}

    def find_parent(self, parents: Sequence[Ipoib]) -> Ipoib:
        """A child gives its parent's index, but not the namespace in which that counts."""
        index = self.link.number(rtnl.IFLA_LINK) or self.link.index
        found = [one for one in parents if one.link.index == index]
        if len(found) > 1:
            found = [one for one in found if one.guids() & self.guids()]
        if len(found) != 1:
            raise Failure(f"cannot tell which interface is the parent of {self}")
        return found[0]

    def guids(self) -> set[bytes]:
        kinds = self.link.attributes.keys() & {IFLA_ADDRESS, IFLA_PERM_ADDRESS}
        return {self.link.attributes[kind][GUID] for kind in kinds}

    def create(self, namespace: Namespace, parent: int, index: int, name: str) -> None:
        """Makes a child like this one by netlink, beside its parent."""
        kind = _ipoib_option(IFLA_IPOIB_PKEY, self.pkey)
        namespace.create(index, name, put(rtnl.IFLA_LINK, parent), kind)

    def restore_addresses(self) -> None:
        old, now = self.link.attributes, self.now().attributes
        if old[IFLA_ADDRESS][GUID] != now[IFLA_ADDRESS][GUID]:
            self.change(
                put(IFLA_ADDRESS, now[IFLA_ADDRESS][: GUID.start] + old[IFLA_ADDRESS][GUID])
            )
        if old[IFLA_BROADCAST] != now[IFLA_BROADCAST]:
            self.change(put(IFLA_BROADCAST, old[IFLA_BROADCAST]))

    def restore_options(self) -> None:
        """By sysfs if it can be, since the in-tree driver may warn when netlink sets a mode."""
        now = self._read_options(self.now())
        for kind, text in (IFLA_IPOIB_UMCAST, "1"), (IFLA_IPOIB_MODE, self.mode):
            if now[kind] == self.options[kind]:
                continue
            if (self.directory / FILES[kind]).exists():
                (self.directory / FILES[kind]).write_text(f"{text}\n")
            else:
                self.change(_ipoib_option(kind, self.options[kind]))


class Bond(Interface):
    """The kernel destroys a bond of InfiniBand interfaces when its last member goes."""

    def __init__(self, namespace: Namespace, link: rtnl.Link) -> None:
        super().__init__(namespace, link)
        self.options = parse(link.info[IFLA_INFO_DATA])
        self.options.pop(IFLA_BOND_AD_INFO, None)

    def describe(self) -> Row:
        members = [one.name for one in self.namespace.links() if one.master == self.link.index]
        return super().describe() | {"members": members}

    def create(self, attempts: Attempts) -> None:
        queues = (
            put(kind, self.link.attributes[kind])
            for kind in (IFLA_NUM_TX_QUEUES, IFLA_NUM_RX_QUEUES)
        )
        mode = _bond_options(put(IFLA_BOND_MODE, self.options[IFLA_BOND_MODE]))
        self.namespace.create(self.link.index, self.link.name, mode, *queues)
        self.restore_options(attempts, but=(IFLA_BOND_ACTIVE_SLAVE, IFLA_BOND_PRIMARY))

    def restore_options(self, attempts: Attempts, but: Sequence[int] = ()) -> None:
        """One at a time, and only where they differ, since a mode refuses those of other modes."""
        for kind, value in self.options.items():
            if kind not in but and parse(self.now().info[IFLA_INFO_DATA]).get(kind) != value:
                with attempts.to(f"option {kind} of {self}"):
                    self.change(_bond_options(put(kind, value)))


def driven_by(namespace: Namespace, ours: bool) -> Iterator[rtnl.Link]:
    for link in namespace.links():
        if link.is_ipoib and namespace.ethtool(link.name).is_ours() == ours:
            yield link


def find_all(namespaces: Sequence[Namespace], ours: bool) -> list[Interface]:
    """Those that go with our driver, or with the in-tree one: parents, children, then bonds."""
    own: list[Ipoib] = []
    bonds: list[Interface] = []
    for namespace in namespaces:
        if not (links := list(driven_by(namespace, ours))):
            continue
        with namespace.entered():
            family = Family.find()
        states = family.checked_links(sm_max_age_ms=0) if family else {}
        own += [Ipoib(namespace, link, states.get(link.index, {})) for link in links]
        masters = map(namespace.link, sorted({link.master for link in links} - {0}))
        bonds += [Bond(namespace, master) for master in masters if master.kind == "bond"]
    parents, children = [one for one in own if one.port], [one for one in own if not one.port]
    for child in children:
        child.parent = child.find_parent(parents)
    return [*parents, *children, *bonds]
