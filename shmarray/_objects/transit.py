"""Sending shared arrays by reference: through `multiprocessing` by itself, and through anything as a `Ref`."""

import os
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import msgspec
import numpy as np

from shmarray._arrays import places
from shmarray._arrays.layout import Array
from shmarray._client import attachment, creation, tickets
from shmarray._client import store as stores
from shmarray._client.mapping import Mode
from shmarray._errors import NotFoundError
from shmarray._objects import arguments
from shmarray._store import holds
from shmarray._store.descriptor import ArrayEntry


class _Address(msgspec.Struct, array_like=True, gc=False):
    """All that another process needs to make the same view."""

    store: bytes
    value: str
    memory: str
    mode: Mode
    writeable: bool
    entry: ArrayEntry


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Address).decode


def _address_of(array: Array, place: places.Place) -> bytes:
    value, memory, _ = place
    store = os.fsencode(memory.store.path)
    return _encode(_Address(store, value.id, memory.id, memory.mode, array.flags.writeable, place.entry(array)))


def _array_at(encoded: bytes, ticket: str | None = None) -> Array:
    address = _decode(encoded)
    store = stores.at(os.fsdecode(address.store))
    try:
        value = memory = attachment.by_id(store, address.value, address.mode, through_hold=ticket is not None)
        if address.memory != address.value:
            memory = attachment.by_id(store, address.memory, address.mode, through_hold=True)
    except NotFoundError:
        raise NotFoundError(
            f"the referenced array has left the store {store.label}. "
            + (
                "Its sender and the sender's parent exited before it was received, or it was received already"
                if ticket
                else "A Ref holds nothing: keep a view alive until it is used, or pass `keep` to `ref`"
            )
        ) from None
    finally:
        if ticket is not None:
            tickets.redeem(store, ticket)
    array = places.array_at(value, memory, address.entry)
    if not address.writeable:
        array.flags.writeable = False
    return array


def _reduce(pickler: Any, obj: Array) -> Any:
    place = places.locate_unmodified(obj)
    if place is None:
        return NotImplemented
    address = _address_of(obj, place)
    ticket = tickets.issue(place.value)
    vars(pickler).setdefault("_shmarray_tickets", []).append((place.value.store, ticket))
    return _array_at, (address, ticket)


def install() -> None:
    """Teach multiprocessing's pickler, and only that one, to send shared arrays by reference."""
    earlier: Callable[[Any, Any], Any] | None = getattr(ForkingPickler, "reducer_override", None)

    # Not `ForkingPickler.register`: this can decline, which leaves other arrays' pickles as they were.
    def reducer_override(pickler: Any, obj: Any) -> Any:
        if type(obj) is np.ndarray and (reduced := _reduce(pickler, obj)) is not NotImplemented:
            return reduced
        return NotImplemented if earlier is None else earlier(pickler, obj)

    plain_dump = ForkingPickler.dump

    def dump(pickler: Any, obj: Any) -> None:
        try:
            plain_dump(pickler, obj)
        except BaseException:
            # The message will never be sent, so nothing is in transit.
            for store, ticket in vars(pickler).pop("_shmarray_tickets", ()):
                tickets.redeem(store, ticket)
            raise

    ForkingPickler.dump = dump  # type: ignore[method-assign]
    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


class Ref:
    """A small reference to a shared array, which any pickler carries. Made by `ref`."""

    __module__ = "shmarray"

    def __init__(self, address: bytes) -> None:
        self._address = address

    def get(self) -> Any:
        """Attach what was referred to. Raises `NotFoundError` if it is gone."""
        return _array_at(self._address)

    def __repr__(self) -> str:
        return f"<shmarray.Ref to {_decode(self._address).value}>"


def ref(obj: Any, *, keep: Literal[False] | timedelta = False) -> Ref:
    """A `Ref` to a shared array or a view of one, for Dask, Ray, Celery or any other pickler.

    It holds nothing, unless `keep` is a timedelta: then the value stays that long after its last view.
    """
    seconds = arguments.keep_seconds(keep)
    if keep is True:  # type: ignore[comparison-overlap]
        raise ValueError("a Ref's keep must be a timedelta: nothing could release one that is kept for ever")
    place = places.locate_unmodified(obj) if isinstance(obj, np.ndarray) else None
    if place is None:
        raise ValueError(f"this {type(obj).__name__} is not in the store; `share` it first")
    if seconds:
        attachment.supervised(place.value.store)
        creation.add_hold(place.value.store, place.value.id, holds.Linger(seconds))
    return Ref(_address_of(obj, place))
