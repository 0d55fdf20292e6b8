# SPDX-License-Identifier: GPL-2.0
"""Runs ipoibctl, which is installed beside the tests."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .fabric import run
from .host import Host
from .kselftest import KsftFailEx, defer
from .wait import DEADLINE

PROGRAM = Path(__file__).parents[1] / "ipoibctl"
NOBODY = 65534
KERNELS = Path("/lib/modules")
MODULES = KERNELS / os.uname().release
KEPT_MODULES = Path("/run/ipoib-rs/loaded")


def start(host: Host | None, *arguments: str | bytes, user: int = 0) -> subprocess.Popen[str]:
    """Without a host, it runs in the first namespace."""
    with host.entered() if host else contextlib.nullcontext():
        process = subprocess.Popen(
            [PROGRAM, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            user=user,
            cwd="/tmp",
            start_new_session=True,
        )
    defer(process.kill)
    return process


def call(host: Host | None, *arguments: str | bytes, user: int = 0) -> tuple[int, str, str]:
    """Its status, its output and its errors."""
    process = start(host, *arguments, user=user)
    output, errors = process.communicate(timeout=2 * DEADLINE)
    if "Traceback" in errors:
        raise KsftFailEx(errors)
    return process.returncode, output, errors


def ask(host: Host | None, *arguments: str | bytes, status: int = 0, user: int = 0) -> Any:
    """What it prints with --json. It must end with that status."""
    found, output, errors = call(host, *arguments, "--json", user=user)
    if found != status:
        raise KsftFailEx(f"ipoibctl {arguments} has ended with {found}: {output}{errors}")
    return json.loads(output)


def version() -> str:
    return Path("/sys/module/ib_ipoib_rs/version").read_text().strip()


def add_kernel(release: str) -> None:
    """Installs a kernel that has no driver, until the case ends."""
    kernels = Path(tempfile.mkdtemp())
    defer(shutil.rmtree, kernels)
    kernels.chmod(0o755)
    for name in release, MODULES.name:
        (kernels / name).mkdir()
    (kernels / release / "modules.order").touch()
    run("mount", "--bind", str(MODULES), str(kernels / MODULES.name))
    defer(run, "umount", str(kernels / MODULES.name))
    run("mount", "--rbind", str(kernels), str(KERNELS))
    defer(run, "umount", "--recursive", str(KERNELS))


def install_module(*changes: tuple[bytes, bytes]) -> None:
    """Makes the installed driver another, until the case ends, by replacing text in it."""
    file = Path(run("modinfo", "-F", "filename", "ib_ipoib_rs").stdout.strip())
    data = file.read_bytes()
    for old, new in changes:
        if old not in data or len(old) != len(new):
            raise KsftFailEx(f"cannot put {new!r} in the place of {old!r}")
        data = data.replace(old, new)
    with tempfile.NamedTemporaryFile() as other:
        other.write(data)
        other.flush()
        os.fchmod(other.fileno(), 0o644)
        run("mount", "--bind", other.name, str(file))
    defer(run, "umount", "--lazy", str(file))


def upgrade(*changes: tuple[bytes, bytes]) -> str:
    """As install_module, with a later version, which it returns."""
    later = "9" + version()[1:]
    install_module((f"version={version()}".encode(), f"version={later}".encode()), *changes)
    return later
