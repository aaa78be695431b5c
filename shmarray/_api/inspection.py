"""Looking at what is stored, and removing it. Looking holds nothing and unpickles nothing."""

import fnmatch
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import numpy as np

from shmarray._api import Keep, arguments
from shmarray._arrays import dtypes, places
from shmarray._client import catalog, store as stores
from shmarray._errors import FormatError
from shmarray._gpu import interface as gpu
from shmarray._pickling import values
from shmarray._store.descriptor import ARRAY


@dataclass(frozen=True)
class Info:
    """One stored value.

    `shape`, `dtype`, `strides` and `dims` are None unless it is an array. `keys` has the first 1,000 keys of a dict, or
    columns of a table. `file` is the mapped file, or the first of several. `length` and `evicted` are a `Dict`'s.
    `former_name` is the name that a replaced or unlinked value had. `holders` takes a look at every process, so it is
    found when you first read it.
    """

    __module__ = "shmarray"
    __slots__ = ("__dict__", "__weakref__", "_record")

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
    keys: tuple[str | int, ...] | None = None
    file: str | None = None
    length: int | None = None
    evicted: int | None = None
    former_name: str | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "holders":
                raise AttributeError(f"'Info' object has no attribute {name!r}", name=name, obj=self)
            return vars(self).setdefault("holders", catalog.holders_now(self._record))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "holders": self.holders}


@dataclass(frozen=True)
class Stats:
    """The whole store. `daemon_pid` is None when no daemon runs."""

    __module__ = "shmarray"

    segments: int
    nbytes: int
    capacity: int
    daemon_pid: int | None


def _info(record: catalog.Record) -> Info:
    value, result = record.descriptor, object.__new__(Info)
    object.__setattr__(result, "_record", record)
    entry = value.arrays[0] if value.pickle is None and value.arrays else None
    device = value.gpu or (value.gpus[0] if value.gpus else None)
    path = value.file.path if value.file else next(iter(value.files), None)
    grown = sum(catalog.grown_bytes(record.store, part) for part in value.growing) if value.growing else 0
    counts = [catalog.counts_of(record.store, part) for part in value.counted]
    is_counted = bool(counts) and value.keys == ()
    vars(result).update(
        id=record.id,
        name=record.name,
        type="cupy.ndarray" if device and value.type == ARRAY else value.type,
        shape=entry.shape if entry else None,
        dtype=dtypes.decode(entry.dtype) if entry else None,
        strides=entry.strides if entry else None,
        dims=entry.dims if entry else None,
        device=gpu.label(device),
        nbytes=counts[0][1] if is_counted else value.nbytes + grown + sum(nbytes for _, nbytes, _ in counts),
        private_nbytes=value.private_nbytes,
        keep=arguments.keep_from_seconds(record.keep),
        version=value.version,
        created=datetime.fromtimestamp(value.created, timezone.utc),
        creator=value.creator,
        keys=None if is_counted else value.keys,
        file=None if path is None else os.fsdecode(path),
        length=counts[0][0] if is_counted else None,
        evicted=counts[0][2] if is_counted else None,
        former_name=record.former_name,
    )
    return result


def _record(name_or_obj: object) -> catalog.Record:
    if isinstance(name_or_obj, str):
        return catalog.record_of_name(stores.to_look_at(), name_or_obj)
    return catalog.record_of(values.value_of(name_or_obj))


def _matching(pattern: str) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
    return fnmatch.filter(catalog.all_names(stores.to_look_at()), pattern)


def names(pattern: str = "*") -> list[str]:
    """Return the names in use that match a glob, sorted.

    Args:
        pattern: A glob, in which `*` matches `/` too.

    Raises:
        DaemonError: The store's directory cannot be used.

    Example:
        >>> a = sa.zeros(1, name="train/x")
        >>> sa.names("train/*")
        ['train/x']
    """
    return catalog.live_names(stores.current(), _matching(pattern))


def exists(name: str) -> bool:
    """Return whether a value has this name now.

    Args:
        name: The name to look for.

    Raises:
        ValueError: The name is empty, is longer than 200 bytes, or has a control character.

    Example:
        >>> sa.exists("nothing")
        False
    """
    return catalog.live_id(stores.to_look_at(), name) is not None


def info(name_or_obj: object) -> Info:
    """Describe a whole stored value, without attaching it. For an object, it works even if the name is gone.

    Args:
        name_or_obj: A name, or a shared object or a view of one.

    Raises:
        NotFoundError: Nothing has that name.
        ValueError: The object is not in the store.

    Example:
        >>> a = sa.zeros((2, 3), name="x")
        >>> sa.info("x").shape, sa.info(a[0]).nbytes
        ((2, 3), 48)
    """
    return _info(_record(name_or_obj))


def infos(pattern: str, unreadable: Callable[[FormatError], None]) -> list[Info]:
    """`info` of each matching name, with one pass over the processes."""
    store, records = stores.current(), []
    for name in _matching(pattern):
        try:
            if (record := catalog.find_record(store, name)) is not None:
                records.append(record)
        except FormatError as error:
            unreadable(error)
    found = list(map(_info, records))
    for each, holders in zip(found, catalog.holders(records), strict=True):
        vars(each)["holders"] = holders
    return found


def use_count(name_or_obj: object) -> int:
    """Count the processes that hold a value.

    Processes in other PID namespaces cannot be counted. If only those hold the value, the result is 1.

    Args:
        name_or_obj: A name, or a shared object or a view of one.

    Raises:
        NotFoundError: Nothing has that name.
        ValueError: The object is not in the store.

    Example:
        >>> sa.use_count(sa.zeros(1))
        1
    """
    record = _record(name_or_obj)
    return max(len(catalog.holders([record])[0]), int(record.held_as is not None))


def is_shared(obj: object) -> bool:
    """Return whether an object has arrays, and all their bytes are in the store.

    Args:
        obj: Anything.

    Raises:
        DaemonError: The store's directory cannot be used.

    Example:
        >>> a = sa.zeros(3)
        >>> sa.is_shared(a[1:]), sa.is_shared(a + 1)
        (True, False)
    """
    arrays = values.arrays_in(obj)
    if (held := values.held_by(obj)) is not None and not (arrays and len(obj)):  # type: ignore[arg-type]
        return catalog.is_in_store(held)
    # Empty arrays count only if there are no others, because libraries often make them again in private memory.
    arrays = [array for array in arrays if array.size] or arrays
    found = [place for array in arrays if (place := places.locate_unmodified(array, may_send=False)) is not None]
    segments = {place.memory: place for place in found}.values()
    if any(place.is_received and place.memory.device is None for place in segments):
        return False
    return 0 < len(found) == len(arrays) and all(catalog.is_in_store(p.memory) and places.has_file(p) for p in segments)


def set_keep(name: str, keep: Keep) -> None:
    """Change how long a name outlives its last view.

    Args:
        name: The name of the value.
        keep: A `timedelta`, True for until `unlink`, or False. If no view is left, False removes the name at once.

    Raises:
        NotFoundError: Nothing has that name.

    Example:
        >>> sa.zeros(1, name="x", keep=True).size
        1
        >>> sa.set_keep("x", False)
        >>> sa.exists("x")
        False
    """
    catalog.set_keep(stores.current(), name, arguments.keep_seconds(keep))


def unlink(name: str, *, missing_ok: bool = False) -> None:
    """Remove a name now. The memory goes with the last view.

    Args:
        name: The name to remove.
        missing_ok: Do nothing if there is no such name.

    Raises:
        NotFoundError: Nothing has that name, and `missing_ok` is false.

    Example:
        >>> a = sa.zeros(1, name="x", keep=True)
        >>> sa.unlink("x")
        >>> sa.exists("x"), a.size
        (False, 1)
    """
    catalog.unlink(stores.current(), name, missing_ok=missing_ok)


def stats() -> Stats:
    """Return how many segments and bytes the store has, how many bytes it may have, and its daemon's pid.

    Raises:
        DaemonError: The store's directory cannot be used.

    Example:
        >>> a = sa.zeros(1)
        >>> sa.stats().segments
        1
    """
    return Stats(*catalog.usage(stores.to_look_at()))
