# SPDX-License-Identifier: GPL-2.0
"""The host's network namespaces, and the means to work in each."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import glob
import os
import re
import resource
import socket
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import netlink, rtnl
from ..ethtool import Ethtool
from ..netlink import put
from .libc import check, libc

CLONE_NEWNET, MNT_DETACH = 0x40000000, 2
RTM_GETNSID, NETNSA_NSID, NETNSA_FD = 90, 1, 3
IFLA_NET_NS_FD, IFLA_NEW_IFINDEX = 28, 49
OWN = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def _and_back() -> Iterator[None]:
    with open(OWN, "rb", buffering=0) as home:
        try:
            yield
        finally:
            check(libc.setns(home.fileno(), CLONE_NEWNET))


class Namespace:
    """It lives at least as long as this process."""

    def __init__(self, path: str, name: str) -> None:
        self.descriptor, self.name = os.open(path, os.O_RDONLY), name
        with self.entered():
            self.rtnl = netlink.Socket()
            self._control = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)

    @staticmethod
    def new() -> Namespace:
        with _and_back():
            check(libc.unshare(CLONE_NEWNET))
            return Namespace(OWN, "")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _and_back():
            check(libc.setns(self.descriptor, CLONE_NEWNET))
            yield

    @functools.cached_property
    def sysfs(self) -> Path:
        """The namespace's /sys/class/net, in a mount that has no mount point."""
        with tempfile.TemporaryDirectory(dir="/run") as place, self.entered():
            check(libc.mount(b"sysfs", os.fsencode(place), b"sysfs", ctypes.c_ulong(0), None))
            try:
                return Path(f"/proc/self/fd/{os.open(place, os.O_RDONLY)}/class/net")
            finally:
                check(libc.umount2(os.fsencode(place), MNT_DETACH))

    def ethtool(self, name: str) -> Ethtool:
        return Ethtool(self._control, name)

    def links(self) -> list[rtnl.Link]:
        return rtnl.links(self.rtnl)

    def link(self, index: int) -> rtnl.Link:
        return rtnl.link(self.rtnl, index)

    def change(self, index: int, *attributes: bytes, flags: int = 0, mask: int = 0) -> None:
        header = rtnl.IFINFOMSG.pack(0, index, flags, mask)
        self.rtnl.request(rtnl.RTM_NEWLINK, header + b"".join(attributes))

    def make_way(self, name: str) -> None:
        """Deletes any link of that name, which a network manager may just have made."""
        naming = put(rtnl.IFLA_IFNAME, name)
        try:
            self.rtnl.request(rtnl.RTM_DELLINK, bytes(rtnl.IFINFOMSG.size) + naming)
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise

    def create(self, index: int, name: str, *attributes: bytes) -> None:
        self.make_way(name)
        naming = put(rtnl.IFLA_IFNAME, name)
        request = rtnl.IFINFOMSG.pack(0, index, 0, 0) + naming + b"".join(attributes)
        self.rtnl.request(rtnl.RTM_NEWLINK, request, netlink.NLM_F_CREATE | netlink.NLM_F_EXCL)

    def move(self, index: int, to: Namespace, new_index: int, name: str) -> None:
        """Only a move to another namespace can change an interface's index."""
        where = put(IFLA_NET_NS_FD, to.descriptor) + put(IFLA_NEW_IFINDEX, new_index)
        self.change(index, where, put(rtnl.IFLA_IFNAME, name))

    def id_of(self, other: Namespace) -> int:
        """The number by which this namespace's messages name the other, or -1."""
        (reply,) = self.rtnl.request(RTM_GETNSID, bytes(4) + put(NETNSA_FD, other.descriptor))
        return int(struct.unpack("i", netlink.parse(reply, 4)[NETNSA_NSID])[0])


def _paths() -> Iterator[tuple[str, str]]:
    """A path and a name for each way in which a namespace can be kept."""
    yield OWN, ""
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        _, _, _, root, place, *_ = line.split(" ")
        if root.startswith("net:["):
            place = re.sub(r"\\(\d{3})", lambda escape: chr(int(escape[1], 8)), place)
            yield place, os.path.basename(place)
    for path in glob.iglob("/proc/[0-9]*/ns/net"):
        yield path, f"that of process {path.split('/')[2]}"
    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith("net:["):
                yield path, f"one that process {path.split('/')[2]} holds"


def find_all() -> list[Namespace]:
    """The caller's own comes first, and has no name."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    found: dict[int, Namespace] = {}
    for path, name in _paths():
        # A process may have ended.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (inode := os.stat(path).st_ino) not in found:
                found[inode] = Namespace(path, name)
    return list(found.values())
