"""Atomic operations on a NumPy array's elements, for our own use. `shmarray.atomic` has the public ones."""

from typing import Any

import numpy as np

from shmarray._arrays import Array
from shmarray._core import core

LOAD, STORE, ADD, EXCHANGE, COMPARE_EXCHANGE = range(5)


def load(array: Array, index: Any) -> Any:
    return core.atomic(LOAD, array, index, None, None)


def compare_exchange(array: Array, index: Any, expected: Any, value: Any) -> Any:
    return core.atomic(COMPARE_EXCHANGE, array, index, value, expected)


def add_at(array: Array, rows: Array, values: Any) -> None:
    """The caller has checked `rows`."""
    # With nothing to add, it only checks the array.
    core.add_at(array, none := np.empty(0, np.int64), none, b"")
    given, dtype = np.asarray(values), array.dtype
    if given.size and dtype.kind in "iu":
        if given.dtype.kind not in "biu":
            raise TypeError(f"{given.dtype} values cannot be added to an array of {dtype}")
        most = int(np.iinfo(dtype).max)
        if not -most - 1 <= int(given.min()) <= int(given.max()) <= most:
            raise OverflowError(f"some of the values are out of range for {dtype}")
    elif given.dtype.kind == "c":
        raise TypeError(f"complex values cannot be added to an array of {dtype}")
    whole = np.broadcast_to(given.astype(dtype, copy=False), rows.shape + array.shape[1:])
    offsets = np.zeros((), np.int64)
    for length, stride in zip(array.shape[1:], array.strides[1:], strict=True):
        offsets = offsets[..., None] + stride * np.arange(length)
    core.add_at(array, (rows % max(len(array), 1)).ravel(), offsets.ravel(), whole.ravel().view(np.uint8))
