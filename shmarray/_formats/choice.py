"""Which format a file has, or is to have."""

import fnmatch
import functools
import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

from shmarray._errors import FormatError
from shmarray._formats import arrow, dgl, feather, graphlearn, models, npy, npz, parquet, parts, shmarray, tables, torch
from shmarray._formats.sources import Contents, Source

_EXTENSIONS = {
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    ".dgl": "dgl",
    ".arrow": "arrow",
    ".pb": "graphlearn",
    ".shmarray": "shmarray",
    ".parquet": "parquet",
    ".feather": "feather",
    ".pt": "torch",
    ".pth": "torch",
}
_FORMATS = tuple(dict.fromkeys(_EXTENSIONS.values()))
_MAGICS: dict[str, bytes | tuple[bytes, ...]] = {
    "npy": npy.MAGIC,
    "npz": npz.MAGICS,
    "dgl": dgl.MAGICS,
    "arrow": arrow.MAGIC,
    "shmarray": shmarray.MAGIC,
    "parquet": parquet.MAGIC,
    "feather": feather.MAGICS,
}
_NEVER_UNPICKLED = "which is never unpickled; load it yourself if you trust it, and `share` the result"
_FOREIGN = {
    **{bytes([0x80, protocol]): f"a pickle, {_NEVER_UNPICKLED}" for protocol in range(2, 6)},
    b"PARE": "an encrypted Parquet file; read it with pyarrow, and `share` that",
    b"\x89HDF": "an HDF5 file; read it with h5py, and `share` its arrays",
    b"\x1f\x8b": "compressed with gzip; unpack it, or pass `gzip.open(path)`",
}


def named(format: str) -> Any:
    """Its module."""
    if not isinstance(format, str) or format.lower() not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, not {format!r}")
    return importlib.import_module(f"shmarray._formats.{format.lower()}")


def read(source: Source, format: str | None) -> Contents:
    if format in (None, "safetensors", "torch") and models.is_index(source):
        return models.read_index(source)
    contents: Contents = _read_by_content(source) if format is None else named(format).read(source)
    return contents


def _read_by_content(source: Source) -> Any:
    start = source.read(0, min(source.size, 64))
    if torch.is_checkpoint(source):
        return torch.read(source)
    if arrow.holds_table(source):
        return feather.read(source)
    for format, magic in _MAGICS.items():
        if start.startswith(magic):
            return named(format).read(source)
    # It has no magic: a header's length, which may look like anything, and then JSON.
    if start[4:9] == b"\0\0\0\0{":
        return named("safetensors").read(source)
    for magic, what in _FOREIGN.items():
        if start.startswith(magic):
            raise FormatError(f"it is {what}")
    if not start:
        raise FormatError("it is empty")
    if start.startswith(graphlearn.FIRST_BYTES) and not _is_text(source):
        return graphlearn.read(source, guessed=True)
    raise FormatError(f"it is cut short, or none of {', '.join(_FORMATS)}: it begins with {start[:16]!r}")


def file_in(folder: str, format: str | None, framework: str | None) -> str | None:
    """The file that stands for a model's folder. None if it is a folder of Parquet files."""
    if format == "parquet":
        return None
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    has_parts = functools.cache(lambda: format is None and parts.are_in(folder))
    if framework in tables.FRAMEWORKS and has_parts():
        return None
    if (model := models.main_file_in(folder, names, format)) is not None:
        return model
    # A trainer may log to Parquet files beside an adapter.
    if "adapter_config.json" not in names and has_parts():
        if weights := fnmatch.filter(names, "*.safetensors"):
            raise FormatError(f"it has Parquet files and {weights[0]!r}; pass format='parquet', or give a file's path")
        return None
    if (model := models.only_file_in(folder, names, format)) is None:
        raise FormatError(
            f"it is a directory, and has no model's weights and no Parquet files, but {names[:4]}. "
            "Give the path of a regular file"
        )
    return model


def _is_text(source: Source) -> bool:
    # A TensorValue's name is followed by a tag that is a control character.
    return not re.search(rb"[\x10\x18]", source.read(0, min(source.size, 4096)))


def for_writing(path: str | None, obj: object, *, is_file_object: bool) -> Any:
    if is_file_object and path is not None:
        path = re.sub(r"(?i)\.(gz|bz2|xz|zst)$", "", path)
    extension = os.path.splitext(path or "")[1]
    if (format := _EXTENSIONS.get(extension.lower())) is not None:
        return feather if format == "arrow" and tables.library_of(obj) else named(format)
    if not is_file_object and extension:
        known = ", ".join(_EXTENSIONS)
        raise ValueError(f"no format that can be written has the extension {extension!r}; use one of {known}")
    return npz if isinstance(obj, Mapping) or npz.as_scipy(obj) is not None else npy
