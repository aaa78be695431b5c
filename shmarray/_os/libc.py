"""The C library, for the calls that the standard library lacks."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    """The error that this thread's last failed call set."""
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))
