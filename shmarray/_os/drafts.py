"""A new file that appears under its path only when it is whole, and leaves nothing behind if its writer is killed."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from shmarray._os import File

# It waits for its standard input to close, which the death of this process does.
_REMOVE_AFTER_OUR_DEATH = ("/bin/sh", "-c", 'read _; exec rm -f -- "$1"', "sh")
_NO_UNNAMED_FILES = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)
# Python lacks the name if it was built against an old C library.
_O_TMPFILE = 0o20000000 | os.O_DIRECTORY


@contextlib.contextmanager
def draft_of(path: str, *, replace: bool) -> Iterator[File]:
    """Without `replace`, a file that is there by the end raises `FileExistsError`."""
    folder = os.path.dirname(path)
    # A rename asks only for the right to write to the folder.
    if replace and os.path.exists(path) and not os.access(path, os.W_OK, effective_ids=True):
        number = errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES
        raise OSError(number, os.strerror(number), path)
    with contextlib.ExitStack() as stack:
        try:
            file, name = stack.enter_context(File(folder, "r+", opener=_open_unnamed)), None
        except OSError as error:
            if error.errno not in _NO_UNNAMED_FILES:
                raise
            # NFS, for one, has no files without a name.
            file = stack.enter_context(File(name := stack.enter_context(_temporary_name(folder)), "x+"))
        if replace:
            _take_access_from(path, file)
        yield file
        if name is None:
            try:
                return _link(file, path)
            except FileExistsError:
                if not replace:
                    raise
            # No one call replaces a file with one that has no name.
            _link(file, name := stack.enter_context(_temporary_name(folder)))
        elif not replace:
            _claim(name, path)
            return
        _rename(name, path)


def _take_access_from(path: str, file: File) -> None:
    """As far as this user and the file system allow."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(file.fileno(), *owner)
        os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))


def _rename(name: str, path: str) -> None:
    try:
        os.replace(name, path)
    except OSError as error:
        problem = error.strerror
        # As on Mountpoint for S3.
        if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):
            problem = "this file system cannot rename a file, so none can appear whole. Pass a file object to `save`"
        raise OSError(error.errno, problem, path) from None


def _open_unnamed(folder: str, _: int) -> int:
    return os.open(folder, _O_TMPFILE | os.O_RDWR | os.O_CLOEXEC, 0o666)


def _link(file: File, path: str) -> None:
    # With a `dir_fd`, which an absolute path ignores, Python calls `linkat` and so can follow the link.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno(), follow_symlinks=True)


def _claim(name: str, path: str) -> None:
    try:
        os.link(name, path)
    except OSError:
        # FAT and many FUSE mounts have no hard links either.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        _rename(name, path)


@contextlib.contextmanager
def _temporary_name(folder: str) -> Iterator[str]:
    """A path that is removed at the end. If this process is killed, a small one that outlives it does that."""
    import subprocess

    name, quiet = os.path.join(folder, f".shmarray-{os.urandom(8).hex()}"), subprocess.DEVNULL
    with contextlib.ExitStack() as stack:
        # A container may have no shell.
        with contextlib.suppress(OSError):
            command = *_REMOVE_AFTER_OUR_DEATH, name
            guard = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
            stack.callback(stack.enter_context(guard).kill)
        try:
            yield name
        finally:
            # Some mounts allow no deletion, and that must not hide why the draft was given up.
            with contextlib.suppress(OSError):
                os.unlink(name)


def sync_folder_of(path: str | bytes) -> None:
    """So that a file's name survives a power cut. Not every folder can be opened or synced."""
    with contextlib.suppress(OSError):
        folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
