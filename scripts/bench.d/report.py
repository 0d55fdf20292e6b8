# SPDX-License-Identifier: GPL-2.0
"""Prints what bench.d/measure left in a folder: the comparison, or one case's profile."""

import bisect
import statistics
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# Each table's title, and its links: the baseline, the in-tree driver's and ours.
COMPARISONS = {
    "Connected mode": ("veth", "intree", "ours"),
    "With checksum negotiation": ("veth", "intree", "negotiating"),
    "With in-tree at the other end": ("veth", "intree", "mixed"),
    "Datagram mode": ("veth-datagram", "intree-datagram", "ours-datagram"),
}
CASES = {
    "udp64": "UDP round trip, 64 bytes",
    "udp1400": "UDP round trip, 1,400 bytes",
    "udp60000": "UDP round trip, 60,000 bytes",
    "tcp": "TCP, per KiB",
    "burst": "UDP in bursts of 32, each",
}
EVENTS = {
    "send_doorbells": "Send doorbells",
    "recv_doorbells": "Receive doorbells",
    "send_completions": "Send completions",
    "interrupts": "Interrupts",
}

# ARP and neighbour discovery go by UD; more than this is the load itself.
MAX_SHARE = 0.02
PROFILE_LINES = 60


@dataclass
class Result:
    """One case on one link."""

    rounds: list[float]
    """Instructions a unit, in each round."""
    units: int
    """Round trips, KiB or datagrams in a round."""
    counters: dict[str, int]
    """Both ports' counters over the case. Empty for veth."""

    @property
    def cost(self) -> float:
        """The median round's instructions a unit."""
        return statistics.median(self.rounds)

    @property
    def packets(self) -> int:
        """Messages sent, in both directions."""
        return self.counters["rc_tx_packets"] + self.counters["ud_tx_packets"]


Results = dict[tuple[str, str], Result]


def read_results(folder: Path) -> Results:
    """Reads the results, by link and case. Refuses any that measured the wrong transport."""
    results = {}
    for line in (folder / "results").read_text().splitlines():
        fields = dict(word.split("=") for word in line.split())
        link, case, units = fields.pop("link"), fields.pop("case"), int(fields.pop("units"))
        rounds = [int(total) / units for total in fields.pop("rounds").split(",")]
        result = Result(rounds, units, {name: int(value) for name, value in fields.items()})
        other = "rc" if link.endswith("-datagram") else "ud"
        if result.counters and result.counters[f"{other}_tx_packets"] >= MAX_SHARE * result.packets:
            sys.exit(f"bench: {case} on {link} went by {other.upper()}")
        results[link, case] = result
    return results


def print_row(title: str, cells: list[str]) -> None:
    """Prints one line of a table."""
    print(f"{title:<30}" + "".join(f"{cell:>10}" for cell in cells))


def ratio(ours: float | None, intree: float | None) -> str:
    """Formats ours over in-tree's, where both were measured."""
    return f"{ours / intree:.2f}" if ours is not None and intree else "-"


def print_instructions(results: Results, cases: list[str], title: str) -> None:
    """Prints each case's cost, and our ratio to in-tree: in all, and above veth's."""
    print_row(title, ["veth", "in-tree", "ours", "ratio", "added"])
    for case in cases:
        found = [results.get((link, case)) for link in COMPARISONS[title]]
        veth, intree, ours = costs = [result.cost if result else None for result in found]
        added = ratio(ours - veth, intree - veth) if veth and intree and ours else "-"
        cells = [f"{cost:,.0f}" if cost else "-" for cost in costs]
        print_row(CASES[case], [*cells, ratio(ours, intree), added])


def print_events(results: Results, cases: list[str], counter: str) -> None:
    """Prints one of the adapters' counters, per packet."""
    print_row(f"{EVENTS[counter]} per packet", ["", "in-tree", "ours", "ratio"])
    for case in cases:
        rate = {
            link: result.counters[counter] / result.packets
            for (link, its_case), result in results.items()
            if its_case == case and result.counters
        }
        cells = [f"{rate[link]:.3f}" if link in rate else "-" for link in ("intree", "ours")]
        print_row(CASES[case], ["", *cells, ratio(rate.get("ours"), rate.get("intree"))])


def print_comparison(results: Results) -> None:
    """Prints every table."""
    cases = list(dict.fromkeys(case for _, case in results))
    links = {link for link, _ in results}
    shown: set[str] = set()
    print("Guest instructions")
    for title, its_links in COMPARISONS.items():
        if links.intersection(its_links) - shown:
            print()
            print_instructions(results, cases, title)
            shown.update(its_links)
    for counter in EVENTS if links & {"intree", "ours"} else ():
        print()
        print_events(results, cases, counter)
    spread = max((max(each.rounds) - min(each.rounds)) / each.cost for each in results.values())
    print("\nratio: ours / in-tree. added: the same, after taking veth's cost from both.")
    print(f"Each cost is the median of its rounds, which differ by at most {spread:.1%}.")


def count_by_function(folder: Path) -> Counter[tuple[str, str]]:
    """Sums the profiler's blocks by module and function."""
    symbols = [(0, "user", "(the load program)")]
    for line in (folder / "symbols").read_text().splitlines():
        address, kind, name, *module = line.split()
        if kind in "tTwW":
            symbols.append((int(address, 16), module[0].strip("[]") if module else "kernel", name))
    symbols.sort()

    counts: Counter[tuple[str, str]] = Counter()
    for line in (folder / "blocks").read_text().splitlines():
        address, count = line.split()
        index = bisect.bisect_right(symbols, int(address, 16), key=lambda symbol: symbol[0])
        counts[symbols[index - 1][1:]] += int(count)
    return counts


def print_profile(folder: Path, results: Results) -> None:
    """Prints where the one measured case spent its instructions."""
    [((link, case), result)] = results.items()
    units = result.units * len(result.rounds)
    functions = count_by_function(folder)
    modules: Counter[str] = Counter()
    for (module, _), count in functions.items():
        modules[module] += count

    print(f"{CASES[case]}, on {link}: {result.cost:,.0f} instructions by the clock\n")
    for module, count in [*modules.most_common(), ("in all", modules.total())]:
        print(f"{count / units:10,.1f}  {module}")
    print()
    # Every function of a module is listed; of the kernel's, only the dearest.
    listed = [
        (module, name, count)
        for rank, ((module, name), count) in enumerate(functions.most_common())
        if (rank < PROFILE_LINES or module != "kernel") and count * 10 >= units
    ]
    names = subprocess.check_output(["llvm-cxxfilt", *(name for _, name, _ in listed)], text=True)
    for (module, _, count), name in zip(listed, names.splitlines(), strict=True):
        print(f"{count / units:10,.1f}  {module:<12} {name}")


def main() -> None:
    """Takes the folder as its only argument."""
    folder = Path(sys.argv[1])
    results = read_results(folder)
    if (folder / "blocks").exists():
        print_profile(folder, results)
    else:
        print_comparison(results)


if __name__ == "__main__":
    main()
