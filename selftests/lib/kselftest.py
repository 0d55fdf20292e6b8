# SPDX-License-Identifier: GPL-2.0
"""The parts that we use of the kernel's net/lib/py, which is installed beside this collection."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from net.lib.py import utils  # type: ignore[import-not-found]
from net.lib.py.ksft import (  # type: ignore[import-not-found]
    KsftFailEx,
    KsftNamedVariant,
    KsftSkipEx,
    ksft_eq,
    ksft_exit,
    ksft_flush_defer,
    ksft_ge,
    ksft_gt,
    ksft_in,
    ksft_ne,
    ksft_not_in,
    ksft_pr,
    ksft_run,
    ksft_true,
    ksft_variants,
)
from net.lib.py.netns import NetNSEnter  # type: ignore[import-not-found]
from net.lib.py.utils import bkg, cmd, defer  # type: ignore[import-not-found]

__all__ = [
    "KsftFailEx",
    "KsftNamedVariant",
    "KsftSkipEx",
    "NetNSEnter",
    "bkg",
    "cmd",
    "defer",
    "deferring",
    "ksft_eq",
    "ksft_exit",
    "ksft_ge",
    "ksft_gt",
    "ksft_in",
    "ksft_ne",
    "ksft_not_in",
    "ksft_pr",
    "ksft_run",
    "ksft_true",
    "ksft_variants",
]


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """What is deferred inside runs at the end. It needs no case around it."""
    armed, outer = utils.GLOBAL_DEFER_ARMED, utils.GLOBAL_DEFER_QUEUE[:]
    utils.GLOBAL_DEFER_QUEUE.clear()
    utils.GLOBAL_DEFER_ARMED = True
    try:
        yield
    finally:
        ksft_flush_defer()
        utils.GLOBAL_DEFER_QUEUE[:] = outer
        utils.GLOBAL_DEFER_ARMED = armed
