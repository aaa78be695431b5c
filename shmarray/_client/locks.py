"""Taking and owning a lock. A free one needs no request. The daemon gives it to those who wait in turn."""

import functools
import math
import os
import threading
import time
from collections.abc import Iterator

from shmarray._client import Store
from shmarray._client.connection import ask
from shmarray._errors import Error
from shmarray._os import File, locks, process, tracking
from shmarray._os.weak import WeakTable
from shmarray._store import names, protocol
from shmarray._store.directory import AWAITED_BYTE, DIRECT_BYTE, Directory


class DeadlockError(Error, RuntimeError):
    """A thread asked for a lock that it already owns."""


class Held:
    """The open files that are locks. They stay open, not mapped: on overlayfs a mapping does not keep a file's lock.

    Call `release` straight from a `finally`. Ctrl-C can strike as a Python function is entered, and a traceback that
    is kept would then keep the locks. So `release` is a C function, which resumes a generator inside its `try`.
    """

    def __init__(self) -> None:
        self.files: list[File] = []
        self._steps = _release_when_resumed(self.files)
        next(self._steps)
        self.release = functools.partial(next, self._steps, None)

    @property
    def closed(self) -> bool:
        """Also true if the program has closed the files."""
        return self._steps.gi_frame is None or any(map(tracking.was_lost, self.files))  # type: ignore[attr-defined]


def _release_when_resumed(files: list[File]) -> Iterator[None]:
    try:
        yield
        _release(files)
    except BaseException:
        _release(files)
        raise


def _release(files: list[File]) -> None:
    process.notice_fork()
    while files:
        if tracking.is_ours(file := files[-1]):
            # Unlocked first, so that the daemon finds it free when it hears of the close.
            locks.try_lock(file.fileno(), locks.NONE)
            file.close()
        else:
            tracking.close(file)
        files.pop()


_AWAITED = "awaited by a task"


class Claims(process.State):
    """What each thread owns or waits for. A green thread counts as one, and a signal handler as the thread it is in."""

    def __init__(self) -> None:
        self.owners = WeakTable[tuple[object, ...], Held | File]()

    def has(self, key: tuple[object, ...]) -> bool:
        return (owner := self.owners.get(key)) is not None and not owner.closed


def claim(lock: tuple[object, ...], owner: Held | File, complaint: str | None, task: object = None) -> None:
    """Record that this thread, or an asyncio `task`, has `lock` or is about to, until `owner` is closed.

    If it has it already, raise with `complaint`, unless that is None.
    """
    process.notice_fork()
    # A task is told by its id, so that it and its result are not kept alive here.
    key, claims = (threading.current_thread() if task is None else id(task), lock), process.current[Claims]
    if complaint is not None and claims.has(key):
        raise DeadlockError(f"{complaint}; waiting for it would never end")
    claims.owners[key] = owner


@functools.lru_cache(maxsize=256)
def _entry(kind: protocol.LockKind, name: str) -> bytes:
    return b"locks/" + kind.encode() + names.encode(name)


def _open(held: Held, directory: Directory, entry: bytes, mode: str) -> bool:
    with process.guard:
        try:
            # Chained in C, so that no KeyboardInterrupt comes between the open and its owner.
            held.files.extend(map(File, (entry,), (mode,), (True,), (directory.opener,)))
        except OSError:
            return False
        tracking.track(held.files[-1])
    return True


def _take_if_free(held: Held, store: Store, kind: protocol.LockKind, name: str) -> bool:
    """Without a request, if nobody waits for the lock."""
    store.check_descriptors()
    if (directory := store.directory) is None:
        return False
    entry = _entry(kind, name)
    # Only a daemon would remove a file that we make.
    if not (
        _open(held, directory, entry, "r+") or (store.permits(DIRECT_BYTE) and _open(held, directory, entry, "a+"))
    ):
        return False
    fd = (file := held.files[-1]).fileno()
    # In this order: a daemon that does not permit this might remove the file under us, but not once it has gone.
    if (
        locks.probe(fd, AWAITED_BYTE) == locks.NONE
        and locks.try_lock(fd, locks.EXCLUSIVE)
        and store.permits(DIRECT_BYTE)
        and os.fstat(fd).st_nlink
    ):
        return True
    file.close()
    held.files.pop()
    return False


def acquire(held: Held, store: Store, kind: protocol.LockKind, name: str, until: float) -> bool:
    """Add a lock to `held`. False if it is still taken at `until`."""
    claim((store, kind, name), held, "this thread, or one of its tasks, already holds that lock")
    if process.current[Claims].has((threading.current_thread(), (store, kind, name, _AWAITED))):
        raise DeadlockError("a task of this thread waits for that lock; use `shmarray.aio.lock` here too")
    if _take_if_free(held, store, kind, name):
        return True
    request = protocol.Lock(kind, name, wait=until > time.monotonic())
    return isinstance(ask(store, request, until=until, files=held.files)[0], protocol.Granted)


async def await_lock(held: Held, store: Store, kind: protocol.LockKind, name: str, until: float) -> bool:
    """As `acquire`, for the present asyncio task."""
    import asyncio

    from shmarray._client import async_connection, turns

    claim((store, kind, name), held, "this task already holds that lock", asyncio.current_task())
    request = protocol.Lock(kind, name, wait=until > time.monotonic())
    async with turns.turn(store, protocol.encode(request), until=until if request.wait else math.inf) as line:
        if line is None:
            return False
        # A blocking call for the lock on this thread would stop the task that is ahead of it, or has the lock.
        claim((store, kind, name, _AWAITED), held, None)
        reply = (await async_connection.ask(store, request, until=until, files=held.files))[0]
    if isinstance(reply, protocol.Granted):
        claim((store, kind, name), held, None)
    return isinstance(reply, protocol.Granted)
