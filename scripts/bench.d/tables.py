# SPDX-License-Identifier: GPL-2.0
"""The figures of a run in the lab, as Markdown."""

from cards import card_tables, polling_table
from layout import ABSENT, number, paragraphs, table
from results import CASES, COMPARISONS, DRIVERS, PEER_COUNTS, Record, Results, quotient
from targets import ALLOCATIONS, BURST_EVENTS, figure_table, target_table

EVENTS = BURST_EVENTS | {"interrupts": "Interrupts"}
SPREADS = {
    "queue_packets": "Packets of each transmit queue, %",
    "sender_interrupts": "Sender's interrupts on each vector, %",
    "receiver_interrupts": "Receiver's interrupts on each vector, %",
}
LOADED = {
    "saturated_port": ("Slowest ping, port saturated by UDP, ms", 1),
    "saturated_by_tcp": ("Slowest ping, port saturated by TCP, ms", 1),
    "overloaded_peer": ("Slowest ping, peer overloaded, ms", 1),
    "long_link": ("Slowest ping, 40 ms link flooded, ms", 1),
    "forwarded_tcp": ("Slowest ping, 40 ms link with forwarded TCP, ms", 1),
    "slow_peer": ("TCP's rate beside a flooded slow peer, %", 0),
    "blocking_socket": ("Datagrams lost by a blocking socket, 300 ms link", 0),
    "long_tcp": ("One TCP stream, 20 ms link, Mbit/s", 1),
    "small_segments": ("100 kB of small segments to in-tree, ms", 0),
    "dead_peers": ("A new connection beside 1,000 dead peers, ms", 0),
    "path_queries": ("Path queries a pair, at start and after opensm restarts", 2),
}


def instruction_table(results: Results) -> str:
    """The total cost of each case on each link."""

    def cell(link: str, case: str) -> str:
        ratio = results.ratio(link, case) if link in COMPARISONS else None
        return number(results.cost(link, case)) + (f" ({ratio:.2f})" if ratio else "")

    records = [each for each in results.instructions(on_model=False) if each["case"] in CASES]
    links, cases = (dict.fromkeys(record[key] for record in records) for key in ("link", "case"))
    rows = [[f"`{link}`", *(cell(link, case) for case in cases)] for link in links]
    return table(["Total cost (over in-tree's)", *(f"`{case}`" for case in cases)], rows)


def count_table(results: Results, kind: str, counters: dict[str, str]) -> str:
    """Has both drivers' counts in each cell."""

    def cell(case: str, counter: str) -> str:
        counts = [number(results.per_packet(kind, counter, [case], link), 3) for link in DRIVERS]
        return ABSENT if set(counts) == {ABSENT} else " / ".join(counts)

    rows = [[f"`{case}`", *(cell(case, counter) for counter in counters)] for case in CASES]
    return table(["Per packet, in-tree / ours", *counters.values()], rows)


def peer_table(results: Results) -> str:
    """Few peers beside many."""
    rows = [
        [f"{title}, {count} peers", *(number(read(link, count), decimals) for link in DRIVERS)]
        for title, read, decimals in (
            ("Instructions a round trip", results.peer_cost, 0),
            ("KiB a peer", results.peer_kib, 1),
        )
        for count in PEER_COUNTS
    ]
    return table(["Many peers", *DRIVERS.values()], rows)


def loaded_table(results: Results) -> str:
    """Both drivers under load."""

    def cell(case: str, link: str, decimals: int) -> str:
        record = results.find("loaded", link=link, case=case)
        is_endless = record and record["value"] is None
        return "never" if is_endless else number(record.get("value"), decimals)

    rows = [
        [title, *(cell(case, link, decimals) for link in DRIVERS)]
        for case, (title, decimals) in LOADED.items()
    ]
    return table(["Under load", *DRIVERS.values()], rows)


def shares(runs: list[Record], field: str) -> str:
    """Sums a list of counts over the runs, and gives each one's percentage."""
    totals = [sum(counts) for counts in zip(*(run[field] for run in runs), strict=True)]
    return " / ".join(number(quotient(100 * total, sum(totals))) for total in totals) or ABSENT


def spread_table(results: Results) -> str:
    """How the TCP flows to one peer were spread."""
    drivers = [results.select("flows", link=link) for link in DRIVERS]
    queue_pairs = [max((run["queue_pairs"] for run in runs), default=None) for runs in drivers]
    return table(
        ["TCP flows to one peer", *DRIVERS.values()],
        [
            ["Sender's RC queue pairs, both directions", *map(number, queue_pairs)],
            *([title, *(shares(runs, key) for runs in drivers)] for key, title in SPREADS.items()),
        ],
    )


def all_tables(results: Results, *, with_targets: bool) -> str:
    """Every table that has a figure."""
    note = f"Linux {results.find('machine')['kernel']}."
    if results.instructions(on_model=False):
        spread = results.round_spread(on_model=False)
        note += f" On vhca and veth, a case's rounds differ by at most {spread:.1%}."
    return paragraphs(
        card_tables(results),
        polling_table(results),
        target_table(results) if with_targets else figure_table(results),
        instruction_table(results),
        count_table(results, "instructions", EVENTS),
        count_table(results, "allocations", ALLOCATIONS),
        peer_table(results),
        loaded_table(results),
        spread_table(results),
        note,
    )
