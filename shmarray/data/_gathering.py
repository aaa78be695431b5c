"""Reading a whole batch at once from the data sets whose layout we know.

It is only for a default collation, which copies the samples and never changes them.
"""

from typing import Any

import numpy as np

from shmarray._arrays import Array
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
    if array.flags.c_contiguous and array.flags.aligned:
        # In its default mode, `take` would fill a buffer first.
        return np.asarray(array).take(positions, 0, batch, "wrap")
    # `take` would copy all of such an array.
    batch[...] = array[positions]
    return batch


def _positions(indices: Any, length: int) -> Array | None:
    """None unless all are integers within the data set. It then raises its own errors."""
    if type(indices) is not list or not indices:
        return None
    if (kinds := [*map(type, indices)]).count(int) < len(kinds) and not all(map(_is_integer, set(kinds))):
        return None
    try:
        positions = np.fromiter(indices, np.intp, len(indices))
    except OverflowError:
        return None
    # As unsigned, a negative one is out of range too.
    return positions if positions.view(np.uintp).max() < length else None


def _is_integer(kind: type) -> bool:
    return kind is int or issubclass(kind, np.integer)
