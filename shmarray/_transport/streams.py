"""Sending and receiving on a ring, and waiting until that is possible. Each has a blocking and an asyncio form."""

import math
import queue
import time
import weakref
from typing import Any

import numpy as np

from shmarray._arrays import Array, dtypes, places
from shmarray._client import attachment
from shmarray._client.backings.user_file import FileGoneError
from shmarray._client.part_locks import BRIEFLY, Busy
from shmarray._core import core
from shmarray._errors import NotFoundError
from shmarray._gpu import interface as gpu
from shmarray._os import process
from shmarray._pickling import moved, values
from shmarray._transport import envelopes
from shmarray._transport.envelopes import PICKLE_BEGINS, Parcel
from shmarray._transport.errors import ShutDownError
from shmarray._transport.ring import Record, Ring, Rules
from shmarray._transport.stream_slots import Mapped, Pool, lease_for

_NOTHING = object()
# How long a task sleeps before it tries a taken lock again.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05


class Sender:
    def __init__(self, ring: Ring, maxsize: int) -> None:
        self._ring, self._pool = ring, Pool(ring, maxsize)

    def loan(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
        process.notice_fork()
        lease = self._pool.lend(math.prod(shape) * dtype.itemsize)
        array: Array = np.ndarray(shape, dtype, lease)
        lease.loaned = weakref.ref(array)
        return array

    def send(self, obj: object, until: float, copy: bool) -> None:
        """Raises `queue.Full` at the monotonic time `until`."""
        # A child that C code has forked must not fill the slots of its parent's pool.
        process.notice_fork()
        ring, bell, has_waited = self._ring, self._ring.room_bell, False
        packed = envelopes.pack(obj, ring.is_topic, copy)
        parcel: list[bytes | Parcel] = [packed] if isinstance(packed, bytes) else []
        try:
            while True:
                seen = bell.count[0]
                # Copied only when there is room, so that a waiting writer has no slot.
                if not parcel and not isinstance(packed, bytes) and not ring.is_full():
                    parcel.append(made := Parcel(packed, ring, self._pool, copy))
                    if made.is_on_gpu:
                        gpu.before_handing_over(packed.leaves)
                if parcel and self._try(parcel, until):
                    return
                self._before_waiting(has_waited)
                if time.monotonic() >= until:
                    raise queue.Full
                has_waited = True
                bell.wait(seen, until)
        except Busy:
            raise queue.Full from None
        finally:
            self._put_back(parcel)

    async def asend(self, obj: object, copy: bool) -> None:
        import asyncio

        from shmarray._client.async_connection import in_thread
        from shmarray._client.turns import turn

        process.notice_fork()
        ring, bell, has_waited, pause = self._ring, self._ring.room_bell, False, _FIRST_PAUSE
        packed = envelopes.pack(obj, ring.is_topic, copy)
        # Copied at once, since other tasks may change the object during a wait.
        parcel = [packed if isinstance(packed, bytes) else Parcel(packed, ring, self._pool, copy)]
        try:
            async with turn(id(self)):
                # Other tasks run even if there is always room.
                await asyncio.sleep(0)
                if isinstance(parcel[0], Parcel) and parcel[0].is_on_gpu:
                    await asyncio.shield(in_thread(gpu.before_handing_over, parcel[0].packed.leaves))
                while True:
                    seen = bell.count[0]
                    try:
                        if self._try(parcel, BRIEFLY):
                            return
                    except Busy:
                        await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                        continue
                    self._before_waiting(has_waited)
                    has_waited = True
                    await bell.await_ring(seen)
        finally:
            self._put_back(parcel)

    def _before_waiting(self, has_waited: bool) -> None:
        if not has_waited:
            # In case the writer that filled the stream was killed before it rang.
            self._ring.record_bell.ring()

    def _try(self, parcels: list[bytes | Parcel], until: float) -> bool:
        """The list has one parcel, which this may replace."""
        ring, (parcel,) = self._ring, parcels
        if isinstance(parcel, bytes):
            return ring.append(parcel, "", None, until)
        try:
            is_added = ring.append(parcel.body, parcel.holds, parcel.slot, until)
        except NotFoundError:
            # A slot or an array was overflow memory, and has left the store with a daemon and its keeper.
            self._pool.clear()
            parcels[0] = parcel = Parcel(parcel.packed, ring, self._pool, parcel.copy, checks_sources=True)
            is_added = ring.append(parcel.body, parcel.holds, parcel.slot, until)
        if is_added and parcel.loans:
            parcel.sent(ring.is_topic)
        return is_added

    def _put_back(self, parcels: list[bytes | Parcel]) -> None:
        if (
            parcels
            and not isinstance(parcel := parcels.pop(), bytes)
            and parcel.slot is not None
            and not parcel.is_loan
        ):
            self._pool.put_back(parcel.slot)


class Receiver:
    def __init__(self, ring: Ring, reader: int) -> None:
        self.ring, self.reader, self._mapped = ring, reader, Mapped(ring.store)
        self.lock = ring.cursor_lock(reader)

    def receive(self, until: float) -> Any:
        """Raises `queue.Empty` at the monotonic time `until`."""
        bell, has_waited = self.ring.record_bell, False
        try:
            while True:
                seen = bell.count[0]
                if (obj := self._try(until)) is not _NOTHING:
                    return obj
                self._before_waiting(has_waited)
                if time.monotonic() >= until:
                    raise queue.Empty
                has_waited = True
                bell.wait(seen, until)
        except Busy:
            raise queue.Empty from None

    async def areceive(self) -> Any:
        """Nothing is awaited once a message is claimed, so cancelling loses none."""
        import asyncio

        from shmarray._client.turns import turn

        bell, has_waited, pause = self.ring.record_bell, False, _FIRST_PAUSE
        async with turn(id(self)):
            # Other tasks run even if there is always a message.
            await asyncio.sleep(0)
            while True:
                seen = bell.count[0]
                try:
                    if (obj := self._try(BRIEFLY)) is not _NOTHING:
                        return obj
                except Busy:
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                    continue
                self._before_waiting(has_waited)
                has_waited = True
                await bell.await_ring(seen)

    def _before_waiting(self, has_waited: bool) -> None:
        if self.ring.waits and not has_waited:
            # In case the reader that emptied the stream was killed before it rang.
            self.ring.room_bell.ring()

    def _try(self, until: float) -> Any:
        ring, reader = self.ring, self.reader
        while (record := ring.peek(reader)) is not None:
            if (body := record[2])[0] == PICKLE_BEGINS:
                if ring.claim(reader, self.lock, record, None, until):
                    return moved.loads(body)
                continue
            process.notice_fork()
            envelope, slot, lease = envelopes.decode(body), None, None
            try:
                if envelope.slot is not None:
                    slot, mapping = self._mapped.open(envelope.slot, ring.is_topic)
                sources = envelopes.map_sources(envelope, ring, self._mapped) if envelope.sources else []
            except NotFoundError as error:
                self._skip(record, until, error)
                continue
            if ring.claim(reader, self.lock, record, slot, until):
                if slot is not None:
                    lease = lease_for(slot, reader, mapping)
                    lease.hops = envelope.hops
                return envelopes.unpack(envelope, lease, sources, ring.is_topic)
        if ring.has_ended(reader, until):
            raise ShutDownError("this stream has been shut down, and has no more messages")
        return _NOTHING

    def _skip(self, record: Record, until: float, error: NotFoundError) -> None:
        """Usually another reader has had it, or it was dropped."""
        if self.ring.claim(self.reader, self.lock, record, None, until):
            died = "its arrays were in overflow or GPU memory and the daemon died with its keeper"
            cause = error if isinstance(error, FileGoneError) else died
            raise NotFoundError(f"a message was lost, because {cause}. The next call gives the next message") from None


class Ends:
    """One process's side of a stream. All its handles on that stream share this, and so their slots."""

    def __init__(self, header: Array, rules: Rules) -> None:
        self.ring = Ring(header, rules)
        self.sender = Sender(self.ring, rules.maxsize)
        self.receiver = Receiver(self.ring, 0)


class Streams(process.State):
    is_inherited = True

    def __init__(self) -> None:
        self.by_id = core.WeakTable[str, Ends]()


def ends_of(header: Array, rules: Rules) -> Ends:
    place = places.locate(header)
    if place is None or not place.memory.descriptor.grows:
        raise TypeError("a Queue or a Topic cannot be copied; send it through multiprocessing, or attach it by name")
    segment, known = place.memory.id, process.current[Streams].by_id
    if (ends := known.get(segment)) is not None:
        return ends
    # Writable whatever the mode, since reading a message changes the ring.
    ends = Ends(values.rebuild(attachment.on_host.by_id(place.memory.store, segment, "r+", through_hold=True)), rules)
    known[segment] = ends
    return ends
