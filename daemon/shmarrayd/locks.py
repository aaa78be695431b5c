"""The daemon's part in locks: it makes the board, clears the places of the dead, and serves those who wait for long.

The queues are on the board and not here, so they keep their owners and their order when the daemon dies.
"""

import contextlib
import functools
import os
import time

from shmarray._core import core
from shmarray._errors import DaemonError, FormatError, StoreFullError
from shmarray._os.files import NO_ROOM, Open, write_all
from shmarray._store import board as boards
from shmarray._store.directory import BOARD, Directory
from shmarrayd import overflow_memory
from shmarrayd.keeping import Keeping, Kept
from shmarrayd.loop import Loop
from shmarrayd.waiters import Waiters
from shmarrayd.watcher import SECOND_LOOKS, Watcher

_FIRST_SIZE = 64 << 10
_DRAFT = f"pool/{BOARD}"
# The locks of 0.1 were files in this folder. Its daemon, which would give out a second set of locks, stops with this
# path as its error.
_FOLDER = "locks"
_BARRIER = f"{_FOLDER}/this store needs shmarray 0.2 or later; upgrade"


class Locks:
    def __init__(self, loop: Loop, directory: Directory, waiters: Waiters, keeping: Keeping, watcher: Watcher) -> None:
        self._loop, self._directory, self._waiters = loop, directory, waiters
        self._keeping, self._watcher = keeping, watcher
        self.board: core.Board | None = None
        # By topic: the places that clients wait for.
        self._awaited: dict[str, tuple[int, int]] = {}
        try:
            self._open()
        except (FileNotFoundError, FormatError):
            keeping.forget(BOARD)
            with contextlib.suppress(StoreFullError, DaemonError):
                self._create(overflow=False)

    def files(self) -> tuple[Open, Open]:
        """For a client: the file for its sign of life, and the memory."""
        if self.board is None or not self.board.is_usable():
            self._keeping.forget(BOARD)
            try:
                self._create(overflow=False)
            except StoreFullError:
                self._create(overflow=True)
        return self._files()

    def _files(self) -> tuple[core.Handle, core.Handle]:
        kept, file = self._keeping.kept.get(BOARD), self._directory.open(BOARD, os.O_RDWR)
        return file, self._directory.open(BOARD, os.O_RDWR) if kept is None else overflow_memory.reopen(kept.memory)

    def _create(self, *, overflow: bool) -> None:
        """With `overflow` the file is only a hole of one byte, which a client reads to wake us."""
        _remove_lock_files(self._directory)
        try:
            with self._directory.open(_DRAFT, os.O_RDWR | os.O_CREAT | os.O_TRUNC) as file:
                memory = overflow_memory.new_memory(BOARD.encode()) if overflow else file
                write_all(memory.fileno(), boards.empty(_FIRST_SIZE), 0)
                if overflow:
                    os.ftruncate(file.fileno(), 1)
                    os.ftruncate(memory.fileno(), core.LARGEST_BOARD)
                    self._keeping.keep(BOARD, Kept(memory))
            self._directory.move(_DRAFT, BOARD)
        except OSError as error:
            self._directory.remove(_DRAFT)
            if error.errno in NO_ROOM:
                raise StoreFullError(f"cannot make a lock in {self._directory.path!r}; see `df -i`") from None
            raise
        self._open()

    def _open(self) -> None:
        self.board = board = boards.adopt(self._directory.path, *self._files())
        # The last daemon may have been killed in the middle of these.
        board.set_closed(False)
        board.end_changes()
        self._watcher.watch_file(self._directory.short_path(BOARD), self._closed, touched=self._wake)
        self.sweep()

    @property
    def contended(self) -> bool:
        return bool(self._awaited)

    def topic_for(self, ahead: tuple[int, int]) -> str | None:
        """What to wait on until that place has been left. None if it has."""
        if self.board is None or not self.board.watch(*ahead):
            return None
        self._awaited[topic := f"place {ahead}"] = ahead
        self._watcher.hurry()
        return topic

    def _wake(self) -> None:
        for topic, ahead in list(self._awaited.items()):
            if not (self._waiters.wait_on(topic) and self.board and self.board.watch(*ahead)):
                self._awaited.pop(topic, None)
                self._waiters.wake(topic)

    def _closed(self, attempt: int = 0) -> None:
        if self.sweep() and attempt < len(SECOND_LOOKS):
            look_again = functools.partial(self._closed, attempt + 1)
            self._loop.call_at(self, time.monotonic() + SECOND_LOOKS[attempt], look_again)

    def sweep(self) -> int:
        """How many own or await a lock."""
        try:
            count = self.board.sweep() if self.board and self.board.is_usable() else 0
            self._wake()
        except FormatError:
            count = 0
            self.close()
        return count

    def activity(self) -> list[int]:
        """It changes whenever a lock is asked for."""
        return [] if self.board is None else self.board.tickets()

    def close_if_unused(self) -> bool:
        if self.board is not None and self.board.is_usable() and not _close_if_unused(self.board):
            return False
        self.close()
        return True

    def close(self) -> None:
        """Clients then ask for another board."""
        if self.board is not None and self.board.is_usable():
            self.board.set_closed(True)
        self.board = None
        self._directory.remove(BOARD)
        self._keeping.forget(BOARD)
        self._wake()


def _close_if_unused(board: core.Board) -> bool:
    if board.sweep():
        return False
    # In this order, since a client joins a queue and then looks whether the board is closed.
    board.set_closed(True)
    is_unused = not board.sweep()
    board.set_closed(is_unused)
    return is_unused


def shut_out_earlier_release(directory: Directory) -> None:
    os.makedirs(directory.short_path(_BARRIER), exist_ok=True)


def _remove_lock_files(directory: Directory) -> None:
    for entry in directory.entries(_FOLDER):
        with contextlib.suppress(IsADirectoryError), directory.open(f"{_FOLDER}/{entry}", os.O_RDWR) as file:
            if not core.try_lock(file.fileno(), core.EXCLUSIVE):
                raise DaemonError("a process of shmarray 0.1 holds a lock in this store; let it finish, and upgrade it")
            directory.remove(f"{_FOLDER}/{entry}")


def clear_away(directory: Directory) -> bool:
    """For a store that is otherwise empty. False if a lock is in use."""
    with contextlib.suppress(FileNotFoundError, FormatError):
        if not _close_if_unused(boards.open_in(directory)):
            return False
    directory.remove(BOARD)
    with contextlib.suppress(DaemonError):
        _remove_lock_files(directory)
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(_BARRIER, dir_fd=directory.fd)
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(_FOLDER, dir_fd=directory.fd)
    return True
