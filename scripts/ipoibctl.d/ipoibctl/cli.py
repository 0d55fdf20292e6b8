# SPDX-License-Identifier: GPL-2.0
"""The command line."""

from __future__ import annotations

import argparse
import importlib
import io
import re
import signal
import sys
from typing import NoReturn

from . import OK, UNABLE, Failure, modules, output

PROBLEMS = (
    "no-driver no-interface no-carrier sm-silent limited-member cap gc-thresh in-tree stale-module "
    "stuck-on-ud drops rnr kernel"
).split()

# Each command is the function of its name, in this module of the package.
COMMANDS = {
    "status": ("status", "say whether IPoIB is healthy, and what to do if not"),
    "peers": ("tables", "list the peers, and how each is reached"),
    "groups": ("tables", "list the multicast groups"),
    "monitor": ("monitor", "print changes as they happen"),
    "metrics": ("metrics", "print gauges and counters for Prometheus"),
    "report": ("report", "write one file with all that a bug report needs"),
    "forget": ("tables", "close a peer's connections, and ask for its path again"),
    "reload": ("reload", "replace the loaded driver with the installed one, keeping its settings"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}; see: {self.prog} --help")


def _seconds(text: str) -> float:
    if not re.fullmatch(r"(\d{1,4}\.?\d*|\.\d+)s?", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds below 10000")
    return float(text.rstrip("s"))


def _problems(text: str) -> list[str]:
    names = text.lower().replace("_", "-").split(",")
    if not set(names) <= set(PROBLEMS):
        raise argparse.ArgumentTypeError(f"'{text}' is not among {', '.join(PROBLEMS)}")
    return names


def _parameter(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"\w[\w-]*", name) and re.fullmatch(r'[^\s"]*', value)):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=VALUE")
    return name.lower().replace("-", "_"), value


def _parser() -> Parser:
    common = Parser(add_help=False)
    common.add_argument(
        "-j", "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
    )
    parser = Parser(
        prog="ipoibctl", description="Watch, check and reload the IPoIB driver.", parents=[common]
    )
    parser.add_argument("-V", "--version", action="store_true", help="print the driver's versions")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    own = {
        name: choices.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", parents=[common]
        )
        for name, (_, purpose) in COMMANDS.items()
    }
    own["forget"].add_argument("peer", metavar="PEER", help="an IP address or a GID")
    for name in "status", "peers", "groups", "monitor", "metrics", "forget":
        own[name].add_argument(
            "interfaces", nargs="*", default=[], metavar="INTERFACE", help="default: all"
        )
    own["status"].add_argument(
        "--interval",
        type=_seconds,
        default=1,
        metavar="SECONDS",
        help="how long to watch for drops (default: 1)",
    )
    own["status"].add_argument(
        "--ignore",
        type=_problems,
        action="extend",
        default=[],
        metavar="NAME,...",
        help="problems to leave out, by the names in brackets",
    )
    own["report"].add_argument(
        "file", nargs="?", metavar="FILE", help="a new file, or - to print it"
    )
    add = own["reload"].add_argument
    add("-n", "--dry-run", action="store_true", help="only say what would be done")
    add("--force", action="store_true", help="go on although something would be lost")
    add("--in-tree", action="store_true", help="load the in-tree driver in place of ours")
    add("parameters", nargs="*", type=_parameter, metavar="NAME=VALUE", help="a module parameter")
    return parser


def _print_version(as_json: bool) -> int:
    versions = {"loaded": modules.loaded_version(), "installed": modules.installed_version()}
    if as_json:
        output.print_json(versions)
    else:
        print("ipoib-rs:", ", ".join(f"{name} {one or 'none'}" for name, one in versions.items()))
    return OK


def _run(arguments: list[str]) -> int:
    first = next((n for n, word in enumerate(arguments) if not word.startswith("-")), None)
    if first is not None:
        word = arguments[first].lower()
        arguments[first] = "--help" if word == "help" else word
    parser = _parser()
    options = parser.parse_args(arguments, argparse.Namespace(json=False))
    if options.version:
        return _print_version(options.json)
    if not options.command:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    module = importlib.import_module(f".{COMMANDS[options.command][0]}", __package__)
    return int(getattr(module, options.command)(options))


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        return _run(sys.argv[1:])
    except (Failure, OSError) as error:
        print(f"ipoibctl: {output.printable(error)}", file=sys.stderr)
        return UNABLE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
