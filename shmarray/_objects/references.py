"""`Ref`: a reference that any pickler carries."""

import io
import pickle
from datetime import timedelta
from typing import Any, Literal

from shmarray._arrays import places
from shmarray._client import attachment, creation
from shmarray._client.mapping import Mapping, Mode
from shmarray._objects import arguments, packing, transit, values
from shmarray._objects.kinds import KINDS
from shmarray._store import holds


class Ref:
    """A small reference to something shared, which any pickler carries. Made by `ref`."""

    __module__ = "shmarray"

    def __init__(self, message: bytes) -> None:
        self._message = message

    def get(self) -> Any:
        """Attach what was referred to. Raises `NotFoundError` if it is gone."""
        return pickle.loads(self._message)

    def __repr__(self) -> str:
        return f"<shmarray.Ref of {len(self._message)} bytes>"


class _WholeValue:
    def __init__(self, value: Mapping) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return _rebuild, (self._value.store.raw_path, self._value.id, self._value.mode)


def _rebuild(path: bytes, value: str, mode: Mode) -> Any:
    return values.rebuild(transit.attach_value(path, value, mode, None))


class _RefPickler(pickle.Pickler):
    message: transit.Message

    def reducer_override(self, obj: Any) -> Any:
        return self.message.reduce(obj, KINDS[type(obj)])


def ref(obj: Any, *, keep: Literal[False] | timedelta = False) -> Ref:
    """A `Ref` to a shared object, or to a view or a part of one, for Dask, Ray, Celery or any other pickler.

    It holds nothing, unless `keep` is a timedelta: then the value stays that long after its last view.
    """
    seconds = arguments.keep_seconds(keep)
    if keep is True:  # type: ignore[comparison-overlap]
        raise ValueError("a Ref's keep must be a timedelta: nothing could release one that is kept for ever")
    packed = packing.pack(obj)
    found = list(map(places.locate_unmodified, packed.leaves))
    held = {place.value.id: place.value for place in found if place is not None}
    if not held:
        raise ValueError(f"this {type(obj).__name__} is not in the store; `share` it first")
    # By its id alone if it is all of a value and as it was stored, so that its size does not matter.
    whole = next((value for value in held.values() if values.is_stored_as(value, packed, found)), None)
    file = io.BytesIO()
    pickler = _RefPickler(file, protocol=4)
    pickler.message = transit.Message(with_tickets=False)
    pickler.dump(obj if whole is None else _WholeValue(whole))
    if seconds:
        for value in held.values():
            attachment.supervised(value.store)
            creation.add_hold(value.store, value.id, holds.Linger(seconds))
    return Ref(file.getvalue())
