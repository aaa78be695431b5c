"""Attaching an existing segment. If it is live, no request to the daemon is needed."""

import contextlib
import errno
import gc
import math
import os
import time
from collections.abc import Callable

from shmarray._client import Store, cycles, locks, store as stores
from shmarray._client.backings import Backing
from shmarray._client.backings.shared_memory import SHARED_MEMORY
from shmarray._client.backings.user_file import MAPPED_FILE, FileGoneError
from shmarray._client.connection import FEW_SEGMENTS, Answer, ask, ensure_daemon, start_daemon
from shmarray._client.mapping import Mapping, Mappings, Mode, find
from shmarray._core import core
from shmarray._errors import DaemonError, Error, NotFoundError, WaitTimeoutError
from shmarray._os import process
from shmarray._store import protocol, refcount, trailer
from shmarray._store.descriptor import Descriptor
from shmarray._store.directory import SEGMENTS, Directory, name_path


def supervised(store: Store) -> Directory | None:
    """The store's directory, after starting a daemon if none runs, because only a daemon frees what we drop."""
    if store.daemon_runs() or (directory := store.directory) is None:
        return store.directory
    if len(segments := directory.entries(SEGMENTS, FEW_SEGMENTS + 1)) > FEW_SEGMENTS:
        start_daemon(store)
    elif segments or directory.has_dead_files():
        with contextlib.suppress(DaemonError):
            ensure_daemon(store)
    return store.directory


def resolve(store: Store, directory: Directory | None, name: str) -> str | None:
    """The id under `name`, live or not."""
    path = name_path(name)
    segment = None if directory is None else core.resolve(directory.fd, path)
    if segment is None and store.was_deleted():
        store.reopen()
        return resolve(store, store.directory, name)
    return segment


def wait_if_name_was_dropped(store: Store, name: str) -> bool:
    """Whether a name that is in use may be free by now. Only for one that this process has dropped is the wait long."""
    segment = resolve(store, store.directory, name)
    if segment is not None and cycles.collect(store, name):
        return True
    is_ours = any(
        gc.is_finalized(mapping) and (mapping.id == segment or name in (mapping.aliases or ()))
        for mapping in (process.current[Mappings].all() if process.current[stores.Stores].late_frees else ())
    )
    return stores.wait_for_late_frees(None if is_ours else stores.PATIENCE)


def not_found(store: Store, name: str) -> NotFoundError:
    return NotFoundError(
        f"nothing is named {name!r} in the store {store.label}. A name goes with its last view: "
        "hold on to what created it, give it a `keep`, or attach with a `timeout` to wait for it"
    )


def not_in_time(store: Store, name: str, seconds: float, *, is_newer: bool = False) -> Error:
    what = f"no {'newer ' * is_newer}value"
    if seconds:
        return WaitTimeoutError(f"{what} was named {name!r} in the store {store.label} within {seconds:g} s")
    if is_newer:
        return NotFoundError(f"{what} is named {name!r} in the store {store.label}; pass a `timeout` to wait for one")
    return not_found(store, name)


class Attacher:
    """`backing_of` says how to map a value. It is passed in, since GPU memory belongs to a higher layer."""

    def __init__(self, backing_of: Callable[[Descriptor], Backing]) -> None:
        self._backing_of = backing_of

    def by_name(
        self,
        store: Store,
        name: str,
        mode: Mode,
        until: float = 0.0,
        other_than: str | None = None,
        build: core.Turn | None = None,
    ) -> Mapping | None:
        """The value under `name`, unless its id is `other_than`. None if there is none by the monotonic time `until`.

        With `build`, the wait also ends when that turn has come.
        """
        path = name_path(name)
        while True:
            # Before the look, since the last builder leaves after it has published.
            ahead = None if build is None else locks.ahead_of(build, store)
            segment = (store.access and store.access.find(path)) or resolve(store, supervised(store), name)
            is_new = segment is not None and segment != other_than
            if segment and is_new and (mapping := self._without_daemon(store, segment, mode, False, path)):
                return cycles.note(name, mapping)
            if (request := _find(name, until, other_than, build, ahead, is_new)) is None:
                return None
            if isinstance((answer := ask(store, request, until=until))[0], protocol.Held):
                return cycles.note(name, self._adopt(store, answer, mode))
            if ahead is None or time.monotonic() >= until:
                return None

    async def await_name(
        self,
        store: Store,
        name: str,
        mode: Mode,
        until: float = 0.0,
        other_than: str | None = None,
        build: core.Turn | None = None,
    ) -> Mapping | None:
        """As `by_name`, for asyncio."""
        from shmarray._client import async_connection, turns

        if not store.daemon_runs() and store.directory is not None:
            await async_connection.unless_daemon_runs(store, supervised, store)
        path = name_path(name)
        # A request that does not wait is answered at once, so its turn comes soon.
        async with turns.turn(store, name, until > 0, other_than, not build, until=until or math.inf) as line:
            while True:
                is_building = build is not None and line is not None and await locks.await_board(store)
                ahead = locks.ahead_of(build, store) if build and is_building else None
                segment = resolve(store, store.opened(), name)
                is_new = segment is not None and segment != other_than
                if segment and is_new and (mapping := self._without_daemon(store, segment, mode, False, path)):
                    return cycles.note(name, mapping)
                if line is None or (request := _find(name, until, other_than, build, ahead, is_new)) is None:
                    return None
                if isinstance((answer := await async_connection.ask(store, request, until=until))[0], protocol.Held):
                    line.found = mapping = self._adopt(store, answer, mode)
                    return cycles.note(name, mapping)
                if ahead is None or time.monotonic() >= until:
                    return None

    def by_id(self, store: Store, segment: str, mode: Mode, *, through_hold: bool) -> Mapping:
        mapping = find(segment, mode)
        if mapping is not None:
            return mapping
        if not store.daemon_runs() and supervised(store) is None:
            raise NotFoundError(f"the value {segment} is gone")
        mapping = self._without_daemon(store, segment, mode, through_hold)
        return self._adopt(store, ask(store, protocol.Open(segment)), mode) if mapping is None else mapping

    def as_sent(self, store: Store, segment: str, mode: Mode) -> Mapping:
        """For the receiver of a reference. It gets the sender's mapped file, wherever that file's path leads by now."""
        try:
            return self.by_id(store, segment, mode, through_hold=True)
        except FileGoneError:
            return self._adopt(store, ask(store, protocol.Open(segment, with_file=True)), mode)

    def _adopt(self, store: Store, answer: Answer, mode: Mode) -> Mapping:
        """Map the segment that the daemon has handed over."""
        reply, files = answer
        assert isinstance(reply, protocol.Held)
        # Closed even on an error, whose traceback would otherwise hold the memory.
        try:
            with process.guard():
                if (mapping := find(reply.id, mode)) is not None:
                    return mapping
                descriptor = refcount.read_as_holder(fd := files[0].fileno(), os.fstat(fd).st_size)
                return self._backing_of(descriptor).attach(store, reply.id, descriptor, mode, fd, answer)
        finally:
            while files:
                files.pop().close()

    def _without_daemon(
        self, store: Store, segment: str, mode: Mode, through_hold: bool = False, found_as: bytes = b""
    ) -> Mapping | None:
        with process.guard():
            if (mapping := find(segment, mode)) is not None or (directory := store.directory) is None:
                return mapping
            try:
                if not (held := core.hold_segment(directory.fd, segment, through_hold, found_as, Mapping, mode)):
                    return None
            except OSError as error:
                # The other way of attaching explains it.
                if error.errno == errno.ENOMEM:
                    return None
                raise
            footer, descriptor = trailer.parse(held[1], size := len(held[0]))
            if descriptor is not None and descriptor.file is None and not (footer.idle_since or footer.grows):
                return process.current[Mappings].add(held[0], store, segment, descriptor)
            with directory.open(f"segments/{segment}", os.O_RDWR) as file:
                core.try_lock(fd := file.fileno(), core.SHARED)
                descriptor = refcount.read_as_holder(fd, size)
                return self._backing_of(descriptor).attach(store, segment, descriptor, mode, fd, None)


def _find(
    name: str, until: float, other_than: str | None, build: object, ahead: protocol.Place | None, is_new: bool
) -> protocol.Find | None:
    """The request, unless there is neither anything to wait for nor a segment that may be live."""
    waits = until > 0 and (build is None or ahead is not None)
    return protocol.Find(name, waits, other_than, ahead if waits else None) if waits or is_new else None


def host_backing(descriptor: Descriptor) -> Backing:
    return SHARED_MEMORY if descriptor.file is None else MAPPED_FILE


# For segments that are known not to be on a GPU. `values.attacher` takes any.
on_host = Attacher(host_backing)


def read_only_beside(origin: Mapping) -> Mapping:
    """A mapping in mode "r" that is the caller's alone. So nobody else sees a write that ignores that mode."""
    mapping = on_host.as_sent(origin.store, origin.id, "c")
    mapping.mode, mapping.origin = "r", origin
    return mapping
