# SPDX-License-Identifier: GPL-2.0
"""Going on after an error, so that as much as possible is put back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class Attempts:
    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextlib.contextmanager
    def to(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failures.append(f"{what}: {error.strerror}")
