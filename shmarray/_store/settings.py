"""The SHMARRAY_* environment variables, and their defaults."""

import os

from shmarray._errors import DaemonError
from shmarray._os import limits
from shmarray._store import sizes

# Fixed places rather than $TMPDIR: processes with different environments must find the same store.
_BASES = ("/dev/shm", "/tmp", "/var/tmp")


def store_prefix() -> str:
    """How the directory of each of this user's stores begins."""
    return f"shmarray-{os.geteuid()}-"


def store_path(base: str | None, store: str | None) -> str:
    """The store's directory, given the values of SHMARRAY_DIR and SHMARRAY_STORE."""
    store = store or "default"
    if not store.isprintable() or "/" in store or len(store.encode()) > 200:
        raise ValueError(f"SHMARRAY_STORE is {store!r}; it must be up to 200 bytes of text without a '/'")
    return os.path.join(os.path.abspath(base or _default_base()), store_prefix() + store)


def _default_base() -> str:
    for base in _BASES:
        if os.path.isdir(base) and os.access(base, os.W_OK | os.X_OK, effective_ids=True):
            return base
    raise DaemonError(f"none of {', '.join(_BASES)} is writable; set SHMARRAY_DIR to a directory that is")


def fixed_capacity() -> int | None:
    """SHMARRAY_CAPACITY in bytes, if it is set."""
    text = os.environ.get("SHMARRAY_CAPACITY")
    if not text:
        return None
    capacity = sizes.parse(text)
    if not capacity:
        raise ValueError(f"SHMARRAY_CAPACITY is {text!r}; write a size such as 8GiB or 500MB")
    return capacity


def default_capacity(used: int) -> int:
    """Nine tenths of what the store has or could take, which leaves the programs room to run."""
    return (limits.available_memory() + used) * 9 // 10
