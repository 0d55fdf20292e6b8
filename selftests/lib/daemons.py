# SPDX-License-Identifier: GPL-2.0
"""Runs a site's daemons, with an /etc, a /run and a /var/lib of their own."""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .host import FabricHost
from .kselftest import KsftSkipEx, defer, ksft_pr
from .wait import DEADLINE

CLONE_NEWNS = 0x20000
MS_RDONLY = 1
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000

PRIVATE_DIRECTORIES = ("etc", "run", "var/lib")
LOG_LINES = 40

_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source: object, target: str, flags: int, kind: bytes | None = None) -> None:
    if _libc.mount(str(source).encode(), target.encode(), kind, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


class Machine:
    """The files and the daemons of one host, until the case ends."""

    def __init__(self, host: FabricHost, files: Mapping[str, str]) -> None:
        self._host = host
        self._logs: list[Path] = []
        self.root = Path(tempfile.mkdtemp())
        defer(shutil.rmtree, self.root)
        for directory in PRIVATE_DIRECTORIES:
            (self.root / directory).mkdir(parents=True)
        for name in "passwd", "group":
            shutil.copy(f"/etc/{name}", self.root / "etc")
        (self.root / "etc/machine-id").write_text(os.urandom(16).hex() + "\n")
        for name, text in files.items():
            path = self.path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def _enter(self) -> None:
        if _libc.unshare(CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
        _mount("none", "/", MS_REC | MS_PRIVATE)
        for directory in PRIVATE_DIRECTORIES:
            _mount(self.root / directory, f"/{directory}", MS_BIND)
        # A read-only /sys tells a daemon not to wait for udev. The devices' files stay writable.
        _mount("/sys/devices", "/sys/devices", MS_BIND)
        _mount("none", "/sys", MS_REMOUNT | MS_BIND | MS_RDONLY)

    def start(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        if not shutil.which(program):
            raise KsftSkipEx(f"{program} is not installed")
        log = self.root / f"{Path(program).name}.log"
        self._logs.append(log)
        with log.open("ab") as output, self._host.entered():
            daemon = subprocess.Popen(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=self._enter,
                start_new_session=True,
            )
        defer(_end, daemon)
        return daemon

    def __enter__(self) -> "Machine":
        return self

    def __exit__(self, failure: object, *_details: object) -> None:
        """Shows what the daemons said, if the case has failed."""
        for log in self._logs if failure else []:
            for line in log.read_text(errors="replace").splitlines()[-LOG_LINES:]:
                ksft_pr(f"{self._host} {log.stem}| {line}")


def _end(daemon: subprocess.Popen[bytes]) -> None:
    if daemon.poll() is None:
        os.killpg(daemon.pid, signal.SIGKILL)
        daemon.wait(DEADLINE)
