"""The functions that a reference's pickle calls. Those of a `Ref` may be stored: see `moved.py` before you move one."""

import functools
import os
from typing import Any

from shmarray._arrays import Array, places
from shmarray._client import Mapping, Mode, attachment, store as stores, tickets
from shmarray._client.backings.user_file import FileGoneError
from shmarray._errors import DaemonError, NotFoundError
from shmarray._pickling import values
from shmarray._store.descriptor import ArrayEntry
from shmarray._store.directory import ForeignStoreError


def attach_segments(
    path: bytes, value: str, memory: str, mode: Mode, ticket: str | None, is_own: bool = False
) -> tuple[Mapping, Mapping]:
    held = _attach(path, value, mode, ticket)
    data = held if memory == value else values.attacher.as_sent(held.store, memory, mode)
    if is_own:
        data = attachment.read_only_beside(data)
    return data if memory == value else held, data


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


def whole_value(path: bytes, value: str, mode: Mode) -> Any:
    return values.rebuild(_attach(path, value, mode, None))


@functools.lru_cache(maxsize=16)
def _store_at(path: bytes) -> stores.Store:
    return stores.at(os.fsdecode(path))


def _attach(path: bytes, value: str, mode: Mode, ticket: str | None) -> Mapping:
    store = _store_at(path)
    try:
        if ticket is not None:
            return values.attacher.as_sent(store, value, mode)
        return values.attacher.by_id(store, value, mode, through_hold=False)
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
