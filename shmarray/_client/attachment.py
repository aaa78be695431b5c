"""Becoming a holder of an existing segment. A live one needs no word with the daemon."""

import os

from shmarray._client.connection import Answer, ask, ensure_daemon
from shmarray._client.mapping import Mapping, Mode, find, map_gpu_segment, map_segment
from shmarray._client.store import Store
from shmarray._errors import DaemonError, NotFoundError
from shmarray._os import fork
from shmarray._os.files import File
from shmarray._store import protocol, refcount
from shmarray._store.directory import POOL, SEGMENTS, Directory


def supervised(store: Store) -> Directory | None:
    """The store's directory, with a daemon if one can be had: somebody must free what we drop."""
    if not store.daemon_runs() and store.directory is not None and any(map(store.directory.entries, (SEGMENTS, POOL))):
        try:
            ensure_daemon(store)
        except DaemonError:
            pass
    return store.directory


def resolve(store: Store, directory: Directory | None, name: str) -> str | None:
    """The id under `name`, live or not."""
    segment = None if directory is None else directory.resolve(name)
    if segment is None and store.was_deleted():
        store.reopen()
        return resolve(store, store.directory, name)
    return segment


def not_found(store: Store, name: str) -> NotFoundError:
    return NotFoundError(
        f"nothing is named {name!r} in the store {store.label}. A name goes with its last view: "
        "hold on to what created it, give it a `keep`, or attach with a `timeout` to wait for it"
    )


def if_plainly_live(store: Store, name: str, mode: Mode) -> Mapping | None:
    """The usual case of `by_name`, in the fewest steps."""
    if store.daemon_runs() and (directory := store.directory) and (segment := directory.resolve(name)):
        return _without_daemon(store, segment, mode, False, name)
    return None


def by_name(
    store: Store, request: protocol.Find, mode: Mode, until: float, files: list[File] | None = None
) -> Mapping | File | None:
    """The value that `request` asks for; or the lock that entitles the caller to build it; or, at `until`, None."""
    segment = resolve(store, supervised(store), request.name)
    if segment is not None and segment != request.other_than:
        if (mapping := _without_daemon(store, segment, mode)) is not None:
            return mapping
    elif not (request.wait or request.build):
        return None
    answer = ask(store, request, until=until, files=files)
    if isinstance(answer[0], protocol.Held):
        return _adopt(store, answer, mode)
    return answer[1][0] if isinstance(answer[0], protocol.Granted) else None


def by_id(store: Store, segment: str, mode: Mode, *, through_hold: bool) -> Mapping:
    mapping = find(segment, mode)
    if mapping is not None:
        return mapping
    if not store.daemon_runs() and supervised(store) is None:
        raise NotFoundError(f"the value {segment} is gone")
    mapping = _without_daemon(store, segment, mode, through_hold)
    return _adopt(store, ask(store, protocol.Open(segment)), mode) if mapping is None else mapping


def _adopt(store: Store, answer: Answer, mode: Mode) -> Mapping:
    """Map the segment that the daemon has handed over."""
    reply, files = answer
    assert isinstance(reply, protocol.Held)
    # Closed even on an error, whose traceback would otherwise hold the memory.
    with fork.guard, files[0] as file, files[-1]:
        mapping = find(reply.id, mode)
        if mapping is not None:
            return mapping
        descriptor = refcount.read_as_holder(file.fileno(), os.fstat(file.fileno()).st_size)
        if descriptor.gpu is not None:
            return map_gpu_segment(store, reply, descriptor, mode, files)
        return map_segment(store, reply.id, descriptor, mode, file.fileno())


def _without_daemon(
    store: Store, segment: str, mode: Mode, through_hold: bool = False, found_as: str | None = None
) -> Mapping | None:
    with fork.guard:
        mapping, directory = find(segment, mode), store.directory
        if mapping is not None or directory is None:
            return mapping
        try:
            file = directory.open_segment(segment, os.O_RDWR)
        except FileNotFoundError:
            return None
        with file:
            fd = file.fileno()
            if not refcount.looks_live(directory, segment, fd, through_hold, found_as):
                return None
            # An empty file stands for memory that the daemon has.
            if refcount.become_holder(directory, segment, fd) and (size := os.lseek(fd, 0, os.SEEK_END)):
                return map_segment(store, segment, refcount.read_as_holder(fd, size), mode, fd)
            return None
