"""Looking at the store without holding anything, and changing names."""

import contextlib
import math
import os
from typing import NamedTuple

from shmarray._client import Mapping, Store, aliases
from shmarray._client.attachment import not_found, resolve, supervised, wait_if_name_was_dropped
from shmarray._client.connection import FEW_SEGMENTS, ask, ensure_daemon, start_daemon
from shmarray._client.exchange import NoDaemon
from shmarray._core import core
from shmarray._errors import FormatError, NotFoundError
from shmarray._os import procfs
from shmarray._store import names, protocol, refcount, settings, trailer
from shmarray._store.descriptor import Descriptor
from shmarray._store.directory import SEGMENTS, Directory


class Record(NamedTuple):
    store: Store
    id: str
    # The name that points at it now.
    name: str | None
    keep: float
    descriptor: Descriptor
    # How /proc/*/maps spells its file, if it has a holder.
    held_as: bytes | None
    is_in_store: bool = True
    former_name: str | None = None


class Usage(NamedTuple):
    segments: int
    nbytes: int
    capacity: int
    daemon_pid: int | None


def tidied(store: Store) -> Directory | None:
    """The store's directory. Starts a daemon if there is none, unless a short look shows that nothing is dead."""
    if store.was_deleted():
        store.reopen()
    if store.daemon_runs() or (directory := store.directory) is None:
        return store.directory
    if len(segments := directory.entries(SEGMENTS, FEW_SEGMENTS + 1)) > FEW_SEGMENTS:
        start_daemon(store)
    elif directory.has_dead_files() or not all(needs_no_daemon(directory, segment) for segment in segments):
        ensure_daemon(store)
    return store.directory


def _open(directory: Directory, segment: str) -> core.Handle | None:
    try:
        file = directory.open(f"segments/{segment}")
    except FileNotFoundError:
        return None
    # If the segment died during the open, the warm pool may have given the file to another value.
    return file if directory.has(f"segments/{segment}") else None


def needs_no_daemon(directory: Directory, segment: str) -> bool:
    file = _open(directory, segment)
    if file is None:
        return True
    with file:
        if refcount.has_holder(file.fileno()):
            return True
        footer = trailer.read_footer(file.fileno(), os.fstat(file.fileno()).st_size)
        return refcount.keep_of(directory, segment, footer) == trailer.FOREVER


def open_live(store: Store, directory: Directory, segment: str) -> core.Handle | None:
    """The file that has a live segment's trailer and locks."""
    file = _open(directory, segment)
    if file is None or core.looks_live(directory.fd, segment, file.fileno()):
        return file
    file.close()
    try:
        return ask(store, protocol.Inspect(segment))[1][0]
    except NotFoundError:
        return None


def _open_named(store: Store, directory: Directory | None, name: str) -> tuple[str, core.Handle] | None:
    tried = None
    while (segment := resolve(store, directory, name)) not in (None, tried):
        directory = store.directory
        if directory is not None and segment and (opened := open_live(store, directory, segment)):
            return segment, opened
        # The segment is dead. The name may now point at a newer value.
        tried = segment
    return None


def _record(store: Store, directory: Directory, segment: str, file: core.Handle) -> Record:
    with file:
        footer, descriptor = trailer.read(file.fileno(), os.fstat(file.fileno()).st_size)
        held_as = procfs.file_identity(file.fileno()) if refcount.has_holder(file.fileno()) else None
    name = footer.name if footer.name and directory.resolve(footer.name) == segment else None
    return Record(
        store, segment, name, footer.keep if name else 0.0, descriptor, held_as, True, None if name else footer.name
    )


def live_id(store: Store, name: str) -> str | None:
    names.encode(name)
    found = _open_named(store, tidied(store), name)
    return None if found is None else found[0]


def live_names(store: Store, candidates: list[str]) -> list[str]:
    return [name for name in candidates if _open_named(store, store.directory, name)]


def all_names(store: Store) -> list[str]:
    """Sorted, and not all of them live."""
    directory = tidied(store)
    return [] if directory is None else sorted(directory.names())


def _record_at_a_glance(store: Store, directory: Directory, name: str) -> Record | None:
    """Read a record with few system calls, for `ls`. None unless it is in /dev/shm, and held or kept for ever."""
    if (segment := directory.resolve(name)) is None:
        return None
    with directory.open(f"segments/{segment}") as file:
        fd = file.fileno()
        lock = core.probe(fd)
        footer, descriptor = trailer.read(fd, os.lseek(fd, 0, os.SEEK_END))
        held_as = procfs.file_identity(fd) if lock == core.SHARED else None
    is_live = held_as or (lock == core.UNLOCKED and footer.keep == trailer.FOREVER)
    # If the segment died meanwhile, the warm pool may have given the file to another value.
    if is_live and footer.name == name and directory.has(f"segments/{segment}"):
        return Record(store, segment, name, footer.keep, descriptor, held_as)
    return None


def find_record(store: Store, name: str) -> Record | None:
    """The record of a name. Call `tidied` first."""
    try:
        if store.directory is not None and (record := _record_at_a_glance(store, store.directory, name)):
            return record
    except (FileNotFoundError, FormatError):
        pass
    found = _open_named(store, store.directory, name)
    if found is None or store.directory is None:
        return None
    try:
        return _record(store, store.directory, *found)._replace(name=name, former_name=None)
    except FormatError as error:
        raise FormatError(f"cannot read {name!r}: {error}") from None


def record_of_name(store: Store, name: str) -> Record:
    names.encode(name)
    tidied(store)
    record = find_record(store, name)
    if record is None:
        raise not_found(store, name)
    return record


def record_of(mapping: Mapping) -> Record:
    directory = tidied(mapping.store)
    if directory is not None and (opened := open_live(mapping.store, directory, mapping.id)):
        return _record(mapping.store, directory, mapping.id, opened)
    return Record(mapping.store, mapping.id, None, 0.0, mapping.descriptor, procfs.identity_at(mapping.address), False)


def holders(records: list[Record]) -> list[tuple[int, ...]]:
    """From /proc/*/maps: /proc/locks would show a parent and its forked children as one."""
    pids = procfs.mappers(record.held_as for record in records if record.held_as)
    return [tuple(pids[record.held_as]) if record.held_as else () for record in records]


def holders_now(record: Record) -> tuple[int, ...]:
    """For a record that may be old. Once its segment has gone, the warm pool may give the file to another value."""
    pids = holders([record])[0]
    if not pids or not record.is_in_store:
        return pids
    directory = record.store.opened()
    return pids if directory is not None and directory.has(f"segments/{record.id}") else ()


def grown_bytes(store: Store, segment: str) -> int:
    """The memory that a growing segment has by now."""
    file = None if store.directory is None else open_live(store, store.directory, segment)
    if file is None:
        return 0
    with file:
        return trailer.charge(file.fileno())


def counts_of(store: Store, segment: str) -> tuple[int, int, int | None]:
    """Of a dict or a replay buffer: its length, its bytes, and how many entries a dict has evicted."""
    file = None if store.directory is None else open_live(store, store.directory, segment)
    if file is None:
        return 0, 0, 0
    with file:
        return core.counts_in(os.pread(file.fileno(), core.COUNTS_SIZE, 0))


def require_free(store: Store, name: str) -> None:
    """Refuse early, before work that cannot be done twice. Publishing checks again."""
    if live_id(store, name) is not None and (
        not wait_if_name_was_dropped(store, name) or live_id(store, name) is not None
    ):
        raise names.in_use(name)


def unlink(store: Store, name: str, *, missing_ok: bool = False) -> None:
    if (segment := live_id(store, name)) is not None:
        ask(store, protocol.Unlink(name, segment))
    elif not missing_ok:
        raise NotFoundError(f"nothing is named {name!r} in the store {store.label}")
    aliases.release(store, name)


def set_keep(store: Store, name: str, keep: float) -> None:
    if live_id(store, name) is None:
        raise not_found(store, name)
    ask(store, protocol.SetKeep(name, None if keep == math.inf else keep))


def _id_and_keep(store: Store, name: str) -> tuple[str | None, float]:
    if (found := _open_named(store, tidied(store), name)) is None:
        return None, 0.0
    with found[1] as file:
        footer = trailer.read_footer(file.fileno(), os.fstat(file.fileno()).st_size)
    return found[0], footer.keep if footer else 0.0


def lengthen_keep(value: Mapping, name: str, keep: float) -> None:
    """Does nothing if the keep is that long already, or if the name has passed to another value."""
    segment, present = _id_and_keep(value.store, name)
    if segment == value.id and present < keep:
        with contextlib.suppress(NotFoundError):
            ask(value.store, protocol.SetKeep(name, None if keep == math.inf else keep, lengthen=segment))


def keep_of(store: Store, name: str) -> float:
    return _id_and_keep(store, name)[1]


def usage(store: Store) -> Usage:
    try:
        report = ask(store, protocol.Status(), start=False)[0]
    except NoDaemon:
        directory = tidied(store)
        if store.daemon_runs():
            return usage(store)
        opened = (_open(directory, segment) for segment in directory.entries(SEGMENTS)) if directory else ()
        sizes = [trailer.charge(file.fileno()) for file in opened if file is not None]
        capacity = settings.fixed_capacity() or settings.default_capacity(sum(sizes))
        return Usage(len(sizes), sum(sizes), capacity, None)
    assert isinstance(report, protocol.Report)
    return Usage(report.segments, report.nbytes, report.capacity, report.pid)


def is_in_store(mapping: Mapping) -> bool:
    """False if its directory was deleted, or it was overflow memory whose daemon died, or it is another user's."""
    if mapping.store.is_foreign():
        return False
    directory = supervised(mapping.store)
    return directory is not None and directory.has(f"segments/{mapping.id}")


def _footer_of(mapping: Mapping) -> trailer.Footer | None:
    if (directory := mapping.store.opened()) is not None:
        try:
            with directory.open(f"segments/{mapping.id}") as own:
                if size := os.lseek(own.fileno(), 0, os.SEEK_END):
                    return trailer.read_footer(own.fileno(), size)
        except FileNotFoundError:
            pass
    # The daemon keeps its memory, or it has left the store.
    directory = tidied(mapping.store)
    if directory is None or (opened := open_live(mapping.store, directory, mapping.id)) is None:
        return None
    with opened as file:
        return trailer.read_footer(file.fileno(), os.fstat(file.fileno()).st_size)


def given_name(mapping: Mapping) -> str | None:
    """The name that the segment has, or has had."""
    return None if (footer := _footer_of(mapping)) is None else footer.name
