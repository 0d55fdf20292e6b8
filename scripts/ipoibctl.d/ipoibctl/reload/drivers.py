# SPDX-License-Identifier: GPL-2.0
"""The module to load, and those to go back to."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import Failure, Row, modules
from ..modules import INTREE, LOADED, OURS, modinfo, run

# An upgrade replaces the file of the loaded module, so the installers first copy it to here.
KEPT = Path("/run/ipoib-rs/loaded")

# What sysfs shows for a parameter that was not given. Passing these on would make them choices:
# a given recv_queue_size stops the receive queues from sizing themselves.
DEFAULTS = {
    "hcas": "(null)",
    "connected": "N",
    "send_queue_size": "128",
    "recv_queue_size": "256",
    "max_nonsrq_conn_qp": "128",
    "tx_memory_mib": "64",
    "debug_level": "0",
    "mcast_debug_level": "0",
}

Parameters = dict[str, str]


class Module(NamedTuple):
    name: str
    file: str
    parameters: Parameters

    def words(self) -> list[str]:
        return [f"{name}={value}" for name, value in self.parameters.items()]

    def load(self) -> None:
        """By its file, so that no rule of modprobe.d loads another module or adds a parameter."""
        run("insmod", self.file, *self.words())

    def prepare(self) -> None:
        """Loads what it depends on, ahead of the gap."""
        if needed := modinfo(self.file, "depends"):
            run("modprobe", "--all", *needed.split(","))

    def keep(self) -> None:
        with contextlib.suppress(OSError):
            KEPT.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.file, KEPT)


def loaded() -> str:
    """Where both are loaded, ours is the one to replace."""
    for name in OURS, INTREE:
        if modules.is_loaded(name):
            return name
    raise Failure("no IPoIB driver is loaded; run: modprobe ib_ipoib")


def loaded_parameters(name: str) -> Parameters:
    """Those that differ from their defaults."""
    values = {
        path.name: ",".join(path.read_text().split())
        for path in (LOADED / name).glob("parameters/*")
    }
    return {name: value for name, value in values.items() if value not in ("", DEFAULTS.get(name))}


def _configured(name: str) -> Parameters:
    """The options in modprobe.d and in the kernel's arguments. Those of ib_ipoib are ours too."""
    found = {}
    for words in map(str.split, run("modprobe", "--showconfig").splitlines()):
        if words[:2] in (["options", INTREE], ["options", name]):
            for key, equals, value in (word.partition("=") for word in words[2:]):
                found[key.replace("-", "_")] = value.strip('"') if equals else "1"
    return found


def _known(file: str, parameters: Parameters) -> Parameters:
    names = {line.partition(":")[0] for line in (modinfo(file, "parm") or "").splitlines()}
    return {name: value for name, value in parameters.items() if name in names}


def installed(name: str, old: str, given: Sequence[tuple[str, str]]) -> Module:
    file = modinfo(name, "filename")
    if not file or modinfo(file, "name") != name:
        raise Failure(f"no sound {name} is installed for Linux {os.uname().release}")
    wanted = dict(given)
    if unknown := wanted.keys() - _known(file, wanted).keys():
        raise Failure(f"{name} has no parameter '{min(unknown)}'")
    parameters = _known(file, loaded_parameters(old) | _configured(name) | wanted)
    return Module(name, file, {key: value for key, value in parameters.items() if value})


def check_loadable(module: Module) -> None:
    """The kernel checks a module's format, version and signature before it finds the name taken."""
    try:
        module.load()
    except Failure as failure:
        if not str(failure).endswith(os.strerror(errno.EEXIST)):
            raise Failure(f"the kernel refuses the installed module: {failure}") from None


def ways_back(old: str) -> Iterator[Module]:
    """The loaded module, if its file is still there. After ours comes the in-tree driver."""
    parameters = loaded_parameters(old)
    if old == OURS:
        for file in filter(None, [*map(str, KEPT.glob("*")), modinfo(OURS, "filename")]):
            if modinfo(file, "version") == (modules.loaded_version() or ""):
                yield Module(OURS, file, parameters)
                break
    if (old == INTREE or not modules.is_loaded(INTREE)) and (intree := modinfo(INTREE, "filename")):
        yield Module(INTREE, intree, _known(intree, parameters))


def _is_in_use(name: str) -> bool:
    """A monitoring program holds the module during its dump, so this waits a little."""
    for _ in range(20):
        if not int((LOADED / name / "refcnt").read_text()):
            return False
        time.sleep(0.1)
    return True


def check_unloadable(name: str) -> None:
    if not (LOADED / name / "refcnt").exists():
        raise Failure(f"this kernel cannot unload {name}")
    if _is_in_use(name):
        holders = ", ".join(os.listdir(LOADED / name / "holders"))
        raise Failure(
            f"{name} is in use by {holders or 'an open file in debugfs or a netlink dump'}"
        )


def unload(name: str) -> None:
    for tries_left in range(9, -1, -1):
        try:
            run("rmmod", name)
            return
        except Failure as failure:
            if not tries_left:
                raise Failure(f"{name} stays loaded: {failure}") from None
        time.sleep(0.1)


def summary(module: Module) -> Row:
    version = modinfo(module.file, "version") or None
    return {"module": module.name, "version": version, "parameters": module.parameters}
