"""The ring: the records of a stream, in order, in one growing segment. docs/format.md has its layout.

A *position* counts the bytes ever written, and its place in the ring is that modulo the ring's size. Each reader has a
*cursor*, the position of its next record. All readers of a queue share cursor 0, and each subscriber has its own.

    RELEASED <= OLDEST <= a cursor, unless it has fallen behind <= TAIL

- Writers take one lock. A writer writes a record past TAIL, links the holds that it lists, and then stores TAIL. If it
  is killed before that store, the next writer removes those holds, and the record never was.
- A reader copies a record with no lock. The copy is good if OLDEST has not passed it and the ring has not been resized
  meanwhile. The reader then *claims* it, by moving the cursor under that cursor's own lock.
- So no writer waits for a reader's lock. To drop a record, a writer only moves OLDEST.
- The last reader of a record removes its holds. Before a writer reuses the room, it removes any that are left.
"""

import contextlib
from typing import NamedTuple

from shmarray._arrays import Array
from shmarray._arrays.growing import Growing
from shmarray._client import Store, attachment, creation, mapping as mappings
from shmarray._client.part_locks import BRIEFLY, Busy, ShortLock
from shmarray._core import core
from shmarray._errors import Error, StoreFullError
from shmarray._store import holds, sizes
from shmarray._store.directory import Directory
from shmarray._transport.bells import Bell
from shmarray._transport.errors import ShutDownError
from shmarray._transport.slots import Slot
from shmarray._transport.subscribers import Subscribers

# The words. HELD_UNTIL is the end of the last record that has holds. LAYOUT is a count of resizes, above a byte that
# has the ring's size as a power of two.
_TAIL, _OLDEST, _RELEASED, _HELD_UNTIL, _LAYOUT, _IS_SHUT = range(6)
_RECORD_BELL, _ROOM_BELL = 64, 128
# For a queue: its readers have removed the holds of every record before this position.
_DONE = 24
# For each reader: a byte that is 1 once it has been used, its cursor or 0, and the records that it has accounted for.
_MARKS, _CURSORS, _COUNTS = 256, 512, 2560
_RECORDS = 8128
# A record begins with two words. The first is its number, which is written with the record before. The second has the
# length of its body in the low half, and that of its holds in the high half.
_STEP = 16
_LOW_HALF = (1 << 32) - 1

# Locked parts. There is a cursor's lock for each reader.
_WRITERS, _CURSOR_LOCKS = 0, 1

_SMALLEST, _LARGEST_AT_FIRST = 64 << 10, 256 << 10
# A smaller ring is not made smaller still, so that steady use needs no daemon.
_SHRINKS_TO = 4 << 20


class Rules(NamedTuple):
    is_topic: bool
    # 0 is no limit.
    maxsize: int
    drops: bool


# Its position, its end, its body, and its entries under holds/ with a space between them.
Record = tuple[int, int, bytes, bytes]


def create(store: Store, rules: Rules) -> Array:
    """A new ring's header."""
    size = min(max(1 << (rules.maxsize << 14).bit_length(), _SMALLEST), _LARGEST_AT_FIRST)
    growing = Growing.create(store, _RECORDS + size, adopts=True)
    words = growing.bytes.data[:_RECORDS].cast("Q")
    # Position 0 is left out, since a cursor of 0 is unused.
    words[_TAIL] = words[_OLDEST] = words[_RELEASED] = _STEP
    words[_LAYOUT] = size.bit_length() - 1
    if not rules.is_topic:
        words[_CURSORS // 8] = _STEP
    return growing.header


def _shut_down() -> ShutDownError:
    return ShutDownError("this stream has been shut down, and takes no more messages")


class Ring:
    def __init__(self, header: Array, rules: Rules) -> None:
        self._growing = growing = Growing(header)
        self._mapping, self._locks, start = growing.mapping, growing.locks, growing.start
        self.store, self.id = self._mapping.store, self._mapping.id
        self.is_topic, self._maxsize, drops = rules
        self.drops = drops and self._maxsize > 0
        # Whether a writer may have to wait for room.
        self.waits = not drops and self._maxsize > 0
        self._words = memoryview(self._mapping)[start : start + _RECORDS].cast("Q")
        self._cursors, self._counts = self._words[_CURSORS // 8 :], self._words[_COUNTS // 8 :]
        self._records = start + _RECORDS
        # Most of it is not committed.
        self._record_words = memoryview(self._mapping)[self._records : start + growing.span].cast("Q")
        directory = self.store.opened()
        self._is_overflow = directory is None or directory.is_placeholder(self.id)
        self._writers = ShortLock(self._locks, _WRITERS)
        self.record_bell = Bell(self._mapping, start + _RECORD_BELL)
        self.room_bell = Bell(self._mapping, start + _ROOM_BELL)
        self.subscribers = Subscribers(growing, _MARKS, self._cursors, self.room_bell)

    # Writing.

    def append(self, body: bytes, links: str, slot: Slot | None, until: float) -> bool:
        """False if it is full. `slot` learns the record's position."""
        # A dead daemon's overflow memory looks usable until the next daemon has started.
        directory, added = attachment.supervised(self.store) if links else None, True
        if directory is not None and self._is_overflow and not directory.has(f"segments/{self.id}"):
            raise creation.left_the_store(self.store)
        try:
            added = self._writers.call(until, self._append, body, links, slot, directory)
        finally:
            if added:
                self.record_bell.ring()
        return added

    def _append(self, body: bytes, links: str, slot: Slot | None, directory: Directory | None) -> bool:
        words, numbers = self._words, self._record_words
        if words[_IS_SHUT]:
            raise _shut_down()
        tail, size = words[_TAIL], 1 << (words[_LAYOUT] & 0xFF)
        is_unheard = self.is_topic and self.subscribers.slowest() is None
        oldest, number = self._catch_up(tail), numbers[tail % size >> 3]
        if self.waits and number - numbers[oldest % size >> 3] >= self._maxsize:
            if self.is_full():
                return False
            oldest = self._catch_up(tail)
        if is_unheard:
            return True
        data = body + links.encode() if links else body
        end = tail + _STEP + len(data) + -len(data) % _STEP
        if (needed := end + _STEP - oldest) > size or (size > _SHRINKS_TO and needed < size // 8):
            size = self._resize(needed)
        numbers[(tail % size >> 3) + 1] = len(body) | len(links) << 32
        self._write(tail + _STEP, data, size)
        numbers[end % size >> 3] = number + 1
        if links:
            words[_HELD_UNTIL] = end
            for entry in links.split():
                creation.link(self.store, directory, entry)
            if slot is not None:
                slot.position = tail
        core.fence()
        words[_TAIL] = end
        if self.drops and (too_many := number + 1 - numbers[oldest % size >> 3] - self._maxsize) > 0:
            for _ in range(too_many):
                oldest = self._record_at(oldest)[0]
            self._forget(oldest)
        return True

    def _catch_up(self, tail: int) -> int:
        """Undo what a killed writer left, and forget what every reader has had. Returns the new OLDEST."""
        words = self._words
        if words[_HELD_UNTIL] > tail:
            self._release(self._record_at(tail)[1])
            words[_HELD_UNTIL] = tail
        cursor = self.subscribers.lowest_cursor(tail) if self.is_topic else self._cursors[0]
        oldest = words[_OLDEST]
        self._forget(oldest := cursor if cursor > oldest else oldest)
        return oldest

    def _forget(self, oldest: int) -> None:
        words = self._words
        words[_OLDEST] = oldest
        core.fence()
        if words[_DONE] < oldest and words[_RELEASED] < words[_HELD_UNTIL]:
            position = max(words[_RELEASED], words[_DONE])
            while position < oldest and position < words[_HELD_UNTIL]:
                position, links = self._record_at(position)
                self._release(links)
        words[_RELEASED] = oldest

    def _resize(self, needed: int) -> int:
        """Returns the new size. Each byte in use stays where it is, or moves to a place that was not in use."""
        words = self._words
        layout, start = words[_LAYOUT], words[_RELEASED]
        old, new = 1 << (layout & 0xFF), 1 << (needed - 1).bit_length()
        if new < old:
            new = max(2 * new, _SHRINKS_TO)
        else:
            try:
                self._growing.reserve(_RECORDS + new, exactly=True)
            except StoreFullError as error:
                raise StoreFullError(
                    f"this stream's unread small messages fill {sizes.show(old)}, and that memory cannot be doubled. "
                    f"Read them, or give the stream a smaller `maxsize`. The cause: {error}"
                ) from None
        changed = (layout >> 8) + 1 << 8 | new.bit_length() - 1
        for position in range(start, words[_TAIL] + _STEP, _SHRINKS_TO):
            length = min(_SHRINKS_TO, words[_TAIL] + _STEP - position)
            self._write(position, self._read(position, length, old), new)
        core.fence()
        words[_LAYOUT] = changed
        if new < old:
            self._growing.shrink(_RECORDS + new)
        return new

    def _shrink_if_nearly_empty(self) -> None:
        """For a reader, which may be the only process left. It does not do so where writers must never wait."""
        words = self._words
        if (size := 1 << (words[_LAYOUT] & 0xFF)) > _SHRINKS_TO and not (self.is_topic or self.drops):

            def shrink() -> None:
                if (needed := words[_TAIL] + _STEP - self._catch_up(words[_TAIL])) < size // 8:
                    self._resize(needed)

            if words[_TAIL] - self._cursors[0] < size // 16:
                with contextlib.suppress(Busy, Error):
                    self._writers.call(BRIEFLY, shrink)

    def is_full(self) -> bool:
        """Whether a writer must wait for the room bell. Raises if the stream has been shut down."""
        if self._words[_IS_SHUT]:
            raise _shut_down()
        if not self.waits:
            return False
        if not self.is_topic:
            return self._words[_TAIL] != self._cursors[0] and self.unread(0) >= self._maxsize
        if (reader := self.subscribers.slowest()) is None or self.unread(reader) < self._maxsize:
            return False
        self.subscribers.watch(reader)
        return True

    def passed(self) -> int:
        """No reader will claim a record before this position."""
        oldest, cursor = self._words[_OLDEST], self._cursors[0]
        return oldest if self.is_topic or oldest > cursor else cursor

    def shut_down(self) -> None:
        """With no lock, so that a signal handler may call it. See `has_ended`."""
        try:
            self._words[_IS_SHUT] = 1
            self.record_bell.ring()
        finally:
            self.room_bell.ring()

    # Reading.

    def cursor_lock(self, reader: int) -> ShortLock:
        return ShortLock(self._locks, _CURSOR_LOCKS + reader)

    def peek(self, reader: int) -> Record | None:
        """A copy of the reader's next record."""
        words = self._words
        while True:
            position, oldest = self._cursors[reader], words[_OLDEST]
            if (position := oldest if oldest > position else position) >= words[_TAIL]:
                return None
            core.fence()
            size = 1 << ((layout := words[_LAYOUT]) & 0xFF)
            lengths = self._record_words[(position % size >> 3) + 1]
            core.fence()
            if words[_OLDEST] > position or words[_LAYOUT] != layout:
                continue
            length, links = lengths & _LOW_HALF, lengths >> 32
            data = self._read(position + _STEP, length + links, size)
            core.fence()
            if words[_OLDEST] <= position and words[_LAYOUT] == layout:
                if size > _SHRINKS_TO:
                    self._shrink_if_nearly_empty()
                return position, position + _STEP + len(data) + -len(data) % _STEP, data[:length], data[length:]

    def claim(self, reader: int, lock: ShortLock, record: Record, slot: Slot | None, until: float) -> bool:
        """Take the record, and set the reader's flag in its slot. False if it has been taken or dropped meanwhile."""
        try:
            return lock.call(until, self._claim, reader, record, slot)
        finally:
            # No writer waits behind the only record, unless one is all that there may be.
            if self.waits and (self._maxsize == 1 or self._words[_TAIL] != record[1]):
                self.room_bell.ring()

    def _claim(self, reader: int, record: Record, slot: Slot | None) -> bool:
        words, (position, end, _, links) = self._words, record
        if self._cursors[reader] > position:
            return False
        if slot is not None:
            slot.set_leased(reader, True)
            # A writer that drops moves OLDEST and then looks at the flag, so at least one of the two sees the other.
            (core.full_fence if self.drops else core.fence)()
        if words[_OLDEST] > position:
            if slot is not None:
                slot.set_leased(reader, False)
            return False
        self._cursors[reader] = end
        self._counts[reader] += 1
        # The flag keeps the slot from being reused, so no new record can have a hold of the same name yet.
        if not self.is_topic:
            if links:
                self._release(links, are_mapped=slot is not None)
            if words[_DONE] == position or words[_RELEASED] >= position:
                words[_DONE] = end
        elif links:
            core.full_fence()
            if self.subscribers.lowest_cursor(end) >= end:
                self._release(links)
        return True

    def _release(self, links: bytes, are_mapped: bool = False) -> None:
        if not links or (directory := self.store.opened()) is None:
            return
        for entry in links.decode().split():
            path = f"holds/{entry}"
            if are_mapped or mappings.find(holds.segment_of(entry), "r+") is not None:
                directory.remove(path)
            elif directory.has(path):
                holds.release(directory, entry)

    def has_ended(self, reader: int, until: float) -> bool:
        """Whether it has been shut down, and the reader has had everything."""
        if not self._words[_IS_SHUT]:
            return False
        # A writer that began before the shutdown may still be adding its record.
        self._locks.wait_until_free(_WRITERS, until)
        return not self.unread(reader)

    def unread(self, reader: int) -> int:
        first, stop = self._numbers(reader)
        # A writer adds its record before it drops the oldest.
        return min(stop - first, self._maxsize) if self.drops else stop - first

    def dropped(self, reader: int, lock: ShortLock) -> int:
        def count() -> int:
            return self._numbers(reader)[0] - self._counts[reader]

        try:
            return lock.call(0.0, count)
        except Busy:
            # It may then count the record that a stopped reader is taking.
            return count()

    def _numbers(self, reader: int) -> tuple[int, int]:
        """Those of the reader's next record, and of the next to be written."""
        words = self._words
        while True:
            layout, position = words[_LAYOUT], max(self._cursors[reader], words[_OLDEST])
            core.fence()
            tail, size = words[_TAIL], 1 << (layout & 0xFF)
            core.fence()
            numbers = self._record_words[position % size >> 3], self._record_words[tail % size >> 3]
            core.fence()
            if words[_OLDEST] <= position and words[_LAYOUT] == layout:
                return numbers

    def start_at_tail(self, reader: int) -> None:
        """For a new subscriber."""
        position = 0
        while position < self._words[_OLDEST]:
            self._cursors[reader] = self._words[_TAIL]
            # A writer that did not see that cursor has forgotten nothing past the tail as it is now.
            core.full_fence()
            self._cursors[reader] = position = self._words[_TAIL]
            self._counts[reader] = self._numbers(reader)[0]

    # Bytes.

    def _record_at(self, position: int) -> tuple[int, bytes]:
        """Its end and its holds. For a writer, which has the lock."""
        size = 1 << (self._words[_LAYOUT] & 0xFF)
        links, length = divmod(self._record_words[(position % size >> 3) + 1], 1 << 32)
        end = position + _STEP + length + links + -(length + links) % _STEP
        return end, self._read(position + _STEP + length, links, size)

    def _read(self, position: int, length: int, size: int) -> bytes:
        if (start := position % size) + length <= size:
            return self._mapping.read(self._records + start, length)
        return self._read(position, size - start, size) + self._mapping.read(self._records, start + length - size)

    def _write(self, position: int, data: bytes, size: int) -> None:
        if (start := position % size) + len(data) <= size:
            self._mapping.write(self._records + start, data)
        else:
            self._mapping.write(self._records + start, data[: size - start])
            self._mapping.write(self._records, data[size - start :])
