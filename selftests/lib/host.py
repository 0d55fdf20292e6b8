# SPDX-License-Identifier: GPL-2.0
"""One end of a link: an IPoIB interface, and the means to open sockets and run commands there."""

import contextlib
import ctypes
import fcntl
import json
import os
import shlex
import socket
import struct
import subprocess
from pathlib import Path
from typing import Any

from . import netlink
from .kselftest import NetNSEnter, cmd, defer, ksft_eq
from .vhca import Port
from .wait import DEADLINE, wait_for

CONNECTED_MTU = 65520
FLAG_RC = 0x80

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
FSCONFIG_CMD_CREATE = 6


class Host:
    """An interface in the test's own namespace."""

    def __init__(self, name: str, interface: str, addresses: dict[int, str]) -> None:
        self.name = name
        self.interface = interface
        self.addresses = addresses

    def __str__(self) -> str:
        return self.name

    def entered(self) -> Any:
        return contextlib.nullcontext()

    def new_socket(self, family: int, kind: int, protocol: int) -> Any:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def open(self, family: int, kind: int, protocol: int = 0) -> Any:
        """A socket that is closed when the case ends."""
        opened = self.new_socket(family, kind, protocol)
        defer(opened.close)
        opened.settimeout(DEADLINE)
        return opened

    def cmd(self, command: str) -> subprocess.Popen[bytes]:
        """Makes this object fit for the `host` argument of kselftest's cmd() and bkg()."""
        with self.entered():
            return subprocess.Popen(
                shlex.split(command), stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )

    def run(self, command: str, fail: bool = True) -> Any:
        return cmd(command, host=self, fail=fail, timeout=DEADLINE)

    def query(self, arguments: str) -> Any:
        return json.loads(self.run(f"ip -json -details {arguments}").stdout)

    def attribute(self, name: str) -> Path:
        return Path("/sys/class/net") / self.interface / name

    def read(self, name: str) -> str:
        return self.attribute(name).read_text().strip()

    def index(self) -> int:
        return int(self.read("ifindex"))

    def mtu(self) -> int:
        return int(self.read("mtu"))

    def link_address(self, name: str = "address") -> bytes:
        return bytes.fromhex(self.read(name).replace(":", ""))


class FabricHost(Host):
    """A namespace that fabric.sh has made."""

    def __init__(self, number: int, port: Port, ours: bool) -> None:
        addresses = {4: f"192.0.2.{number}", 6: f"2001:db8::{number}"}
        super().__init__(f"host{number}", "ib0", addresses)
        self.number = number
        self.port = port
        self.adapter = port.adapter
        self.ours = ours
        with self.entered():
            self._sysfs = mount_sysfs()

    def close(self) -> None:
        os.close(self._sysfs)

    def entered(self) -> Any:
        return NetNSEnter(self.name)

    def attribute(self, name: str) -> Path:
        return Path(f"/proc/self/fd/{self._sysfs}/class/net") / self.interface / name

    def write(self, name: str, value: str) -> None:
        self.attribute(name).write_text(value)

    def sysctl(self, name: str, value: str) -> None:
        """Sets a file under /proc/sys/net until the case ends."""
        path = Path("/proc/sys/net") / name
        with self.entered():
            # On older kernels some are the same for all namespaces, and only the first has them.
            place = self.entered if path.exists() else contextlib.nullcontext

        def store(text: str) -> None:
            with place():
                path.write_text(text)

        with place():
            defer(store, path.read_text())
        store(value)

    def set_link(self, up: bool) -> None:
        flags = int(self.read("flags"), 16) & ~IFF_UP | (IFF_UP if up else 0)
        request = struct.pack("16sH22x", self.interface.encode(), flags)
        with self.new_socket(socket.AF_INET, socket.SOCK_DGRAM, 0) as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, request)

    def wait_carrier(self, present: bool = True) -> None:
        def reached() -> bool:
            return (self.read("carrier") == "1" and self.read("operstate") == "up") == present

        wait_for(f"carrier {'on' if present else 'off'} at {self}", reached)

    def restart(self, wait: bool = True) -> None:
        """Leaves this host without connections, paths, neighbours and path MTUs."""
        self.set_link(up=False)
        self.set_link(up=True)
        if wait:
            self.wait_carrier()

    def pin_neighbour(self, peer: "FabricHost", version: int = 4, flags: int = FLAG_RC) -> None:
        """Adds a static neighbour with the given first byte. Link down ends it too."""
        defer(self._unpin, peer.addresses[version])
        address = bytes([flags]) + peer.link_address()[1:]
        ksft_eq(netlink.set_neighbour(self, peer.addresses[version], address).errno, 0)

    def _unpin(self, address: str) -> None:
        # The interface may be gone.
        with contextlib.suppress(OSError):
            netlink.delete_neighbour(self, address)


def mount_sysfs() -> int:
    """Sysfs as the current namespace sees it, with no mount point but its descriptor."""
    libc = ctypes.CDLL(None, use_errno=True)

    def checked(result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), "cannot mount sysfs")
        return result

    context = checked(libc.fsopen(b"sysfs", 0))
    try:
        checked(libc.fsconfig(context, FSCONFIG_CMD_CREATE, None, None, 0))
        mount = checked(libc.fsmount(context, 0, 0))
    finally:
        os.close(context)
    os.set_inheritable(mount, False)
    return mount
