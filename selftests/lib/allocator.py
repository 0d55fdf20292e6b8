# SPDX-License-Identifier: GPL-2.0
"""The kernel's fault injection, aimed at the allocations of chosen modules."""

import contextlib
import functools
import os
from pathlib import Path

from .kselftest import KsftSkipEx, defer

DEBUGFS = Path("/sys/kernel/debug")
SLAB = DEBUGFS / "failslab"
PAGES = DEBUGFS / "fail_page_alloc"

ANYWHERE = range(0, (1 << 64) - 1)
# The checkers allocate a record for each object. Failing those would test the checkers.
SPARED_CACHES = ("kmemleak_object", "kmemleak_scan_area", "debug_objects_cache")
# The DMA-API checks keep theirs in a radix tree, and turn themselves off if it cannot grow.
SPARED_FUNCTION = "add_dma_entry"
WHOLE_STACK = 32


def code_of(module: str) -> range:
    """Where a loaded module's functions are."""
    return _code_at(module, int(Path("/sys/module", module, "sections/.text").read_text(), 16))


@functools.cache
def _code_at(module: str, start: int) -> range:
    ending = f"\t[{module}]"
    lines = [line for line in Path("/proc/kallsyms").read_text().split("\n") if ending in line]
    last = max(int(line[:16], 16) for line in lines if line[17] in "tT")
    return range(start, (last | 0xFFF) + 1)


def code_of_any_module() -> range:
    """They all lie together, apart from the kernel's own code."""
    known = int(Path("/sys/module/ib_core/sections/.text").read_text(), 16)
    return range(known - (16 << 20), known + (512 << 20))


@functools.cache
def _spared_code() -> range:
    """Empty on a kernel without the function. The kernel's own symbols are in order."""
    with open("/proc/kallsyms") as symbols:
        for line in symbols:
            if line.endswith(f" {SPARED_FUNCTION}\n"):
                return range(int(line[:16], 16), int(next(symbols)[:16], 16))
    return range(0)


class Injector:
    """Fails allocations that have a caller in `code` among their innermost `depth` frames.

    `only_cache` narrows those of the slab allocator to one cache.
    """

    def __init__(
        self, allocator: Path, code: range, depth: int = WHOLE_STACK, only_cache: str = ""
    ) -> None:
        if not (allocator / "require-start").exists():
            raise KsftSkipEx("this kernel lacks the fault injection of selftests/config")
        self._allocator = allocator
        self._filter = {
            "require-start": hex(code.start),
            "require-end": hex(code.stop),
            "stacktrace-depth": depth,
        }
        defer(self.end)
        self._set({"verbose": 0, "ignore-gfp-wait": 0, "interval": 1, "space": 0})
        spared = _spared_code()
        self._set({"reject-start": hex(spared.start), "reject-end": hex(spared.stop)})
        if allocator == PAGES:
            self._set({"ignore-gfp-highmem": 0, "min-order": 0})
        else:
            for cache in Path("/sys/kernel/slab").iterdir():
                fails = cache.name == only_cache if only_cache else cache.name not in SPARED_CACHES
                (cache / "failslab").write_text(str(int(fails)))
            self._set({"cache-filter": 1})

    def _set(self, settings: dict[str, object]) -> None:
        for name, value in settings.items():
            (self._allocator / name).write_text(str(value))

    def _left(self) -> int:
        return int((self._allocator / "times").read_text())

    def _begin_interval(self, length: int) -> None:
        """The kernel's count cannot be reset, so run it up to a multiple of the interval."""
        anywhere = {"require-start": hex(ANYWHERE.start), "require-end": hex(ANYWHERE.stop)}
        self._set({"interval": length, "times": 1, "task-filter": 1, **anywhere})
        self._set({"probability": 100})
        with open("/proc/thread-self/make-it-fail", "wb", buffering=0) as marked:
            marked.write(b"1")
            for _ in range(length):
                with contextlib.suppress(OSError):
                    os.close(os.eventfd(0))
            marked.write(b"0")
        self._set({"probability": 0, "task-filter": 0})

    def fail_nth(self, number: int) -> None:
        """Counts from 1."""
        if self._allocator == PAGES:
            self._set({"space": number})
        else:
            self._begin_interval(number)
        self._set({**self._filter, "times": 1, "probability": 100})

    def fail_all(self, least_order: int = 0) -> None:
        if self._allocator == PAGES:
            self._set({"min-order": least_order})
        self._set({**self._filter, "interval": 1, "space": 0, "times": 1 << 30, "probability": 100})

    def has_struck(self) -> bool:
        return self._left() not in (1, 1 << 30)

    def end(self) -> None:
        self._set({"probability": 0})
