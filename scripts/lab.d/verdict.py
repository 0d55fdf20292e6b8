# SPDX-License-Identifier: GPL-2.0
"""Decides from a guest's console and reports whether its run was clean."""

import re
from dataclasses import dataclass, field

# Matched at the start of a kernel message.
_SPLAT = re.compile(
    r"""
      BUG: | kernel\ BUG\ at | WARNING: | Oops | Kernel\ panic | UBSAN: | CFI\ failure
    | general\ protection\ fault | rust_kernel:\ panicked | watchdog:\ BUG
    | INFO:\ (task\ .*\ blocked | trying\ to\ register\ non-static\ key)
    | rcu:\ INFO:\ .*stall | refcount_t: | ODEBUG: | list_(add|del)\ corruption
    | DMA-API:\ .*(disabl|device\ driver|exceeded)
    | .*page_pool_release_retry\(\)\ stalled | unregister_netdevice:\ waiting
    | kmemleak:\ (Kernel\ memory\ leak\ detector\ disabled | \d+\ new\ suspected)
    | Out\ of\ memory:
    | ib_vhca:\ violation | .*mlx5_ib_post_send:\d+:
    | \s*not\ ok\ \d+
    """,
    re.VERBOSE,
)
_NOTE = re.compile(r"ib_vhca: (the capture dropped .* packets)")
_PREFIX = re.compile(r"^(\[[^]]*\])* ?")

# Bits of /proc/sys/kernel/tainted, for a splat that never reached the console.
_TAINTS = {5: "a bad page", 7: "an oops", 9: "a warning", 14: "a soft lockup"}

_MESSAGES = 20
_CONTEXT_LINES = 60


def is_splat(line: str) -> bool:
    """Tells whether a console line must fail the run."""
    return _SPLAT.match(_PREFIX.sub("", line)) is not None


@dataclass
class Verdict:
    """The job's own status, and what else went wrong."""

    status: int | None = None
    finished: bool = False
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    excerpt: list[str] = field(default_factory=list)


def judge(console: str, reports: str) -> Verdict:
    """Combines the kernel's messages with the lines that guest/main sent."""
    verdict = Verdict(notes=_NOTE.findall(console))
    lines = console.splitlines()
    splats = [number for number, line in enumerate(lines) if is_splat(line)]
    if splats:
        messages = dict.fromkeys(_PREFIX.sub("", lines[number]).strip() for number in splats)
        verdict.failures += [f"the kernel said: {text}" for text in list(messages)[:_MESSAGES]]
        verdict.excerpt = lines[max(splats[0] - 5, 0) :][:_CONTEXT_LINES]

    for report in reports.splitlines():
        kind, _, value = report.partition(" ")
        if kind == "status":
            verdict.status = int(value)
        elif kind == "failure":
            verdict.failures.append(value)
        elif kind == "finished":
            verdict.finished = True
        elif kind == "taint" and not splats:
            verdict.failures += [
                f"the kernel is tainted by {cause}"
                for bit, cause in _TAINTS.items()
                if int(value) >> bit & 1
            ]

    if not verdict.finished:
        verdict.failures.append("the guest did not finish")
        verdict.excerpt = verdict.excerpt or lines[-_CONTEXT_LINES:]
    return verdict
