"""The functions that our pickles name. They are a part of the stored format, and of messages between releases.

Each is pickled under the path that it had in the first release, which that release can load too. A file at that path
imports it from here. Never change a path or the arguments; `tests/compat` holds both.

Pickles also name `Ref`, `SharedList`, `Vector`, `sparse.Matrix`, the loaders, the errors and the public calls by their
public paths; and in a pickled loader, `data._collate.collate`, `data._collate.detach` and `data._torch._Collate`.
"""

import functools
import importlib
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shmarray._arrays import Array, places
from shmarray._client import Mapping, Mode, attachment, store as stores, tickets
from shmarray._client.backings.user_file import FileGoneError
from shmarray._errors import DaemonError, NotFoundError
from shmarray._pickling import adapters, values
from shmarray._store.descriptor import ArrayEntry
from shmarray._store.directory import ForeignStoreError

T = TypeVar("T", bound=Callable[..., Any])


def pickled_as(path: str) -> Callable[[T], T]:
    def rename(function: T) -> T:
        function.__module__, _, function.__qualname__ = f"shmarray.{path}".rpartition(".")
        return function

    return rename


@pickled_as("_objects.transit._attach")
def attach_segments(
    path: bytes, value: str, memory: str, mode: Mode, ticket: str | None, is_own: bool = False
) -> tuple[Mapping, Mapping]:
    held = _attach(path, value, mode, ticket)
    data = held if memory == value else attachment.as_sent(held.store, memory, mode)
    if is_own:
        data = attachment.read_only_beside(data)
    return data if memory == value else held, data


@pickled_as("_objects.transit._array")
def array_in(
    segments: tuple[Mapping, Mapping],
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    writeable: bool,
) -> Array:
    array = places.array_at(*segments, ArrayEntry(dtype, shape, strides, offset))
    if not writeable:
        array.flags.writeable = False
    return array


@pickled_as("_objects.references._rebuild")
def whole_value(path: bytes, value: str, mode: Mode) -> Any:
    return values.rebuild(_attach(path, value, mode, None))


@pickled_as("_objects.tensors.storage_of")
def torch_storage(array: Array) -> Any:
    return adapters.library("torch").storage_of(array)


@pickled_as("_objects.tensors.typed_storage")
def torch_typed_storage(storage: Any, dtype: str) -> Any:
    return adapters.library("torch").typed_storage(storage, dtype)


@pickled_as("_arrays.cupy_arrays.for_user")
def cupy_array(array: Array) -> Any:
    return adapters.for_user(array)


@pickled_as("_containers.vector._filled")
def filled_vector(dtype: object, elements: Iterable[object]) -> Any:
    vector = importlib.import_module("shmarray").Vector(dtype)
    vector.extend(elements)
    return vector


@pickled_as("data._cache._restore")
def cached_dataset(dataset: Any, reference: Any, name: str, options: dict[str, Any]) -> Any:
    return importlib.import_module("shmarray.data._cache").reopen(dataset, reference, name, options)


@functools.lru_cache(maxsize=16)
def _store_at(path: bytes) -> stores.Store:
    return stores.at(os.fsdecode(path))


def _attach(path: bytes, value: str, mode: Mode, ticket: str | None) -> Mapping:
    store = _store_at(path)
    try:
        if ticket is not None:
            return attachment.as_sent(store, value, mode)
        return attachment.by_id(store, value, mode, through_hold=False)
    except FileGoneError:
        raise
    except NotFoundError:
        why = "A Ref holds nothing: keep a view alive until it is used, or pass `keep` to `ref`"
        if ticket is not None:
            why = "It was received already, or its pipe was closed or its sender exited before it was received"
        raise NotFoundError(f"the referenced array has left the store {store.label}. {why}") from None
    except ForeignStoreError:
        raise DaemonError(
            f"the referenced array is in the store {store.path!r}, and this process runs as another user, "
            f"uid {os.geteuid()}. Send it a copy, or share the array before the fork so that it is inherited"
        ) from None
    finally:
        if ticket is not None and not store.is_foreign():
            tickets.redeem(store, ticket)
