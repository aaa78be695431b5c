"""Where a cache keeps its samples, and how its users agree on who computes which.

Samples are records in one growing segment. A writer takes room, writes the record, and only then puts its
place in the index, with one last write. So a killed writer wastes that room and tears nothing.

With a `directory`, the records are in a `SampleFile`, and the growing segment only has the locks. The index is then
this job's own, and says which records the job has checked.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmarray._api import Keep
from shmarray._api.constructors import zeros
from shmarray._api.finding import attach, get_or_create
from shmarray._arrays import Array
from shmarray._arrays.growing import Growing
from shmarray._client import store as stores
from shmarray._client.part_locks import Busy
from shmarray._core import core
from shmarray._errors import MismatchError, NotFoundError, StoreFullError
from shmarray._os import limits, procfs
from shmarray._os.memory import round_up
from shmarray._pickling import packing, records
from shmarray.data import _sample_file
from shmarray.data._sample_file import SampleFile

# The stored value is this tag, the index, and the growing segment's header.
_TAG = "shmarray.data.cached"
Stored = tuple[Any, ...]
# That of a cache in a directory has no index. A job's own `Stored` has one, and the file's path and id.
_FILE_TAG = "shmarray.data.cached in a file"
# An index row is where a sample's record starts and stops. It is written stop last, and 0 there means absent.
# While a sample is being computed, its start has the pid of the process that does so.
# With a file, the start is only ever that pid, and the stop is the `SampleFile`'s.
_START, _STOP = range(2)
# The seconds to wait for a lock whose owner is not known to be running.
_PATIENCE = 1.0
_ABSENT = object()

# From indices to their samples.
Compute = Callable[[list[int]], Sequence[Any]]


def find(name: str, version: str, length: int, keep: Keep, max_bytes: int | None, directory: str | None) -> Stored:
    """The cache of that version, which replaces one of another."""

    def make() -> Stored:
        if directory is not None:
            return _FILE_TAG, Growing.create(stores.current(), 0, 1).header
        span = None if max_bytes is None else min(max_bytes + packing.ALIGNMENT, limits.machine_memory().limit)
        return _TAG, zeros((length, 2), np.uint64), Growing.create(stores.current(), 0, span).header

    # First, so that what is no cache is not replaced.
    with contextlib.suppress(NotFoundError):
        _require_tag(attach(name), (_TAG, _FILE_TAG), name, "samples")
    stored = get_or_create(name, make, version=version, keep=keep)
    if directory is None:
        _require_tag(stored, (_TAG,), name, "samples in memory")
        if (count := len(stored[1])) != length:
            raise MismatchError(f"{name!r} caches {count} samples, not {length}; give this one another `version`")
        return stored
    _require_tag(stored, (_FILE_TAG,), name, "samples in a directory")
    until = time.monotonic() + 10 * _PATIENCE
    # So that two jobs do not each replace an outdated file, and go on with one each.
    with contextlib.suppress(Busy, NotFoundError), Growing(stored[1]).locked(0, lambda: time.monotonic() < until):
        _sample_file.prepare(directory, name, version, length)
    file = _sample_file.prepare(directory, name, version, length)
    return _FILE_TAG, zeros((length, 2), np.int64), stored[1], *file


def _require_tag(stored: object, tags: tuple[str, ...], name: str, what: str) -> None:
    if not (type(stored) is tuple and stored and type(stored[0]) is str and stored[0] in tags):
        raise MismatchError(f"{name!r} is in use, and is no cache of {what}; choose another name")


class Samples:
    """Each that it gives is a private copy."""

    def __init__(self, stored: Stored, max_bytes: int | None) -> None:
        self.stored, self.length, self._max_bytes = stored, len(stored[1]), max_bytes
        self._index, self._heap = stored[1].data, Growing(stored[2])
        self._file = None
        if stored[0] == _FILE_TAG:
            self._file = SampleFile(stored[3], stored[4], stored[1][:, _STOP].view(np.int64))
        self._is_full = self._has_met_a_stopped_job = False

    def find_records(self, positions: Array) -> records.Found | None:
        if self._file is not None:
            return self._file.read_batch(positions.tolist())
        index = self.stored[1]
        if not (stops := index[positions, _STOP]).all():
            return None
        core.fence()
        return records.Found([self._heap.bytes], np.zeros(len(stops), np.intp), index[positions, _START], stops)

    def one(self, index: int, compute: Compute) -> Any:
        if (sample := self._read(index)) is not _ABSENT:
            return sample
        if not self._is_full:
            try:
                # Whoever else wants this sample waits for it, rather than compute it again.
                lock = self._heap.locked(1 + index, self._patience(index))
            except Busy:
                self._has_met_a_stopped_job = True
            except NotFoundError:  # The cache has left the store, and can grow no more.
                self._is_full = True
            else:
                with lock:
                    return self._fill([index], compute)[index]
        return packing.private_copy(compute([index])[0])

    def many(self, indices: list[int], compute: Compute) -> list[Any]:
        """One call computes all that are absent, except those that others are computing."""
        found = {index: self._read(index) for index in dict.fromkeys(indices)}
        absent = [index for index, sample in found.items() if sample is _ABSENT]
        if absent and self._is_full:
            found.update(zip(absent, map(packing.private_copy, compute(absent)), strict=True))
        elif absent:
            try:
                lock = self._heap.locks.open()
            except NotFoundError:
                self._is_full = True
                return self.many(indices, compute)
            with lock:
                # Nobody waits for a sample while it holds another, so batches that overlap cannot deadlock.
                ours = list(filter(lambda index: self._heap.locks.try_to_add(lock, 1 + index), absent))
                found |= self._fill(ours, compute)
        # An index that is there twice gets two copies.
        samples = [found.pop(index, _ABSENT) for index in indices]
        return [self.one(i, compute) if each is _ABSENT else each for i, each in zip(indices, samples, strict=True)]

    def _fill(self, indices: list[int], compute: Compute) -> dict[int, Any]:
        """The caller has their locks. Their last owners may have stored some."""
        found = {index: self._read(index) for index in indices}
        if absent := [index for index, sample in found.items() if sample is _ABSENT]:
            pid = os.getpid()
            for index in absent:
                self._index[index, _START] = pid
            samples = compute(absent)
            made = [records.Record(packing.pack(sample, packing.ELEMENTS_ONLY)) for sample in samples]
            stored = self._add(absent, made) if self._file is None else self._add_to_file(absent, made, self._file)
            copies = [*map(records.read, stored), *map(packing.private_copy, samples[len(stored) :])]
            found.update(zip(absent, copies, strict=True))
        return found

    def _read(self, index: int) -> Any:
        if self._file is not None:
            return _ABSENT if (data := self._file.read_one(index)) is None else records.read(data)
        if not (stop := self._index[index, _STOP]):
            return _ABSENT
        core.fence()
        return records.read(self._heap.bytes[self._index[index, _START] : stop].copy())

    def _patience(self, index: int | None) -> Callable[[], bool]:
        """Whether to go on waiting for a sample's lock, or for the heap's. Its owner may be stopped for days."""
        until = time.monotonic() + _PATIENCE * (not self._has_met_a_stopped_job)

        def is_worth_waiting() -> bool:
            if time.monotonic() < until:
                return True
            return index is not None and procfs.is_running(self._index[index, _START])

        return is_worth_waiting

    def _add_to_file(self, indices: list[int], made: list[records.Record], file: SampleFile) -> list[Array]:
        stored = []
        for index, record in zip(indices, made, strict=True):
            if (data := file.add(index, record, self._max_bytes)) is None:
                self._is_full = True
                break
            stored.append(data)
        return stored

    def _add(self, indices: list[int], made: list[records.Record]) -> list[Array]:
        """Store as many as there is room for, and return a copy of those."""
        heap, starts, stored = self._heap, [], []
        try:
            with heap.locked(0, self._patience(None)):
                for record in made:
                    stop = (start := round_up(heap.used, packing.ALIGNMENT)) + record.size
                    if self._max_bytes is not None and stop > self._max_bytes:
                        raise StoreFullError("past max_bytes")
                    heap.reserve(stop)
                    heap.used = stop
                    starts.append(start)
            self._has_met_a_stopped_job = False
        except Busy:
            self._has_met_a_stopped_job = True
        except (StoreFullError, NotFoundError):
            self._is_full = True
        for index, record, start in zip(indices, made, starts, strict=False):
            record.write(data := heap.bytes[start : start + record.size])
            self._index[index, _START] = start
            core.fence()
            self._index[index, _STOP] = start + record.size
            stored.append(data.copy())
        return stored
