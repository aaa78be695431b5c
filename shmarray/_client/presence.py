"""This process's presence in a store, by which others learn of its end. Unlike the board, it outlasts daemons."""

import os

from shmarray._client import Store
from shmarray._client.creation import left_the_store
from shmarray._core import core
from shmarray._os import process
from shmarray._store.directory import DAEMON_LOCK

# Tokens are bytes of the daemon's lock file, in a range that nothing else uses.
_FIRST_TOKEN = 1 << 60
# The kernel wakes nobody when a process ends, so whoever waits for another looks.
SECONDS_BETWEEN_LOOKS = 0.25


class Presences(process.State):
    def __init__(self) -> None:
        self.token = _FIRST_TOKEN + int.from_bytes(os.urandom(8), "little") % _FIRST_TOKEN
        # Each with the directory that it was made in.
        self.by_store: dict[Store, tuple[object, core.Presence]] = {}


def in_store(store: Store) -> core.Presence:
    process.notice_fork()
    presences = process.current[Presences]
    if store.was_deleted():
        store.reopen()
    with process.guard():
        if (directory := store.opened()) is None:
            raise left_the_store(store)
        known, presence = presences.by_store.get(store, (None, None))
        if presence is None or known is not directory or not presence.is_ours():
            # It has the same token, and is made before the last one goes.
            presence = core.Presence(directory.open(DAEMON_LOCK, os.O_RDWR), presences.token)
            presences.by_store[store] = directory, presence
        return presence
