"""Raw POSIX shared memory: mapping another library's segment, and giving one of ours a name that `shm_open` finds."""

import errno
import os

from shmarray._client import Mapping, Mode, attachment, creation
from shmarray._core import core
from shmarray._errors import MismatchError, NotFoundError, StoreFullError
from shmarray._os import File
from shmarray._os.files import fill_holes
from shmarray._store import posix, trailer


def map_segment(name: str, mode: Mode, offset: int, end: int, what: str) -> core.Mapping:
    """Its first `end` bytes, of which `what` is to lie from `offset` on."""
    with _open(name, mode) as file:
        size = (status := os.fstat(file.fileno())).st_size
        if posix.was_named(status) and (footer := trailer.read_footer(file.fileno(), size)):
            size = trailer.data_size(size, footer)
        if end > size:
            raise MismatchError(f"{name!r} has {size} bytes, and {what} at {offset} needs {end}")
        if mode == "r+" and end > offset:
            _commit(file, name, offset, end)
        return core.Mapping(file.fileno(), end or 1, mode)


def _open(name: str, mode: Mode) -> File:
    if not isinstance(name, str):
        raise TypeError(f"a POSIX name must be a str, not {type(name).__name__}")
    if name.lstrip("/") in ("", ".", "..") or "/" in name.lstrip("/") or "\0" in name:
        raise ValueError(f"{name!r} is no POSIX name, which has a '/' only at its start")
    try:
        return posix.open_segment(name.lstrip("/"), "r+" if mode == "r+" else "r")
    except FileNotFoundError:
        raise NotFoundError(f"no POSIX segment is named {name!r}; see `ls /dev/shm`") from None
    except PermissionError:
        raise PermissionError(errno.EACCES, f"this user may not open it with mode {mode!r}", name) from None


def _commit(file: File, name: str, start: int, stop: int) -> None:
    """Its maker may only have set its size, and then a write into a full /dev/shm would be a bus error."""
    try:
        fill_holes(file.fileno(), start, stop - start)
    except OSError as error:
        raise StoreFullError(
            f"/dev/shm has no room for the {stop - start} bytes of {name!r}: {error.strerror}"
        ) from None


def add_name(mapping: Mapping) -> str:
    mapping.note_export()
    store = mapping.store
    directory = attachment.supervised(store)
    try:
        if directory is None:
            raise FileNotFoundError
        if not os.stat(f"segments/{mapping.id}", dir_fd=directory.fd).st_size:
            raise StoreFullError("this array overflowed /dev/shm, and so can have no POSIX name; enlarge /dev/shm")
        posix.add(directory, mapping.id)
    except FileNotFoundError:
        raise creation.left_the_store(store) from None
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        raise ValueError(f"a POSIX name needs a store in /dev/shm, not {store.path!r}; see SHMARRAY_DIR") from None
    return posix.name_of(mapping.id)
