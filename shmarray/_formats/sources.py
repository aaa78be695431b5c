"""A file to be read, and the description of what it holds."""

import contextlib
import io
import itertools
import math
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, dtypes, layout
from shmarray._client import Mode
from shmarray._errors import FormatError, MismatchError
from shmarray._interop import adapters
from shmarray._os import File, memory

Progress = Callable[[int, int], None]

LFS_POINTER, _LONGEST_LFS_POINTER = b"version https://git-lfs", 1024
_NO_PLAIN_FILE = "it is a pipe, a device, or an object that is no plain file; write it to a file first"


class Request(NamedTuple):
    """What the user wants of a file."""

    keys: tuple[Any, ...] | None = None
    # None if the file is not to be mapped.
    mode: Mode | None = None
    framework: str | None = None
    allow_pickle: bool = False
    device: int | None = None
    progress: Progress = lambda done, total: None

    def chosen(self, present: Iterable[Any]) -> list[Any]:
        """The keys to read, of those that the file has."""
        known = dict.fromkeys(present)
        if missing := [key for key in self.keys or () if key not in known]:
            some = ", ".join(map(repr, itertools.islice(known, 10))) + ", ..." * (len(known) > 10)
            raise MismatchError(f"it has no key or column {missing[0]!r}; it has {some or 'none'}")
        return list(known if self.keys is None else self.keys)

    def select(self, obj: Any) -> Any:
        """From an object that has been read whole."""
        if self.keys is None:
            return obj
        if (present := adapters.ADAPTERS[type(obj)].keys(obj)) is None:
            raise MismatchError(f"it holds one {type(obj).__name__}, which has no keys")
        keys = self.chosen(present)
        if isinstance(obj, Mapping):
            return {key: obj[key] for key in keys}
        return obj.select(keys) if hasattr(obj, "column_names") else obj[keys]

    def refuse_mapping(self, why: str) -> None:
        if self.mode is not None:
            raise FormatError(f"it cannot be mapped, because {why}")


class Source:
    """The bytes of a seekable file from where it stands. `stack` closes whatever is opened for it."""

    def __init__(self, file: IO[bytes], path: str | None, stack: contextlib.ExitStack, request: Request) -> None:
        self.file, self.path, self.stack, self.request = file, path, stack, request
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

    def whole(self) -> Array:
        """All of it, for a library that picks what it wants. A plain file is mapped, and so read only where touched."""
        if self.fd is None or not self.size:
            self.read_into(0, (data := np.empty(self.size, np.uint8)).data)
            return data
        return np.frombuffer(mmap.mmap(self.fd, 0, memory.COPY_ON_WRITE), np.uint8, self.size, self.start)

    def reopen_for_writing(self) -> File:
        """The same file, even if its path has gone to another."""
        try:
            return File(f"/proc/self/fd/{self.fd}", "r+")
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def array(self, offset: int, shape: tuple[int, ...], dtype: dtypes.DType, fortran: bool = False) -> "Unread":
        """The contiguous array whose bytes begin at `offset`."""
        array = Unread(shape, dtype, lambda start, target: self.read_into(offset + start, target), fortran)
        array.any_order, array.place = self.fd is not None, (self, self.start + offset)
        self.require(offset + array.nbytes)
        return array


def fill_from(file: IO[bytes], target: memoryview) -> None:
    while target:
        if not (data := file.read(min(len(target), 1 << 20))):
            raise FormatError("it is cut short")
        target[: len(data)], target = data, target[len(data) :]


def open_source(file: Any, stack: contextlib.ExitStack, request: Request) -> Source:
    if isinstance(file, str | bytes | os.PathLike):
        if stat.S_ISDIR(kind := os.stat(file := os.path.expanduser(file)).st_mode):
            raise FormatError("it is a directory, not a regular file")
        if not stat.S_ISREG(kind):
            request.refuse_mapping(_NO_PLAIN_FILE)
        file = stack.enter_context(open(file, "rb"))  # noqa: SIM115
    elif not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError(f"file must be a path or a file opened in binary mode, not {type(file).__name__}")
    path = path_of(file)
    if not _is_seekable(file):
        request.refuse_mapping(_NO_PLAIN_FILE)
        # Sizes are checked before anything is allocated, so a stream has to land somewhere first.
        spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        shutil.copyfileobj(file, buffered := io.BufferedWriter(spool))
        file = buffered.detach()
        file.seek(0)
    if (source := Source(file, path, stack, request)).fd is None:
        request.refuse_mapping(_NO_PLAIN_FILE)
    if source.size < _LONGEST_LFS_POINTER and source.read(0, source.size).startswith(LFS_POINTER):
        raise FormatError("it is a Git LFS pointer; run `git lfs pull`")
    return source


def _is_seekable(file: Any) -> bool:
    try:
        return bool(file.seekable())
    except AttributeError:
        return False


def path_of(file: Any) -> str | None:
    name = os.path.expanduser(file) if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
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
    # If its bytes lie in a file just as they are: that file, and their offset from its very start.
    place: tuple[Source, int] | None = None
    is_tensor: bool = False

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
    """One array, or a dict of them; and if they stand for something else, what builds that.

    A format with a `build` sees to the request's `keys` and `framework` itself.
    """

    arrays: Unread | dict[str, Unread]
    build: Callable[[Any], Any] | None = None
    # If the dict has more than arrays: all its keys in order, with the values of those that are no arrays.
    rest: dict[str, bytes | None] | None = None
    # Whether `build` can be given arrays on a GPU. Otherwise what it builds is moved there afterwards.
    builds_on_gpu: bool = False
    # If what is built is one array, the names of its axes.
    dims: tuple[str, ...] | None = None


def as_loaded(array: Array, *, is_tensor: bool) -> Any:
    """What the user gets for an array that has been read or mapped."""
    return adapters.library("torch").tensor_of(array) if is_tensor else adapters.for_user(array)


def for_host_only(request: Request, what: str, build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The `build` of a sparse matrix or of strings."""
    request.refuse_mapping(f"it holds {what}; load it, and save it as .shmarray, which can be")
    if request.framework == "torch" or request.device is not None:
        raise FormatError(f"it holds {what}, which loads only on the host and not as tensors")
    return lambda arrays: request.select(build(arrays))
