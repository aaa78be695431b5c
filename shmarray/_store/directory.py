"""A store's directory, opened once and checked, so that no later path leads anywhere else."""

import errno
import functools
import os
import stat

from shmarray._core import core
from shmarray._errors import DaemonError
from shmarray._store import names

SEGMENTS = "segments"
NAMES = "names"
HOLDS = "holds"
POOL = "pool"
SPARES = "spares"
FOLDERS = (SEGMENTS, NAMES, HOLDS, POOL, SPARES)
SOCKET = "daemon.sock"
KEEPER_SOCKET = "keeper.sock"
DAEMON_LOCK = "daemon.lock"
LOG = "daemon.log"
BOARD = "board"
APPEND = os.O_RDWR | os.O_CREAT | os.O_APPEND
# Under pool/: a segment that a client is filling by itself, and the link with which it is taking over a dead name.
DRAFT, DRAFT_LINK = "new-", "link-"


@functools.lru_cache(maxsize=1024, typed=True)
def name_path(name: str) -> bytes:
    return b"names/" + names.encode(name)


class ForeignStoreError(DaemonError):
    """The store belongs to another user than the one that this process now runs as."""


class Directory:
    """Opening raises FileNotFoundError if there is none, and DaemonError if it cannot be trusted."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.handle = core.open_handle(os.fsencode(path), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                raise
            if os.path.lexists(path):
                _require_trusted(path, os.lstat(path))
            kind = ForeignStoreError if error.errno == errno.EACCES else DaemonError
            raise kind(f"cannot reach the store {path!r}: {error.strerror}") from None
        self.fd, self.close = self.handle.fileno(), self.handle.close
        try:
            _require_trusted(path, os.fstat(self.fd))
        except DaemonError:
            self.close()
            raise

    def open(self, entry: str, flags: int = os.O_RDONLY) -> core.Handle:
        return core.open_handle(os.fsencode(entry), flags, self.fd)

    def short_path(self, entry: str) -> str:
        """A path for calls that take no directory descriptor. It fits a socket address's 108 bytes."""
        return f"/proc/self/fd/{self.fd}/{entry}"

    def entries(self, folder: str, limit: int | None = None) -> list[str]:
        try:
            path = self.short_path(folder)
            return os.listdir(path) if limit is None else core.first_entries(path.encode(), limit)
        except FileNotFoundError:
            return []

    def has_dead_files(self) -> bool:
        """Those that a daemon was keeping for a moment."""
        return bool(self.entries(POOL, 1) or self.entries(SPARES, 1))

    def remove(self, entry: str | bytes) -> None:
        try:
            os.unlink(entry, dir_fd=self.fd)
        except FileNotFoundError:
            pass

    def move(self, source: str | bytes, target: str | bytes) -> None:
        os.rename(source, target, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def has(self, entry: str) -> bool:
        return os.access(entry, os.F_OK, dir_fd=self.fd, effective_ids=True)

    def is_placeholder(self, segment: str) -> bool:
        """Whether the segment's memory is the daemon's, or has gone with one."""
        try:
            return not os.stat(f"segments/{segment}", dir_fd=self.fd).st_size
        except FileNotFoundError:
            return True

    def resolve(self, name: str) -> str | None:
        """The id that `name` points at, live or not."""
        return core.resolve(self.fd, name_path(name))

    def link_name(self, name: str, segment: str) -> bool:
        """False if the name points at something, live or not."""
        try:
            os.symlink(segment, name_path(name), dir_fd=self.fd)
        except FileExistsError:
            return False
        return True

    def names(self) -> list[str]:
        decoded = (names.decode(os.fsencode(entry)) for entry in self.entries(NAMES))
        return [name for name in decoded if name is not None]


def _require_trusted(path: str, status: os.stat_result) -> None:
    advice = "choose another with SHMARRAY_STORE or SHMARRAY_DIR"
    if not stat.S_ISDIR(status.st_mode):
        problem = "it is a symbolic link" if stat.S_ISLNK(status.st_mode) else "it is not a directory"
    elif status.st_uid != os.geteuid():
        raise ForeignStoreError(
            f"refusing the store {path!r}: it belongs to uid {status.st_uid}, not to uid {os.geteuid()}. If this "
            f"process has changed user, it can only read and write the arrays that it has. Otherwise {advice}"
        )
    elif status.st_mode & 0o777 != 0o700:
        problem = f"its mode is {status.st_mode & 0o777:04o}, not 0700"
    else:
        return
    raise DaemonError(f"refusing the store {path!r}: {problem}. Remove it, or {advice}")
