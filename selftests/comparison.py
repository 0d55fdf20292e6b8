#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The commands of comparison.txt give the same output and errors on both drivers.

All that differs is in lib/differences.py.
"""

import difflib
from pathlib import Path

from lib import links, transcript, vhca
from lib.cases import case, main
from lib.differences import DIFFERENCES
from lib.fabric import MODULE, run
from lib.kselftest import ksft_eq
from lib.vhca import Adapter

LAYOUT = "intree:ports=2,vectors=2"
INTREE = "ib_ipoib"
SECTIONS = transcript.read_sections(Path(__file__).with_suffix(".txt"))


def clear():
    for module in INTREE, MODULE:
        if Path("/sys/module", module).exists():
            run("rmmod", module)
    for path in vhca.CONTROLS.glob("vhca[1-9]*"):
        Adapter(path.name).remove()


def record(module, commands):
    clear()
    return transcript.record(module, commands)


def difference(intree, ours):
    changes = difflib.SequenceMatcher(None, intree, ours, autojunk=False).get_opcodes()
    changes = [change for change in changes if change[0] != "equal"]
    return (
        [line for _, start, end, _, _ in changes for line in intree[start:end]],
        [line for _, _, _, start, end in changes for line in ours[start:end]],
    )


@case((), {name: name for name in SECTIONS}, layout=LAYOUT)
def drivers_agree(_host, section):
    links.require_partitions()
    commands = SECTIONS[section]
    known = [entry for entry in DIFFERENCES if entry.section == section]
    for entry in known:
        ksft_eq(sum(map(entry.is_about, commands)), 1, f"commands with `{entry.part}`")

    records = [record(module, commands) for module in (INTREE, MODULE)]
    for line, intree, ours in zip(commands, *records, strict=True):
        ksft_eq("failed" in intree, line.startswith("! "), f"in-tree on `{line}`: {intree}")
        entries = [entry for entry in known if entry.is_about(line)]
        listed = (
            [text for entry in entries for text in entry.intree],
            [text for entry in entries for text in entry.ours],
        )
        found = difference(intree, ours)
        ksft_eq([*map(sorted, found)], [*map(sorted, listed)], f"in-tree and ours on `{line}`")


if __name__ == "__main__":
    main()
