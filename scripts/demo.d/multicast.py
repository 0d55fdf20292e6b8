# SPDX-License-Identifier: GPL-2.0
"""multicast.py GROUP BYTES SENDER RECEIVER...: sends one datagram between network namespaces."""

import contextlib
import ctypes
import os
import socket
import struct
import sys

PROBE = b"probe"
PROBES = 200
TIMEOUT_SECONDS = 30


def open_socket(namespace: str, group: str) -> tuple[socket.socket, bytes]:
    """Returns a socket there, and the `struct ip_mreqn` for the group on its ib0."""
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
    request = struct.pack("4s4xi", socket.inet_aton(group), socket.if_nametoindex("ib0"))
    return socket.socket(socket.AF_INET, socket.SOCK_DGRAM), request


def wait_for_join(sender: socket.socket, receiver: socket.socket) -> None:
    """Sends small datagrams until one arrives."""
    receiver.settimeout(TIMEOUT_SECONDS / PROBES)
    for _ in range(PROBES):
        sender.send(PROBE)
        with contextlib.suppress(TimeoutError):
            receiver.recv(len(PROBE))
            receiver.settimeout(TIMEOUT_SECONDS)
            return
    sys.exit("multicast.py: no probe has arrived")


def main() -> None:
    """Fails unless each receiver gets the datagram intact."""
    group, size, source, *others = sys.argv[1:]
    destination, data = (group, 4755), os.urandom(int(size))
    sender, request = open_socket(source, group)
    sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, request)
    sender.connect(destination)
    receivers = []
    for namespace in others:
        receiver, request = open_socket(namespace, group)
        receiver.bind(destination)
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
        wait_for_join(sender, receiver)
        receivers.append(receiver)
    sender.send(data)
    for receiver in receivers:
        while (received := receiver.recv(len(data) + 1)) == PROBE:
            pass
        if received != data:
            sys.exit("multicast.py: the datagram has changed")


if __name__ == "__main__":
    main()
