# SPDX-License-Identifier: GPL-2.0
"""Putting the interfaces back, in an order that keeps the gap short."""

from __future__ import annotations

import contextlib
import errno
import itertools
import time
from collections.abc import Collection, Sequence

from .. import Failure
from ..netlink import put
from ..rtnl import IFLA_IFNAME
from .attempts import Attempts
from .interfaces import IFLA_BOND_ACTIVE_SLAVE, Bond, Interface, Ipoib, Port, driven_by, port_of
from .ip import IpSettings
from .namespaces import Namespace

CARRIER_PATIENCE = 30

Place = tuple[Namespace, int]


class Restorer:
    """Keeps the settings of `interfaces`, and gives them to those of a driver that is new."""

    def __init__(self, namespaces: Sequence[Namespace], interfaces: Sequence[Interface]) -> None:
        self._namespaces, self.interfaces = namespaces, list(interfaces)
        self.ip = {
            namespace: IpSettings(namespace, links)
            for namespace in namespaces
            if (
                links := {
                    one.link.index: one.link for one in interfaces if one.namespace is namespace
                }
            )
        }
        # Interfaces pass through it to get their old index, and to make way for each other's names.
        self._waiting_room = Namespace.new()
        self._numbers = itertools.count(1000)
        self.attempts = Attempts()

    def _own(self) -> list[Ipoib]:
        return [one for one in self.interfaces if isinstance(one, Ipoib)]

    def _bonds(self) -> list[Bond]:
        return [one for one in self.interfaces if isinstance(one, Bond)]

    def find_ports(self, ours: bool, needs_all: bool) -> dict[Port, Place]:
        """Finds the new driver's interface for each port, of which some or all had one before."""
        wanted, found = {one.port: one for one in self._own() if one.port}, {}
        for _ in range(10):
            for namespace in self._namespaces:
                # udev may rename an interface at any moment.
                with contextlib.suppress(OSError):
                    for link in driven_by(namespace, ours):
                        if port := port_of(namespace, link.name):
                            found[port] = namespace, link.index
            missing = [one for port, one in wanted.items() if port not in found]
            if not missing:
                return found
            time.sleep(0.1)
        if needs_all or len(missing) == len(wanted):
            raise Failure(f"it makes no interface for the port of {missing[0]}")
        return found

    def _free_names(self, places: Collection[Place]) -> None:
        """Renames those interfaces of newly served ports that have taken an old name."""
        names = {(one.namespace, one.link.name) for one in self.interfaces}
        for namespace in {namespace for namespace, _ in places}:
            links = namespace.links()
            taken = {link.name for link in links} | {name for _, name in names}
            free = (name for number in itertools.count() if (name := f"ib{number}") not in taken)
            for link in links:
                if (namespace, link.index) in places and (namespace, link.name) in names:
                    with self.attempts.to(f"the name {link.name}"):
                        namespace.change(link.index, put(IFLA_IFNAME, next(free)))

    def _set_aside(self, place: Place) -> int:
        namespace, index = place
        number = next(self._numbers)
        namespace.move(index, self._waiting_room, number, f"reload{number}")
        return number

    def _create_by_sysfs(self, child: Ipoib, parent: int) -> int:
        """Returns its index in the waiting room. The in-tree driver makes it somewhere else."""
        namespaces = [self._waiting_room, *self._namespaces]
        known = {(one, link.index) for one in namespaces for link in one.links()}
        (self._waiting_room.sysfs / f"reload{parent}/create_child").write_text(f"{child.pkey:#x}\n")
        for namespace in namespaces:
            for link in namespace.links():
                if link.is_ipoib and (namespace, link.index) not in known:
                    is_there = namespace is self._waiting_room
                    return link.index if is_there else self._set_aside((namespace, link.index))
        raise OSError(0, "it is not in any namespace")

    def _create_child(self, child: Ipoib, parent: int) -> int:
        """Returns its index in the waiting room, where its parent is."""
        # Beside the in-tree driver, only sysfs can make our children.
        if child.is_by_sysfs or not child.link.kind:
            try:
                return self._create_by_sysfs(child, parent)
            except OSError as error:
                # Only netlink can make a second interface in a partition.
                if error.errno != errno.ENOTUNIQ:
                    raise
        number = next(self._numbers)
        child.create(self._waiting_room, parent, number, f"reload{number}")
        return number

    def _create(self, ports: dict[Port, Place]) -> None:
        """Gives each interface its namespace, name and index. Those that fail are given up."""
        waiting: dict[Interface | None, int] = {}
        done: list[Interface] = []
        served = {one.port for one in self._own()}
        self._free_names([place for port, place in ports.items() if port not in served])
        for one in self._own():
            with self.attempts.to(str(one)):
                if one.port:
                    if one.port not in ports:
                        raise OSError(0, "its port has no interface")
                    waiting[one] = self._set_aside(ports[one.port])
                elif one.parent in waiting:
                    waiting[one] = self._create_child(one, waiting[one.parent])
                else:
                    raise OSError(0, "its parent is not back")
        for one in (one for one in self._own() if one in waiting):
            with self.attempts.to(str(one)):
                if one.parent:
                    one.namespace.make_way(one.link.name)
                self._waiting_room.move(waiting[one], one.namespace, one.link.index, one.link.name)
                done.append(one)
        for bond in self._bonds():
            with self.attempts.to(str(bond)):
                bond.create(self.attempts)
                done.append(bond)
        self.interfaces = done

    def _configure(self, is_other_driver: bool, new_rings: Collection[int]) -> None:
        attempt = self.attempts.to
        for own in self._own():
            with attempt(f"the link addresses of {own}"):
                own.restore_addresses()
            with attempt(f"the {own.mode} mode of {own}"):
                own.restore_options()
            own.tunables.restore(is_other_driver, new_rings, self.attempts)
        for one in self.interfaces:
            if one.link.master:
                with attempt(f"the master of {one}"):
                    one.restore_master()
        for bond in self._bonds():
            bond.tunables.restore(False, (), self.attempts)
        for one in reversed(self.interfaces):
            # In datagram mode, the MTU that comes with the carrier may be the right one already.
            if not (isinstance(one, Ipoib) and one.mode == "datagram"):
                with contextlib.suppress(OSError):
                    one.restore_mtu()
            with attempt(f"the attributes of {one}"):
                one.restore_attributes(self.attempts)
            # These are set again, and failures reported, once the MTU is final.
            one.tunables.restore_sysctls(Attempts())

    def _add_addresses(self, is_up: bool) -> None:
        for one in (one for one in self.interfaces if one.link.is_up == is_up):
            self.ip[one.namespace].add_addresses(one.link.index, self.attempts)

    def _wait_for_carriers(self, ours: bool) -> None:
        waiting, end = list(self.interfaces), time.monotonic() + CARRIER_PATIENCE
        while waiting:
            is_late = time.monotonic() > end
            for one in waiting[:]:
                waiting.remove(one)
                with self.attempts.to(str(one)):
                    has_carrier = one.now().has_carrier
                    if one.link.has_carrier and not has_carrier:
                        if not is_late:
                            waiting.append(one)
                            continue
                        self.attempts.failures.append(f"the carrier of {one}: see ipoibctl status")
                    if has_carrier and not ours:
                        one.announce()
                    self.ip[one.namespace].add_neighbours(one.link.index, Attempts())
            time.sleep(0.01 * bool(waiting))

    def _finish(self) -> None:
        for bond in self._bonds():
            bond.restore_options(self.attempts, but=[IFLA_BOND_ACTIVE_SLAVE])
            # The bond takes a member only once it has seen its carrier.
            for attempts in *(Attempts() for _ in range(50)), self.attempts:
                bond.restore_options(attempts)
                if not attempts.failures:
                    break
                time.sleep(0.1)
        for one in reversed(self.interfaces):
            with self.attempts.to(f"the MTU of {one}"):
                one.restore_mtu()
            one.tunables.restore_sysctls(self.attempts)
            # A bond has lost them again if it has taken another member's address.
            self.ip[one.namespace].add_neighbours(one.link.index, self.attempts)
        for settings in self.ip.values():
            settings.finish(self.attempts)

    def restore(
        self, ports: dict[Port, Place], ours: bool, was_ours: bool, new_rings: Collection[int]
    ) -> float:
        """Returns the time at which the carriers were back."""
        self._create(ports)
        self._configure(ours != was_ours, new_rings)
        # The addresses must be there when the driver announces them. But a child that is to stay
        # down comes up with its parent for a moment, and must announce none.
        self._add_addresses(is_up=True)
        for one in self.interfaces:
            with self.attempts.to(f"the state of {one}"):
                one.restore_flags()
        self._add_addresses(is_up=False)
        for settings in self.ip.values():
            settings.add_routes()
        self._wait_for_carriers(ours)
        back_at = time.monotonic()
        with self.attempts.to("the last settings"):
            self._finish()
        return back_at
