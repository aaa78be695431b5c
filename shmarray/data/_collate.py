"""How samples become a batch of NumPy arrays."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmarray._interop import adapters
from shmarray.data import _batches, _blocks

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)


def collate(samples: Sequence[Any]) -> Any:
    """Arrays and numbers are stacked, field by field. What is ragged, or cannot be stacked, becomes a list."""
    first = samples[0]
    if type(first) is np.ndarray and (stacked := _batches.stack(samples)) is not None:
        return stacked
    if isinstance(first, str | bytes):
        return list(samples) if set(map(type, samples)) <= {str, bytes} else detach(list(samples))
    if isinstance(first, _NUMBERS) and all(issubclass(kind, _NUMBERS) for kind in set(map(type, samples))):
        return _stack_numbers(samples)
    if isinstance(first, Mapping):
        if len(set(map(len, samples))) > 1:
            raise ValueError(f"the samples of a batch have different keys: {sorted({tuple(s) for s in samples})}")
        return {key: collate([*map(operator.itemgetter(key), samples)]) for key in first}
    # Unlike a tuple, a list is never split into fields, because a batch's lists may be equally long by chance.
    if isinstance(first, tuple):
        if len(set(map(len, samples))) > 1:
            raise ValueError("the tuples of a batch differ in length; use lists or arrays for what is ragged")
        fields = [collate(field) for field in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    return _stack_unlike(samples)


def _stack_unlike(samples: Sequence[Any]) -> Any:
    if not all(map(_is_array, samples)):
        return detach(list(samples))
    if any(isinstance(sample, np.ma.MaskedArray) for sample in samples):
        return np.ma.stack(samples) if len({sample.shape for sample in samples}) == 1 else detach(list(samples))
    arrays = [np.asarray(adapters.readable(sample)) for sample in samples]
    if len({array.shape for array in arrays}) > 1:
        return detach(arrays)
    dtype = np.result_type(*{array.dtype for array in arrays})
    return np.stack(arrays, out=_batches.allocate((len(arrays), *arrays[0].shape), dtype))


def detach(sample: Any) -> Any:
    """The sample, with no array of the data set's own. A worker's message copies them anyway."""
    return sample if _batches.is_worker() else _blocks.private_copy(sample)


def _is_array(sample: object) -> bool:
    return hasattr(sample, "__array__") or hasattr(sample, "__array_interface__")


def _stack_numbers(samples: Sequence[Any]) -> Any:
    stacked = np.array(samples)
    # NumPy reads integers that no one signed type holds as floats.
    if stacked.dtype.kind == "f" and all(isinstance(sample, int | np.integer) for sample in samples):
        return np.array(list(map(int, samples)), np.uint64 if min(samples) >= 0 else object)
    return stacked
