"""The usual backing: a file in /dev/shm, or a memfd when /dev/shm has no room.

The daemon chooses between the two. Both are committed and mapped in the same way. While there is ample room, it allows
a client to make the next few small segments by itself.
"""

import errno
import mmap
import os
import time
from collections.abc import Sequence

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
from shmarray._store.directory import DIRECT_BYTE, DRAFT

_LEFT_FOR_PYTHON = 16 << 20
_WORTH_MEASURING = 32 << 20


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
            # One that holds other segments, as a stream's ring does, would take them with it if it were lost.
            request.charge, request.reusable, request.must_last = 2 * memory.PAGE, 0, descriptor.adopts
        elif committed >= protocol.SMALLEST_REUSED:
            request.cgroup = limits.cgroup_identity()
        elif request.size <= core.LARGEST_DIRECT and (draft := self._make_here(store, descriptor, trailer, pieces)):
            return draft
        while True:
            reply, (file,) = ask(store, request)
            assert isinstance(reply, protocol.Held)
            store.allowance, store.allowed_until = reply.allowance, time.monotonic() + protocol.ALLOWANCE_SECONDS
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

    def _make_here(
        self, store: Store, descriptor: Descriptor, trailer: bytes, pieces: Sequence[pages.Piece]
    ) -> Draft | None:
        """Without a request, which would take most of a small array's time. None if the daemon must be asked."""
        if store.allowance <= 0 or time.monotonic() > store.allowed_until:
            return None
        store.check_descriptors()
        if (directory := store.directory) is None:
            return None
        store.allowance -= 1
        segment = os.urandom(16).hex()
        try:
            file = core.create_segment(directory.fd, segment, descriptor.size, pieces, trailer)
            # Only now: the daemon may be leaving, and would never notice the segment.
            if store.permits(DIRECT_BYTE):
                return Draft(self.attach(store, segment, descriptor, "r+", file.fileno(), None), file, True)
            file.close()
        except OSError:
            pass
        store.allowance = 0
        directory.remove(f"pool/{DRAFT}{segment}")
        directory.remove(f"segments/{segment}")
        return None

    def attach(
        self, store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int, answer: Answer | None
    ) -> Mapping:
        # A list of arrays that is read later must be mapped too, since the file is closed by then.
        length = sum(descriptor.unread) if descriptor.unread else descriptor.size or 1
        return mappings.register(mappings.map_file(fd, length, mode), store, segment, descriptor)


SHARED_MEMORY = SharedMemory()


def grow(mapping: Mapping, committed: int, wanted: int) -> int:
    """Commit a growing segment up to at least `wanted` bytes, and return how far that is."""
    wanted = memory.round_up(wanted, memory.HUGE_PAGE if wanted > memory.HUGE_PAGE else memory.PAGE)
    room = _room_if_short(mapping.store, wanted - committed)
    with ask(mapping.store, protocol.Grow(mapping.id, wanted + memory.PAGE, room))[1][0] as file:
        try:
            pages.commit_more(file, mapping, committed, wanted)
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
