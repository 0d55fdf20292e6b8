# SPDX-License-Identifier: GPL-2.0
"""Lays out figures as Markdown tables that are also legible in a terminal."""

import statistics
from collections.abc import Sequence

ABSENT = "-"


def number(value: float | None, decimals: int = 0) -> str:
    """Formats a figure that may not have been measured. Only nothing is shown as zero."""
    if value is None:
        return ABSENT
    least = 0.1**decimals
    return f"<{least:.{decimals}f}" if 0 < value <= least / 2 else f"{value:,.{decimals}f}"


def with_range(values: Sequence[float], decimals: int = 0) -> str:
    """Formats the median, the least and the greatest."""
    if not values:
        return ABSENT
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(number(figure, decimals) for figure in figures))


def table(head: list[str], rows: list[list[str]]) -> str:
    """Leaves out the rows that have no figure, and is empty if none is left."""
    rows = [row for row in rows if any(cell != ABSENT for cell in row[1:])]
    if not rows:
        return ""
    first, *others = (max(3, *map(len, column)) for column in zip(head, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in (head, rule, *rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def paragraphs(*blocks: str) -> str:
    """Joins the blocks that are not empty."""
    return "\n\n".join(block for block in blocks if block)
