"""Owning a lock that the daemon has granted."""

import functools
import threading
import time
import weakref
from collections.abc import Iterator

from shmarray._client import Mapping, Store
from shmarray._client.connection import ask
from shmarray._client.creation import left_the_store
from shmarray._errors import Error
from shmarray._os import File, fork, locks, native, tracking
from shmarray._store import protocol

_LONGEST_PAUSE = 0.02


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
    finally:
        _release(files)


def _release(files: list[File]) -> None:
    fork.notice()
    while files:
        if tracking.is_ours(files[-1]):
            # Unlocked first, so that the daemon finds it free when it hears of the close.
            locks.try_lock(files[-1].fileno(), locks.NONE)
        tracking.close(files[-1])
        files.pop()


# What each thread owns or waits for. A green thread counts as one, and a signal handler as the thread that it is in.
_claims: dict[tuple[object, ...], weakref.ref[Held | File]] = {}
_clean_at = 64
fork.at(fork.Step.FORGET_LOCKS, _claims.clear)


def _is_open(reference: "weakref.ref[Held | File] | None") -> bool:
    return reference is not None and (owner := reference()) is not None and not owner.closed


def claim(lock: tuple[object, ...], owner: Held | File, complaint: str) -> None:
    """Record that this thread has `lock`, or is about to, until `owner` is closed."""
    global _clean_at
    fork.notice()
    if _is_open(_claims.get((threading.current_thread(), lock))):
        raise DeadlockError(f"{complaint}; waiting for it would never end")
    with fork.guard:
        if len(_claims) > _clean_at:
            for key in _claims.copy():
                if not _is_open(_claims.get(key)):
                    _claims.pop(key, None)
            _clean_at = 2 * len(_claims) + 64
        _claims[threading.current_thread(), lock] = weakref.ref(owner)


def acquire(held: Held, store: Store, kind: protocol.LockKind, name: str, until: float) -> bool:
    """Add a lock to `held`. False if it is still taken at `until`."""
    claim((store, kind, name), held, "this thread already holds that lock")
    request = protocol.Lock(kind, name, wait=until > time.monotonic())
    return isinstance(ask(store, request, until=until, files=held.files)[0], protocol.Granted)


def lock_part(mapping: Mapping, part: int) -> File:
    """Lock a numbered part of a held segment, for a `with`. It needs no daemon, and has no timeout."""
    directory, file = mapping.store.opened(), None
    try:
        with fork.guard:
            if directory is None:
                raise FileNotFoundError
            tracking.track(file := directory.open(f"segments/{mapping.id}", "r+"))
        claim((mapping.id, part), file, "this thread is already in the middle of writing there")
        # Byte 0 is the holders'.
        _wait_for_lock(file, 1 + part)
        return file
    except BaseException as error:
        if file is not None:
            file.close()
        elif isinstance(error, FileNotFoundError):
            raise left_the_store(mapping.store) from None
        raise


def _wait_for_lock(file: File, byte: int) -> None:
    if not native.has_green_threads():
        locks.wait_for_lock(file.fileno(), locks.EXCLUSIVE, byte)
        return
    # The owner may be another green thread, which a wait in the kernel would stop for ever.
    pause = 0.0001
    while not locks.try_lock(file.fileno(), locks.EXCLUSIVE, byte):
        native.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
