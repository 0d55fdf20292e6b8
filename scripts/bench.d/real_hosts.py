# SPDX-License-Identifier: GPL-2.0
"""scripts/bench --ssh: alternates the drivers on two real hosts, and then restores them."""

import argparse
import contextlib
import json
import re
import signal
import sys
from collections.abc import Callable, Iterator

from real_cases import REAL_CASES, Path, real_tables
from results import DRIVERS, Record
from session import INTERRUPTIONS, HostError, Session, ignore_interruptions

INTERRUPTED = 130


def number_up_to(most: int) -> Callable[[str], int]:
    """An option's type."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"takes a number from 1 to {most}, not '{text}'")
        return int(text)

    return parse


def interface_names(text: str) -> list[str]:
    """One for both hosts, or one for each."""
    names = re.split(r"\s*[,\s]\s*", text.strip())
    if len(names) > 2 or not all(names):
        raise argparse.ArgumentTypeError(f"takes NAME or NAME1,NAME2, not '{text}'")
    return [names[0], names[-1]]


def parse_arguments() -> argparse.Namespace:
    """Refuses what is wrong before any host is reached."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Compares this driver with the in-tree one on two real hosts. "
        "It interrupts all of their IPoIB traffic.",
    )
    add = parser.add_argument
    add("--ssh", nargs=2, required=True, metavar=("HOST1", "HOST2"), help="as ssh takes them")
    add(
        "--interface",
        type=interface_names,
        default=["", ""],
        metavar="NAME[,NAME]",
        help="default: the only IPoIB interface with an address",
    )
    add("--mode", type=str.lower, choices=("connected", "datagram"), default="connected")
    add("--pairs", type=number_up_to(100), default=5, help="turns of each driver (default 5)")
    add("--seconds", type=number_up_to(120), default=5, help="for each measurement (default 5)")
    add("--port", type=number_up_to(65535), default=5201, help="iperf3's (default 5201)")
    add("--save", type=argparse.FileType("a"), metavar="FILE", help="add the results, as JSON")
    job = parser.parse_args()
    if len({host.rpartition("@")[2].lower() for host in job.ssh}) == 1:
        parser.error("--ssh takes two different hosts")
    return job


def say(message: str) -> None:
    """Progress must not stop a restoration, even with the terminal gone."""
    with contextlib.suppress(OSError):
        print(f"bench: {message}", file=sys.stderr, flush=True)


def swap(hosts: list[Session], facts: list[Record], driver: str, mode: str) -> None:
    """Puts a driver on both hosts, and notes the mode that it runs in."""
    for host in hosts:
        host.run("quiet")
    connects = [host.ask("load", driver)["connects"] == "1" for host in hosts]
    if not all(connects):
        mode = "datagram"
    for host, its_facts, able in zip(hosts, facts, connects, strict=True):
        text = f"{mode}, MTU {host.ask('start', mode)['mtu']}"
        if not able:
            text += "; enhanced mode or no RC" if driver == "intree" else "; no RC"
            say(f"{host.name}: {driver} has no connected mode: {text}")
        its_facts[f"{driver}_mode"] = text


def measure(job: argparse.Namespace, hosts: list[Session], facts: list[Record]) -> Iterator[Record]:
    """Each pair starts with the driver that ended the last, which cancels a drift."""
    path = Path(hosts[0], hosts[1], facts[1]["address"], job.port, job.seconds)
    order = list(DRIVERS)
    for pair in range(1, job.pairs + 1):
        for driver in order:
            swap(hosts, facts, driver, job.mode)
            say(f"pair {pair} of {job.pairs}: measuring {driver}")
            path.client.run("reach", path.address)
            for name, case in REAL_CASES.items():
                figure, cpu_us = case.measure(path, case.argument)
                record = {"kind": "real", "link": driver, "pair": pair, "case": name}
                yield record | {"figure": figure, "cpu_us": cpu_us}
        order.reverse()


def compare(job: argparse.Namespace, hosts: list[Session], changed: list[Session]) -> list[Record]:
    """Adds to `hosts` those that it reaches, and to `changed` those that it may change."""
    for name, interface in zip(job.ssh, job.interface, strict=True):
        hosts.append(Session(name))
        hosts[-1].start()
        hosts[-1].run("prepare", interface)
    facts: list[Record] = [{"kind": "host", **host.ask("describe")} for host in hosts]
    if facts[0]["address"] == facts[1]["address"]:
        raise HostError(f"both hosts have the address {facts[0]['address']}")
    changed.extend(hosts)
    records = list(measure(job, hosts, facts))
    # People send these to others.
    return [{key: host[key] for key in host if key != "address"} for host in facts] + records


def restore(hosts: list[Session]) -> bool:
    """Returns whether each is known to be as it was."""
    restored = True
    for host in hosts:
        with contextlib.suppress(HostError):
            host.run("quiet")
    for host in hosts:
        try:
            host.run("restore")
            say(f"{host.name} is restored")
        except HostError as error:
            say(str(error))
            restored = False
    return restored


def main() -> int:
    """Returns the exit status."""
    job = parse_arguments()
    for number in INTERRUPTIONS:
        signal.signal(number, signal.default_int_handler)
    hosts: list[Session] = []
    changed: list[Session] = []
    try:
        records = compare(job, hosts, changed)
        print(real_tables(records), flush=True)
        if job.save:
            job.save.writelines(json.dumps(record) + "\n" for record in records)
        status = 0
    except HostError as error:
        say(f"{error}{'' if changed else '. Nothing was changed'}")
        status = 1
    except KeyboardInterrupt:
        say("interrupted")
        status = INTERRUPTED
    finally:
        ignore_interruptions()
        restored = restore(changed)
        for host in hosts:
            host.close()
    return status or int(not restored)


if __name__ == "__main__":
    sys.exit(main())
