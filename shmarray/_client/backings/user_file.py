"""A user's file as a backing. The segment is only a trailer, which says which file it is.

Each holder opens the file by its path. One page of the segment is mapped after the file's, to keep the hold. A sender
first has the daemon keep the file open, since its path may lead to another by the time that the receiver opens it.
"""

import contextlib
import os
import stat
import zlib

import msgspec

from shmarray._client import Mapping, Mode, Store, mapping as mappings
from shmarray._client.backings.shared_memory import SharedMemory
from shmarray._client.connection import Answer, ask
from shmarray._core import core
from shmarray._errors import NotFoundError
from shmarray._os import File, identity, memory, process, procfs
from shmarray._os.drafts import sync_folder_of
from shmarray._os.files import O_PATH, Open
from shmarray._store import protocol
from shmarray._store.descriptor import FILE, Descriptor, UserFile


class FileGoneError(NotFoundError):
    """The value is still in the store, but its file is not there."""


def _record(fd: int, path: bytes, header: int, *, writable: bool) -> UserFile:
    found = os.fstat(fd)
    modified = None if writable else found.st_mtime_ns
    checksum = zlib.crc32(os.pread(fd, header, 0)) if stat.S_ISREG(found.st_mode) else 0
    return UserFile(
        path, found.st_dev, found.st_ino, found.st_size, identity.incarnation(fd), (header, checksum), modified
    )


class MappedFile(SharedMemory):
    """For making a value, it has the open file, its maker's mode, and the offset of the first array."""

    def __init__(self, file: File | None = None, path: str = "", mode: Mode = "r", header: int = 0) -> None:
        self._file, self._path, self._mode, self._header = file, path, mode, min(header, memory.PAGE)

    def describe(self, descriptor: Descriptor) -> None:
        assert self._file is not None
        descriptor.file = _record(
            self._file.fileno(), os.fsencode(self._path), self._header, writable=self._mode == "r+"
        )
        descriptor.size, descriptor.needs = 0, (FILE,)

    def attach(
        self, store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int, answer: Answer | None
    ) -> Mapping:
        record = descriptor.file
        assert record is not None
        if self._file is not None:
            mapping = _map(self._file, record.size, self._mode, fd)
        else:
            # `attach` asks for "r+" by default, and that is not the user's leave to change the file.
            if mode == "r+" and record.modified is not None:
                mode = "r"
            if (found := mappings.find(segment, mode)) is not None:
                return found
            with _open(record, mode, answer[1][1] if answer and answer[1][1:] else None) as file:
                mapping = _map(file, record.size, mode, fd)
                # From now on it is compared with what this process's own mounts show.
                record = msgspec.structs.replace(record, device=os.fstat(file.fileno()).st_dev)
        descriptor = msgspec.structs.replace(descriptor, size=record.size, file=record)
        return process.current[mappings.Mappings].add(mapping, store, segment, descriptor)


def _map(file: File, size: int, mode: Mode, segment: int) -> Mapping:
    end = memory.round_up(size, memory.PAGE)
    mapping = mappings.map_file(file.fileno(), end + memory.PAGE, mode)
    mapping.map_over(end, memory.PAGE, segment, False)
    return mapping


def _open(record: UserFile, mode: Mode, sent: Open | None = None) -> File:
    """`sent` is the file as its sender has it. Like the sender, we then see what has been written to it since."""
    path = os.fsdecode(record.path)
    try:
        # Without waiting, in case a pipe has taken its place.
        file = File(
            path if sent is None else f"/proc/self/fd/{sent.fileno()}",
            "r+" if mode == "r+" else "r",
            opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK),
        )
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        problem = "has been deleted or moved, or this process cannot see it"
    else:
        found = _record(file.fileno(), record.path, record.header[0], writable=record.modified is None)
        is_same = sent is not None or _is_same_file(found, record)
        is_unchanged = sent is not None or found.modified == record.modified
        if is_same and is_unchanged and (found.size, found.header) == (record.size, record.header):
            return file
        file.close()
        problem = f"has been {'changed' if is_same else 'replaced'} since it was mapped"
    raise FileGoneError(
        f"this value lies in the file {path!r}, which {problem}. Load the file again, and replace or unlink the name"
    )


def _is_same_file(found: UserFile, record: UserFile) -> bool:
    # Each container's overlay gives the files of an image another device. A file that is written to there is a copy.
    may_differ = record.modified is not None and identity.has_birth(record.incarnation)
    is_same_device = may_differ or found.device == record.device
    return is_same_device and (found.inode, found.incarnation) == (record.inode, record.incarnation)


def _status_at(path: str | bytes | int, record: UserFile) -> os.stat_result | None:
    """None unless that is its file. For a holder, whose mapping keeps any other file from getting that inode."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found if (found.st_dev, found.st_ino, found.st_size) == (record.device, record.inode, record.size) else None


def is_at(path: str | bytes, record: UserFile) -> bool:
    """For a holder: whether another process would find the file there, unchanged."""
    return (found := _status_at(path, record)) is not None and record.modified in (None, found.st_mtime_ns)


def keep_open(mapping: Mapping) -> bool:
    """Call it before the mapping is sent. False if a receiver might not get the file."""
    if (record := mapping.descriptor.file) is None or mapping.is_file_kept:
        return True
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):
            opened = stack.enter_context(core.open_handle(record.path, O_PATH))
            file = opened if _status_at(opened.fileno(), record) else None
        reply = ask(mapping.store, protocol.KeepFile(mapping.id), enclosed=file)[0]
    # The daemon keeps it for as long as the segment has a holder.
    mapping.is_file_kept = isinstance(reply, protocol.Done)
    return mapping.is_file_kept


def map_by_path(mapping: Mapping) -> None:
    """For a file that has got its path since it was mapped. Until then, the kernel calls the mapping's file deleted."""
    record = mapping.descriptor.file
    assert record is not None
    with contextlib.suppress(OSError), _open(record, "r+") as file:
        mapping.map_over(0, memory.round_up(record.size, memory.PAGE), file.fileno(), True)


def flush(mapping: Mapping) -> None:
    """Wait until what any process has written to the file, and its entry in its folder, are on disk."""
    if (record := mapping.descriptor.file) is None or record.modified is not None:
        return
    if mapping.mode == "r+":
        mapping.flush(record.size)
    else:
        with _open(record, "r") as file:
            os.fsync(file.fileno())
    # The file may have been moved.
    path = record.path if is_at(record.path, record) else procfs.path_at(mapping.address)
    if not is_at(path, record) or os.path.basename(path).startswith(b".nfs"):
        raise FileGoneError(
            f"the file {os.fsdecode(record.path)!r} has been deleted, replaced or resized since it was mapped, so "
            "writes to this array no longer reach it. `save` the array to keep them"
        )
    sync_folder_of(path)


MAPPED_FILE = MappedFile()
