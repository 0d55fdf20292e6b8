# SPDX-License-Identifier: GPL-2.0
"""Which drivers are loaded, and which are installed."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from . import Failure

OURS, INTREE = "ib_ipoib_rs", "ib_ipoib"
LOADED = Path("/sys/module")
KERNELS = Path("/lib/modules")


def run(*command: str | Path) -> str:
    """Returns a program's output, or raises a Failure with its last complaint."""
    # The user's search paths may lead to a filesystem that hangs while the driver is replaced.
    path = "/usr/sbin:/sbin:/usr/bin:/bin:" + os.environ.get("PATH", os.defpath)
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            env={"LC_ALL": "C", "PATH": path},
        )
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode:
        raise Failure((result.stderr.splitlines() or [f"{command[0]} has failed"])[-1])
    return result.stdout


def modinfo(module: str | Path, field: str) -> str | None:
    """`module` is a name or a file. The result is None if there is no such module."""
    try:
        return run("modinfo", "--field", field, module).strip()
    except Failure:
        return None


def is_loaded(module: str) -> bool:
    return (LOADED / module).exists()


def loaded_version(module: str = OURS) -> str | None:
    try:
        return (LOADED / module / "version").read_text().strip()
    except FileNotFoundError:
        return None


def installed_version() -> str | None:
    return modinfo(OURS, "version") or None


def numbers_in(version: str) -> list[int]:
    """A key that sorts the releases of kernels, and our versions without their last part."""
    return [int(one) for one in re.findall(r"\d+", version)]


def kernels_without_driver() -> list[str]:
    lacking = []
    for kernel in KERNELS.glob("*"):
        index = kernel / "modules.dep"
        # A kernel that was removed leaves its index behind, but not the modules that it lists.
        is_installed = (kernel / "modules.order").exists() or (kernel / "kernel").exists()
        files = (
            re.findall(rf"(?m)^(\S*\b{OURS}\.ko[.\w]*):", index.read_text())
            if index.exists()
            else []
        )
        if is_installed and not any((kernel / file).exists() for file in files):
            lacking.append(kernel.name)
    return sorted(lacking, key=numbers_in)
