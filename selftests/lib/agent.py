# SPDX-License-Identifier: GPL-2.0
"""Runs on a remote host and works its sockets: one Python literal a line, in and out.

It is sent as the argument of `python3 -c`, so it imports nothing of the suite's.
"""

from __future__ import annotations

import ast
import socket
import sys
from pathlib import Path
from typing import Any

sockets: list[socket.socket] = []


def keep(opened: socket.socket) -> int:
    sockets.append(opened)
    return len(sockets) - 1


def perform(handle: int | None, method: str, arguments: tuple[Any, ...]) -> Any:
    if handle is None:
        return Path(*arguments).read_text() if method == "read" else keep(socket.socket(*arguments))
    if method == "accept":
        accepted, address = sockets[handle].accept()
        return keep(accepted), address
    return getattr(sockets[handle], method)(*arguments)


def serve() -> None:
    for line in sys.stdin:
        try:
            reply = ("result", perform(*ast.literal_eval(line)))
        except OSError as error:
            reply = ("timeout" if isinstance(error, socket.timeout) else "error", error.args)
        print(repr(reply), flush=True)


if __name__ == "__main__":
    serve()
