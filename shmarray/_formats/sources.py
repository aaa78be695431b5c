"""A file to be read, and the description of what it holds."""

import contextlib
import io
import math
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from shmarray._arrays import Array, dtypes, layout
from shmarray._errors import FormatError

Progress = Callable[[int, int], None]


class Source:
    """The bytes of a seekable file from where it stands. `stack` closes whatever is opened for it."""

    def __init__(self, file: IO[bytes], path: str | None, stack: contextlib.ExitStack) -> None:
        self.file, self.path, self.stack = file, path, stack
        self.start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - self.start
        # Anything else that has a descriptor, such as a GzipFile, may have other bytes there.
        is_plain = type(file) is io.FileIO or (type(file) is io.BufferedReader and type(file.raw) is io.FileIO)
        self.fd = file.fileno() if is_plain else None
        # How far to leave a file object once it is read.
        self.end = self.size

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        self.read_into(offset, memoryview(data := bytearray(size)))
        return bytes(data)

    def require(self, size: int) -> None:
        if size > self.size:
            raise FormatError(f"it is cut short: it has {self.size} bytes, and needs at least {size}")

    def read_into(self, offset: int, target: memoryview) -> None:
        offset += self.start
        if self.fd is None:
            self.file.seek(offset)
            fill_from(self.file, target)
            return
        while target:
            if not (count := os.preadv(self.fd, [target], offset)):
                raise FormatError("it was cut short while it was being read")
            target, offset = target[count:], offset + count

    def array(self, offset: int, shape: tuple[int, ...], dtype: dtypes.DType, fortran: bool = False) -> "Unread":
        """The contiguous array whose bytes begin at `offset`."""
        array = Unread(shape, dtype, lambda start, target: self.read_into(offset + start, target), fortran)
        array.any_order = self.fd is not None
        self.require(offset + array.nbytes)
        return array


def fill_from(file: IO[bytes], target: memoryview) -> None:
    while target:
        if not (data := file.read(min(len(target), 1 << 20))):
            raise FormatError("it is cut short")
        target[: len(data)], target = data, target[len(data) :]


def open_source(file: Any, stack: contextlib.ExitStack) -> Source:
    if isinstance(file, str | bytes | os.PathLike):
        if stat.S_ISDIR(os.stat(file).st_mode):
            raise FormatError("it is a directory, not a regular file")
        file = stack.enter_context(open(file, "rb"))  # noqa: SIM115
    elif not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError(f"file must be a path or a file opened in binary mode, not {type(file).__name__}")
    path = path_of(file)
    if not _is_seekable(file):
        # Sizes are checked before anything is allocated, so a stream has to land somewhere first.
        spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        shutil.copyfileobj(file, buffered := io.BufferedWriter(spool))
        file = buffered.detach()
        file.seek(0)
    return Source(file, path, stack)


def _is_seekable(file: Any) -> bool:
    try:
        return bool(file.seekable())
    except AttributeError:
        return False


def path_of(file: Any) -> str | None:
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else None


@dataclass
class Unread:
    """An array in a file. `read(offset, target)` fills `target` with its bytes from `offset` on."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    read: Callable[[int, memoryview], None]
    fortran: bool = False
    dims: tuple[str, ...] | None = None
    # Whether several threads may read it at once, each where it likes.
    any_order: bool = False

    def __post_init__(self) -> None:
        try:
            layout.check_shape(layout.integers(self.shape, "a shape"), self.dtype.itemsize)
        except ValueError as error:
            raise FormatError(str(error)) from None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of(cls, array: Array) -> "Unread":
        """For a flat array that had to be read already."""
        data = array.view(np.uint8).data

        def read(offset: int, target: memoryview) -> None:
            target[:] = data[offset : offset + len(target)]

        return cls(array.shape, array.dtype, read)


@dataclass
class Contents:
    """One array, or a dict of them; and if they stand for something else, which lives on the host, what builds that."""

    arrays: Unread | dict[str, Unread]
    build: Callable[[Any], Any] | None = None
    # If the dict has more than arrays: all its keys in order, with the values of those that are no arrays.
    rest: dict[str, bytes | None] | None = None
