"""Sleeping until a 32-bit word of shared memory changes. The kernel keeps no state that a kill could spoil."""

import ctypes
import errno
import functools
import math
import os
from collections.abc import Callable

from shmarray._os.libc import last_error, libc

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221, "s390x": 238}.get(os.uname().machine, -1)
_WAIT, _WAKE_OP = 0, 5
_EVERYBODY = (1 << 31) - 1
# FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0)
_ADD_ONE = 1 << 28 | 1 << 12
_LONGEST_WAIT = 1 << 30

_Timespec = ctypes.c_long * 2
_syscall = libc.syscall


def waker(address: int) -> Callable[[], object]:
    """A function that adds 1 to the word and wakes all who wait on it. It is one system call, with no Python in it."""
    word = ctypes.c_void_p(address)
    return functools.partial(_syscall, _SYS_FUTEX, word, _WAKE_OP, _EVERYBODY, None, word, _ADD_ONE)


def wait(address: int, seen: int, seconds: float = math.inf) -> None:
    """Return at once unless the word is still `seen`. It may also return early, as it does for a signal."""
    timeout = None if seconds > _LONGEST_WAIT else _Timespec(int(seconds), int(seconds % 1 * 1e9))
    failed = _syscall(_SYS_FUTEX, ctypes.c_void_p(address), _WAIT, seen, timeout)
    if failed and ctypes.get_errno() not in (errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT):
        raise last_error()
