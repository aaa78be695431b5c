"""Indices along an array's first axis."""

from typing import Any

import numpy as np

from shmarray._arrays import Array


def as_integers(indices: Any) -> Array:
    """As int64, in C order. A boolean mask is refused, since it would be read as 0 and 1."""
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
    if (rows := as_integers(indices)).size:
        for index in (rows.min(), rows.max()):
            if not -len(array) <= index < len(array):
                raise IndexError(f"index {index} is out of range for axis 0, which has {len(array)} elements")
    return rows
