# SPDX-License-Identifier: GPL-2.0
"""Says what each function cost, from the profiler's counts."""

import bisect
import subprocess
from collections import Counter
from pathlib import Path

from results import CASES, Results

KERNEL_LINES = 60


def count_by_function(directory: Path) -> Counter[tuple[str, str]]:
    """Sums the profiler's blocks by module and function."""
    symbols = [(0, "user", "(the load program)")]
    for line in (directory / "symbols").read_text().splitlines():
        address, kind, name, *module = line.split()
        if kind in "tTwW":
            symbols.append((int(address, 16), module[0].strip("[]") if module else "kernel", name))
    symbols.sort()

    counts: Counter[tuple[str, str]] = Counter()
    for line in (directory / "blocks").read_text().splitlines():
        address, count = line.split()
        index = bisect.bisect_right(symbols, int(address, 16), key=lambda symbol: symbol[0])
        counts[symbols[index - 1][1:]] += int(count)
    return counts


def print_profile(directory: Path, results: Results) -> None:
    """Prints where the one measured case spent its instructions."""
    [record] = results.select("instructions")
    link, case = record["link"], record["case"]
    units = record["units"] * len(record["rounds"])
    functions = count_by_function(directory)
    modules: Counter[str] = Counter()
    for (module, _), count in functions.items():
        modules[module] += count

    cost = results.cost(link, case)
    print(f"{CASES.get(case, case)}, on {link}: {cost:,.0f} instructions by the clock\n")
    for module, count in [*modules.most_common(), ("in all", modules.total())]:
        print(f"{count / units:10,.1f}  {module}")
    print()
    # Every function of a module is listed; of the kernel's, only the dearest.
    listed = [
        (module, name, count)
        for rank, ((module, name), count) in enumerate(functions.most_common())
        if (rank < KERNEL_LINES or module != "kernel") and count * 10 >= units
    ]
    names = subprocess.check_output(["llvm-cxxfilt", *(name for _, name, _ in listed)], text=True)
    for (module, _, count), name in zip(listed, names.splitlines(), strict=True):
        print(f"{count / units:10,.1f}  {module:<12} {name}")
