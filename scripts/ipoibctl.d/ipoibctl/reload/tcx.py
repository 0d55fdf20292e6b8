# SPDX-License-Identifier: GPL-2.0
"""BPF programs that are attached by tcx. They need no qdisc, and netlink does not show them."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from .libc import check, libc

# libc has no wrapper for bpf(2). Newer architectures all have the generic number.
SYS_BPF = {"x86_64": 321, "ppc64le": 361, "s390x": 351}.get(os.uname().machine, 280)
BPF_PROG_QUERY, BPF_TCX_INGRESS, BPF_TCX_EGRESS = 16, 46, 47
# The interface's index, the hook, and the number of programs.
QUERY = struct.Struct("II16xI36x")


def has_program(index: int) -> bool:
    """Of an interface in the current namespace."""
    for hook in BPF_TCX_INGRESS, BPF_TCX_EGRESS:
        query = ctypes.create_string_buffer(QUERY.pack(index, hook, 0), QUERY.size)
        try:
            check(libc.syscall(SYS_BPF, BPF_PROG_QUERY, query, QUERY.size))
        except OSError as error:
            # The kernel has no tcx, or no BPF at all.
            if error.errno in (errno.EINVAL, errno.ENOSYS):
                return False
            raise
        if QUERY.unpack(query.raw)[2]:
            return True
    return False
