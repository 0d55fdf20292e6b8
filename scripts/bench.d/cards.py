# SPDX-License-Identifier: GPL-2.0
"""The figures on the model of ConnectX, each beside the in-tree driver's on the same work.

That driver is in enhanced mode on mlx5, and in connected mode on mlx4.
"""

from layout import number, paragraphs, table
from results import CASES, Results, quotient

REPEATABLE = 0.02

BETWEEN_RUNS = (
    "Between runs, `tcp` can differ by 6% with either driver: a connection settles into one of two "
    "ways to cut its writes into packets, and keeps to it."
)

# A link whose name ends so is set beside the enhanced one whose name does.
SETTINGS = ("-4k", "-forwarded", "-vxlan")

# The README's rows: a title, a link, a case, and the link beside it if that is not its rival.
HEADLINES = [
    ("UDP round trip, 64 bytes", "mlx5-ours", "udp64", ""),
    ("The same, enhanced mode's interrupts merged", "mlx5-ours", "udp64", "mlx5-enhanced-merged"),
    ("TCP, MTU 65520, a KiB", "mlx5-ours", "tcp", ""),
    ("The same, with checksum negotiation", "mlx5-negotiating", "tcp", ""),
    ("TCP, MTU 65520, on a fabric with an MTU of 4096", "mlx5-ours-4k", "tcp", ""),
    ("TCP, MTU 2044", "mlx5-ours-2044", "tcp", ""),
    ("TCP, forwarded from and to veth", "mlx5-ours-forwarded", "tcp", ""),
    ("The same, through VXLAN", "mlx5-ours-vxlan", "tcp", ""),
    ("TCP, datagram mode", "mlx5-ours-datagram", "tcp", ""),
    ("TCP to a host in enhanced mode", "mlx5-to-enhanced", "tcp", ""),
    ("TCP from a host in enhanced mode", "mlx5-from-enhanced", "tcp", ""),
]


def rival(link: str) -> str:
    """The link that a link is set beside."""
    if link.startswith("mlx4"):
        return "mlx4-intree"
    return "mlx5-enhanced" + next(filter(link.endswith, SETTINGS), "")


def over_rival(results: Results, link: str, case: str, other: str = "") -> float | None:
    """A link's cost over its rival's, or over the other link's."""
    return quotient(results.cost(link, case), results.cost(other or rival(link), case))


def has_every_headline(results: Results) -> bool:
    """Whether the README's table would be whole."""
    return all(over_rival(results, *row[1:]) for row in HEADLINES)


def headline_table(results: Results) -> str:
    """The README's."""
    rows = [
        [
            title,
            *(number(results.cost(each, case)) for each in (other or rival(link), link)),
            number(over_rival(results, link, case, other), 2),
        ]
        for title, link, case, other in HEADLINES
    ]
    return table(["Instructions at both ends", "Enhanced mode", "Ours", "Ratio"], rows)


def repeatability(results: Results) -> str:
    """How far the figures can be trusted, and why if that is not far."""
    spread = results.round_spread(on_model=True)
    text = f"On the model, a case's rounds differ by at most {spread:.1%}."
    if not all(record["lockstep"] for record in results.select("model")):
        return (
            f"{text} Figures may differ by more than {REPEATABLE:.0%}, because QEMU could not run "
            "in lockstep, which needs CAP_SYS_NICE. The guest then spins until an interrupt comes."
        )
    if spread > REPEATABLE:
        return (
            f"{text} That is more than {REPEATABLE:.0%}, although in lockstep: a timer of the "
            "guest's or the model's ran in one round. Each figure is the median round."
        )
    return text


def card_table(results: Results, card: str, rival_name: str) -> str:
    """The total cost of each case on each link of one kind of card, with veth's for scale."""

    def cell(link: str, case: str) -> str:
        is_compared = link != rival(link) and (link, card) != ("veth", "mlx4")
        ratio = over_rival(results, link, case) if is_compared else None
        return number(results.cost(link, case)) + (f" ({ratio:.2f})" if ratio else "")

    records = [each for each in results.select("instructions") if each["link"].startswith(card)]
    links = dict.fromkeys(["veth", *(record["link"] for record in records)])
    cases = [case for case in CASES if any(record["case"] == case for record in records)]
    rows = [[f"`{link}`", *(cell(link, case) for case in cases)] for link in links]
    head = [f"Total cost (over {rival_name}'s)", *(f"`{case}`" for case in cases)]
    return table(head, rows) if records else ""


def card_tables(results: Results) -> str:
    """Both kinds of card, and how well their figures repeat."""
    cases = {record["case"] for record in results.instructions(on_model=True)}
    if not cases:
        return ""
    return paragraphs(
        card_table(results, "mlx5", "enhanced mode"),
        card_table(results, "mlx4", "connected in-tree"),
        repeatability(results),
        BETWEEN_RUNS * ("tcp" in cases),
    )


def polling_table(results: Results) -> str:
    """What the CPU that polls UD spends with RPS, and how well GRO merges."""
    rows = [
        [
            f"{record['flows']}, `rxhash {record['rxhash']}`",
            number(quotient(record["instructions"], record["bytes"] / 1024)),
            number(quotient(record["segments"], record["packets"]), 1),
        ]
        for record in results.select("polling")
    ]
    head = ["TCP flows by UD", "Polling CPU's instructions a KiB", "Segments a packet after GRO"]
    return table(head, rows) if rows else ""
