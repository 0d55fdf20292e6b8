# SPDX-License-Identifier: GPL-2.0
"""Clean-up that does not wait for the end of the case."""

import contextlib
from collections.abc import Iterator

from lib.kselftest import defer


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Runs, last first, what is deferred inside it."""
    mark = defer(lambda: None)
    try:
        yield
    finally:
        while mark in mark._queue:
            mark._queue[-1].exec()
