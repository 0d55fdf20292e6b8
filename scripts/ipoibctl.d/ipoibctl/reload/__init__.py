# SPDX-License-Identifier: GPL-2.0
"""The command reload."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import signal
import sys
import syslog
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import CRITICAL, OK, UNABLE, WARNING, Failure, Row, modules, output
from ..modules import INTREE, OURS
from . import drivers, interfaces, namespaces, obstacles
from .restore import Restorer
from .tunables import RX_PENDING, TX_PENDING

LOCK = Path("/run/ipoib-rs/reload.lock")
CAP_NET_ADMIN, CAP_SYS_MODULE, CAP_SYS_ADMIN = 12, 16, 21
RING_PARAMETERS = {RX_PENDING: "recv_queue_size", TX_PENDING: "send_queue_size"}


def _check_privilege() -> None:
    (mask,) = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    if not all(int(mask, 16) >> bit & 1 for bit in (CAP_NET_ADMIN, CAP_SYS_MODULE, CAP_SYS_ADMIN)):
        raise Failure("reload must be run as root")


def _lock() -> None:
    """The lock lasts as long as the process."""
    LOCK.parent.mkdir(exist_ok=True)
    try:
        fcntl.flock(os.open(LOCK, os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Failure("another reload is under way") from None


class Plan:
    """All that is read, checked and prepared before anything is changed."""

    def __init__(self, options: Namespace) -> None:
        self.old = drivers.loaded()
        if options.in_tree and self.old == OURS and modules.is_loaded(INTREE):
            raise Failure("the in-tree driver is loaded already, beside ours")
        self._replaces_intree = self.old == INTREE or not modules.is_loaded(INTREE)
        self.new = drivers.installed(
            INTREE if options.in_tree else OURS, self.old, options.parameters
        )
        self.old_parameters = drivers.loaded_parameters(self.old)
        self.ways_back = list(drivers.ways_back(self.old))
        drivers.check_unloadable(self.old)
        if self.new.name == self.old and not options.dry_run:
            drivers.check_loadable(self.new)
        everywhere = namespaces.find_all()
        saved = interfaces.find_all(everywhere, ours=self.old == OURS)
        self.restorer = Restorer(everywhere, saved)
        self.summary: Row = {
            "old": {"module": self.old, "version": modules.loaded_version(self.old)},
            "new": drivers.summary(self.new),
            "ways_back": [drivers.summary(module) for module in self.ways_back],
            "interfaces": [one.describe() | self._addressing(one) for one in saved],
            "obstacles": obstacles.find_all(everywhere, saved, options.in_tree, self.new.file),
        }

    def _addressing(self, one: interfaces.Interface) -> Row:
        settings, index = self.restorer.ip[one.namespace], one.link.index
        return {
            "addresses": [str(address) for address in settings.addresses if address.index == index],
            "routes": sum(index in route.indexes for route in settings.routes),
        }

    def carry_out(self) -> Row:
        """Raises a Failure only if nothing has changed."""
        start = time.monotonic()
        drivers.unload(self.old)
        refusals: list[str] = []
        # If no module can serve every port, as when an adapter has failed, the others are kept.
        for needs_all, module in itertools.product((True, False), (self.new, *self.ways_back)):
            try:
                # One that has failed may still be there, or a network manager has loaded one.
                for name in OURS, *[INTREE] * self._replaces_intree:
                    if modules.is_loaded(name):
                        drivers.unload(name)
                module.load()
                ports = self.restorer.find_ports(module.name == OURS, needs_all)
            except Failure as failure:
                refusals += [f"{module.name} did not start: {failure}"] * needs_all
                continue
            now = drivers.loaded_parameters(module.name)
            new_rings = [
                ring
                for ring, name in RING_PARAMETERS.items()
                if now.get(name) != self.old_parameters.get(name)
            ]
            back_at = self.restorer.restore(ports, module.name == OURS, self.old == OURS, new_rings)
            if module is self.new and module.name == OURS:
                module.keep()
            return {
                "loaded": {"module": module.name, "version": modules.loaded_version(module.name)},
                "gap_seconds": round(back_at - start, 2),
                "went_back": module is not self.new,
                "errors": refusals,
                "not_restored": self.restorer.attempts.failures,
            }
        nothing = dict.fromkeys(["loaded", "gap_seconds"])
        return nothing | {"went_back": False, "errors": refusals, "not_restored": []}


def _name(module: Row) -> str:
    words = [f"{name}={value}" for name, value in module.get("parameters", {}).items()]
    return " ".join(filter(None, [module["module"], module["version"], *words]))


def _interface_line(row: Row) -> str:
    parts = [
        row["namespace"] and f"in the namespace {row['namespace']}",
        row.get("parent") and f"child {row['pkey']:#06x} of {row['parent']}",
        row.get("members") and f"bond of {' and '.join(row['members'])}",
        row.get("mode") and f"{row['mode']} mode",
        f"MTU {row['mtu']}",
        "up" if row["up"] else "down",
        *row["addresses"],
        row["routes"] and f"{row['routes']} route{'s' * (row['routes'] != 1)}",
    ]
    return f"  {row['interface']}: {', '.join(filter(None, parts))}"


def _plan_lines(summary: Row, is_dry: bool) -> Iterator[str]:
    change = f"{_name(summary['old'])} with {_name(summary['new'])}"
    yield f"Would replace {change}, and put back:" if is_dry else f"Replacing {change}, for:"
    yield from map(_interface_line, summary["interfaces"])
    back = summary["ways_back"]
    yield f"If it does not load, the way back is {_name(back[0]) if back else 'none'}."
    for obstacle in summary["obstacles"]:
        yield f"Cannot be put back: {obstacle}"


def _result_lines(result: Row) -> Iterator[str]:
    yield from result["errors"]
    for what in result["not_restored"]:
        yield f"could not put back {what}"
    if not result["loaded"]:
        yield "no interface is back; see dmesg"
    else:
        verb = "Went back to" if result["went_back"] else "Loaded"
        yield f"{verb} {_name(result['loaded'])}. The gap was {result['gap_seconds']} s."


def _finish(plan: Plan, as_json: bool) -> int:
    try:
        result = plan.carry_out()
    except Failure as failure:
        print(f"ipoibctl: {output.printable(failure)}", file=sys.stderr)
        if as_json:
            output.print_json(plan.summary | {"errors": [str(failure)]})
        return CRITICAL
    status = CRITICAL if result["errors"] else WARNING if result["not_restored"] else OK
    lines = list(map(output.printable, _result_lines(result)))
    syslog.openlog("ipoibctl")
    for line in lines:
        syslog.syslog(syslog.LOG_ERR if status else syslog.LOG_NOTICE, line)
    with contextlib.suppress(OSError):
        if as_json:
            output.print_json(plan.summary | result)
        else:
            print(*lines, sep="\n", file=sys.stderr if status else sys.stdout, flush=True)
    return status


def _detached(work: Callable[[], int]) -> int:
    """Runs `work` to its end, even if the login that asked for it ends in the gap."""
    sys.stdout.flush()
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE:
        signal.signal(number, signal.SIG_IGN)
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status if status >= 0 else CRITICAL
    os.setsid()
    # The usual way out would complain if the terminal has gone.
    os._exit(work())


def reload(options: Namespace) -> int:
    _check_privilege()
    _lock()
    plan = Plan(options)
    found = plan.summary["obstacles"]
    is_refused = found and not options.force
    if options.json and (options.dry_run or is_refused):
        output.print_json(plan.summary)
    elif not options.json and (options.dry_run or not is_refused):
        print(*map(output.printable, _plan_lines(plan.summary, options.dry_run)), sep="\n")
    if options.dry_run:
        return UNABLE if is_refused else OK
    if is_refused:
        more = f" (--dry-run lists {len(found) - 1} more)" if found[1:] else ""
        raise Failure(f"not reloading, because {found[0]}{more}; --force goes on regardless")
    for module in plan.new, *plan.ways_back:
        module.prepare()
    return _detached(lambda: _finish(plan, options.json))
