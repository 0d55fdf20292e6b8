# SPDX-License-Identifier: GPL-2.0
"""Printing tables and JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from . import Row


def printable(value: object) -> str:
    """An interface's name may hold control characters, which must not reach a terminal."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def cell(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(value) or None
    return "-" if value is None else printable(value)


def table(rows: Iterable[Row], columns: Sequence[str]) -> str:
    lines = [[name.upper().replace("_", "-") for name in columns]]
    lines += [[cell(row[name]) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)
