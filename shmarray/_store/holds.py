"""The kinds of hold, and how each is spelt under holds/: `<id>.<kind>.<details>`."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from shmarray._store.directory import HOLDS, Directory

_ID_LENGTH = 32
# The kinds of folder. A branch is a segment that has holds of its own, and so may be part of a cycle.
CHUNKS, LEAVES, BRANCHES = FOLDERS = "chunks", "leaves", "branches"


class Ticket(NamedTuple):
    """A reference in transit. It lasts until it is received, or nobody can read from the pipe that it was written to.

    If that pipe is not known, it lasts until its sender and the sender's parents have all exited.
    """

    # Random digits, and then the `pipe_suffix`.
    nonce: str
    pid_namespace: int
    # The pid and start time of the sender and its parents. A start time of 0 is unknown.
    senders: tuple[tuple[int, int], ...]

    def entry(self, segment: str) -> str:
        return f"{segment}.ticket.{self.nonce}.{self.pid_namespace}.{_spell(self.senders)}"

    @property
    def pipe(self) -> int:
        """The inode of the pipe, or of the socket that receives it. 0 if it is not known."""
        digits = self.nonce.partition("-")[2]
        return int(digits) if digits.isdecimal() else 0


def pipe_suffix(inode: int) -> str:
    """Always of one length, so that it can be changed inside a pickle."""
    return f"-{inode:020}"


@functools.lru_cache(maxsize=1)
def _spell(senders: tuple[tuple[int, int], ...]) -> str:
    return ".".join(f"{pid}-{started}" for pid, started in senders)


class PartOf(NamedTuple):
    """Another segment refers to this one's data. It lasts as long as that segment."""

    whole: str
    # Several messages of one stream may refer to a segment, and each removes its own hold.
    nonce: str = ""

    def entry(self, segment: str) -> str:
        return f"{segment}.part.{self.whole}.{self.nonce}" if self.nonce else f"{segment}.part.{self.whole}"


class Linger(NamedTuple):
    """A reference's timed keep. It lasts until the segment has been idle that long."""

    seconds: float

    def entry(self, segment: str) -> str:
        return f"{segment}.linger.{math.ceil(self.seconds * 1000)}"


class Folder(NamedTuple):
    """No hold itself. It has those that a segment has got since it was made, as `<id>` or `<id>.<nonce>`."""

    kind: str

    def entry(self, owner: str) -> str:
        return f"{owner}.{self.kind}"


Hold = Ticket | PartOf | Linger | Folder


def parse(entry: str) -> tuple[str, Hold | None]:
    """The segment and its hold. None is a later release's kind, which never expires."""
    segment, *words = entry.split(".")
    try:
        match words:
            case ["ticket", nonce, namespace, *senders]:
                pairs = (sender.split("-") for sender in senders)
                return segment, Ticket(nonce, int(namespace), tuple((int(p), int(s)) for p, s in pairs))
            case ["part", whole]:
                return segment, PartOf(whole)
            case ["part", whole, nonce]:
                return segment, PartOf(whole, nonce)
            case [kind] if kind in FOLDERS:
                return segment, Folder(kind)
            case ["linger", milliseconds]:
                return segment, Linger(int(milliseconds) / 1000)
    except ValueError:
        pass
    return segment, None


def segment_of(entry: str) -> str:
    return entry.rpartition("/")[2][:_ID_LENGTH]


def inside(directory: Directory, owner: str, kinds: tuple[str, ...] = FOLDERS) -> list[str]:
    """The entries in its folders, as paths below holds/."""
    folders = (Folder(kind).entry(owner) for kind in kinds)
    return [f"{folder}/{entry}" for folder in folders for entry in directory.entries(f"{HOLDS}/{folder}")]


def listed(directory: Directory, kinds: tuple[str, ...] = FOLDERS) -> Iterator[tuple[str, str, Hold | None]]:
    """Each entry with its segment and its hold, also from those kinds of folder."""
    for entry in directory.entries(HOLDS):
        segment, hold = parse(entry)
        if not isinstance(hold, Folder):
            yield entry, segment, hold
        elif hold.kind in kinds:
            for path in inside(directory, segment, (hold.kind,)):
                part, _, nonce = path.rpartition("/")[2].partition(".")
                yield path, part, PartOf(segment, nonce)


def remove_folders(directory: Directory, owner: str) -> list[str]:
    """Returns the segments that they held."""
    entries = inside(directory, owner)
    for entry in entries:
        directory.remove(f"holds/{entry}")
    for kind in FOLDERS:
        with contextlib.suppress(OSError):
            os.rmdir(f"holds/{Folder(kind).entry(owner)}", dir_fd=directory.fd)
    return list(map(segment_of, entries))


def add(directory: Directory, entry: str) -> str:
    """Link a segment that the caller holds, and return the entry."""
    source, folder = f"segments/{segment_of(entry)}", entry.rpartition("/")[0]
    if folder and not directory.has(f"holds/{folder}"):
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"holds/{folder}", 0o700, dir_fd=directory.fd)
        # Whatever the program's umask is.
        os.chmod(f"holds/{folder}", 0o700, dir_fd=directory.fd)
    try:
        os.link(source, f"holds/{entry}", src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
    except FileExistsError:
        pass
    return entry


def release(directory: Directory, entry: str) -> None:
    """Remove a hold on a segment that the caller does not hold. The daemon looks at a segment when it is closed."""
    with contextlib.suppress(FileNotFoundError), directory.open(f"segments/{segment_of(entry)}", os.O_RDWR):
        directory.remove(f"holds/{entry}")


def presence_byte(pid_namespace: int, pid: int) -> int:
    """The byte of daemon.lock that a client locks, to show a daemon that cannot see its pid that it lives."""
    return 1 + ((pid_namespace & 0xFFFFFFFF) << 22 | pid & 0x3FFFFF)
