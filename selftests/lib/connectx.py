# SPDX-License-Identifier: GPL-2.0
"""The model of ConnectX, from a guest: its files, and binding the driver to its cards.

As a command: read FILE | write FILE TEXT | add "CARD [OPTION...]"...
"""

import contextlib
import fcntl
import functools
import mmap
import os
import sys
import threading
from collections.abc import Iterator

DEVICES = "/sys/bus/pci/devices"
# The lab puts the control function in this slot, and the cards in the next ones.
CONTROL_SLOT = 0x10

# Offsets in the mailbox, as in the model's control.rs.
GO, ERRNO, LENGTH, TEXT = 0, 1, 2, 8

# flock() keeps only other processes out.
_lock = threading.Lock()


def _address(slot: int) -> str:
    return f"0000:00:{slot:02x}.0"


def _store(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


@functools.cache
def _mailbox() -> tuple[int, mmap.mmap]:
    descriptor = os.open(f"{DEVICES}/{_address(CONTROL_SLOT)}/resource0", os.O_RDWR)
    return descriptor, mmap.mmap(descriptor, 0)


class File:
    """One of the model's files or directories, with as much of a Path as the tests use."""

    def __init__(self, name: str = "") -> None:
        self._name = name

    def __truediv__(self, part: str) -> "File":
        return File(f"{self._name}/{part}".lstrip("/"))

    def __str__(self) -> str:
        return self._name

    def _ask(self, request: str) -> str:
        descriptor, mailbox = _mailbox()
        data = request.encode() + b"\0"
        with _lock:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                mailbox[TEXT : TEXT + len(data)] = data
                mailbox[GO] = 1
                if error := mailbox[ERRNO]:
                    raise OSError(error, os.strerror(error), self._name)
                length = int.from_bytes(mailbox[LENGTH : LENGTH + 2])
                return mailbox[TEXT : TEXT + length].decode()
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def read_text(self) -> str:
        return self._ask(self._name)

    def write_text(self, text: str) -> None:
        self._ask(f"{self._name}\n{text}")


def _switch(card: str, control: str) -> None:
    slot = CONTROL_SLOT + 1 + int(File(f"{card}/index").read_text())
    _store(f"/sys/bus/pci/drivers/{card.partition('_')[0]}_core/{control}", _address(slot))


@contextlib.contextmanager
def training(card: str) -> Iterator[None]:
    """Keeps the links down while the driver starts, as long as a real one takes to train.

    Both drivers miss what a subnet manager sets while the device is being registered.
    """
    links = [File(f"{card}/port{n}/link") for n in ((1, 2) if card.startswith("mlx4") else (1,))]
    for link in links:
        link.write_text("down")
    try:
        yield
    finally:
        for link in links:
            link.write_text("up")


def bind(card: str, options: str = "") -> None:
    """The IB core names a device by the lowest free number, so bind the cards in their order."""
    File(f"{card}/options").write_text(options.replace("ports=2", "second_port=1"))
    with training(card):
        _switch(card, "bind")


def unbind(card: str) -> None:
    _switch(card, "unbind")


def main() -> None:
    try:
        match sys.argv[1:]:
            case ["read", name]:
                print(File(name).read_text(), end="")
            case ["write", name, text]:
                File(name).write_text(text)
            case ["add", *cards]:
                for card in cards:
                    bind(*card.split(maxsplit=1))
            case _:
                sys.exit(__doc__)
    except OSError as error:
        sys.exit(f"connectx: {error}")


if __name__ == "__main__":
    main()
