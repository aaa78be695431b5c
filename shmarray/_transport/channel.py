"""The channel: one process's side of a ring. It is under `Queue`, `Topic` and both loaders."""

import math
import os
import queue
import weakref
from typing import Any

import numpy as np

from shmarray._arrays import Array, dtypes, memories
from shmarray._client import Mapping, attachment, creation, store as stores
from shmarray._client.backings.user_file import FileGoneError
from shmarray._core import core
from shmarray._errors import Error, NotFoundError
from shmarray._gpu import interface as gpu
from shmarray._os import process
from shmarray._pickling import moved, records
from shmarray._transport import messages, ring as rings, snapshots
from shmarray._transport.errors import ShutDownError
from shmarray._transport.slots import Mapped, StreamPool
from shmarray._transport.snapshots import LargeArray, Snapshot


class Channel:
    def __init__(self, mapping: Mapping) -> None:
        self.ring = ring = rings.Ring(mapping, mapping.id)
        self.pool, self.receiver = StreamPool(ring.store, ring), Receiver(ring, 0)

    def __reduce__(self) -> Any:
        """For a child whose parent keeps it."""
        return _attach, (self.ring.store.raw_path, self.ring.id)

    def loan(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
        process.notice_fork()
        self.pool.settle()
        lease = self.pool.take(math.prod(shape) * dtype.itemsize)
        array = memories.array_in(lease, shape, dtype)
        lease.loaned, lease.base.loan = weakref.ref(array), weakref.ref(lease)
        return array

    def send(self, obj: object, until: float, copy: bool) -> None:
        """Raises `queue.Full` at the monotonic time `until`."""
        self._send(snapshots.pack(obj, self.ring.is_topic, copy), until, copy)

    def send_pickle(self, pickled: bytes) -> None:
        """The reader gets its object."""
        self._send(snapshots.pack_pickle(pickled), math.inf, False)

    def _send(self, packed: Any, until: float, copy: bool) -> None:
        if type(packed) is tuple and self.ring.append(packed[0], packed[1], b"", until > 0) > 0:
            return
        sending = _Sending(self, packed, copy, until > 0 and type(packed) is not tuple)
        if not self.ring.room_bell.wait_for(sending.attempt, until):
            raise queue.Full

    async def asend(self, obj: object, copy: bool) -> None:
        import asyncio

        from shmarray._client.async_connection import in_thread
        from shmarray._client.turns import turn

        # Copied at once, since other tasks may change the object during a wait.
        sending = _Sending(self, snapshots.pack(obj, self.ring.is_topic, copy), copy, False)
        arrays_on_gpu = sending.take_snapshot()
        async with turn(id(self)):
            if arrays_on_gpu:
                await asyncio.shield(in_thread(gpu.before_handing_over, arrays_on_gpu))
            await self.ring.room_bell.await_for(sending.attempt)


class _Sending:
    """One message, until the ring has room for it."""

    _snapshot: Snapshot | LargeArray | None = None

    def __init__(self, channel: Channel, packed: Any, copy: bool, spins: bool) -> None:
        self._ring, self._pool, self._packed, self._copy, self._spins = channel.ring, channel.pool, packed, copy, spins

    def take_snapshot(self, checks_sources: bool = False) -> list[Array]:
        """Returns its arrays if queued GPU work must run before it is sent."""
        if type(packed := self._packed) is tuple:
            self._packed = packed[0], None if packed[1] is None else packed[1].tobytes()
            return []
        # A child that C code has forked must not fill the slots of its parent's pool.
        process.notice_fork()
        self._pool.settle()
        if type(packed) is LargeArray:
            self._snapshot = packed.copy_to(self._pool)
            return []
        self._snapshot = Snapshot(packed, self._pool, self._copy, checks_sources)
        return packed.leaves if self._snapshot.is_on_gpu else []

    def attempt(self) -> bool:
        ring, spins, self._spins = self._ring, self._spins, False
        if ring.is_topic:
            ring.subscribers.slowest(ring)
        # Copied only when there is room, so that a waiting writer has no slot.
        if ring.has_room(spins) and not ring.is_shut and self._append() > 0:
            return True
        if ring.is_shut:
            raise ShutDownError("this stream has been shut down, and takes no more messages")
        ring.subscribers.watch_slowest(ring, ring.room_bell)
        # In case the writer that filled the stream was killed before it rang.
        ring.message_bell.ring()
        return False

    def _append(self) -> int:
        if type(self._packed) is tuple:
            return self._ring.append(self._packed[0], self._packed[1], b"", False)
        if self._snapshot is None and (arrays_on_gpu := self.take_snapshot()):
            gpu.before_handing_over(arrays_on_gpu)
        try:
            return self._append_snapshot()
        except NotFoundError:
            # A slot or an array was overflow memory, and has left the store with a daemon and its keeper.
            self._pool.clear()
            self.take_snapshot(checks_sources=True)
            return self._append_snapshot()

    def _append_snapshot(self) -> int:
        snapshot, until = self._snapshot, 0
        assert snapshot is not None
        # Before it can be read, and until it is known to have been. A Ctrl-C in between only costs these slots.
        unread = [core.Unread(lease.slot) for lease in snapshot.leases.values()]
        try:
            until = self._ring.append(snapshot.head, snapshot.data, snapshot.holds, False)
        except OSError as error:
            raise error if isinstance(error, Error) else creation.explain_link(self._ring.store, error) from None
        self._pool.note_sent(unread, until)
        if until > 0:
            snapshot.sent(self._ring.is_topic)
        return until


class Receiver(core.Reader):
    def __init__(self, ring: rings.Ring, reader: int) -> None:
        self._mapped, self._is_readonly = Mapped(ring.store), ring.is_topic

    def receive(self, until: float) -> Any:
        """Raises `queue.Empty` at the monotonic time `until`."""
        if type(record := self.take(until > 0)) is bytes:
            return moved.loads(record)
        if not (found := (record and self._read(record)) or self.ring.message_bell.wait_for(self._attempt, until)):
            raise queue.Empty
        return found.pop()

    async def areceive(self) -> Any:
        from shmarray._client.turns import turn

        async with turn(id(self)):
            return (await self.ring.message_bell.await_for(self._attempt)).pop()

    def _attempt(self) -> list[Any]:
        """The next message in a list, if there is one."""
        has_ended = self.ring.is_shut
        while (record := self.take(False)) is not None:
            if found := [moved.loads(record)] if isinstance(record, bytes) else self._read(record):
                return found
        if has_ended:
            raise ShutDownError("this stream has been shut down, and has no more messages")
        if self.ring.has_room(False):
            # In case the reader that made room was killed before it rang.
            self.ring.room_bell.ring()
        return []

    def _read(self, record: Any) -> list[Any]:
        """Empty if another reader has had it meanwhile, or it was dropped."""
        (head, data, unclaimed), readonly = record, self._is_readonly
        if head is None:
            return self._skip(unclaimed, None)
        try:
            if (plain := records.plain_layout(head)) is None:
                opened = messages.open_sources(header := records.decode(head), self._mapped, readonly)
            elif unclaimed:
                data = self._mapped.lease(data.decode(), readonly)
            elif readonly:
                data = core.ReadOnly(data)
        except NotFoundError as error:
            return self._skip(unclaimed, error)
        if unclaimed:
            self.ring.subscribers.end_dead_before(self.ring, unclaimed)
            if not self.claim(unclaimed):
                return []
        if plain is None:
            return [messages.read(header, data, opened, readonly)]
        array: Array = np.ndarray(plain[0], plain[1], data)
        if readonly:
            array.flags.writeable = False
        return [array]

    def _skip(self, number: int, error: NotFoundError | None) -> list[Any]:
        if not self.claim(number):
            return []
        died = "it was in overflow or GPU memory and the daemon died with its keeper"
        cause = error if isinstance(error, FileGoneError) else died
        raise NotFoundError(f"a message was lost, because {cause}. The next call gives the next message") from None


class Channels(process.State):
    is_inherited = True

    def __init__(self) -> None:
        self.by_id = core.WeakTable[str, Channel]()


def over(mapping: Mapping) -> Channel:
    """All of a process's handles on one ring share this, and so their slots."""
    if (channel := process.current[Channels].by_id.get(mapping.id)) is None:
        channel = process.current[Channels].by_id[mapping.id] = Channel(mapping)
    return channel


def create() -> Channel:
    """A queue with no limit."""
    return over(rings.create(stores.current(), rings.Rules()))


def _attach(store_path: bytes, segment: str) -> Channel:
    return over(attachment.on_host.by_id(stores.at(os.fsdecode(store_path)), segment, "r+", through_hold=False))
