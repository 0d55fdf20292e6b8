# SPDX-License-Identifier: GPL-2.0
"""Prints what bench.d/measure left in a folder: the comparison, or one case's profile."""

import bisect
import statistics
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

LINKS = {"veth": "veth", "intree": "in-tree", "ours": "ours", "negotiating": "negotiating"}
COMPARED = ("veth", "intree", "ours")
CASES = {
    "udp64": "UDP round trip, 64 bytes",
    "udp1400": "UDP round trip, 1,400 bytes",
    "udp60000": "UDP round trip, 60,000 bytes",
    "tcp": "TCP, per KiB",
}
EVENTS = {
    "send_doorbells": "Send doorbells",
    "recv_doorbells": "Receive doorbells",
    "interrupts": "Interrupts",
}

# ARP and neighbour discovery go by UD; more than this is the load itself.
MAX_UD_SHARE = 0.02
PROFILE_LINES = 60


@dataclass
class Result:
    """One case on one link."""

    rounds: list[float]
    """Instructions a unit, in each round."""
    units: int
    """Round trips or KiB in a round."""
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
    """Reads the results, by link and case. Refuses any that did not measure RC."""
    results = {}
    for line in (folder / "results").read_text().splitlines():
        fields = dict(word.split("=") for word in line.split())
        link, case, units = fields.pop("link"), fields.pop("case"), int(fields.pop("units"))
        rounds = [int(total) / units for total in fields.pop("rounds").split(",")]
        result = Result(rounds, units, {name: int(value) for name, value in fields.items()})
        if result.counters and result.counters["ud_tx_packets"] >= MAX_UD_SHARE * result.packets:
            sys.exit(f"bench: {case} on {LINKS[link]} did not go by RC")
        results[link, case] = result
    return results


def print_row(title: str, cells: list[str]) -> None:
    """Prints one line of a table."""
    print(f"{title:<30}" + "".join(f"{cell:>10}" for cell in cells))


def ratio(ours: float | None, intree: float | None) -> str:
    """Formats ours over in-tree's, where both were measured."""
    return f"{ours / intree:.2f}" if ours is not None and intree else "-"


def print_instructions(results: Results, cases: list[str]) -> None:
    """Prints each case's cost, and our ratio to in-tree: in all, and above veth's."""
    print_row("Guest instructions", [*(LINKS[link] for link in COMPARED), "ratio", "added"])
    for case in cases:
        cost = {link: results[link, case].cost for link in LINKS if (link, case) in results}
        added = {link: cost[link] - cost["veth"] for link in cost if "veth" in cost}
        cells = [f"{cost[link]:,.0f}" if link in cost else "-" for link in COMPARED]
        cells += [ratio(of.get("ours"), of.get("intree")) for of in (cost, added)]
        print_row(CASES[case], cells)


def print_negotiation(results: Results, cases: list[str]) -> None:
    """Prints our cost with checksum negotiation, and its ratio to in-tree's."""
    print_row("With checksum negotiation", ["", "", "ours", "ratio"])
    for case in cases:
        ours, intree = results["negotiating", case], results.get(("intree", case))
        share = ratio(ours.cost, intree.cost if intree else None)
        print_row(CASES[case], ["", "", f"{ours.cost:,.0f}", share])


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
    print_instructions(results, cases)
    if any(link == "negotiating" for link, _ in results):
        print()
        print_negotiation(results, cases)
    for counter in EVENTS:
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

    print(f"{CASES[case]}, on {LINKS[link]}: {result.cost:,.0f} instructions by the clock\n")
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
