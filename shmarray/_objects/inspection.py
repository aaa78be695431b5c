"""Looking at what is stored, and removing it. Looking holds nothing and unpickles nothing."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np

from shmarray._arrays import dtypes, places
from shmarray._client import catalog, gpus
from shmarray._client import store as stores
from shmarray._errors import FormatError
from shmarray._objects import arguments, packing, values
from shmarray._objects.arguments import Keep


@dataclass(frozen=True)
class Info:
    """One stored value. `shape`, `dtype`, `strides` and `dims` are None unless it is an array."""

    __module__ = "shmarray"

    id: str
    name: str | None
    type: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    strides: tuple[int, ...] | None
    dims: tuple[str, ...] | None
    device: str
    nbytes: int
    private_nbytes: int
    keep: Keep
    version: str | None
    created: datetime
    creator: int
    holders: tuple[int, ...]


@dataclass(frozen=True)
class Stats:
    """The whole store. `daemon_pid` is None when no daemon runs."""

    __module__ = "shmarray"

    segments: int
    nbytes: int
    capacity: int
    daemon_pid: int | None


def _info(record: catalog.Record, holders: tuple[int, ...]) -> Info:
    value = record.descriptor
    entry = value.arrays[0] if value.pickle is None and value.arrays else None
    gpu = value.gpu or next(iter(value.gpus), None)
    return Info(
        id=record.id,
        name=record.name,
        type="cupy.ndarray" if gpu and value.type == packing.ARRAY else value.type,
        shape=entry.shape if entry else None,
        dtype=dtypes.decode(entry.dtype) if entry else None,
        strides=entry.strides if entry else None,
        dims=entry.dims if entry else None,
        device=gpus.label(gpu) if gpu else "cpu",
        nbytes=value.nbytes + sum(catalog.grown_bytes(record.store, part) for part in value.growing),
        private_nbytes=value.private_nbytes,
        keep=arguments.keep_from_seconds(record.keep),
        version=value.version,
        created=datetime.fromtimestamp(value.created, timezone.utc),
        creator=value.creator,
        holders=holders,
    )


def _record(name_or_obj: object) -> catalog.Record:
    if isinstance(name_or_obj, str):
        return catalog.record_of_name(stores.current(), name_or_obj)
    return catalog.record_of(values.value_of(name_or_obj))


def _matching(pattern: str) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
    return fnmatch.filter(catalog.all_names(stores.current()), pattern)


def names(pattern: str = "*") -> list[str]:
    """The live names that match a glob, sorted. `*` matches `/` too."""
    return catalog.live_names(stores.current(), _matching(pattern))


def exists(name: str) -> bool:
    """Whether the name is live."""
    return catalog.live_id(stores.current(), name) is not None


def info(name_or_obj: object) -> Info:
    """Describe the value under a name, or the one that an object belongs to, even if it has lost its name."""
    record = _record(name_or_obj)
    return _info(record, catalog.holders([record])[0])


def infos(pattern: str, unreadable: Callable[[FormatError], None]) -> list[Info]:
    """`info` of each matching name, with one pass over the processes."""
    records = []
    for name in _matching(pattern):
        try:
            if (record := catalog.find_record(stores.current(), name)) is not None:
                records.append(record)
        except FormatError as error:
            unreadable(error)
    return list(map(_info, records, catalog.holders(records)))


def use_count(name_or_obj: object) -> int:
    """How many processes hold the value. Those hidden in other PID namespaces make it at least 1."""
    record = _record(name_or_obj)
    return max(len(catalog.holders([record])[0]), int(record.held_as is not None))


def is_shared(obj: object) -> bool:
    """Whether `obj` has arrays and all their bytes are in the store."""
    arrays = values.arrays_in(obj)
    # Libraries make empty arrays afresh as they please, so those count only if there is nothing else.
    arrays = [array for array in arrays if array.size] or arrays
    found = [place for place in map(places.locate_unmodified, arrays) if place is not None]
    return 0 < len(found) == len(arrays) and all(map(catalog.is_in_store, {place.memory for place in found}))


def set_keep(name: str, keep: Keep) -> None:
    """Change how long a name outlives its last view. With no view left, False removes it at once."""
    catalog.set_keep(stores.current(), name, arguments.keep_seconds(keep))


def unlink(name: str) -> None:
    """Remove the name now. The memory goes with the last view."""
    catalog.unlink(stores.current(), name)


def stats() -> Stats:
    """How many segments and bytes the store has, how many bytes it may have, and its daemon's pid."""
    return Stats(*catalog.usage(stores.current()))
