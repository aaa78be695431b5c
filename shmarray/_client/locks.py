"""Waiting for a turn at a lock. The core keeps the queues on the store's board, so a free lock needs no request.

A short wait is a sleep on the board. A longer one is a request, because the daemon learns when a process has ended,
and because an event loop needs a descriptor to wait on.
"""

import hashlib
import math
import threading
import time
from typing import Protocol

from shmarray._client import Store
from shmarray._client.connection import ask
from shmarray._core import core
from shmarray._errors import Error, StoreFullError
from shmarray._os import native, process
from shmarray._store import protocol

_MOMENT, _SHORT_WAIT = 0.0002, 0.02


class DeadlockError(Error, RuntimeError):
    """A thread asked for a lock that it already owns."""


class Closable(Protocol):
    @property
    def closed(self) -> bool: ...


class Claims(process.State):
    """What each thread owns or waits for. A green thread counts as one, and a signal handler as the thread it is in."""

    def __init__(self) -> None:
        self.owners = core.WeakTable[tuple[object, ...], Closable]()


def claim(lock: tuple[object, ...], owner: Closable, complaint: str | None, task: object = None) -> None:
    """Record that this thread, or an asyncio `task`, has `lock` or is about to, until `owner` is closed.

    If it has it already, raise with `complaint`, unless that is None.
    """
    process.notice_fork()
    # A task is told by its id, so that it and its result are not kept alive here.
    key, owners = (threading.current_thread() if task is None else id(task), lock), process.current[Claims].owners
    if complaint is not None and (earlier := owners.get(key)) is not None and not earlier.closed:
        raise DeadlockError(f"{complaint}; waiting for it would never end")
    owners[key] = owner


def key_of(name: str, kind: bytes = b"name") -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=16, person=kind).digest()


def board_of(store: Store) -> core.Board:
    while (board := store.usable_board()) is None:
        try:
            files = ask(store, protocol.OpenBoard())[1]
        except protocol.UnknownRequestError:
            # The next daemon, which is ours, continues from what that one leaves.
            ask(store, protocol.Stop())
            files = ask(store, protocol.OpenBoard())[1]
        store.adopt_board(*files)
    return board


async def await_board(store: Store) -> core.Board:
    from shmarray._client.async_connection import in_thread

    return store.usable_board() or await in_thread(board_of, store)


def ahead_of(turn: core.Turn, store: Store) -> tuple[int, int] | None:
    """Whom to wait for, or None if the turn has come. It joins the queue first, if it is in none that counts."""
    while not turn.is_queued():
        if not turn.join(board_of(store)):
            raise StoreFullError(
                f"no room for another lock or waiter in the store {store.label}: /dev/shm is full, or "
                f"{core.MOST_PLACES} are in this queue or in those that share its room"
            )
    return turn.ahead()


def wait(turn: core.Turn, store: Store, until: float) -> bool:
    """False if the lock is still taken at the monotonic time `until`."""
    patience = 0.0 if native.has_green_threads() else _SHORT_WAIT
    # Most waits are over in microseconds, and then need none of the checks below.
    if patience and until > time.monotonic() and turn.wait(_MOMENT):
        return True
    while (ahead := ahead_of(turn, store)) is not None:
        if turn.rivals_here(board_of(store)):
            raise DeadlockError(
                "this thread, or one of its tasks, already holds or awaits that lock; waiting for it would never end"
            )
        if (left := until - time.monotonic()) <= 0:
            return False
        if patience:
            turn.wait(min(left, patience))
            patience = 0.0
        else:
            ask(store, protocol.AwaitTurn(ahead), until=until)
    return True


async def await_turn(turn: core.Turn, key: bytes, store: Store, until: float) -> bool:
    """As `wait`, for the asyncio task whose turn it is."""
    from shmarray._client import async_connection, turns

    if turn.rivals_here(await await_board(store)):
        raise DeadlockError("this task already holds that lock; waiting for it would never end")
    # One that does not wait must not stand behind those that do.
    waits = until > time.monotonic()
    async with turns.turn(store, key, waits, until=until if waits else math.inf) as line:
        while line is not None and await await_board(store):
            if (ahead := ahead_of(turn, store)) is None:
                return True
            if time.monotonic() >= until:
                break
            await async_connection.ask(store, protocol.AwaitTurn(ahead), until=until)
    return False
