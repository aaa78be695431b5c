"""Raw POSIX shared memory, as DGL, `multiprocessing.shared_memory` and C use it."""

import errno
import math
import mmap
import operator
import os

import numpy as np

from shmarray._arrays import dtypes, layout, places
from shmarray._arrays.layout import Array, ShapeLike
from shmarray._client import attachment, creation
from shmarray._client.mapping import Mode
from shmarray._errors import MismatchError, NotFoundError, StoreFullError
from shmarray._objects import arguments
from shmarray._objects.moving import array_from
from shmarray._os import memory
from shmarray._os.files import File
from shmarray._store import posix, trailer


def attach_posix(posix_name: str, shape: ShapeLike, dtype: object, *, offset: int = 0, mode: Mode = "r+") -> Array:
    """An array over a POSIX segment that another library made. Its size is checked, and it is never unlinked."""
    arguments.check_mode(mode)
    element, lanes = dtypes.resolve(dtype)
    full_shape = layout.integers(shape, "shape") + lanes
    layout.check_shape(full_shape, element.itemsize)
    (offset,) = layout.integers(operator.index(offset), "offset")
    end = offset + math.prod(full_shape) * element.itemsize
    with _open(posix_name, mode) as file:
        size = (status := os.fstat(file.fileno())).st_size
        if posix.was_named(status) and (footer := trailer.read_footer(file.fileno(), size)):
            size = trailer.data_size(size, footer)
        if end > size:
            raise MismatchError(f"{posix_name!r} has {size} bytes, and {element} {full_shape} at {offset} needs {end}")
        if mode == "r+" and end > offset:
            _commit(file, posix_name, offset, end)
        mapping = mmap.mmap(-1, end or 1, memory.RESERVATION)
        flags = memory.SHARED if mode == "r+" else memory.COPY_ON_WRITE
        memory.map_over(memory.address_of(mapping), end or 1, file.fileno(), flags)
    array: Array = np.ndarray(full_shape, element, mapping, offset)
    array.flags.writeable = mode != "r"
    return array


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
        os.posix_fallocate(file.fileno(), start, stop - start)
    except OSError as error:
        raise StoreFullError(
            f"/dev/shm has no room for the {stop - start} bytes of {name!r}: {error.strerror}"
        ) from None


def posix_name(a: object) -> str:
    """A name under which others can `shm_open` a whole shared host array, with its data at offset 0.

    It holds nothing, and goes when the array does. The segment is longer than the data; leave the rest alone.
    """
    array = array_from(a, "a")
    place = places.locate(array)
    if place is None or place.memory.gpu is not None:
        raise ValueError("only a shared host array can have a POSIX name; `share` it first")
    stored, store = place.memory.descriptor, place.memory.store
    if stored.pickle or stored.grows or place.offset or array.nbytes != stored.size or not array.flags.c_contiguous:
        raise ValueError("only a whole C-ordered array, and no part of an object, can have a POSIX name; share a copy")
    place.memory.note_export()
    directory = attachment.supervised(store)
    try:
        if directory is None:
            raise FileNotFoundError
        if not os.stat(f"segments/{place.memory.id}", dir_fd=directory.fd).st_size:
            raise StoreFullError("this array overflowed /dev/shm, and so can have no POSIX name; enlarge /dev/shm")
        posix.add(directory, place.memory.id)
    except FileNotFoundError:
        raise creation.left_the_store(store) from None
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        raise ValueError(f"a POSIX name needs a store in /dev/shm, not {store.path!r}; see SHMARRAY_DIR") from None
    return posix.name_of(place.memory.id)
