# SPDX-License-Identifier: GPL-2.0
"""Alias GUIDs, which a port asks the subnet administrator for."""

import itertools
import struct

from .kselftest import defer, deferring
from .mad import METHOD_SET, Agent, set_attribute
from .vhca import Port
from .wait import settle, wait_equal

CLASS_SA = 3
METHOD_DELETE = 0x15
ATTRIBUTE_GUID_INFO = 0x14
ATTRIBUTE_GUID_INFO_RECORD = 0x30
COMPONENTS_LID_AND_BLOCK = 0x03
COMPONENT_FIRST_GUID = 0x10

_transactions = itertools.count(1)


def _ask(port: Port, method: int, index: int, guid: int, expected: bytes) -> None:
    components = COMPONENTS_LID_AND_BLOCK | COMPONENT_FIRST_GUID << index
    fields = [
        struct.pack("!BBBB4xQ", 1, CLASS_SA, 2, method, next(_transactions)),
        struct.pack("!H6x24xQ", ATTRIBUTE_GUID_INFO_RECORD, components),
        struct.pack(f"!H6x{8 * index}xQ", port.lid(), guid),
    ]
    with deferring():
        agent = Agent(port, 1)

        def ask_and_read() -> bytes:
            """It asks again, since opensm refuses to delete an alias that is still in a group."""
            if port.gid(index) != expected:
                agent.send(b"".join(fields), int(port.read("sm_lid"), 16))
                settle()
            return port.gid(index)

        wait_equal(f"GID {index} of {port.adapter.name}", ask_and_read, expected)


def add_alias(port: Port, guid: int, index: int = 1) -> bytes:
    """Has opensm put `guid` in the port's table until the case ends, and returns its GID."""
    gid = port.gid()[:8] + guid.to_bytes(8, "big")
    _ask(port, METHOD_SET, index, guid, gid)
    defer(_remove_alias, port, index)
    return gid


def _remove_alias(port: Port, index: int) -> None:
    if any(port.gid(index)):
        _ask(port, METHOD_DELETE, index, 0, bytes(16))


def overwrite_alias(port: Port, guid: int) -> None:
    """Changes the port's first alias behind opensm's back. 0 is none."""
    set_attribute(port, ATTRIBUTE_GUID_INFO, port.gid()[8:] + guid.to_bytes(8, "big"))
