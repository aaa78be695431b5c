"""Reading a whole batch at once from the data sets whose layout we know.

It is only for a default collation, which copies the samples and never changes them.
"""

from typing import Any

import numpy as np

from shmarray._arrays import Array, indexing
from shmarray._core import core
from shmarray._pickling import records
from shmarray.data import _batches


def gather(dataset: Any, indices: Any) -> Array | list[Any] | None:
    """The stacked samples, or a list of them whose arrays are still the data set's. None to read them one by one."""
    if type(dataset) in (np.ndarray, np.memmap):
        return take_rows(dataset, indices) if dataset.ndim > 1 else None
    # A subclass with a `__getitem__` of its own has other samples than those that are stored.
    owner = next((cls for cls in type(dataset).__mro__ if "__getitem__" in vars(cls)), None)
    if owner is None or "_find_records" not in vars(owner) or hasattr(type(dataset), "__getitems__"):
        return None
    if (positions := _positions(indices, len(dataset))) is None or (found := dataset._find_records(positions)) is None:
        return None
    return records.read_batch(found, _batches.allocate)


def take_rows(array: Array, indices: Any) -> Array | None:
    if array.dtype.hasobject or (positions := _positions(indices, len(array))) is None:
        return None
    batch = _batches.allocate((len(positions), *array.shape[1:]), array.dtype)
    indexing.gather(np.asarray(array), positions, batch)
    return batch


def _positions(indices: Any, length: int) -> Array | None:
    """None unless all are integers within the data set. It then raises its own errors."""
    if type(indices) is not list or not indices:
        return None
    if core.as_positions(indices, positions := np.empty(len(indices), np.int64), length):
        return positions
    if all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, indices))):
        return positions if core.as_positions([*map(int, indices)], positions, length) else None
    return None
