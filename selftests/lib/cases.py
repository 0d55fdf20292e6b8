# SPDX-License-Identifier: GPL-2.0
"""Turns functions into kselftest cases, each on its fabric and between its hosts."""

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import site, vhca
from .ethtool import Statistics
from .fabric import IS_KEPT, MIXED, can_build, fabric
from .host import FabricHost
from .kselftest import KsftNamedVariant, defer, ksft_eq, ksft_exit, ksft_pr, ksft_run, ksft_variants

Body = Callable[..., None]

SCOPES = ("brief", "full", "thorough")
SCOPE = os.environ.get("IPOIB_SCOPE", "").lower() or "full"
if SCOPE not in SCOPES:
    sys.exit(f"IPOIB_SCOPE is one of {', '.join(SCOPES)}, not '{SCOPE}'")
# For a slow kernel: of each function, only the variants that it names.
BRIEF = SCOPE == "brief"
# Runs at full size the cases that then take many minutes.
THOROUGH = SCOPE == "thorough"


class Pair(NamedTuple):
    """A sender and a receiver, as indexes into the hosts."""

    name: str
    sender: int
    receiver: int


OURS_TO_OURS = Pair("ours_to_ours", 0, 1)
OURS_TO_INTREE = Pair("ours_to_intree", 0, 2)
INTREE_TO_OURS = Pair("intree_to_ours", 2, 0)

FROM_OURS = [OURS_TO_OURS, OURS_TO_INTREE]
TO_OURS = [OURS_TO_OURS, INTREE_TO_OURS]
EVERY_WAY = [OURS_TO_OURS, OURS_TO_INTREE, INTREE_TO_OURS]

# At a site the local interface is ours, and the remote one may be either.
SITE_PAIRS = {OURS_TO_INTREE: Pair("to_remote", 0, 1), INTREE_TO_OURS: Pair("from_remote", 1, 0)}

IP_VERSIONS = {f"ipv{version}": version for version in site.VERSIONS}

_cases: list[Any] = []


def _check_violations(before: dict[str, int]) -> None:
    # A case that has removed vhca has had them checked by that.
    counted = {name: n - before[name] for name, n in vhca.violations().items() if n != before[name]}
    ksft_eq(counted, {}, "the adapters counted violations")


def _describe(hosts: Sequence[FabricHost]) -> None:
    for host in hosts:
        # Its interface may be gone.
        with contextlib.suppress(OSError):
            counts = [f"{name}={n}" for name, n in Statistics(host).totals().items() if n]
            lost = vhca.read_counts(host.port.controls / "counters").items()
            counts += [f"vhca:{name}={n}" for name, n in lost if n and name.startswith("drop_")]
            ksft_pr(f"{host} {host.link_address()[:4].hex()} {host.read('operstate')}:", *counts)


def _run(body: Body, layout: str, pair: Pair | None, *values: Any) -> None:
    hosts: Sequence[Any]
    if site.CONFIGURED:
        hosts = site.hosts()
    else:
        fabric.require(layout)
        # Deferred first, so that it also covers the case's own cleanup.
        defer(_check_violations, vhca.violations())
        hosts = fabric.hosts()
    if pair:
        hosts = [hosts[pair.sender], hosts[pair.receiver]]
    try:
        body(*hosts, *values)
    except Exception:
        if not site.CONFIGURED:
            _describe(fabric.hosts())
        fabric.spoil()
        raise


def case(
    pairs: Sequence[Pair] = (),
    *axes: Mapping[str, Any],
    layout: str = MIXED,
    anywhere: bool = False,
    brief: str | bool = True,
    needs: bool = True,
) -> Callable[[Body], Body]:
    """Registers a case for each pair, and each combination of the named values in `axes`.

    The function takes the sender and the receiver (every host, if there are no pairs), then one
    value from each axis. `anywhere` says that it is fit for a real interface too. `brief` says
    what runs in that scope: the first variant, none, or those in whose names it finds its pattern.
    `needs` is false on a kernel or an adapter that lacks what the case is about; see
    lib/features.py and ON_VHCA. So is a layout with another kind of adapter's options.
    """

    def register(body: Body) -> Body:
        is_fit = anywhere if site.CONFIGURED else can_build(layout)
        if not (is_fit and needs and (brief or not BRIEF)):
            return body
        ways = [SITE_PAIRS[p] for p in pairs if p in SITE_PAIRS] if site.CONFIGURED else pairs

        @functools.wraps(body)
        def bound(pair: Pair | None = None, *values: Any) -> None:
            _run(body, layout, pair, *values)

        variants: list[Any] = []
        for pair in list[Pair | None](ways) or [None]:
            for names in itertools.product(*axes):
                values = [axis[name] for axis, name in zip(axes, names, strict=True)]
                title = ".".join((pair.name, *names) if pair else names)
                is_brief = re.search(brief, title) if isinstance(brief, str) else not variants
                if is_brief or not BRIEF:
                    variants.append(KsftNamedVariant(title, pair, *values))
        _cases.append(ksft_variants(variants)(bound) if pairs or axes else bound)
        return body

    return register


def fabric_is_removed_cleanly() -> None:
    fabric.remove()


def main() -> None:
    if site.CONFIGURED:
        site.check_settings()
        if not _cases:
            print("TAP version 13\n1..0 # SKIP these cases need vhca; unset NETIF")
            sys.exit(4)
    elif not IS_KEPT:
        _cases.append(fabric_is_removed_cleanly)
    try:
        ksft_run(_cases)
    finally:
        fabric.leave()
    ksft_exit()
