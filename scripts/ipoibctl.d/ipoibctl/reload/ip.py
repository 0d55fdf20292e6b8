# SPDX-License-Identifier: GPL-2.0
"""The addresses, static neighbours and routes of some interfaces in one namespace.

The kernel's own messages are kept and sent back, so that no attribute is lost. That works because
the interfaces get their old indexes again.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator

from .. import rtnl
from ..addresses import to_text
from ..netlink import NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE, number, parse, put
from .attempts import Attempts
from .namespaces import Namespace

RTM_NEWADDR, RTM_GETADDR, RTM_NEWROUTE, RTM_DELROUTE, RTM_GETROUTE = 20, 22, 24, 25, 26
IFA_ADDRESS, IFA_LOCAL, IFA_FLAGS = 1, 2, 8
IFA_F_NODAD, IFA_F_OPTIMISTIC, IFA_F_TENTATIVE = 0x02, 0x04, 0x40
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_PREFSRC, RTA_MULTIPATH, RTA_CACHEINFO = 1, 4, 5, 7, 9, 12
RTA_PRIORITY, RTA_TABLE, RTA_VIA, RTA_EXPIRES = 6, 15, 18, 23
RTPROT_KERNEL, RTPROT_RA, RTN_UNICAST = 2, 9, 1
RTNH_F_ONLINK, RTM_F_CLONED = 4, 0x200
USER_HZ = 100
MULTICAST_QPN = b"\xff\xff\xff"
NEIGHBOUR_SETTINGS = rtnl.NDA_DST, rtnl.NDA_LLADDR, rtnl.NDA_PROTOCOL, rtnl.NDA_FLAGS_EXT

IFADDRMSG = struct.Struct("BBBBi")
RTMSG = struct.Struct("8BI")
RTNEXTHOP = struct.Struct("HBBi")
FAMILIES = socket.AF_INET, socket.AF_INET6


def _pack(attributes: dict[int, bytes]) -> bytes:
    return b"".join(put(kind, value) for kind, value in attributes.items())


class Address:
    def __init__(self, message: bytes) -> None:
        self.family, self.length, _, _, self.index = IFADDRMSG.unpack_from(message)
        self._header, self._attributes = message[: IFADDRMSG.size], parse(message, IFADDRMSG.size)
        self.local = self._attributes.get(IFA_LOCAL) or self._attributes.get(IFA_ADDRESS, b"")
        self.flags = number(self._attributes.get(IFA_FLAGS, b""))
        self.has_passed_dad = self.family == socket.AF_INET6 and not self.flags & IFA_F_TENTATIVE

    def __str__(self) -> str:
        return f"{to_text(self.local)}/{self.length}"

    def add(self, namespace: Namespace, more_flags: int = 0) -> None:
        flags = put(IFA_FLAGS, self.flags & ~IFA_F_OPTIMISTIC | more_flags)
        request = self._header + _pack(self._attributes) + flags
        namespace.rtnl.request(RTM_NEWADDR, request, NLM_F_CREATE | NLM_F_REPLACE)


class Route:
    def __init__(self, message: bytes) -> None:
        *fields, flags = RTMSG.unpack_from(message)
        self.family, self.length, _, tos, _, self.protocol, _, self.type = fields
        self.is_cached = bool(flags & RTM_F_CLONED)
        self.attributes = parse(message, RTMSG.size)
        # Of the IPv4 routes that have all this in common, the first is used.
        self.rank = self.length, tos, *map(self.attributes.get, (RTA_DST, RTA_TABLE, RTA_PRIORITY))
        (self.lifetime,) = struct.unpack_from("8xi", self.attributes.pop(RTA_CACHEINFO, bytes(12)))
        self.indexes = {number(self.attributes.get(RTA_OIF, b""))}
        if RTA_MULTIPATH in self.attributes:
            self.attributes[RTA_MULTIPATH] = b"".join(
                self._read_hops(self.attributes[RTA_MULTIPATH])
            )
        self.has_gateway = bool(self.attributes.keys() & {RTA_GATEWAY, RTA_VIA, RTA_MULTIPATH})
        # The other flags are state, which the kernel refuses in a request.
        self.message = RTMSG.pack(*fields, flags & RTNH_F_ONLINK) + _pack(self.attributes)

    def _read_hops(self, data: bytes) -> Iterator[bytes]:
        while data:
            length, flags, weight, index = RTNEXTHOP.unpack_from(data)
            self.indexes.add(index)
            yield RTNEXTHOP.pack(length, flags & RTNH_F_ONLINK, weight, index)
            yield data[RTNEXTHOP.size : length]
            data = data[length:]

    def __str__(self) -> str:
        return f"{to_text(self.attributes[RTA_DST])}/{self.length}" if self.length else "default"

    def is_configuration(self) -> bool:
        """The others come back by themselves, with an address or a router's advertisement."""
        is_local = self.protocol == RTPROT_KERNEL and self.type != RTN_UNICAST
        is_learnt = self.is_cached or self.protocol == RTPROT_RA
        return self.family in FAMILIES and not (is_local or is_learnt)

    def add(self, namespace: Namespace, flags: int = NLM_F_APPEND) -> None:
        expiry = put(RTA_EXPIRES, self.lifetime // USER_HZ + 1) if self.lifetime > 0 else b""
        namespace.rtnl.request(RTM_NEWROUTE, self.message + expiry, NLM_F_CREATE | flags)


def _is_configured(neighbour: rtnl.Neighbour, link: rtnl.Link) -> bool:
    """Whether somebody has added the entry. The others come back by themselves."""
    if neighbour.state == rtnl.NUD_NOARP:
        # The kernel makes these for groups, and with the interface's own address under "arp off".
        is_group = neighbour.link_address[1:4] == MULTICAST_QPN
        return not is_group and neighbour.link_address != link.attributes.get(rtnl.IFLA_ADDRESS)
    return bool(
        neighbour.state == rtnl.NUD_PERMANENT
        or neighbour.flags & (rtnl.NTF_PROXY | rtnl.NTF_EXT_LEARNED)
        # These flags are "managed" and "extern_valid".
        or number(neighbour.attributes.get(rtnl.NDA_FLAGS_EXT, b""))
    )


class IpSettings:
    def __init__(self, namespace: Namespace, links: dict[int, rtnl.Link]) -> None:
        self.namespace, self._indexes = namespace, links.keys()
        channel = namespace.rtnl
        every = map(Address, channel.dump(RTM_GETADDR, bytes(IFADDRMSG.size)))
        self.addresses = [one for one in every if one.index in links and one.family in FAMILIES]
        self.neighbours = [
            one
            for one in (*rtnl.neighbours(channel), *rtnl.neighbours(channel, rtnl.NTF_PROXY))
            if one.ifindex in links and _is_configured(one, links[one.ifindex])
        ]
        # A gateway must be reachable by the time its route is added.
        self.routes = sorted(self._read_routes(), key=lambda route: route.has_gateway)
        own = {route.rank for route in self.routes}
        self._orders = [routes for rank, routes in self._read_orders().items() if rank in own]

    def _read_orders(self) -> dict[object, list[Route]]:
        """All IPv4 routes, in lists of those that only their order tells apart."""
        orders: dict[object, list[Route]] = {}
        request = bytes([socket.AF_INET]).ljust(RTMSG.size, b"\0")
        for route in map(Route, self.namespace.rtnl.dump(RTM_GETROUTE, request)):
            if route.is_configuration():
                orders.setdefault(route.rank, []).append(route)
        return orders

    def _restore_orders(self, attempts: Attempts) -> None:
        found = self._read_orders()
        for routes in (routes for routes in self._orders if routes[1:]):
            now = [route.message for route in found.get(routes[0].rank, ())]
            wanted = [route for route in routes if route.message in now]
            if now != [route.message for route in wanted]:
                for route in wanted[1:]:
                    with attempts.to(f"the order of the routes to {route}"):
                        self.namespace.rtnl.request(RTM_DELROUTE, route.message)
                        route.add(self.namespace)

    def _read_routes(self) -> Iterator[Route]:
        """A route by another interface goes too if its source is one of our addresses."""
        sources = {address.local for address in self.addresses}
        for route in map(Route, self.namespace.rtnl.dump(RTM_GETROUTE, bytes(RTMSG.size))):
            is_ours = route.indexes & self._indexes or route.attributes.get(RTA_PREFSRC) in sources
            if is_ours and route.is_configuration():
                yield route

    def add_addresses(self, index: int, attempts: Attempts) -> None:
        """Duplicate address detection would add two seconds to the gap, and has been done."""
        ipv4, ipv6 = (
            [one for one in self.addresses if (one.family, one.index) == (family, index)]
            for family in FAMILIES
        )
        # The kernel puts a new IPv6 address first.
        for address in ipv4 + ipv6[::-1]:
            with attempts.to(f"the address {address}"):
                address.add(self.namespace, IFA_F_NODAD * address.has_passed_dad)

    def add_routes(self) -> None:
        """A first try, as soon as the interfaces are up. finish() reports what has failed."""
        for route in self.routes:
            with contextlib.suppress(OSError):
                route.add(self.namespace)
        self._restore_orders(Attempts())

    def add_neighbours(self, index: int, attempts: Attempts) -> None:
        """Call this once there is a carrier, since a new link address flushes the entries."""
        for one in (one for one in self.neighbours if one.ifindex == index):
            kept = {
                kind: data for kind, data in one.attributes.items() if kind in NEIGHBOUR_SETTINGS
            }
            request = rtnl.NDMSG.pack(one.family, index, one.state, one.flags) + _pack(kept)
            with attempts.to(f"the neighbour {to_text(one.address)}"):
                self.namespace.rtnl.request(
                    rtnl.RTM_NEWNEIGH, request, NLM_F_CREATE | NLM_F_REPLACE
                )

    def finish(self, attempts: Attempts) -> None:
        for address in self.addresses:
            if address.has_passed_dad and not address.flags & IFA_F_NODAD:
                with attempts.to(f"the flags of {address}"):
                    address.add(self.namespace)
        found = {route.message: route for route in self._read_routes()}
        saved = {route.message for route in self.routes}
        for route in (route for route in found.values() if route.message not in saved):
            # The route to an address's subnet, which the operator had deleted or changed.
            is_automatic = route.protocol == RTPROT_KERNEL and route.lifetime <= 0
            if is_automatic and not str(route).startswith("fe80:"):
                with attempts.to(f"the absence of the route to {route}"):
                    self.namespace.rtnl.request(RTM_DELROUTE, route.message)
        for route in (route for route in self.routes if route.message not in found):
            with attempts.to(f"the route to {route}"):
                try:
                    route.add(self.namespace)
                except FileExistsError:
                    # IPv6 keeps a route that has lost its source, or some of its next hops.
                    route.add(self.namespace, NLM_F_REPLACE)
        self._restore_orders(attempts)
