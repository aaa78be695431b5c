"""Tickets, which hold a segment while a reference to it is in transit."""

import functools
import multiprocessing
import os

from shmarray._client import Mapping, Store
from shmarray._client.attachment import supervised
from shmarray._client.creation import add_hold
from shmarray._os import procfs
from shmarray._store import holds


def issue(mapping: Mapping) -> str:
    supervised(mapping.store)
    return add_hold(mapping.store, mapping.id, holds.Ticket(os.urandom(8).hex(), *_senders(os.getpid())))


def redeem(store: Store, ticket: str) -> None:
    """Call it once the segment is held, or the reference is known to be lost."""
    if (directory := store.opened()) is not None:
        directory.remove(f"holds/{ticket}")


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
