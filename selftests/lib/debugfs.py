# SPDX-License-Identifier: GPL-2.0
"""The driver's tables of peers and groups."""

import ipaddress
from pathlib import Path

from .host import FabricHost
from .wait import wait_equal

ROOT = Path("/sys/kernel/debug/ib_ipoib_rs")

Row = dict[str, str]


def directory(host: FabricHost) -> Path:
    return ROOT / f"{host.adapter.name}-{host.port.number}-{host.interface}"


def parse(text: str) -> list[Row]:
    return [dict(word.split("=") for word in line.split()) for line in text.splitlines()]


def rows(host: FabricHost, table: str) -> list[Row]:
    return parse((directory(host) / table).read_text())


def identity(link_address: bytes) -> Row:
    """The fields that name the owner of a link address."""
    return {
        "gid": str(ipaddress.IPv6Address(link_address[4:])),
        "qpn": f"0x{link_address[1:4].hex()}",
    }


def _find(host: FabricHost, table: str, key: Row) -> Row:
    return next((row for row in rows(host, table) if key.items() <= row.items()), {})


def peer(host: FabricHost, link_address: bytes) -> Row:
    """It is empty if there is none."""
    return _find(host, "peers", identity(link_address))


def group(host: FabricHost, gid: str) -> Row:
    return _find(host, "groups", {"gid": gid})


def _wait(host: FabricHost, table: str, key: Row, expected: dict[str, object]) -> None:
    def read() -> dict[str, str | None]:
        row = _find(host, table, key)
        return {name: row.get(name) for name in expected}

    wait_equal(
        f"{key} in {host}'s {table}", read, {name: str(value) for name, value in expected.items()}
    )


def wait_peer(host: FabricHost, link_address: bytes, **expected: object) -> None:
    _wait(host, "peers", identity(link_address), expected)


def wait_group(host: FabricHost, gid: str, **expected: object) -> None:
    _wait(host, "groups", {"gid": gid}, expected)
