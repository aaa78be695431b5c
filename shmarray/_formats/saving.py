"""`save`."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from shmarray._formats import choice, sources
from shmarray._formats.targets import Target

_DESCRIPTOR = re.compile("/dev/(stdout|stderr|fd/)|/proc/self/fd/")


def save(file: Any, obj: object, *, format: str | None = None) -> None:
    """Write an array or a tensor, or a dict of them, to a file. A file that is there is replaced atomically.

    Args:
        file: A path, or a binary file object.
        obj: What to write. It need not be shared.
        format: "npy", "npz", "safetensors", "dgl", "arrow" or "graphlearn". None tells it from the extension.

    Raises:
        FormatError: The format cannot hold `obj`. Nothing is written.
        ValueError: No format has that extension.

    Example:
        >>> sa.save("model.safetensors", {"weight": np.ones(2, "f4")})
        >>> list(sa.load("model.safetensors"))
        ['weight']
    """
    save_as(file, obj, format)


def save_as(file: Any, obj: object, format: str | None, wrote: Callable[[int], None] = lambda count: None) -> None:
    is_path = isinstance(file, str | bytes | os.PathLike)
    if not is_path and (not hasattr(file, "write") or isinstance(file, io.TextIOBase)):
        raise TypeError(f"file must be a path or a file opened in binary mode, not {type(file).__name__}")
    path = sources.path_of(file)
    writer = choice.for_writing(path, obj, is_file_object=not is_path) if format is None else choice.named(format)
    if not is_path or path is None:
        writer.write(Target(file, wrote), obj)
    elif _DESCRIPTOR.match(path) or path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        # A pipe, a device or what a shell has opened cannot be replaced.
        with open(path, "ab") as stream:
            writer.write(Target(stream, wrote), obj)
    else:
        _replace(os.path.realpath(path), lambda stream: writer.write(Target(stream, wrote), obj))


def _replace(path: str, write: Callable[[Any], None]) -> None:
    folder = os.path.dirname(path)
    try:
        drafts = tempfile.TemporaryDirectory(prefix=".shmarray-", dir=folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, folder) from None
    with drafts:
        with open(draft := os.path.join(drafts.name, "draft"), "wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        if os.path.exists(path):
            shutil.copymode(path, draft)
        os.replace(draft, path)
