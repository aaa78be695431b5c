"""The usual backing: a file in /dev/shm, or a memfd when /dev/shm has no room.

The daemon chooses between the two. Both are committed and mapped in the same way. While there is ample room, it allows
a client to make the next few small segments by itself.
"""

import contextlib
import errno
import itertools
import mmap
import os
import time
from collections.abc import Sequence
from typing import Any

from shmarray._client import Mapping, Mode, Store, mapping as mappings, pages
from shmarray._client.backings import Backing, Draft
from shmarray._client.connection import Answer, ask
from shmarray._client.store import Stores
from shmarray._core import core
from shmarray._errors import StoreFullError
from shmarray._os import limits, memory, process
from shmarray._os.files import NO_ROOM, write_all
from shmarray._store import protocol, sizes
from shmarray._store.descriptor import Descriptor

_LEFT_FOR_PYTHON = 16 << 20
_WORTH_MEASURING = 32 << 20
_LAST_DIGITS = [f"{number:02x}" for number in range(protocol.ALLOWANCE)]


class SharedMemory(Backing):
    def allocate(
        self,
        store: Store,
        request: protocol.Create,
        descriptor: Descriptor,
        trailer: bytes,
        pieces: Sequence[pages.Piece],
    ) -> Draft:
        committed = memory.PAGE if descriptor.grows else descriptor.size
        if descriptor.grows:
            request.charge, request.reusable = 2 * memory.PAGE, 0
        elif committed >= protocol.SMALLEST_REUSED:
            request.cgroup = limits.cgroup_identity()
        elif made := make_here(store, committed, trailer, pieces):
            return Draft(self.attach(store, made[0], descriptor, "r+", made[1].fileno(), None), made[1], True)
        while True:
            reply, (file,) = ask(store, request)
            assert isinstance(reply, protocol.Held)
            # Measured only now, because pages from the warm pool need no more memory. If there is too little,
            # we ask again with that figure, and the daemon writes the error.
            if request.room is None and not descriptor.grows:
                request.room = _room_if_short(store, request.size - reply.warm)
                if request.room is not None and request.room < request.size - reply.warm:
                    file.close()
                    continue
            try:
                mapping = self.attach(store, reply.id, descriptor, "r+", file.fileno(), None)
                pages.commit(file, mapping, 0, committed, pieces, reply.warm)
                write_all(file.fileno(), trailer, descriptor.size)
                return Draft(mapping, file)
            except OSError as error:
                file.close()
                if error.errno not in NO_ROOM:
                    raise
                if request.overflow or error.errno == errno.EFBIG:
                    advice = "; see `ulimit -f`" * (error.errno == errno.EFBIG)
                    raise StoreFullError(
                        f"the kernel refused {sizes.show(request.size)}: {error.strerror}{advice}"
                    ) from None
            # Another program took the room in /dev/shm first, so we ask for a memfd.
            del mapping
            request.overflow = True

    def attach(
        self, store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int, answer: Answer | None
    ) -> Mapping:
        return mappings.map_segment(store, segment, descriptor, mode, fd)


SHARED_MEMORY = SharedMemory()


def make_here(store: Store, size: int, trailer: bytes, pieces: Sequence[Any]) -> tuple[str, core.Handle] | None:
    """Its id and its file, seldom after a request. None if the daemon must make it."""
    if size + len(trailer) > core.LARGEST_DIRECT:
        return None
    if time.monotonic() > store.allowed_until:
        _renew_allowance(store)
    try:
        segment, spare = store.allowance.pop()
    except IndexError:
        return None
    file = store.access and store.access.create(segment, spare, size, pieces, trailer)
    if file is None or not store.allowance:
        store.allowed_until = 0.0
    return None if file is None else (segment, file)


def _renew_allowance(store: Store) -> None:
    store.check_descriptors()
    store.maker = maker = store.maker or os.urandom(protocol.MAKER_DIGITS // 2).hex()
    store.allowance = []
    with contextlib.suppress(protocol.UnknownRequestError):
        if isinstance(reply := ask(store, protocol.Allow(maker))[0], protocol.Allowed):
            first_digits = (maker + os.urandom(16).hex())[:30]
            store.allowance = list(itertools.zip_longest(map(first_digits.__add__, _LAST_DIGITS), reply.spares))[::-1]
    store.allowed_until = time.monotonic() + protocol.ALLOWANCE_SECONDS


def grow(mapping: Mapping, committed: int, wanted: int) -> int:
    """Commit a growing segment up to at least `wanted` bytes, and return how far that is."""
    wanted = memory.round_up(wanted, memory.HUGE_PAGE if wanted > memory.HUGE_PAGE else memory.PAGE)
    room = _room_if_short(mapping.store, wanted - committed)
    with ask(mapping.store, protocol.Grow(mapping.id, wanted + memory.PAGE, room))[1][0] as file:
        try:
            if len(mapping) < wanted:
                mapping = mappings.map_segment(
                    mapping.store, mapping.id, mapping.descriptor, "r+", file.fileno(), wanted
                )
            pages.commit_more(file, mapping, committed, wanted)
        except StoreFullError:
            shrink(mapping, committed, committed)
            raise
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            shrink(mapping, committed, wanted)
            raise StoreFullError(
                f"no room in {mapping.store.path!r} to grow to {sizes.show(wanted)}: {error.strerror}"
            ) from None
    return wanted


def shrink(mapping: Mapping, kept: int, end: int) -> None:
    """Give back the pages from `kept` to `end`, and have the daemon count only what is left."""
    # gVisor cannot give them back. The next growth then uses them.
    mapping.advise(kept, end - kept, mmap.MADV_REMOVE)
    ask(mapping.store, protocol.Grow(mapping.id, kept + memory.PAGE))[1][0].close()


def _room_if_short(store: Store, size: int) -> int | None:
    """The pages are charged to this process's cgroup, which need not be the daemon's."""
    stores = process.current[Stores]
    stores.unmeasured += size
    if stores.unmeasured < _WORTH_MEASURING:
        return None
    if size + _WORTH_MEASURING <= _room():
        stores.unmeasured = 0
        return None
    ask(store, protocol.Status(make_room=True))
    return _room()


def _room() -> int:
    return max(0, limits.available_memory() * 19 // 20 - _LEFT_FOR_PYTHON)
