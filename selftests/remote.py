#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Runs the cases that are meant for real hosts, with two of the fabric's hosts in their place."""

import re
from pathlib import Path

from lib.cases import case, main
from lib.fabric import run
from lib.kselftest import ksft_eq, ksft_in, ksft_ne, ksft_not_in, ksft_pr

LAYOUT = "ours intree"


def run_at_site(local, remote, test, *arguments, **changes):
    settings = {"NETIF": local.interface, "REMOTE_TYPE": "netns", "REMOTE_ARGS": remote.name}
    for version in 4, 6:
        settings[f"LOCAL_V{version}"] = local.addresses[version]
        settings[f"REMOTE_V{version}"] = remote.addresses[version]
    words = [f"{name}={value}" for name, value in (settings | changes).items() if value]
    program = str(Path(__file__).with_name(test))
    return run("ip", "netns", "exec", local.name, "env", *words, program, *arguments, fail=False)


@case((), {"traffic": "traffic.py", "fragmentation": "fragmentation.py"}, layout=LAYOUT)
def passes_against_a_remote_host(local, remote, test):
    received = remote.port.tally()
    result = run_at_site(local, remote, test)
    if result.ret:
        ksft_pr(result.stdout + result.stderr, line_pfx=f"{test}|")
    ksft_eq(result.ret, 0)
    ksft_ne(re.findall(r"^ok .*\.to_remote", result.stdout, re.MULTILINE), [])
    ksft_not_in("# SKIP", result.stdout)
    received.wait("mcast_rx_bytes", 1000)


@case(layout=LAYOUT)
def missing_setting_is_named(local, remote):
    result = run_at_site(local, remote, "traffic.py", REMOTE_V6=None)
    ksft_eq(result.ret, 1)
    ksft_in("REMOTE_V6", result.stderr)


if __name__ == "__main__":
    main()
