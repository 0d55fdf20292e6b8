# SPDX-License-Identifier: GPL-2.0
"""An interface's settings in ethtool, sysfs and sysctl."""

from __future__ import annotations

import array
import contextlib
import errno
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from .. import ethtool
from .attempts import Attempts
from .namespaces import Namespace

SYSCTL = Path("/proc/sys/net")
SYSCTL_DIRECTORIES = "ipv4/conf", "ipv4/neigh", "ipv6/conf", "ipv6/neigh"
# Those that end in _ms have the same values. Reading these logs a warning.
OBSOLETE_SYSCTLS = "base_reachable_time", "retrans_time"
SYSFS_FILES = "gro_flush_timeout", "napi_defer_hard_irqs", "threaded"
QUEUE_FILES = "queues/rx-*/rps_*", "queues/tx-*/xps_*"

# The ioctl that reads a structure, the one that writes it, and its 32-bit words.
RINGS, CHANNELS, COALESCING, FLAGS = (
    (0x10, 0x11, 8),
    (0x3C, 0x3D, 8),
    (0x0E, 0x0F, 22),
    (0x27, 0x28, 1),
)
GFEATURES, SFEATURES = 0x3A, 0x3B
RX_MAX, RX_PENDING, TX_MAX, TX_PENDING = 0, 4, 3, 7
MAX_COMBINED, COMBINED = 3, 7
RX_USECS, RX_FRAMES, ADAPTIVE_RX = 0, 1, 9
# The size of the rings in mlx5's enhanced mode, unless the operator has set one.
ENHANCED_RING = 1024

Structure = tuple[int, int, int]


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _write_if_other(path: Path, value: bytes) -> None:
    if _read(path) != value:
        path.write_bytes(value)


def _structure(tool: ethtool.Ethtool, kind: Structure) -> list[int]:
    """It is empty if the driver does not have it."""
    try:
        return tool.words(kind[0], kind[2])
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return []


def _features(tool: ethtool.Ethtool) -> list[tuple[int, int]]:
    """For each 32 features, those that can be changed and those that are requested."""
    _, count = array.array("I", tool.call([GFEATURES, 0]))
    words = array.array("I", tool.call([GFEATURES, count], 16 * count))
    return list(zip(words[2::4], words[3::4]))


def _flags(tool: ethtool.Ethtool) -> dict[str, int]:
    (bits,) = _structure(tool, FLAGS) or [0]
    return {name: bits >> bit & 1 for bit, name in enumerate(tool.names(ethtool.SS_PRIV_FLAGS))}


class Tunables:
    def __init__(self, namespace: Namespace, name: str) -> None:
        self._namespace, self._name = namespace, name
        self._tool = namespace.ethtool(name)
        self._structures = {
            kind: _structure(self._tool, kind) for kind in (RINGS, CHANNELS, COALESCING)
        }
        self._features, self._flags = _features(self._tool), _flags(self._tool)
        directory = namespace.sysfs / name
        paths = [directory / file for file in SYSFS_FILES]
        paths += [path for pattern in QUEUE_FILES for path in directory.glob(pattern)]
        self._files = {
            path: text for path in paths if (text := _read(path)) and text.strip(b"0,\n")
        }
        with namespace.entered():
            self._sysctls = dict(self._read_sysctls())

    def _read_sysctls(self) -> Iterator[tuple[Path, bytes]]:
        """Those that a new interface would not have by default."""
        for directory in map(SYSCTL.joinpath, SYSCTL_DIRECTORIES):
            for path in (directory / self._name).glob("*"):
                if path.name not in OBSOLETE_SYSCTLS and os.access(path, os.W_OK):
                    if (text := _read(path)) not in (
                        None,
                        _read(directory / "default" / path.name),
                    ):
                        yield path, text or b""

    def _wanted(self, kind: Structure, now: list[int], is_other_driver: bool) -> dict[int, int]:
        """The other driver's defaults are not settings, and would turn ours off."""
        old = self._structures[kind]
        if not is_other_driver:
            return dict(enumerate(old))
        if kind == CHANNELS:
            return {COMBINED: min(old[COMBINED], now[MAX_COMBINED])}
        if kind == RINGS:
            sizes = (RX_PENDING, RX_MAX), (TX_PENDING, TX_MAX)
            return {
                size: min(old[size], now[most])
                for size, most in sizes
                if old[size] != ENHANCED_RING
            }
        if old[ADAPTIVE_RX] or not (old[RX_USECS] or old[RX_FRAMES]):
            return {}
        return {word: old[word] for word in (RX_USECS, RX_FRAMES, ADAPTIVE_RX)}

    def _restore_structure(
        self, kind: Structure, is_other_driver: bool, kept: Collection[int]
    ) -> None:
        # New values turn adaptive moderation off, so it may take two steps.
        for _ in range(2):
            now = _structure(self._tool, kind)
            if not (now and self._structures[kind]):
                return
            wanted = self._wanted(kind, now, is_other_driver)
            new = [one if word in kept else wanted.get(word, one) for word, one in enumerate(now)]
            if new != now:
                self._tool.call([kind[1], *new])

    def _restore_flags(self) -> None:
        now = _flags(self._tool)
        new = {name: self._flags.get(name, value) for name, value in now.items()}
        if new != now:
            self._tool.call([FLAGS[1], sum(value << bit for bit, value in enumerate(new.values()))])

    def _restore_features(self) -> None:
        blocks = []
        for (could, requested), (can, _) in zip(self._features, _features(self._tool)):
            blocks += [could & can, requested]
        self._tool.call([SFEATURES, len(blocks) // 2, *blocks])

    def restore(
        self, is_other_driver: bool, new_rings: Collection[int], attempts: Attempts
    ) -> None:
        """`new_rings` keep their new size, because their module parameter has changed."""
        for what, kind in ("rings", RINGS), ("channels", CHANNELS), ("moderation", COALESCING):
            with attempts.to(f"the {what} of {self._name}"):
                self._restore_structure(kind, is_other_driver, new_rings if kind == RINGS else ())
        with attempts.to(f"the private flags of {self._name}"):
            self._restore_flags()
        with attempts.to(f"the features of {self._name}"):
            self._restore_features()
        for path, text in self._files.items():
            # Enhanced mode sets XPS by itself, and has more queues.
            if not is_other_driver or (path.exists() and not path.name.startswith("xps")):
                with attempts.to(f"{path.name} of {self._name}"):
                    _write_if_other(path, text)

    def restore_sysctls(self, attempts: Attempts) -> None:
        with self._namespace.entered():
            for path, text in self._sysctls.items():
                with attempts.to(str(path)):
                    _write_if_other(path, text)

    @contextlib.contextmanager
    def notifying(self) -> Iterator[None]:
        """Meanwhile the stack announces the interface's addresses when its link address is set."""
        with self._namespace.entered(), contextlib.ExitStack() as undo:
            for directory, name in ("ipv4/conf", "arp_notify"), ("ipv6/conf", "ndisc_notify"):
                path = SYSCTL / directory / self._name / name
                if (old := _read(path)) is not None:
                    undo.callback(path.write_bytes, old)
                    path.write_bytes(b"1")
            yield
