"""What the core's ring needs of the store: its segment, and its chunks. `_core/ring.pxi` says how it works."""

import bisect
import contextlib
from typing import NamedTuple

from shmarray._arrays import live
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store, attachment, creation
from shmarray._core import core
from shmarray._errors import NotFoundError, StoreFullError
from shmarray._os import memory
from shmarray._store import holds, streams
from shmarray._store.descriptor import RING
from shmarray._transport.bells import Bell
from shmarray._transport.subscribers import Subscribers

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, memory.HUGE_PAGE
_FIRST_KEY = 1 << core.KEY_SHIFT
_NO_LIMIT = 1 << 50


class Rules(NamedTuple):
    is_topic: bool = False
    # 0 is no limit.
    maxsize: int = 0
    drops: bool = False


def create(store: Store, rules: Rules, dropped: int = 0) -> Mapping:
    mapping = live.create(store, core.RING_SIZE, RING)
    core.Ring.lay_out(mapping, rules.is_topic, min(rules.maxsize, _NO_LIMIT), rules.drops, dropped)
    return mapping


class Ring(core.Ring):
    def __init__(self, mapping: Mapping, segment: str) -> None:
        self.store, self.id = mapping.store, segment
        directory = self.store.opened()
        self._is_overflow = directory is None or directory.is_placeholder(segment)
        self.message_bell, self.room_bell = Bell(mapping, core.MESSAGE_BELL_AT), Bell(mapping, core.ROOM_BELL_AT)
        self.subscribers = Subscribers(mapping)

    def directory(self) -> core.Handle:
        if (directory := self.store.opened()) is None:
            raise creation.left_the_store(self.store)
        return directory.handle

    def directory_for_links(self) -> core.Handle:
        # A dead daemon's overflow memory looks usable until the next daemon has started.
        directory = attachment.supervised(self.store)
        if directory is None or (self._is_overflow and not directory.has(f"segments/{self.id}")):
            raise creation.left_the_store(self.store)
        return directory.handle

    def chunk_for(self, number: int) -> core.Chunk:
        current, listed = self.current, {}
        if current != _FIRST_KEY and (directory := self.store.opened()) is not None:
            self.subscribers.end_dead_before(self, number)
            for entry in streams.spent(listed := streams.chunks(directory, self.id, current), self.oldest()):
                holds.release(directory, entry)
        keys = sorted({_FIRST_KEY, current, *listed})
        index = max(bisect.bisect_left(keys, number + 1 << core.KEY_SHIFT), 1)
        key, stop = keys[index - 1], keys[index] >> core.KEY_SHIFT if index < len(keys) else 0
        if key == _FIRST_KEY:
            return core.Chunk(self.mapping, core.FIRST_CHUNK_AT, core.RING_SIZE - core.FIRST_CHUNK_AT, key, stop)
        if key in listed:
            with contextlib.suppress(NotFoundError):
                mapping = attachment.on_host.by_id(self.store, holds.segment_of(listed[key]), "r+", through_hold=True)
                return core.Chunk(mapping, 0, mapping.descriptor.size, key, stop)
        # It was overflow memory, and went with a daemon and its keeper. Writers that have it mapped must leave it.
        if key == self.current:
            self._begin_chunk(_SMALLEST_CHUNK, key, 0)
        return core.Chunk(None, 0, 0, key, stop)

    def grow(self, needed: int, size: int, replaced: int, stuck: int) -> None:
        """For a record that finds no room in a chunk of that size, or finds another writer stuck."""
        oldest = self.oldest()
        self.subscribers.slowest(self)
        self.release(0)
        if not stuck and self.oldest() != oldest and needed <= size:
            return
        least = max(_SMALLEST_CHUNK, memory.round_up(needed + needed // 6, memory.PAGE))
        try:
            self._begin_chunk(
                max(least, min(1 << max(size, 2 * needed).bit_length() + 1, _LARGEST_CHUNK)), replaced, stuck
            )
        except StoreFullError:
            self._begin_chunk(least, replaced, stuck)
        self.chunk_for(self.tail)

    def _begin_chunk(self, size: int, replaced: int, stuck: int) -> None:
        mapping = Table().allocate(self.store, describe_bytes(size)).mapping
        try:
            has_switched = self.switch(mapping, size, f"{holds.CHUNKS[0]}{mapping.id}".encode(), replaced, stuck)
        except OSError as error:
            raise creation.explain_link(self.store, error) from None
        if has_switched and stuck and (directory := self.store.opened()) is not None:
            for entry in holds.inside(directory, self.id, (holds.LEAVES, holds.BRANCHES)):
                if streams.key_of(entry) == stuck - 1:
                    holds.release(directory, entry)
