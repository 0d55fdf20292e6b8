# SPDX-License-Identifier: GPL-2.0
"""The IPoIB interfaces of the current network namespace, for the commands that only look."""

from __future__ import annotations

import socket
from collections.abc import Sequence

from . import Failure, Row, modules, netlink, rtnl
from .ethtool import Ethtool
from .family import Family


def why_no_family() -> str:
    if modules.is_loaded(modules.OURS):
        return f"the loaded {modules.OURS} is too old to report its state; run: ipoibctl reload"
    if modules.is_loaded(modules.INTREE):
        return f"the in-tree driver is loaded, and {modules.OURS} is not; run: ipoibctl reload"
    return f"{modules.OURS} is not loaded; run: modprobe ib_ipoib"


class Host:
    def __init__(self) -> None:
        self.rtnl = netlink.Socket()
        self.control = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.family = Family.find()
        self.links = rtnl.links(self.rtnl)

    def require_family(self) -> Family:
        if not self.family:
            raise Failure(why_no_family())
        return self.family

    def ethtool(self, link: rtnl.Link) -> Ethtool:
        return Ethtool(self.control, link.name)

    def interfaces(self, names: Sequence[str] = ()) -> list[rtnl.Link]:
        """Those of either driver, or only the named ones. A bond's name stands for its members."""
        every = [link for link in self.links if link.is_ipoib]
        chosen = {}
        for name in names:
            exact = [link for link in self.links if name in (link.name, *link.altnames())]
            alike = [link for link in self.links if name.lower() == link.name.lower()]
            meant = {link.index for link in exact or alike}
            found = {one.index: one for one in every if meant & {one.index, one.master}}
            if not found:
                what = "is not an IPoIB interface" if meant else "does not exist"
                raise Failure(f"'{name}' {what} in this network namespace")
            chosen.update(found)
        return list(chosen.values()) if names else every

    def ours(self, names: Sequence[str] = ()) -> list[rtnl.Link]:
        self.require_family()
        chosen = self.interfaces(names)
        others = [link for link in chosen if not self.ethtool(link).is_ours()]
        if names and others:
            raise Failure(f"{others[0].name} belongs to the in-tree driver")
        return [link for link in chosen if link not in others]

    def states(self, sm_max_age_ms: int) -> dict[int, Row]:
        return self.family.checked_links(sm_max_age_ms) if self.family else {}
