"""Tickets, which hold a segment while a reference to it is in transit."""

import contextlib
import functools
import multiprocessing
import os
import re
from collections.abc import Iterable

from shmarray._client import Mapping, Store, store as stores
from shmarray._client.attachment import supervised
from shmarray._client.creation import add_hold
from shmarray._os import procfs
from shmarray._store import holds
from shmarray._store.directory import HOLDS

_RANDOM_DIGITS = 16
_UNSENT = holds.pipe_suffix(0)
_find_unsent = re.compile(_UNSENT.encode()).finditer

# Tickets, each with its store.
Issued = dict[str, Store]


def issue(mapping: Mapping) -> str:
    supervised(mapping.store)
    nonce = os.urandom(_RANDOM_DIGITS // 2).hex() + _UNSENT
    return add_hold(mapping.store, mapping.id, holds.Ticket(nonce, *_senders(os.getpid())))


def redeem(store: Store, ticket: str) -> None:
    """Call it once the segment is held, or the reference is known to be lost."""
    if (directory := store.opened()) is not None:
        directory.remove(f"holds/{ticket}")


def tie(issued: Issued, message: memoryview, pipe: int) -> None:
    """Record the pipe that a pickle is about to be written to, in its tickets and in its mentions of them."""
    suffix = holds.pipe_suffix(pipe)
    by_digits = {ticket.partition(_UNSENT)[0][-_RANDOM_DIGITS:].encode(): ticket for ticket in issued}
    for start, stop in [found.span() for found in _find_unsent(message)]:
        ticket = by_digits.get(bytes(message[start - _RANDOM_DIGITS : start]))
        if ticket is None or (directory := issued[ticket].opened()) is None:
            continue
        with contextlib.suppress(OSError):
            directory.move(f"holds/{ticket}", f"holds/{ticket.replace(_UNSENT, suffix)}")
            message[start:stop] = suffix.encode()


def withdraw(issued: Issued) -> None:
    """For references that nobody will read."""
    for ticket, store in issued.items():
        if not store.is_foreign() and (directory := store.opened()) is not None:
            holds.release(directory, ticket)


def tied_to(pipes: Iterable[int]) -> Issued:
    """Any process's, in the stores that this one knows."""
    suffixes, found = [holds.pipe_suffix(pipe) for pipe in pipes if pipe], Issued()
    for store in stores.known():
        if not store.is_foreign() and (directory := store.opened()) is not None:
            found |= {entry: store for entry in directory.entries(HOLDS) if any(each in entry for each in suffixes)}
    return found


@functools.lru_cache(maxsize=1)
def _senders(pid: int) -> tuple[int, tuple[tuple[int, int], ...]]:
    pids, visible = [pid], procfs.shows_own_pids()
    # Under forkserver, this is not the parent that the kernel knows.
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid is not None:
        pids.append(parent.pid)
    # A shell or a service manager receives nothing, and would keep a killed job's tickets for ever.
    if os.getppid() and (not visible or procfs.runs_python(os.getppid())):
        pids.append(os.getppid())
    starts = {pid: procfs.start_time(pid) if visible else 0 for pid in pids}
    return procfs.pid_namespace(), tuple((pid, start) for pid, start in starts.items() if start is not None)
