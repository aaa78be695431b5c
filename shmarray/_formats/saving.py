"""`save`."""

import io
import os
import re
from collections.abc import Callable
from typing import Any

from shmarray._api.files import flush
from shmarray._formats import choice, npy, sources
from shmarray._formats.targets import Target
from shmarray._os import drafts

_DESCRIPTOR = re.compile("/dev/(stdout|stderr|fd/)|/proc/self/fd/")


def save(file: Any, obj: object, *, format: str | None = None) -> None:
    """Write an array, a table or another object to a file. A file that is there is replaced atomically.

    Args:
        file: A path, or a binary file object.
        obj: What to write. It need not be shared.
        format: "npy", "npz", "safetensors", "shmarray", "parquet", "feather", "torch", "dgl", "arrow" or
            "graphlearn". None tells it from the extension. "shmarray" holds anything that `share` takes.

    Raises:
        FormatError: The format cannot hold `obj`. Nothing is written.
        ValueError: No format has that extension.
        PermissionError: The file is read-only.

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
    elif writer is npy and npy.is_mapping_of(path, obj):
        # It has the array already, and replacing it would lose the writes that come later.
        flush(obj)
    else:
        _replace(os.path.realpath(path), lambda stream: writer.write(Target(stream, wrote), obj))


def _replace(path: str, write: Callable[[Any], None]) -> None:
    with drafts.draft_of(path, replace=True) as draft:
        with open(draft.fileno(), "wb", closefd=False) as stream:
            write(stream)
        os.fsync(draft.fileno())
    drafts.sync_folder_of(path)
