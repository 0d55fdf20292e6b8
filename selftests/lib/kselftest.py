# SPDX-License-Identifier: GPL-2.0
"""The parts that we use of the kernel's net/lib/py, which is installed beside this collection."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from net.lib.py.ksft import (  # type: ignore[import-not-found]
    KsftFailEx,
    KsftNamedVariant,
    ksft_eq,
    ksft_exit,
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
    "NetNSEnter",
    "bkg",
    "cmd",
    "defer",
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
