"""Sending and receiving on a ring, and waiting until that is possible. Each has a blocking and an asyncio form."""

import math
import pickle
import queue
import time
import weakref
from typing import Any

import numpy as np

from shmarray._arrays import Array, dtypes, places
from shmarray._client import attachment
from shmarray._client.part_locks import BRIEFLY, Busy
from shmarray._errors import NotFoundError
from shmarray._os import fork, weak
from shmarray._pickling import values
from shmarray._transport import envelopes, slots
from shmarray._transport.envelopes import Delivery, Parcel
from shmarray._transport.errors import ShutDownError
from shmarray._transport.ring import Record, Ring, Rules
from shmarray._transport.stream_slots import Mapped, Pool

_NOTHING = object()
# How long a task sleeps before it tries a taken lock again.
_PAUSE = 0.002


class Sender:
    def __init__(self, ring: Ring, maxsize: int) -> None:
        self._ring, self._pool = ring, Pool(ring, maxsize)

    def loan(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
        lease = self._pool.take(math.prod(shape) * dtype.itemsize)
        lease.pool = self._pool.token
        slots.export_at_fork(lease)
        return np.ndarray(shape, dtype, lease)

    def send(self, obj: object, until: float) -> None:
        """Raises `queue.Full` at the monotonic time `until`."""
        ring, bell, has_waited = self._ring, self._ring.room_bell, False
        message: list[Any] = [envelopes.pack(obj, for_topic=ring.is_topic)]
        try:
            while True:
                seen = bell.count[0]
                if self._try(message, until):
                    return
                self._before_waiting(has_waited)
                if time.monotonic() >= until:
                    raise queue.Full
                has_waited = True
                bell.wait(seen, until)
        except Busy:
            raise queue.Full from None

    async def asend(self, obj: object) -> None:
        import asyncio

        # Other tasks get a turn even if there is always room.
        await asyncio.sleep(0)
        ring, bell, has_waited = self._ring, self._ring.room_bell, False
        message: list[Any] = [envelopes.pack(obj, for_topic=ring.is_topic)]
        while True:
            seen = bell.count[0]
            try:
                if self._try(message, BRIEFLY):
                    return
            except Busy:
                await asyncio.sleep(_PAUSE)
                continue
            self._before_waiting(has_waited)
            has_waited = True
            await bell.await_ring(seen)

    def _before_waiting(self, has_waited: bool) -> None:
        if not has_waited:
            # In case the writer that filled the stream was killed before it rang.
            self._ring.record_bell.ring()
        self._ring.watch_slowest()

    def _try(self, message: list[Any], until: float) -> bool:
        """`message` has the packed object, and then its parcel once that is made."""
        ring, packed = self._ring, message[0]
        if envelopes.is_small_pickle(packed):
            return ring.append(packed.pickle, b"", None, until)
        if len(message) == 1:
            # Copied only when there is room, so that a waiting writer has no slot.
            if ring.is_full():
                return False
            # A dead daemon's overflow memory looks usable until the next daemon has started.
            attachment.supervised(ring.store)
            message.append(Parcel(packed, ring, self._pool))
        try:
            return ring.append(message[1].body, message[1].holds, message[1].slot, until)
        except NotFoundError:
            # A slot or an array was overflow memory, and has left the store with a daemon that died.
            self._pool.clear()
            message[1] = parcel = Parcel(packed, ring, self._pool, checks_sources=True)
            return ring.append(parcel.body, parcel.holds, parcel.slot, until)


class Receiver:
    def __init__(self, ring: Ring, reader: int) -> None:
        self.ring, self.reader, self._mapped = ring, reader, Mapped(ring.store)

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

        # Other tasks get a turn even if there is always a message.
        await asyncio.sleep(0)
        bell, has_waited = self.ring.record_bell, False
        while True:
            seen = bell.count[0]
            try:
                if (obj := self._try(BRIEFLY)) is not _NOTHING:
                    return obj
            except Busy:
                await asyncio.sleep(_PAUSE)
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
        ring.shrink_if_nearly_empty()
        while (record := ring.peek(reader)) is not None:
            if envelopes.is_pickle(record.body):
                if ring.claim(reader, record, None, until):
                    return pickle.loads(record.body)
                continue
            try:
                delivery = Delivery(record.body, ring, self._mapped)
            except NotFoundError:
                self._skip(record, until)
                continue
            if ring.claim(reader, record, delivery.slot, until):
                delivery.accept(reader)
                if record.holds:
                    ring.release_if_last(record)
                return delivery.open()
        if ring.has_ended(reader, until):
            raise ShutDownError("this stream has been shut down, and has no more messages")
        return _NOTHING

    def _skip(self, record: Record, until: float) -> None:
        """Usually another reader has had it, or it was dropped."""
        if self.ring.claim(self.reader, record, None, until):
            raise NotFoundError(
                "a message was lost, because its arrays were in overflow or GPU memory and the daemon died. "
                "The next call gives the next message"
            ) from None


class Ends:
    """One process's side of a stream. All its handles on that stream share this, and so their slots."""

    def __init__(self, header: Array, rules: Rules) -> None:
        self.ring = Ring(header, rules)
        self.sender = Sender(self.ring, rules.maxsize)
        self.receiver = Receiver(self.ring, 0)


_ends: dict[str, weakref.ref[Ends]] = {}


def ends_of(header: Array, rules: Rules) -> Ends:
    place = places.locate(header)
    if place is None or not place.memory.descriptor.grows:
        raise TypeError("a Queue or a Topic cannot be copied; send it through multiprocessing, or attach it by name")
    segment = place.memory.id
    if segment in _ends and (ends := _ends[segment]()) is not None:
        return ends
    # Writable whatever the mode, since reading a message changes the ring.
    ends = Ends(values.rebuild(attachment.by_id(place.memory.store, segment, "r+", through_hold=True)), rules)
    with fork.guard:
        weak.prune_dict(_ends)
        _ends[segment] = weakref.ref(ends)
    return ends
