"""Arrays that are written in place in a file: making a new one, and `flush`."""

import os
import warnings
from typing import Any

import numpy as np

from shmarray._arrays import dtypes, places
from shmarray._arrays.table import Table
from shmarray._client import Store, catalog, creation
from shmarray._client.backings import user_file
from shmarray._client.creation import UNNAMED, Naming
from shmarray._errors import ExistsError
from shmarray._os import File, drafts
from shmarray._pickling import making, values


def make_npy(store: Store, table: Table, file: Any, naming: Naming, *, fortran: bool) -> Any:
    """The table's one array, in a new file that gets its path only when it is filled."""
    if not isinstance(file, str | bytes | os.PathLike):
        raise TypeError(f"file must be a path, not {type(file).__name__}")
    path, (entry,) = os.path.realpath(os.path.expanduser(os.fsdecode(file))), table.entries
    dtypes.require_npy_can_record(dtype := dtypes.decode(entry.dtype))
    in_use = ExistsError(f"the file {path!r} exists; pass `replace=True`, or open it with `load` and `mmap=True`")
    if os.path.lexists(path) and not naming.replace:
        raise in_use
    if os.path.lexists(path) and not os.path.isfile(path):
        raise ValueError(f"{path!r} is no regular file, and so is not replaced")
    if naming.name is not None and not naming.replace:
        catalog.require_free(store, naming.name)
    try:
        with drafts.draft_of(path, replace=naming.replace) as draft:
            entry.offset = _lay_out(draft, path, entry.shape, dtype, fortran)
            table.backing = user_file.MappedFile(draft, path, "r+", entry.offset)
            value, array = making.make(store, table, table.describe(), UNNAMED)
    except FileExistsError:
        raise in_use from None
    user_file.map_by_path(value)
    creation.publish(value, naming)
    return array


def _lay_out(draft: File, path: str, shape: tuple[int, ...], dtype: dtypes.DType, fortran: bool) -> int:
    """Write the header, and return its length."""
    try:
        with warnings.catch_warnings():
            # It says which old NumPy cannot read the header.
            warnings.simplefilter("ignore", UserWarning)
            offset = np.lib.format.open_memmap(f"/proc/self/fd/{draft.fileno()}", "w+", dtype, shape, fortran).offset
        # A write to a block that a full disk cannot give would be a bus error.
        os.posix_fallocate(draft.fileno(), 0, os.fstat(draft.fileno()).st_size)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    return int(offset)


def flush(obj: object) -> None:
    """Return when what was written to the mapped files of `obj` is on disk, by whichever process.

    Other processes see a write at once without this. It is for surviving a power cut.

    Args:
        obj: An array, or an object that has arrays. Those that are in no file are passed over.

    Raises:
        NotFoundError: A file has been deleted or replaced, so writes to its arrays no longer reach it.
        OSError: The disk has failed.

    Example:
        >>> a = sa.zeros(3, file="a.npy")
        >>> a += 1
        >>> sa.flush(a)
    """
    found = filter(None, map(places.locate, values.arrays_in(obj)))
    for mapping in {place.memory.id: place.memory for place in found}.values():
        user_file.flush(mapping)
