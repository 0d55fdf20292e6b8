# SPDX-License-Identifier: GPL-2.0
"""What is measured between two real hosts, and its tables."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from layout import paragraphs, table, with_range
from results import DRIVERS, Record
from session import HostError, Session

FACTS = {
    "adapter": "Adapter",
    "firmware": "Firmware",
    "rate": "Link",
    "kernel": "Kernel",
    "processor": "CPUs",
    "queues": "Queues",
}


@dataclass
class Path:
    """From the first host to the second."""

    client: Session
    server: Session
    address: str
    port: int
    seconds: int

    def busy_us(self) -> int:
        """The CPU time of both hosts."""
        return int(self.client.run("busy")) + int(self.server.run("busy"))


def round_trips(path: Path, size: int) -> tuple[float, float]:
    """Returns the microseconds of a round trip: by the clock, and of CPU time."""
    busy = path.busy_us()
    output = path.client.run("ping", path.address, path.seconds, size)
    busy = path.busy_us() - busy
    # ping's own mean is rounded to a microsecond.
    found = re.search(r" ([1-9]\d*) received.* time (\d+) ?ms", output)
    if not found:
        raise HostError(f"{path.client.name}: cannot understand ping: {output}")
    trips, milliseconds = map(int, found.groups())
    return 1000 * milliseconds / trips, busy / trips


def stream(path: Path, flows: int) -> tuple[float, float]:
    """Returns the Mbit/s that arrived, and the microseconds of CPU time for a MiB."""
    path.server.run("listen", path.address, path.port)
    busy = path.busy_us()
    output = path.client.run("stream", path.address, path.port, path.seconds, flows)
    busy = path.busy_us() - busy
    try:
        report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        received = report["end"]["sum_received"]
        return received["bits_per_second"] / 1e6, busy * (1 << 20) / received["bytes"]
    except (ValueError, KeyError, ZeroDivisionError):
        raise HostError(f"{path.client.name}: iperf3 moved nothing: {output[-300:]}") from None


@dataclass
class Case:
    """Gives a figure, and the CPU time for a unit."""

    title: str
    figure: str
    unit: str
    measure: Callable[[Path, int], tuple[float, float]]
    argument: int


REAL_CASES = {
    "ping64": Case("Ping, 64 bytes", "µs", "a round trip", round_trips, 64),
    "ping60000": Case("Ping, 60,000 bytes", "µs", "a round trip", round_trips, 60000),
    "tcp1": Case("TCP, 1 flow", "Mbit/s", "a MiB", stream, 1),
    "tcp8": Case("TCP, 8 flows", "Mbit/s", "a MiB", stream, 8),
}


def real_tables(records: list[Record]) -> str:
    """The hosts, and each figure's median and range."""
    hosts = [record for record in records if record["kind"] == "host"]
    facts = [[title, *(host.get(key) or "-" for host in hosts)] for key, title in FACTS.items()]
    for link, driver in DRIVERS.items():
        modes = [host[f"{link}_mode"] for host in hosts]
        facts.append([f"Mode, {driver.lower()}", *modes])

    rows = []
    for name, case in REAL_CASES.items():
        runs = [record for record in records if record.get("case") == name]
        for key, unit in ("figure", case.figure), ("cpu_us", f"CPU µs {case.unit}"):
            intree, ours = ([run[key] for run in runs if run["link"] == link] for link in DRIVERS)
            ratios = [top / bottom for top, bottom in zip(ours, intree, strict=True) if bottom]
            cells = with_range(intree, 1), with_range(ours, 1), with_range(ratios, 2)
            rows.append([f"{case.title}: {unit}", *cells])
    return paragraphs(
        table(["Host", "Sender", "Receiver"], facts),
        table(["Median (range)", *DRIVERS.values(), "Ours / in-tree, by pair"], rows),
    )
