"""Stacking samples into slots, and sending a batch from a worker to its consumer.

A batch is a message that unpickles itself, so it can also go through the queues of a loader that another library has
built. Its worker keeps each slot until the consumer has read it, so one that is never read holds nothing.
"""

import itertools
import math
import multiprocessing
import operator
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmarray._arrays import Array, OnGpu, dtypes, layout, memories
from shmarray._client import store as stores
from shmarray._core import core
from shmarray._gpu import interface as gpu
from shmarray._interop.multiprocessing import REDUCERS
from shmarray._os import native, process
from shmarray._pickling import packing, records
from shmarray._transport import messages, slots
from shmarray._transport.messages import SMALLEST_IN_SLOT, Block
from shmarray.data import _blocks

# In batches: how long a worker keeps a slot that has not come back, or that it has no use for.
_LONGEST_IDLE = 8
# With more late slots than this, the consumer pauses, in case it only keeps the releasing thread from running.
_MOST_LATE = 2
_PATIENCE_FOR_LATE_SLOTS = 0.002
_OWNED = "_shmarray_slots"
_OPTIONS = packing.BATCH._replace(reducers=REDUCERS)


class Worker(process.State):
    # None unless this process is one.
    pool: slots.Pool | None = None
    batches_sent = 0

    def __init__(self) -> None:
        # What `allocate` has given out since the last batch.
        self.leases: list[weakref.ref[core.Lease]] = []


def become_worker(store_path: str) -> None:
    if (worker := process.current[Worker]).pool is None:
        native.stop_yielding()
        worker.pool = slots.Pool(stores.at(store_path), lambda: worker.batches_sent)


def is_worker() -> bool:
    return process.current[Worker].pool is not None


def allocate(shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
    """An array for a batch: in a slot, if this is a worker and it is worth one."""
    size, worker = math.prod(shape) * dtype.itemsize, process.current[Worker]
    if worker.pool is None or size < SMALLEST_IN_SLOT or dtype.hasobject:
        return np.empty(shape, dtype)
    worker.leases.append(weakref.ref(lease := worker.pool.take(size)))
    return memories.array_in(lease, shape, dtype)


def stack(samples: Sequence[Any]) -> Array | None:
    """None unless all are plain arrays of one shape and dtype, with at least one axis."""
    if type(first := samples[0]) is not np.ndarray or not first.ndim or first.dtype.hasobject:
        return None
    # A ragged batch usually shows it here, before it has been given a slot.
    if getattr(samples[-1], "shape", None) != first.shape:
        return None
    batch = allocate((len(samples), *first.shape), first.dtype)
    return batch if core.stack(tuple(samples), batch) else None


class Batch:
    """A worker makes one, and it is unpickled as the batch. It never refers to the data set's arrays."""

    def __init__(self, batch: object, pinned: bool, *, pins_small_ones: bool = True) -> None:
        packed, worker = packing.pack(batch, _OPTIONS), process.current[Worker]
        assert worker.pool is not None
        if OnGpu in map(type, packed.leaves):
            self._reduced: Any = operator.getitem, ([batch], 0)
            return
        message, made, small = messages.Message(packed, worker.pool), _Made(worker.leases), []
        for block in _blocks.of(packed):
            if block.size < SMALLEST_IN_SLOT and pinned and pins_small_ones and block.size:
                small.append(block)
            elif block.size >= SMALLEST_IN_SLOT and (found := made.find(block)):
                message.add_in_slot(block, *found)
            else:
                message.add_copy(block)
        if small:
            *starts, size = itertools.accumulate((b.size + -b.size % packing.ALIGNMENT for b in small), initial=0)
            lease = worker.pool.take(size)
            for block, start in zip(small, starts, strict=True):
                block.write(lease, start)
                message.add_in_slot(block, lease, start)
        self._reduced = _receive, (worker.pool.store.path, os.getpid(), pinned, *message.finish())
        for lease in message.leases.values():
            lease.slot.add_users(slots.UNREAD)
        worker.leases.clear()
        worker.batches_sent += 1
        worker.pool.expire(worker.batches_sent - _LONGEST_IDLE)

    def __reduce__(self) -> Any:
        return self._reduced


class _Made:
    """Finds the blocks that were made in a slot."""

    def __init__(self, leases: list[weakref.ref[core.Lease]]) -> None:
        self._leases, self._taken = leases, list[tuple[int, int]]()

    def find(self, block: Block) -> tuple[core.Lease, int] | None:
        _, first, offset, _ = block.members[0]
        stop = (start := layout.address_of(first) - offset) + block.size
        for lease in filter(None, (reference() for reference in self._leases)):
            if 0 <= start - lease.base.address < lease.slot.capacity:
                # Two that are to be separate must not share memory.
                if not _blocks.lies_as_planned(block) or any(start < high and low < stop for low, high in self._taken):
                    return None
                self._taken.append((start, stop))
                return lease, start - lease.base.address
        return None


class Consumer(process.State):
    """A pinned slot may still be the source of a copy when its last view dies, on a stream that nobody has told us of.

    So it has a second lease. At the next batch, that one is left to die after all that the GPUs then have queued.
    """

    def __init__(self) -> None:
        self.by_worker = core.WeakTable[int, _Mapped]()
        self.late = core.WeakTable[int, core.Lease]()

    def return_after_queued_work(self) -> None:
        ended = []
        with process.guard():
            for pinned in (mapped.pinned for mapped in self.by_worker.values()):
                ended += [pinned.pop(key)[1] for key, (first, _) in list(pinned.items()) if first() is None]
        if ended:
            # While a slot is late, its worker makes new ones, and each must be pinned.
            patience = _PATIENCE_FOR_LATE_SLOTS * (self.late.count() > _MOST_LATE)
            for index in range(len(ended)):
                self.late[id(ended[index])] = ended[index]
            gpu.keep_for_all_work(ended, patience)


class _Mapped(slots.Mapped):
    """One worker's slots, which stay mapped for as long as it uses them."""

    def clear(self) -> None:
        super().clear()
        self.pinned: dict[str, tuple[weakref.ref[core.Lease], core.Lease]] = {}


def _receive(store_path: str, worker: int, pinned: bool, head: bytes, data: bytearray) -> Any:
    header, mapped = records.decode(head), _mapped_for(worker, store_path)
    mapped.expire(0)
    if pinned:
        process.current[Consumer].return_after_queued_work()
    known, opened = set(mapped.by_id), messages.open_sources(header, mapped, False)
    for lease in (each for each in opened if type(each) is core.Lease):
        if pinned:
            mapped.pinned[lease.base.id] = weakref.ref(lease), lease.slot.lease(lease.base)
            if lease.base.id not in known:
                gpu.pin_whole(lease.base)
        lease.slot.add_users(-slots.UNREAD)
    return messages.read(header, data, opened, False)


def _mapped_for(worker: int, store_path: str) -> _Mapped:
    by_worker = process.current[Consumer].by_worker
    if (mapped := by_worker.get(worker)) is None:
        mapped = _Mapped(stores.at(store_path), int)
        # The worker's Process owns them, so that they go when the loader is done with it, whoever's loader it is.
        for child in multiprocessing.active_children():
            if child.pid == worker:
                vars(child)[_OWNED] = by_worker[worker] = mapped
    return mapped


def forget(worker: object) -> None:
    """Unmap the slots of a worker's `multiprocessing.Process` that has left."""
    vars(worker).pop(_OWNED, None)
