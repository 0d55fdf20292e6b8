# SPDX-License-Identifier: GPL-2.0
"""Reads the guests' measurements, and derives the figures that the report compares."""

import json
import statistics
from collections.abc import Container, Iterable
from typing import Any

Record = dict[str, Any]

CASES = {
    "udp64": "UDP round trip, 64 bytes",
    "udp1400": "UDP round trip, 1,400 bytes",
    "udp60000": "UDP round trip, 60,000 bytes",
    "tcp": "TCP, per KiB",
    "burst": "UDP in bursts of 32, each",
}
DRIVERS = {"intree": "In-tree", "ours": "Ours"}
PEER_COUNTS = (25, 250)

# Each link that has our driver: its title, and the links of veth and in-tree that it is set beside.
VHCA_COMPARISONS = {
    "ours": ("Connected", "veth", "intree"),
    "negotiating": ("Checksum negotiation", "veth", "intree"),
    "mixed": ("Ours to in-tree", "veth", "intree"),
    "mixed-receiving": ("In-tree to ours", "veth", "intree"),
    "ours-datagram": ("Datagram", "veth-datagram", "intree-datagram"),
}
MLX4_COMPARISONS = {
    f"mlx4-{link}": (f"{title}, on mlx4", veth, f"mlx4-{intree}")
    for link, (title, veth, intree) in VHCA_COMPARISONS.items()
    if "datagram" not in link
}
COMPARISONS = VHCA_COMPARISONS | MLX4_COMPARISONS

# ARP and neighbour discovery go by UD; more than this is the load itself.
MAX_SHARE = 0.02
CONTROL = ("allocations", "intree", "udp60000")


def quotient(top: float | None, bottom: float | None) -> float | None:
    """Divides, where both were measured."""
    return top / bottom if top is not None and bottom else None


def packets(record: Record, way: str) -> int:
    """What both ports counted. Each datagram of a burst is one, though they cross as a message."""
    messages = record[f"rc_{way}_packets"] + record[f"ud_{way}_packets"]
    is_burst = record.get("case") == "burst" and "rounds" in record
    return int(max(messages, record["units"] * len(record["rounds"]) if is_burst else 0))


def check(record: Record) -> None:
    """Refuses a measurement of something else than it claims."""
    what = f"{record.get('case', record['kind'])} on {record.get('link')}"
    if "rc_tx_packets" in record:
        other = "rc" if "datagram" in record["link"] or "enhanced" in record["link"] else "ud"
        if record[f"{other}_tx_packets"] >= MAX_SHARE * packets(record, "tx"):
            raise ValueError(f"{what} went by {other.upper()}")
    if record["kind"] == "peers" and record["queue_pairs"] < 2 * record["peers"]:
        raise ValueError(f"{what} had only {record['queue_pairs']} RC queue pairs")
    # The in-tree driver replaces each large buffer, which proves that the events can be seen.
    control = (record["kind"], record.get("link"), record.get("case")) == CONTROL
    if control and min(record["allocations"], record["mappings"]) < record["rc_rx_packets"]:
        raise ValueError("the trace events miss the in-tree driver's allocations or mappings")


class Results:
    """One run. A figure that it did not measure is None."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.records: list[Record] = [json.loads(line) for line in lines if line.strip()]
        if not self.records:
            raise ValueError("there are no results")
        for record in self.records:
            check(record)

    def select(self, kind: str, **wanted: str) -> list[Record]:
        """The records of a kind that have these fields."""
        fields = (wanted | {"kind": kind}).items()
        return [record for record in self.records if fields <= record.items()]

    def find(self, kind: str, **wanted: str) -> Record:
        """The first such record, or an empty one."""
        return next(iter(self.select(kind, **wanted)), {})

    def cost(self, link: str, case: str) -> float | None:
        """The median round's instructions a unit."""
        record = self.find("instructions", link=link, case=case)
        return quotient(statistics.median(record["rounds"]), record["units"]) if record else None

    def ratio(self, link: str, case: str) -> float | None:
        """The cost over in-tree's."""
        return quotient(self.cost(link, case), self.cost(COMPARISONS[link][2], case))

    def added_costs(self, link: str, case: str) -> tuple[float | None, float | None]:
        """In-tree's cost and this link's, each less veth's."""
        ours, veth, intree = (self.cost(each, case) for each in (link, *COMPARISONS[link][1:]))
        return intree - veth if intree and veth else None, ours - veth if ours and veth else None

    def added(self, link: str, case: str) -> float | None:
        """The ratio of those."""
        intree, ours = self.added_costs(link, case)
        return quotient(ours, intree)

    def per_packet(self, kind: str, counter: str, cases: Container[str], link: str) -> float | None:
        """A count in these cases, over the packets that both ports received."""
        records = [record for record in self.select(kind, link=link) if record["case"] in cases]
        received = sum(packets(record, "rx") for record in records)
        return quotient(sum(record[counter] for record in records), received)

    def down_mib(self, state: str, link: str) -> float | None:
        """The memory of an interface that is down: `never_up`, or `after_use`."""
        record = self.find("down", link=link)
        return quotient(record[f"{state}_bytes"], record["interfaces"] << 20) if record else None

    def peer_cost(self, link: str, peers: int) -> float | None:
        """Instructions a round trip."""
        return self.cost(link, f"peers{peers}")

    def peer_kib(self, link: str, peers: int) -> float | None:
        """Memory a peer."""
        record = self.find("peers", link=link, case=f"peers{peers}")
        return quotient(record.get("bytes"), peers << 10)

    def flow_mbits(self, link: str) -> list[float]:
        """The rate of each turn."""
        return [run["kilobits_per_second"] / 1000 for run in self.select("flows", link=link)]

    def instructions(self, *, on_model: bool) -> list[Record]:
        """The counts on the model of ConnectX, or the others."""
        records = self.select("instructions")
        return [record for record in records if record["link"].startswith("mlx") == on_model]

    def round_spread(self, *, on_model: bool) -> float:
        """How far the rounds of a case differ, at most."""
        cases = [record["rounds"] for record in self.instructions(on_model=on_model)]
        return max(((max(each) - min(each)) / statistics.median(each) for each in cases), default=0)
