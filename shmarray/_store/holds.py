"""The kinds of hold, and how each is spelt under holds/: `<id>.<kind>.<details>`."""

import contextlib
import functools
import math
import os
from typing import NamedTuple

from shmarray._store.directory import Directory

_ID_LENGTH = 32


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


Hold = Ticket | PartOf | Linger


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
            case ["linger", milliseconds]:
                return segment, Linger(int(milliseconds) / 1000)
    except ValueError:
        pass
    return segment, None


def segment_of(entry: str) -> str:
    return entry[:_ID_LENGTH]


def add(directory: Directory, entry: str) -> str:
    """Link a segment that the caller holds, and return the entry."""
    try:
        os.link(f"segments/{entry[:_ID_LENGTH]}", f"holds/{entry}", src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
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
