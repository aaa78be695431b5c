"""`take`."""

from typing import Any

import numpy as np

from shmarray._arrays import indexing, places
from shmarray._client import parallel
from shmarray._core import core
from shmarray._errors import MismatchError
from shmarray._interop import adapters


def take(a: Any, indices: Any, *, out: Any = None) -> Any:
    """Return `a[indices]` along the first axis, as a private array.

    It uses threads when the result is large. If `a` is a mapped file, it asks the disk for all the rows at once.

    Args:
        a: A host array or tensor. The result is of the same kind.
        indices: Integers of any dtype and shape. They may be negative, and may repeat.
        out: An array or tensor of the result's shape and dtype, to fill and return instead.

    Raises:
        IndexError: An index is out of range. Nothing has then been written.
        TypeError: `a` is no plain host array or tensor, or the indices are not integers.
        MismatchError: `out` has another shape or dtype.

    Example:
        >>> sa.take(sa.share(np.arange(6).reshape(3, 2)), [2, 0]).tolist()
        [[4, 5], [0, 1]]
    """
    if out is None and type(a) is np.ndarray:
        batch = core.take_if_plain(a, indices, np.empty, indexing.INDEX, parallel.LEAST_FOR_THREADS)
        if batch is not None:
            return batch
    array = adapters.plain_host_array(a)
    rows = indexing.rows_of(array, indices if type(indices) is np.ndarray else adapters.readable(indices))
    shape, dtype = rows.shape + array.shape[1:], array.dtype
    if array is not a and getattr(a, "requires_grad", False):
        raise TypeError("take has no gradient; index the tensor itself, or pass `a.detach()`")
    target = None if out is None else adapters.plain_host_array(out)
    if target is not None and (target.shape, target.dtype) != (shape, dtype):
        raise MismatchError(f"out must be {dtype} {shape}, not {target.dtype} {target.shape}")
    if target is not None and not target.flags.writeable:
        raise ValueError("out is read-only")
    if (
        target is None
        or not target.flags.c_contiguous
        or any(places.may_overlap(target, each) for each in (array, rows))
    ):
        batch = np.empty(shape, dtype)
    else:
        batch = target
    if dtype.hasobject:
        array.take(rows, 0, batch)
    else:
        indexing.gather(array, rows, batch, parallel.thread_count(batch.nbytes))
    if target is None:
        return batch if array is a or not adapters.is_tensor(a) else adapters.library("torch").tensor_of(batch)
    if batch is not target:
        target[...] = batch
    return out
