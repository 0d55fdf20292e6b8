# SPDX-License-Identifier: GPL-2.0
"""The fabric that the cases of one file share. fabric.sh builds it."""

import os
import re
from pathlib import Path
from typing import Any

from .host import FabricHost
from .kselftest import cmd
from .vhca import HCA, ON_MLX5, ON_VHCA, Port, adapter_at
from .wait import DEADLINE

MIXED = "ours ours intree"
OURS_ONLY = "ours ours"

# Puts the in-tree driver wherever a case asks for ours, to show which cases tell them apart.
INTREE_STANDS_IN = os.environ.get("IPOIB_DRIVER", "").lower() in ("intree", "in-tree")
MODULE = "ib_ipoib" if INTREE_STANDS_IN else "ib_ipoib_rs"

# The options that each kind of card has. vhca has many more, but not those of MLX5_ONLY.
MLX5_ONLY = {"basic_offloads", "enhanced", "deth_sqpn"}
CARD_OPTIONS = {"mlx5": MLX5_ONLY | {"cq_moderation"}, "mlx4": {"ports", "csum", "lso", "hca"}}

SCRIPT = Path(__file__).with_name("fabric.sh")

# A file leaves its fabric to the next, and the caller removes the last with fabric.sh.
IS_KEPT = os.environ.get("IPOIB_KEEP_FABRIC", "0").lower() not in ("", "0", "n", "no", "false")
KEPT_LAYOUT = Path("/run/fabric/kept-layout")


def run(*command: str, fail: bool = True) -> Any:
    """Runs a command in the first namespace."""
    return cmd(list(command), fail=fail, timeout=10 * DEADLINE)


def can_build(layout: str) -> bool:
    """Whether this kind of adapter has the layout's options, and its drivers."""
    hosts = layout.partition(";")[0]
    named = set(re.findall(r"(\w+)=", hosts))
    if "enhanced" in hosts and not (ON_MLX5 or "hca" in named):
        return False
    return not named & (MLX5_ONLY | {"hca"}) if ON_VHCA else named <= CARD_OPTIONS[HCA]


class Fabric:
    def __init__(self) -> None:
        self._layout: str | None = None
        self._hosts: dict[int, FabricHost] = {}
        self._built = False

    def hosts(self) -> list[FabricHost]:
        return [self._hosts[number] for number in sorted(self._hosts)]

    def require(self, layout: str) -> None:
        """Builds a fabric, unless that is the one that stands.

        `layout` has fabric_up's arguments, and after a semicolon any parameters for our driver.
        """
        if layout == self._layout:
            return
        self.remove()
        self._built = True
        is_standing = KEPT_LAYOUT.exists() and KEPT_LAYOUT.read_text() == layout
        KEPT_LAYOUT.unlink(missing_ok=True)
        hosts, _, parameters = layout.partition(";")
        parameters = parameters or os.environ.get("FABRIC_PARAMS", "")
        words = hosts.replace("ours", "intree") if INTREE_STANDS_IN else hosts
        if not is_standing:
            # The script would remove an earlier fabric too, but overlook its violations.
            if KEPT_LAYOUT.parent.exists():
                run(str(SCRIPT), "down")
            run("env", f"FABRIC_PARAMS={parameters}", str(SCRIPT), "up", *words.split())
        for index, word in enumerate(hosts.split()):
            port = Port(adapter_at(index))
            self._hosts[index + 1] = FabricHost(index + 1, port, word.startswith("ours"))
        self._layout = layout

    def spoil(self) -> None:
        """Has the next case build its fabric anew."""
        self._layout = None

    def leave(self) -> None:
        """Ends a file's use of the fabric."""
        if IS_KEPT and self._layout:
            KEPT_LAYOUT.write_text(self._layout)
            self._built = False
        self.remove()

    def remove(self) -> None:
        self.spoil()
        while self._hosts:
            self._hosts.popitem()[1].close()
        if self._built:
            self._built = False
            run(str(SCRIPT), "down")

    def attach(self, ports: dict[int, Port], mode: str = "connected") -> list[FabricHost]:
        """Makes hosts, by number, of our interfaces that are in the first namespace."""
        words = [f"{number}:{port.adapter.name}:{port.number}" for number, port in ports.items()]
        run("env", f"FABRIC_MODE={mode}", str(SCRIPT), "attach", *words)
        for number, port in ports.items():
            self.forget(number)
            self._hosts[number] = FabricHost(number, port, ours=True)
        return [self._hosts[number] for number in ports]

    def configure(self, *hosts: FabricHost) -> None:
        """Gives hosts the new interfaces of their ports, ready but for being up."""
        words = [f"{host.number}:{host.adapter.name}:{host.port.number}" for host in hosts]
        run("env", "FABRIC_LINK=down", str(SCRIPT), "attach", *words)

    def forget(self, number: int) -> None:
        if number in self._hosts:
            self._hosts.pop(number).close()

    def restart_links(self) -> None:
        """Leaves every host without connections, neighbours and path MTUs."""
        for host in self.hosts():
            host.set_link(up=False)
        for host in self.hosts():
            host.set_link(up=True)
        for host in self.hosts():
            host.wait_carrier()
            host.adapter.wait_objects(qp_rc=0)


fabric = Fabric()
