"""Stacking samples into slots, and sending a batch from a worker to its consumer."""

import itertools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmarray._arrays import Array, OnGpu, dtypes, layout
from shmarray._client import store as stores
from shmarray._interop.multiprocessing import REDUCERS
from shmarray._os import native, process
from shmarray._pickling import packing
from shmarray._transport import blocks, slots, worker_slots
from shmarray._transport.blocks import Block

# A small array's bytes or a large one's slot, and then the offset, dtype, shape and strides.
_Leaf = tuple[bytearray | int, int, dtypes.Spelling, tuple[int, ...], tuple[int, ...]]

# For samples up to this size, joining bytes and copying those is quicker than NumPy's one copy.
_LARGEST_JOINED = 1024
_OPTIONS = packing.BATCH._replace(reducers=REDUCERS)


class Sender(process.State):
    # None unless this process is a worker.
    pool: worker_slots.Pool | None = None


def become_worker(store_path: str) -> None:
    if not is_worker():
        native.stop_yielding()
        process.current[Sender].pool = worker_slots.Pool(stores.at(store_path))


def is_worker() -> bool:
    return process.current[Sender].pool is not None


def allocate(shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
    """An array for a batch: in a slot, if this is a worker and it is worth one."""
    size = math.prod(shape) * dtype.itemsize
    if (pool := process.current[Sender].pool) is None or size < slots.SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pool.take(size))


def stack(samples: Sequence[Any]) -> Array | None:
    """None unless all are plain arrays of one shape and dtype, with at least one axis."""
    first, count = samples[0], len(samples)
    # Lists and `count` are several times as quick as sets, which would hash each dtype and shape.
    if [*map(type, samples)].count(np.ndarray) < count or not first.ndim:
        return None
    if [s.dtype for s in samples].count(first.dtype) < count or [s.shape for s in samples].count(first.shape) < count:
        return None
    batch = allocate((count, *first.shape), first.dtype)
    if 0 < first.nbytes <= _LARGEST_JOINED and first.dtype.kind in "biufc":
        try:
            batch.data.cast("B")[:] = b"".join(samples)
            return batch
        except (TypeError, ValueError):  # One has gaps.
            pass
    # np.stack would first make a view of each sample.
    np.concatenate(samples, out=batch.reshape(count * len(first), *first.shape[1:]))
    return batch


class Message:
    """A worker makes one from a batch, and it is unpickled as that batch. It never refers to the data set's arrays."""

    def __init__(self, batch: object, pinned: bool, *, pins_small_ones: bool = True) -> None:
        pool = process.current[Sender].pool
        assert pool is not None
        packed = packing.pack(batch, _OPTIONS)
        if OnGpu in map(type, packed.leaves):
            self._reduced: Any = operator.getitem, ([batch], 0)
            return
        used: dict[slots.Slot, int] = {}
        leaves: dict[int, _Leaf] = {}
        for block, home, start in _place(pool, blocks.of(packed), 1 if pinned and pins_small_ones else slots.SMALLEST):
            where = home if isinstance(home, bytearray) else used.setdefault(home, len(used))
            for index, array, offset, strides in block.members:
                leaves[index] = where, start + offset, dtypes.encode(array.dtype), array.shape, strides
        ids, dropped = [slot.mapping.id for slot in used], pool.send(list(used))
        table = [leaves[index] for index in range(len(leaves))]
        arguments = pool.store.path, os.getpid(), ids, dropped, pinned, packed.type, table, packed.pickle
        self._reduced = _receive, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def _place(
    pool: worker_slots.Pool, parts: list[Block], smallest: int
) -> Iterator[tuple[Block, slots.Slot | bytearray, int]]:
    """Small blocks are left for the pipe. Large ones that are not in a slot yet are copied into one together."""
    to_copy: list[Block] = []
    taken: list[tuple[int, int]] = []
    for block in parts:
        if block.size < smallest:
            block.write(data := bytearray(block.size), 0)
            yield block, data, 0
            continue
        _, first, offset, _ = block.members[0]
        if (slot := pool.unsent(first)) is not None and block.lies_as_planned():
            stop = (start := layout.address_of(first) - offset) + block.size
            # Otherwise two that are to be separate would share memory.
            if not any(start < high and low < stop for low, high in taken):
                taken.append((start, stop))
                yield block, slot, slots.offset_in(slot.mapping, first) - offset
                continue
        to_copy.append(block)
    if to_copy:
        *starts, size = itertools.accumulate(
            (block.size + -block.size % packing.ALIGNMENT for block in to_copy), initial=0
        )
        lease = pool.take(size)
        for block, start in zip(to_copy, starts, strict=True):
            block.write(lease, start)
            yield block, lease.slot, start


def _receive(
    store_path: str,
    worker: int,
    ids: list[str],
    dropped: list[str],
    pinned: bool,
    kind: str,
    leaves: list[_Leaf],
    pickled: bytes | None,
) -> Any:
    leases = worker_slots.receive(stores.at(store_path), worker, ids, dropped, pinned) if ids or dropped else []
    arrays = [
        np.ndarray(shape, dtypes.decode(dtype), leases[where] if isinstance(where, int) else where, offset, strides)
        for where, offset, dtype, shape, strides in leaves
    ]
    return packing.unpack(kind, arrays, pickled)
