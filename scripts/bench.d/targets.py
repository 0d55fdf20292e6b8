# SPDX-License-Identifier: GPL-2.0
"""The project's targets, each beside both drivers' figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from layout import ABSENT, number, paragraphs, table, with_range
from results import CASES, COMPARISONS, DRIVERS, PEER_COUNTS, Results, quotient

# The most that a link's added cost may be, over in-tree's.
ADDED_LIMITS = {
    "ours": {"udp64": 0.8, "udp1400": 0.7, "udp60000": 0.7, "tcp": 0.7},
    "mlx4-ours": {"udp64": 0.8, "udp1400": 0.8, "tcp": 0.7},
    **{link: dict.fromkeys(CASES, 0.9) for link in ("ours-datagram", "mixed", "mixed-receiving")},
}
BURST_EVENTS = {
    "send_doorbells": "Send doorbells",
    "recv_doorbells": "Receive posts",
    "send_completions": "Send completions",
}
ALLOCATIONS = {"allocations": "Page allocations", "mappings": "DMA mappings"}
DOWN_STATES = {"never_up": "never up", "after_use": "after connections"}
FIGURE_COLUMNS = ["Measure", *DRIVERS.values(), "Ratio"]
VERDICT_COLUMNS = ["Target", "Verdict"]


@dataclass
class Target:
    """Both drivers' figures, and the range that ours, or the ratio, should be in."""

    title: str
    intree: float | None
    ours: float | None
    most: float
    least: float | None = None
    on_ratio: bool = False
    decimals: int = 0

    @property
    def ratio(self) -> float | None:
        """Ours over in-tree's."""
        return quotient(self.ours, self.intree)

    @property
    def met(self) -> bool | None:
        """Judges the figure as measured, not as rounded."""
        figure = self.ratio if self.on_ratio else self.ours
        if figure is None:
            return None
        return figure <= self.most and (self.least is None or figure >= self.least)

    def wanted(self) -> str:
        """The target, in words."""
        if self.least is not None:
            return f"ours {self.least:g} to {self.most:g}"
        return f"{'ratio' if self.on_ratio else 'ours'} {'≤' if self.most else '='} {self.most:g}"

    def figure_cells(self) -> list[str]:
        """Its cells under FIGURE_COLUMNS."""
        figures = number(self.intree, self.decimals), number(self.ours, self.decimals)
        return [self.title, *figures, number(self.ratio, 3)]

    def verdict_cells(self) -> list[str]:
        """Its cells under VERDICT_COLUMNS."""
        return [self.wanted(), {True: "met", False: "missed", None: ABSENT}[self.met]]


def of_both(read: Callable[[str], float | None]) -> tuple[float | None, float | None]:
    """In-tree's figure, and ours."""
    return read("intree"), read("ours")


def cost_targets(results: Results) -> Iterator[Target]:
    """Those in instructions."""
    for link, limits in ADDED_LIMITS.items():
        for case, most in limits.items():
            title = f"Added cost, {COMPARISONS[link][0].lower()}: {CASES[case]}"
            yield Target(title, *results.added_costs(link, case), most, on_ratio=True)
    totals = results.cost("intree", "tcp"), results.cost("negotiating", "tcp")
    yield Target(f"Total cost, checksum negotiation: {CASES['tcp']}", *totals, 0.5, on_ratio=True)


def targets(results: Results) -> Iterator[Target]:
    """Yields them all, measured or not."""
    yield from cost_targets(results)
    for counter, title in BURST_EVENTS.items():
        figures = of_both(partial(results.per_packet, "instructions", counter, ["burst"]))
        yield Target(f"{title} per packet, in bursts of 32", *figures, 1 / 8, decimals=3)
    for counter, title in ALLOCATIONS.items():
        figures = of_both(partial(results.per_packet, "allocations", counter, CASES))
        yield Target(f"{title} per received packet, over all cases", *figures, 0, decimals=3)
    for state, title in DOWN_STATES.items():
        figures = of_both(partial(results.down_mib, state))
        yield Target(f"MiB of an interface that is down, {title}", *figures, 1, decimals=2)
    few, many = PEER_COUNTS
    readers = {"Cost per packet": results.peer_cost, "Memory per peer": results.peer_kib}
    for title, read in readers.items():
        intree, ours = (quotient(read(link, many), read(link, few)) for link in DRIVERS)
        yield Target(f"{title}, {many} peers over {few}", intree, ours, 1.1, 0.9, decimals=3)


def wall_clock_rows(results: Results) -> list[list[str]]:
    """The row of the TCP flows' rate, if that was measured. It has no target."""
    first = results.find("flows")
    if not first:
        return []
    intree, ours = (results.flow_mbits(link) for link in DRIVERS)
    ratios = [top / bottom for top, bottom in zip(ours, intree, strict=False)]
    title = f"Mbit/s of {first['flows']} TCP flows on {first['cpus']} CPUs, by the wall clock"
    return [[title, with_range(intree), with_range(ours), with_range(ratios, 2)]]


def measured_targets(results: Results) -> list[Target]:
    """The targets for which this run has our figure."""
    return [target for target in targets(results) if target.ours is not None]


def figure_table(results: Results) -> str:
    """The manual's summary: the figures, without targets or verdicts."""
    rows = [target.figure_cells() for target in measured_targets(results)]
    return table(FIGURE_COLUMNS, rows + wall_clock_rows(results))


def target_table(results: Results) -> str:
    """The terminal's summary: each figure with its target and verdict, and a count of those met."""
    measured = measured_targets(results)
    rows = [target.figure_cells() + target.verdict_cells() for target in measured]
    rows += [[*row, ABSENT, ABSENT] for row in wall_clock_rows(results)]
    verdicts = [target.met for target in measured if target.met is not None]
    return paragraphs(
        table(FIGURE_COLUMNS + VERDICT_COLUMNS, rows),
        f"Targets met: {sum(verdicts)} of {len(verdicts)}." if verdicts else "",
    )
