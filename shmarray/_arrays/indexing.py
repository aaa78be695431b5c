"""Indices along an array's first axis, and gathering those rows."""

from typing import Any

import numpy as np

from shmarray._arrays import Array
from shmarray._client import parallel
from shmarray._core import core

INDEX = np.dtype(np.int64)


def as_integers(indices: Any) -> Array:
    """As int64, in C order. A boolean mask is refused, since it would be read as 0 and 1."""
    if type(indices) is np.ndarray and indices.dtype is INDEX and indices.flags.c_contiguous:
        return indices
    given = np.asarray(indices)
    if given.dtype.kind not in "iu" and (given.size or hasattr(indices, "dtype")):
        if given.dtype == object and all(isinstance(each, int) for each in given.flat):
            raise IndexError("an index is too large for any array")
        raise TypeError(f"indices must be integers, not {given.dtype}")
    if given.dtype.kind == "u" and given.itemsize == 8 and given.size and given.max() >= 1 << 63:
        raise IndexError(f"index {given.max()} is too large for any array")
    return np.asarray(given, np.int64, "C")


def rows_of(array: Array, indices: Any) -> Array:
    """They are within the array, and may be negative."""
    if not array.ndim:
        raise IndexError("an array with no axes has no rows")
    if isinstance(indices, tuple):
        raise TypeError("the indices are for the first axis only, so give them as a list or an array, and not a tuple")
    rows = as_integers(indices)
    for index in (rows.min(), rows.max()) if rows.size else ():
        if not -len(array) <= index < len(array):
            raise IndexError(f"index {index} is out of range for axis 0, which has {len(array)} elements")
    return rows


def gather(array: Array, rows: Array, batch: Array, threads: int = 1) -> None:
    """Into C order, from an array with no Python objects."""
    if threads == 1:
        if not core.gather(array, rows, batch):
            batch[...] = array[rows]
        return
    rows, batch = rows.ravel(), batch.reshape(rows.size, *array.shape[1:])
    steps = max(threads, batch.nbytes // parallel.BYTES_PER_STEP)
    pieces = list(zip(np.array_split(rows, steps), np.array_split(batch, steps), strict=True))
    parallel.for_each(lambda piece: gather(array, *piece), pieces, threads)
