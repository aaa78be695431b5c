"""`cached`.

Samples are records in one growing segment. A writer takes room, writes the record, and only then puts its
place in the index, in one store. So a killed writer wastes that room and tears nothing.
"""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmarray._arrays.layout import Array
from shmarray._client import store as stores
from shmarray._containers.growing import Growing
from shmarray._errors import MismatchError, NotFoundError, StoreFullError
from shmarray._objects import packing, records
from shmarray._objects.arguments import Keep
from shmarray._objects.constructors import zeros
from shmarray._objects.finding import get_or_create
from shmarray._objects.references import Ref, ref
from shmarray._os import limits, ordering
from shmarray._os.memory import round_up
from shmarray.data._fetching import is_iterable_style

# The stored value is this tag, the index, and the growing segment's header.
_TAG = "shmarray.data.cached"
_Stored = tuple[str, Array, Array]
# An index row is where a sample's record starts and stops. It is written stop last, and 0 there means absent.
_START, _STOP = range(2)


def cached(
    dataset: Any, name: str, *, version: str | None = None, keep: Keep = False, max_bytes: int | None = None
) -> "_Cached":
    """A map-style data set whose samples are computed once, for all workers, epochs and jobs that use `name`.

    Past `max_bytes`, or when the store is full, the rest are computed each time. Another `version` starts afresh.
    Each read gives a private copy, so random augmentation belongs outside it, and may work in place.
    """
    if is_iterable_style(dataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f"only a data set with `__getitem__` and `__len__` can be cached, not {type(dataset).__name__}")
    if max_bytes is not None and operator.index(max_bytes) < 0:
        raise ValueError(f"max_bytes cannot be negative: {max_bytes}")
    length = len(dataset)

    def make() -> _Stored:
        span = None if max_bytes is None else min(max_bytes + packing.ALIGNMENT, limits.machine_memory().limit)
        return _TAG, zeros((length, 2), np.uint64), Growing.create(stores.current(), 0, span).header

    stored = get_or_create(name, make, version=version, keep=keep)
    if type(stored) is not tuple or stored[:1] != (_TAG,):
        raise MismatchError(f"{name!r} is in use, and is no cache of samples; choose another name")
    if len(stored[1]) != length:
        raise MismatchError(f"{name!r} caches {len(stored[1])} samples, not {length}; give this one another `version`")
    return _Cached(dataset, stored, name, {"version": version, "keep": keep, "max_bytes": max_bytes})


class _Cached:
    def __init__(self, dataset: Any, stored: _Stored, name: str, options: dict[str, Any]) -> None:
        self._dataset, self._stored, self._name, self._options = dataset, stored, name, options
        self._index = stored[1].data
        self._heap = Growing(stored[2])
        self._is_full = False

    def __reduce__(self) -> Any:
        return _restore, (self._dataset, ref(self._stored), self._name, self._options)

    def __getattr__(self, name: str) -> Any:
        # Not `__getitems__`, through which a loader would go around the cache.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        length, index = len(self), operator.index(index)
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for a data set of {length}")
        index %= length
        if not self._index[index, _STOP]:
            if self._is_full:
                return packing.private_copy(self._dataset[index])
            try:
                # Whoever else wants this sample waits for it, rather than compute it again.
                lock = self._heap.locked(1 + index)
            except NotFoundError:  # The cache has left the store, and can grow no more.
                self._is_full = True
                return self[index]
            try:
                if not self._index[index, _STOP]:
                    sample = self._dataset[index]
                    if not self._add(index, sample):
                        self._is_full = True
                        return packing.private_copy(sample)
            finally:
                lock.close()
        ordering.fence()
        return records.read(self._heap.bytes[self._index[index, _START] : self._index[index, _STOP]].copy())

    def _add(self, index: int, sample: object) -> bool:
        record, heap, most = (
            records.Record(packing.pack(sample, elements_only=True)),
            self._heap,
            self._options["max_bytes"],
        )
        try:
            with heap.locked():
                start = round_up(heap.used, packing.ALIGNMENT)
                stop = start + record.size
                if most is not None and stop > most:
                    return False
                heap.reserve(stop)
                heap.used = stop
        except (StoreFullError, NotFoundError):
            return False
        record.write(heap.bytes[start:stop])
        self._index[index, _START] = start
        ordering.fence()
        self._index[index, _STOP] = stop
        return True


def _restore(dataset: Any, reference: Ref, name: str, options: dict[str, Any]) -> _Cached:
    try:
        return _Cached(dataset, reference.get(), name, options)
    except NotFoundError:
        return cached(dataset, name, **options)
