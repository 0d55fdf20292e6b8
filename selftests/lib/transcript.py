# SPDX-License-Identifier: GPL-2.0
"""Runs an operator's commands on a driver, and records what they print."""

import errno
import os
import re
import subprocess
from pathlib import Path

from . import netlink
from .host import Host
from .wait import DEADLINE

COMMANDS = Path(__file__).with_name("operator.sh")
END = "end of command"

# What must differ between two runs.
MASKS = [
    (r"\b(..):..:..:..(:fe:80:)", r"\1:QPN\2"),
    (r'"ifindex": \d+', '"ifindex": N'),
    (r"^\S+: line \d+: ", ""),
    (r"/sys/module/\w+/parameters/", ""),
    (r"'ib_ipoib(_rs)?'", "MODULE"),
    (re.escape(os.uname().release), "RELEASE"),
    (r"ipoib-rs \d\S+", "ipoib-rs VERSION"),
    (r"\s+", " "),
]


def read_sections(path: Path) -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    for line in path.read_text().splitlines():
        if line.startswith("["):
            commands = sections.setdefault(line.strip("[]"), [])
        elif line and not line.startswith("#"):
            commands.append(line)
    return sections


def _mask(line: str) -> str:
    for pattern, replacement in MASKS:
        line = re.sub(pattern, replacement, line)
    return line.strip()


def _request(verb: str, name: str, *words: str) -> int:
    """`add` or `change`, an interface, and KEY=VALUE for each attribute."""
    link = Host("first", name, {})
    settings = dict(word.split("=") for word in words)
    attributes = b""
    if "link" in settings:
        attributes += netlink.number(netlink.IFLA_LINK, Host("", settings.pop("link"), {}).index())
    if "mtu" in settings:
        attributes += netlink.number(netlink.IFLA_MTU, int(settings.pop("mtu")))
    if "address" in settings:
        address = bytes.fromhex(settings.pop("address").replace(":", ""))
        attributes += netlink.attribute(netlink.IFLA_ADDRESS, address)
    if settings:
        attributes += netlink.ipoib(**{key: int(value, 0) for key, value in settings.items()})
    if verb == "add":
        return netlink.add_link(link, name, attributes).errno
    return netlink.change_link(link, attributes).errno


def record(module: str, commands: list[str]) -> list[list[str]]:
    """The lines that each command prints. The last is "failed" if it did."""
    environment = os.environ | {"MODULE": module, "DEADLINE": str(int(DEADLINE))}
    with subprocess.Popen(
        ["bash"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/sys/class/net",
        env=environment,
        text=True,
    ) as shell:

        def run(command: str) -> list[str]:
            assert shell.stdin and shell.stdout
            script = f"{{ {command}; }} </dev/null || echo failed; echo {END}"
            print(script, file=shell.stdin, flush=True)
            lines = []
            for line in shell.stdout:
                if line == f"{END}\n":
                    break
                if line.startswith("request "):
                    number = _request(*line.split()[1:])
                    lines += [errno.errorcode[number], "failed"] if number else []
                elif line.strip():
                    lines.append(_mask(line))
            return lines

        run(f"source {COMMANDS}")
        return [run(command.removeprefix("! ")) for command in commands]
