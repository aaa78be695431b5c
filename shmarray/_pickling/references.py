"""The pickle inside a `Ref`."""

import io
import pickle
from typing import Any

from shmarray._arrays import places
from shmarray._client import Mapping, attachment, creation
from shmarray._gpu import interface as gpu
from shmarray._interop.adapters import ADAPTERS
from shmarray._pickling import packing, receiving, transit, values
from shmarray._store import holds


class _WholeValue:
    def __init__(self, value: Mapping) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return receiving.whole_value, (self._value.store.raw_path, self._value.id, self._value.mode)


class _RefPickler(pickle.Pickler):
    message: transit.Message

    def reducer_override(self, obj: Any) -> Any:
        return self.message.reduce(obj, ADAPTERS[type(obj)])


def _is_private(place: places.Place) -> bool:
    return place.is_received and place.memory.device is None


def dumps(obj: Any, seconds: float) -> tuple[bytes, bytes]:
    """A pickle that attaches `obj`, and the path of its store.

    It has no ticket. With `seconds`, the value stays that long after its last view.
    """
    packed = packing.pack(obj)
    found = [
        place if place and places.has_file(place) else None for place in map(places.locate_unmodified, packed.leaves)
    ]
    held = {place.value.id: place.value for place in found if place is not None and not _is_private(place)}
    if (own := values.held_by(obj)) is not None:
        held[own.id] = own
    if not held:
        raise ValueError(f"this {type(obj).__name__} is not in the store; `share` it first")
    # An object that is all of a value, and unchanged, is sent as the value's id. Its size then does not matter.
    whole = next((value for value in held.values() if values.is_stored_as(value, packed, found)), None)
    if whole is not None:
        gpu.before_handing_over(packed.leaves)
    file = io.BytesIO()
    pickler = _RefPickler(file, protocol=4)
    pickler.message = transit.Message(with_tickets=False)
    pickler.dump(obj if whole is None else _WholeValue(whole))
    if seconds:
        for value in held.values():
            attachment.supervised(value.store)
            creation.add_hold(value.store, value.id, holds.Linger(seconds))
    return file.getvalue(), next(iter(held.values())).store.raw_path
