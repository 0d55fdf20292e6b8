# SPDX-License-Identifier: GPL-2.0
"""A real interface and a remote host, named as for tools/testing/selftests/drivers/net."""

import ast
import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from .host import Host
from .kselftest import KsftFailEx


def read_settings() -> dict[str, str]:
    """The environment, overridden by net.config beside the tests."""
    settings = dict(os.environ)
    path = Path(__file__).parents[1] / "net.config"
    for line in path.read_text().splitlines() if path.exists() else []:
        name, equals, value = line.partition("#")[0].partition("=")
        if equals:
            settings[name.strip()] = value.strip()
        elif name.strip():
            sys.exit(f"{path}: '{line}' is not NAME=VALUE")
    return settings


SETTINGS = read_settings()
CONFIGURED = "NETIF" in SETTINGS
VERSIONS = [version for version in (4, 6) if not CONFIGURED or f"LOCAL_V{version}" in SETTINGS]


class RemoteSocket:
    """Passes each method call to a socket in the agent."""

    def __init__(self, host: "RemoteHost", handle: int) -> None:
        self._host = host
        self._handle = handle

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._host.call, self._handle, method)

    def accept(self) -> tuple["RemoteSocket", Any]:
        handle, address = self._host.call(self._handle, "accept")
        return RemoteSocket(self._host, handle), address


class RemoteHost(Host):
    def __init__(self, kind: str, target: str, addresses: dict[int, str]) -> None:
        super().__init__(target, "", addresses)
        self._prefix = {
            "ssh": ["ssh", "-q", target],
            "netns": ["ip", "netns", "exec", target, "sh", "-c"],
        }[kind]
        source = Path(__file__).with_name("agent.py").read_text()
        self._agent = subprocess.Popen(
            [*self._prefix, f"exec python3 -c {shlex.quote(source)}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        address = next(iter(addresses.values()))
        owners = [link for link in self.query(f"address show to {address}") if link]
        if not owners:
            raise KsftFailEx(f"no interface of {target} has the address {address}")
        self.interface = owners[0]["ifname"]

    def call(self, handle: int | None, method: str, *arguments: Any) -> Any:
        assert self._agent.stdin and self._agent.stdout
        print(repr((handle, method, arguments)), file=self._agent.stdin, flush=True)
        line = self._agent.stdout.readline()
        if not line:
            raise KsftFailEx(f"python3 on {self} has gone, or did not start")
        outcome, value = ast.literal_eval(line)
        if outcome != "result":
            raise (TimeoutError if outcome == "timeout" else OSError)(*value)
        return value

    def new_socket(self, family: int, kind: int, protocol: int) -> RemoteSocket:
        return RemoteSocket(self, self.call(None, "socket", int(family), int(kind), protocol))

    def cmd(self, command: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*self._prefix, f"exec {command}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def read(self, name: str) -> str:
        return str(self.call(None, "read", str(self.attribute(name)))).strip()


def check_settings() -> None:
    needed = ["REMOTE_TYPE", "REMOTE_ARGS"] + [f"REMOTE_V{version}" for version in VERSIONS]
    missing = [name for name in needed if name not in SETTINGS]
    if not VERSIONS:
        missing.append("LOCAL_V4 or LOCAL_V6")
    if missing:
        sys.exit(f"NETIF is set, but not {', '.join(missing)}")
    if SETTINGS["REMOTE_TYPE"].lower() not in ("ssh", "netns"):
        sys.exit(f"REMOTE_TYPE is ssh or netns, not '{SETTINGS['REMOTE_TYPE']}'")
    if not Path("/sys/class/net", SETTINGS["NETIF"], "pkey").exists():
        sys.exit(f"NETIF: '{SETTINGS['NETIF']}' is not an IPoIB interface here")


@functools.cache
def hosts() -> list[Host]:
    """The local host, then the remote one."""

    def addresses(side: str) -> dict[int, str]:
        return {version: SETTINGS[f"{side}_V{version}"] for version in VERSIONS}

    return [
        Host("local", SETTINGS["NETIF"], addresses("LOCAL")),
        RemoteHost(SETTINGS["REMOTE_TYPE"].lower(), SETTINGS["REMOTE_ARGS"], addresses("REMOTE")),
    ]
