"""The lock of a name or of a stored value."""

import sys
import time
from typing import TYPE_CHECKING, Any

from shmarray._client import Mapping, Store, attachment, catalog, locks, mapping as mappings
from shmarray._core import core
from shmarray._errors import NotFoundError, WaitTimeoutError
from shmarray._store.directory import name_path

if TYPE_CHECKING:
    import asyncio

_MOST_REMEMBERED = 1024
# Enough for another task to start the daemon.
_LOOK_SECONDS = 10.0

Keys = tuple[core.Stamp, bytes | None, bytes | None]


class BusyError(WaitTimeoutError, NotFoundError):
    """For a taken lock and a timeout of 0. Other calls then raise `NotFoundError`, but users expect a timeout here."""


def _memory_of(value: Mapping | catalog.Record) -> str:
    """An array that was published as a view of another shares that one's lock."""
    descriptor = value.descriptor
    return descriptor.refers[0] if descriptor.pickle is None and descriptor.refers else value.id


def _keys_of_name(store: Store, name: str) -> Keys:
    stamp, key, value = locks.board_of(store).stamp(name_path(name)), locks.key_of(name), None
    if (segment := attachment.resolve(store, store.opened(), name)) is not None:
        value = mappings.find(segment, "r+") or catalog.find_record(store, name)
    keys = stamp, key, None if value is None else locks.key_of(_memory_of(value), b"memory")
    if len(store.lock_keys) >= _MOST_REMEMBERED:
        store.lock_keys.clear()
    # A view's name may die with no sign, and then has nothing more to do with that memory.
    if value is None or _memory_of(value) == value.id:
        store.lock_keys[name] = keys
    return keys


def _keys_of_value(value: Mapping) -> Keys:
    board = locks.board_of(value.store)
    stamp, key = board.stamp(value.id.encode()), None
    if (name := catalog.given_name(value)) is not None:
        stamp = board.stamp(name_path(name))
        if attachment.resolve(value.store, value.store.opened(), name) == value.id:
            key = locks.key_of(name)
    value.lock_keys = keys = stamp, key, locks.key_of(_memory_of(value), b"memory")
    return keys


class ValueLock(core.Lock):
    """Takes the name's lock and then the memory's, so that locking by name and by array exclude each other."""

    __slots__ = ()

    if sys.version_info >= (3, 14):
        # It may raise KeyboardInterrupt just after an `__enter__` in C, and skip `__exit__`: CPython's bug 148874.
        def __enter__(self) -> None:
            return core.Entering(self).done

    def look_up(self) -> Keys:
        return _keys_of_name(self.store, self.target) if isinstance(self.target, str) else _keys_of_value(self.target)

    def may_need_daemon(self) -> bool:
        """Whether `look_up` may."""
        if self.store.usable_board() is None or (directory := self.store.opened()) is None:
            return True
        segment = directory.resolve(self.target) if isinstance(self.target, str) else self.target.id
        return segment is not None and not catalog.needs_no_daemon(directory, segment)

    def wait(self, turn: core.Turn, until: float) -> None:
        if not locks.wait(turn, self.store, until):
            raise self.still_taken()

    def still_taken(self) -> WaitTimeoutError:
        what = f"the lock on {repr(self.target) if isinstance(self.target, str) else 'this array'}"
        if self.seconds:
            return WaitTimeoutError(f"{what} was still taken after {self.seconds:g} s")
        return BusyError(f"{what} is taken; pass a `timeout` to wait for it")


class WritersLock(ValueLock):
    """That of a growing segment, which is not the one that `lock` gives."""

    __slots__ = ()

    def look_up(self) -> Keys:
        return locks.board_of(self.store).stamp(b""), None, locks.key_of(self.target, b"writers")


class TaskLock:
    """The same lock, for `async with`."""

    def __init__(self, lock: object) -> None:
        assert isinstance(lock, ValueLock)
        self._lock = lock
        self._work: asyncio.Future[Any] | None = None

    async def __aenter__(self) -> None:
        import asyncio

        lock, turns = self._lock, list[core.Turn]()
        until = time.monotonic() + lock.seconds
        try:
            for index in range(2):
                if (key := (await self._keys(until))[1:][index]) is None:
                    continue
                turns.append(core.Turn(key, id(asyncio.current_task())))
                if await locks.await_turn(turns[-1], key, lock.store, until):
                    continue
                raise lock.still_taken()
            self._turns = turns
        except BaseException:
            _leave(turns)
            raise

    async def _keys(self, until: float) -> Keys:
        from shmarray._client import async_connection, turns

        # In a line, so that no task passes one whose look takes a thread.
        lock, patience = self._lock, max(until, time.monotonic() + _LOOK_SECONDS)
        async with turns.turn(lock.store, getattr(lock.target, "id", lock.target), until=patience) as line:
            if line is None:
                raise lock.still_taken()
            if (lock.keys is not None and lock.keys[0]) or not lock.may_need_daemon():
                return lock.fresh_keys()
            return await async_connection.in_thread(lock.fresh_keys)

    def keep_until(self, work: "asyncio.Future[Any]") -> None:
        """Work that goes on after the task has been cancelled."""
        self._work = work

    async def __aexit__(self, *_: object) -> None:
        work, self._work, turns = self._work, None, self._turns
        if work is None or work.done():
            return _leave(turns)
        # Nobody else will look at its error.
        work.add_done_callback(lambda done: (_leave(turns), done.cancelled() or done.exception()))  # type: ignore[func-returns-value]


def _leave(turns: list[core.Turn]) -> None:
    for turn in turns[::-1]:
        turn.close()
