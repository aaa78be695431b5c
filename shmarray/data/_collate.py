"""How samples become a batch of NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmarray.data import _shipping

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)


def collate(samples: Sequence[Any]) -> Any:
    """Arrays and numbers are stacked, field by field. What is ragged, or cannot be stacked, becomes a list."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, _NUMBERS) and all(issubclass(kind, _NUMBERS) for kind in set(map(type, samples))):
        return np.array(samples)
    if isinstance(first, Mapping):
        if len(set(map(len, samples))) > 1:
            raise ValueError(f"the samples of a batch have different keys: {sorted({tuple(s) for s in samples})}")
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        if len(set(map(len, samples))) > 1:
            return list(map(detach, samples))
        return _like(first, [collate(field) for field in zip(*samples, strict=True)])
    if _is_array(first):
        stacked = _shipping.stack(samples)
        return _stack_unlike(samples) if stacked is None else stacked
    return list(map(detach, samples))


def _stack_unlike(samples: Sequence[Any]) -> Any:
    if not all(map(_is_array, samples)):
        return list(map(detach, samples))
    if any(isinstance(sample, np.ma.MaskedArray) for sample in samples):
        return np.ma.stack(samples) if len({sample.shape for sample in samples}) == 1 else list(map(detach, samples))
    arrays = list(map(np.asarray, samples))
    if len({array.shape for array in arrays}) > 1:
        return list(map(detach, arrays))
    dtype = np.result_type(*{array.dtype for array in arrays})
    return np.stack(arrays, out=_shipping.allocate((len(arrays), *arrays[0].shape), dtype))


def detach(sample: Any) -> Any:
    """The sample, with no array of the data set's own. A worker's shipment copies them anyway."""
    if _shipping.is_worker():
        return sample
    if isinstance(sample, np.ndarray):
        return sample.copy()
    if isinstance(sample, dict):
        return {key: detach(value) for key, value in sample.items()}
    return _like(sample, list(map(detach, sample))) if isinstance(sample, tuple | list) else sample


def _is_array(sample: object) -> bool:
    return hasattr(sample, "__array__") or hasattr(sample, "__array_interface__")


def _like(model: tuple[Any, ...] | list[Any], fields: list[Any]) -> Any:
    if hasattr(model, "_fields"):
        return type(model)(*fields)
    return tuple(fields) if isinstance(model, tuple) else fields
