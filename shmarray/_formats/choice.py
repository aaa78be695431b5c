"""Which format a file has, or is to have."""

import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

from shmarray._errors import FormatError
from shmarray._formats import arrow, dgl, graphlearn, npy, npz
from shmarray._formats.sources import Source

_EXTENSIONS = {
    "npy": ".npy",
    "npz": ".npz",
    "safetensors": ".safetensors",
    "dgl": ".dgl",
    "arrow": ".arrow",
    "graphlearn": ".pb",
}
_MAGICS: dict[str, bytes | tuple[bytes, ...]] = {
    "npy": npy.MAGIC,
    "npz": npz.MAGICS,
    "dgl": dgl.MAGICS,
    "arrow": arrow.MAGIC,
}
_NEVER_UNPICKLED = "and files are never unpickled; load it yourself if you trust it, and `share` the result"
_FOREIGN = {
    b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": f"a torch checkpoint, {_NEVER_UNPICKLED}",
    **{bytes([0x80, protocol]): f"a pickle, {_NEVER_UNPICKLED}" for protocol in range(2, 6)},
    b"ARROW1": "an Arrow table; read it with pyarrow, and `share` that",
    b"PAR1": "a Parquet file; read it with pyarrow, and `share` that",
    b"\x89HDF": "an HDF5 file; read it with h5py, and `share` its arrays",
    b"\x1f\x8b": "compressed with gzip; unpack it, or pass `gzip.open(path)`",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


def named(format: str) -> Any:
    """Its module."""
    if not isinstance(format, str) or format.lower() not in _EXTENSIONS:
        raise ValueError(f"format must be one of {', '.join(_EXTENSIONS)}, not {format!r}")
    return importlib.import_module(f"shmarray._formats.{format.lower()}")


def _by_extension(path: str | None) -> str | None:
    extension = os.path.splitext(path or "")[1].lower()
    return next((format for format, known in _EXTENSIONS.items() if known == extension), None)


def read_by_content(source: Source) -> Any:
    start = source.read(0, min(source.size, 64))
    for format, magic in _MAGICS.items():
        if start.startswith(magic):
            return named(format).read(source)
    # It has no magic: a header's length, which may look like anything, and then JSON.
    if start[4:9] == b"\0\0\0\0{" or named("safetensors").is_json(start):
        return named("safetensors").read(source)
    for magic, what in _FOREIGN.items():
        if start.startswith(magic):
            raise FormatError(f"it is {what}")
    if not start:
        raise FormatError("it is empty")
    if start.startswith(graphlearn.FIRST_BYTES) and not _is_text(source):
        return graphlearn.read(source, guessed=True)
    raise FormatError(f"it is cut short, or none of {', '.join(_EXTENSIONS)}: it begins with {start[:16]!r}")


def _is_text(source: Source) -> bool:
    # A TensorValue's name is followed by a tag that is a control character.
    return not re.search(rb"[\x10\x18]", source.read(0, min(source.size, 4096)))


def for_writing(path: str | None, obj: object, *, is_file_object: bool) -> Any:
    if is_file_object and path is not None:
        path = re.sub(r"(?i)\.(gz|bz2|xz|zst)$", "", path)
    if (format := _by_extension(path)) is not None:
        return named(format)
    if not is_file_object and (extension := os.path.splitext(path or "")[1]):
        raise ValueError(f"no format has the extension {extension!r}; use one of {', '.join(_EXTENSIONS.values())}")
    return npz if isinstance(obj, Mapping) or npz.as_scipy(obj) is not None else npy
