# SPDX-License-Identifier: GPL-2.0
"""report.py DIRECTORY tables|plot|page|profile: presents what the guests left in DIRECTORY."""

import sys
from pathlib import Path

from cards import has_every_headline, headline_table
from functions import print_profile
from plot import plot
from results import Results
from tables import all_tables
from targets import targets

PAGE = Path(__file__).parents[2] / "Documentation/benchmark.md"
README = Path(__file__).parents[2] / "README.md"
START, END = "<!-- scripts/bench --page writes from here -->", "<!-- to here -->"


def rewrite(page: Path, figures: str) -> None:
    """Replaces what stands between the two marks."""
    before, _, rest = page.read_text().partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page.name} lacks '{START}' or '{END}'")
    page.write_text(f"{before}{START}\n\n{figures}\n\n{END}{after}")


def rewrite_pages(results: Results) -> None:
    """Replaces the manual's figures, its plot and the README's figures."""
    complete = all(None not in (target.intree, target.ours) for target in targets(results))
    if not (complete and results.find("flows") and has_every_headline(results)):
        raise ValueError("the page takes the results of a full run")
    rewrite(PAGE, all_tables(results, with_targets=False))
    rewrite(README, headline_table(results))
    PAGE.with_suffix(".svg").write_text(plot(results) + "\n")


def main() -> None:
    """A missed target is no error."""
    directory, form = Path(sys.argv[1]), sys.argv[2]
    try:
        results = Results((directory / "results").read_text().splitlines())
        if form == "profile":
            print_profile(directory, results)
        elif form == "page":
            rewrite_pages(results)
        else:
            print(plot(results) if form == "plot" else all_tables(results, with_targets=True))
    except (ValueError, KeyError, TypeError) as error:
        if type(error) is ValueError:
            sys.exit(f"bench: {error}")
        sys.exit(f"bench: these are not results of the lab: {error!r}")


if __name__ == "__main__":
    main()
