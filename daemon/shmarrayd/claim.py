"""Being a store's only daemon: taking its lock, and clearing the directory away when it is empty."""

import os

from shmarray._core import core
from shmarray._errors import DaemonError
from shmarray._store.directory import APPEND, DAEMON_LOCK, FOLDERS, KEEPER_SOCKET, LOG, SOCKET, Directory
from shmarrayd import locks


class Claim:
    def __init__(self, directory: Directory, lock: core.Handle) -> None:
        self.directory = directory
        self.lock = lock
        self._identity = os.fstat(directory.fd)
        self._permits: dict[int, bool] = {}
        for folder in FOLDERS:
            _make_folder(directory.short_path(folder))

    def permit(self, byte: int, is_permitted: bool) -> None:
        """Tell clients, by a byte of the lock, whether they may do something without asking."""
        if self._permits.get(byte) != is_permitted:
            self._permits[byte] = is_permitted
            core.try_lock(self.lock.fileno(), core.EXCLUSIVE if is_permitted else core.UNLOCKED, byte)

    def is_intact(self) -> bool:
        """False once somebody has deleted or moved what clients need to reach this daemon."""
        try:
            for entry in (*FOLDERS, SOCKET):
                os.stat(entry, dir_fd=self.directory.fd)
            in_place = os.path.samestat(os.lstat(self.directory.path), self._identity)
        except OSError:
            return False
        return in_place and os.fstat(self.lock.fileno()).st_nlink > 0

    def clear_away(self, *, may_be_empty: bool = True) -> None:
        """Remove the socket, and the whole directory if it holds nothing."""
        directory = self.directory
        directory.remove(SOCKET)
        if not may_be_empty or any(directory.entries(folder) for folder in FOLDERS):
            return
        try:
            if not locks.clear_away(directory):
                return
            for folder in FOLDERS:
                os.rmdir(folder, dir_fd=directory.fd)
            directory.remove(LOG)
            directory.remove(KEEPER_SOCKET)
            # Last: from here the next daemon may start, and then the directory is not empty and stays.
            directory.remove(DAEMON_LOCK)
            os.rmdir(directory.path)
        except OSError:
            pass


def claim(path: str) -> Claim | None:
    """Make the store if there is none, and lock it. None if another daemon has it."""
    while True:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _make_folder(path)
        except OSError as error:
            raise DaemonError(f"cannot make the store {path!r}: {error.strerror}; set SHMARRAY_DIR") from None
        try:
            return claim_existing(path)
        except FileNotFoundError:
            pass  # A leaving daemon took the directory with it.


def claim_existing(path: str) -> Claim | None:
    directory = Directory(path)
    lock = directory.open(DAEMON_LOCK, APPEND)
    if not core.try_lock(lock.fileno(), core.EXCLUSIVE):
        return None
    if not os.fstat(lock.fileno()).st_nlink:
        raise FileNotFoundError(DAEMON_LOCK)
    return Claim(directory, lock)


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        pass
