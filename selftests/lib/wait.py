# SPDX-License-Identifier: GPL-2.0
"""Waiting, on a machine that may be very slow."""

import os
import time
from collections.abc import Callable

from .kselftest import KsftFailEx

# Only a failing case waits this long.
DEADLINE = float(os.environ.get("IPOIB_DEADLINE", "60"))


def wait_for(what: str, condition: Callable[[], object], longest_pause: float = 0.2) -> None:
    """Lower `longest_pause` where the moment of return starts a measurement."""
    end = time.monotonic() + DEADLINE
    pause = 0.01
    while not condition():
        if time.monotonic() > end:
            raise KsftFailEx(f"timed out waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)


def wait_equal(what: str, read: Callable[[], object], expected: object) -> None:
    try:
        wait_for(what, lambda: read() == expected)
    except KsftFailEx:
        raise KsftFailEx(f"{what}: expected {expected}, found {read()}") from None


def settle() -> None:
    """Gives something that must not happen the time to happen."""
    time.sleep(0.5)
