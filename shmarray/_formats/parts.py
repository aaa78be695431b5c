"""The Parquet parts in a folder: which files they are, their order, and the partitions that their paths name."""

import glob
import os
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shmarray import _extras as extras
from shmarray._errors import FormatError
from shmarray._formats import tables
from shmarray._formats.sources import LFS_POINTER

MAGIC = b"PAR1"
_NAMED_AS_A_PART = re.compile(r"(?i).*\.(parquet|parq|pq)(\.(gz|gzip|snappy|zstd?|lz4|br))?")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# Their folders keep the files of rows that were deleted or overwritten.
_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


@dataclass(eq=False)
class Part:
    path: str
    # Its path inside the folder, for messages.
    name: str
    # None if only polars can read it. Its schema then has polars' types as text, in the fields' metadata.
    footer: Any
    schema: Any
    rows: int
    # The text of each of Hive's `key=value` folders above it, or None for a null.
    partitions: dict[str, str | None]

    def reading(self) -> Any:
        return tables.reading(f"its part {self.name!r}")

    def open(self) -> Any:
        return extras.require("pyarrow.parquet").ParquetFile(self.path, metadata=self.footer, pre_buffer=False)


def are_in(folder: str) -> bool:
    """A quick look: at the folder, at the first few in it, and down Hive's partitions."""
    for parent, folders, files in os.walk(folder):
        first_few = sorted(filter(_is_seen, folders))[:8] if parent == folder else []
        folders[:] = [name for name in folders if "=" in name] or first_few
        files = sorted(filter(_is_seen, files))
        starts = (_start_of(os.path.join(parent, name)) for name in files[:8])
        if any(map(_NAMED_AS_A_PART.fullmatch, files)) or any(start.startswith(MAGIC) for start in starts):
            return True
    return False


def find(folder: str, *, for_polars: bool) -> list[Part]:
    for pattern, kind in _LOGS.items():
        if glob.glob(pattern, root_dir=folder):
            raise FormatError(
                f"it is {kind} table, and only its log tells which files are current. "
                "Read it with that format's library, and `share` the result"
            )
    if not (found := [_part(folder, name, for_polars) for name in _names_under(folder, "", ())]):
        raise FormatError("it has no Parquet files")
    return found


def _is_seen(name: str) -> bool:
    """Writers keep their own files under such names. But a partition's column may begin with an underscore."""
    return name[0] != "." and (name[0] != "_" or "=" in name)


def _start_of(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb", buffering=0) as file:
        return file.read(len(LFS_POINTER))


def _names_under(root: str, inside: str, above: tuple[int, ...]) -> Iterator[str]:
    status = os.stat(folder := os.path.join(root, inside))
    # A link may lead back up.
    if (identity := status.st_dev << 64 | status.st_ino) in above:
        return
    names = [os.path.join(inside, name) for name in os.listdir(folder) if _is_seen(name)]
    folders = {name for name in names if os.path.isdir(os.path.join(root, name))}
    for name in _in_order([name for name in names if name in folders or _is_part(root, name)]):
        yield from _names_under(root, name, (*above, identity)) if name in folders else [name]


def _in_order(names: list[str]) -> list[str]:
    # Names of one pattern are padded already, and their numbers may be hexadecimal, as polars' are.
    if len({re.sub(r"[0-9a-f]", "0", name) for name in names}) == 1:
        return sorted(names)
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda number: number[0].zfill(40), name), name))


def _is_part(root: str, name: str) -> bool:
    """A file that is named as a part is never passed over, since its rows would be missing."""
    start, is_named = _start_of(os.path.join(root, name)), _NAMED_AS_A_PART.fullmatch(name)
    if start == LFS_POINTER and (is_named or "." not in os.path.basename(name)):
        raise FormatError(f"its part {name!r} is a Git LFS pointer; run `git lfs pull`")
    return bool(is_named) or start.startswith((MAGIC, b"PARE"))


def _part(folder: str, name: str, for_polars: bool) -> Part:
    pairs = (level.split("=", 1) for level in name.split(os.sep)[:-1] if "=" in level[1:])
    partitions = {_unquoted(key): None if text == _NULL else _unquoted(text) for key, text in pairs}
    path, pyarrow = os.path.join(folder, name), extras.require("pyarrow")
    with tables.reading(f"its part {name!r}"):
        try:
            with extras.require("pyarrow.parquet").ParquetFile(path) as file:
                return Part(path, name, file.metadata, file.schema_arrow, file.metadata.num_rows, partitions)
        except pyarrow.ArrowNotImplementedError:
            if not for_polars:
                raise
        # polars writes types that pyarrow does not know, such as Int128.
        polars = extras.require("polars")
        scan = polars.scan_parquet(path, hive_partitioning=False, glob=False)
        types = scan.collect_schema().items()
        schema = pyarrow.schema(
            pyarrow.field(key, pyarrow.null(), metadata={"polars": str(kind)}) for key, kind in types
        )
        return Part(path, name, None, schema, scan.select(polars.len()).collect().item(), partitions)


def _unquoted(text: str) -> str:
    try:
        return urllib.parse.unquote(text, errors="strict")
    except UnicodeDecodeError:  # Dask does not quote a percent sign.
        return text
