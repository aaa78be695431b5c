"""A segment's POSIX name: a hard link in /dev/shm, since `shm_open` refuses a symlink. It is no hold.

The segment's file is marked first, and for good, because anybody may remove the link.
"""

import os
import re
import stat

from shmarray._os import File
from shmarray._store.directory import Directory

_FOLDER = "/dev/shm"
_MARK = stat.S_IXUSR


def name_of(segment: str) -> str:
    return f"shmarray.{segment}"


def open_segment(name: str, mode: str) -> File:
    """Open anybody's POSIX segment, as `shm_open` does on Linux."""
    return File(f"{_FOLDER}/{name}", mode, opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW))


def was_named(status: os.stat_result) -> bool:
    return bool(status.st_mode & _MARK)


def add(directory: Directory, segment: str) -> None:
    """Only a holder calls this."""
    os.chmod(f"segments/{segment}", 0o600 | _MARK, dir_fd=directory.fd)
    try:
        os.link(f"segments/{segment}", f"{_FOLDER}/{name_of(segment)}", src_dir_fd=directory.fd)
    except FileExistsError:
        if link_status(segment, os.stat(f"segments/{segment}", dir_fd=directory.fd)) is None:
            raise


def link_status(segment: str, status: os.stat_result) -> os.stat_result | None:
    """The file's status through its POSIX name, if it still has that."""
    try:
        found = os.lstat(f"{_FOLDER}/{name_of(segment)}")
    except OSError:
        return None
    return found if os.path.samestat(found, status) else None


def remove(segment: str) -> None:
    try:
        os.unlink(f"{_FOLDER}/{name_of(segment)}")
    except OSError:
        pass


def remove_strays() -> None:
    """Those whose store was deleted."""
    try:
        with os.scandir(_FOLDER) as entries:
            for entry in entries:
                if match := re.fullmatch(r"shmarray\.([0-9a-f]{32})", entry.name):
                    status = entry.stat(follow_symlinks=False)
                    if status.st_uid == os.geteuid() and was_named(status) and status.st_nlink == 1:
                        remove(match[1])
    except OSError:
        pass
