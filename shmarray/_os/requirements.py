"""What shmarray cannot work without. Sandboxes such as gVisor, and WSL 1, have only a part of Linux."""

import errno
import functools
import os

from shmarray._core import core
from shmarray._errors import DaemonError
from shmarray._os.files import File, new_memfd

_NEEDED = ("/proc/self/fd", "/proc/self/ns/pid", "/proc/meminfo")
_UPGRADE = "They are its reference count. Use Linux 3.17 or later, or a gVisor of 2024 or later"


@functools.cache
def check() -> None:
    """Raise a `DaemonError` that names what is missing. Success is remembered."""
    for path in _NEEDED:
        if not os.path.exists(path):
            raise DaemonError(f"shmarray needs {path}, which is missing; mount /proc")
    try:
        kept = _mapping_keeps_lock()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return
        raise DaemonError(
            f"shmarray needs open-file-description locks (F_OFD_SETLK) on a memfd, and this kernel has none "
            f"({error.strerror}). {_UPGRADE}"
        ) from None
    if not kept:
        raise DaemonError(f"shmarray needs file locks that last as long as a mapping, and these do not. {_UPGRADE}")


def _mapping_keeps_lock() -> bool:
    with new_memfd(b"probe") as observer:
        with File(f"/proc/self/fd/{observer.fileno()}", "r+") as holder:
            core.try_lock(holder.fileno(), core.SHARED)
            _mapping = core.Mapping(holder.fileno(), 1, "r+")
        return core.probe(observer.fileno()) == core.SHARED
