# SPDX-License-Identifier: GPL-2.0
"""The system calls that Python 3.9 has no wrapper for."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
