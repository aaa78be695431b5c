"""The plan for `share`: which of an object's arrays stay where they are, and which are copied."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shmarray._arrays import Array, device_of, dtypes, layout, places
from shmarray._arrays.places import Place
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store, catalog, creation
from shmarray._client.creation import UNNAMED, Naming
from shmarray._gpu import interface as gpu
from shmarray._pickling import adapters, making, packing
from shmarray._pickling.adapters import ADAPTERS, ARRAYS, Options
from shmarray._store.descriptor import ARRAY, TENSOR, ArrayEntry


def put(
    store: Store,
    obj: Any,
    naming: Naming = UNNAMED,
    *,
    version: str | None = None,
    dims: Iterable[str] | None = None,
    copy: bool = False,
    device: object = None,
    depth: int = 1,
) -> tuple[Mapping, Any]:
    """The stored value, and the object over it. `depth` counts our functions between the user's code and this one."""
    finder, target = _Finder(store, copy), None if device is None else gpu.resolve(device)
    options = Options(finder.can_refer, False, None if device is None else "cpu" if target is None else "cuda")
    type_name, leaves, pickled = packing.pack(np.asarray(obj) if isinstance(obj, np.generic) else obj, options)
    if pickled is None:
        if device is None:
            target = device_of(leaves[0])
        dims, place = layout.dimension_names(dims, leaves[0].ndim), finder.place_of(leaves[0], target)
        if place is not None:
            dims = dims or _stored_dims(leaves[0], place)
            if _needs_no_new_value(type_name, leaves[0], place, naming, version, dims):
                return place.value, adapters.for_user(leaves[0]) if type_name == ARRAY else obj
        table = Table(gpu.backing(target if place is None else None))
        if place is None:
            table.add(leaves[0], keep_strides=type_name == TENSOR)
        else:
            table.add_reference(leaves[0], place)
        table.entries[0].dims = dims
        descriptor = table.describe(type_name)
    else:
        _check_object(obj, type_name, leaves, naming, dims)
        table = _plan_object(finder, leaves, list(map(device_of, leaves)) if device is None else [target] * len(leaves))
        start = table.add_bytes(np.frombuffer(pickled, np.uint8), len(pickled))
        descriptor = table.describe(type_name)
        # The private bytes are the most that they can come to, which leaves room in the trailer for the true figure.
        descriptor.pickle, descriptor.private_nbytes = (start, len(pickled)), len(pickled) + table.nbytes
    descriptor.version = version
    return making.make(store, table, descriptor, naming, depth=depth + 1)


class _Finder:
    """Finds the arrays that need no copy, asking the store about each segment once."""

    def __init__(self, store: Store, copy: bool) -> None:
        self.store, self._copy = store, copy
        self._in_store: dict[str, bool] = {}

    def can_refer(self, array: Array) -> bool:
        return not self._copy and self.place_of(array, device_of(array)) is not None

    def place_of(self, array: Array, device: int | None) -> Place | None:
        """Where the array lies, if it may stay there when it is wanted on `device`."""
        if (place := places.locate_unmodified(array)) is None or device_of(array) != device:
            return None
        memory, stored = place.memory, place.memory.descriptor
        # A container's header cannot be copied out of its segment. If asked to copy, the container made a new one.
        if self._copy and not (stored.adopts or (stored.grows and array.size and not place.offset)):
            return None
        if memory.id not in self._in_store:
            memory.note_export()
            self._in_store[memory.id] = memory.store is self.store and catalog.is_in_store(memory)
        return place if self._in_store[memory.id] else None


def _is_whole(array: Array, place: Place) -> bool:
    """Whether the array is all of a stored array, laid out as that is."""
    stored = place.memory.descriptor
    if place.value is not place.memory or stored.pickle is not None:
        return False
    entry = stored.arrays[0]
    return place.entry(array) == ArrayEntry(entry.dtype, entry.shape, entry.strides, entry.offset)


def _stored_dims(array: Array, place: Place) -> tuple[str, ...] | None:
    return place.memory.descriptor.arrays[0].dims if _is_whole(array, place) else None


def _needs_no_new_value(
    type_name: str, array: Array, place: Place, naming: Naming, version: str | None, dims: tuple[str, ...] | None
) -> bool:
    """Whether the value that the array belongs to will do. If so, it has now been given the name."""
    stored = place.memory.descriptor
    if naming.name is None:
        return version is None and dims in (None, _stored_dims(array, place))
    if not _is_whole(array, place) or (type_name, dims) != (stored.type, stored.arrays[0].dims):
        return False
    return (
        version in (None, stored.version)
        and not catalog.was_named(place.memory)
        and creation.publish(place.value, naming)
    )


def _check_object(obj: Any, type_name: str, leaves: list[Array], naming: Naming, dims: object) -> None:
    if isinstance(obj, np.generic) or ADAPTERS[type(obj)] is ARRAYS:
        # It needed a pickle, so one of these raises.
        dtypes.encode(obj.dtype)
        layout.check_shape(obj.shape, obj.itemsize)
    if dims is not None:
        raise ValueError(f"dims names the axes of an array, and this is a {type(obj).__name__}")
    if not leaves and not naming.keep:
        raise making.nothing_to_hold(type_name, "has no array")


def _plan_object(finder: _Finder, leaves: list[Array], targets: list[int | None]) -> Table:
    """Its own segment is on the host. So the arrays for each GPU are first copied there, into one allocation."""
    found = list(map(finder.place_of, leaves, targets))
    for device in set(targets) - {None}:
        if indices := [index for index, target in enumerate(targets) if target == device and found[index] is None]:
            on_gpu = Table(gpu.backing(device))
            for index in indices:
                on_gpu.add(leaves[index])
            memory = creation.allocate(finder.store, describe_bytes(on_gpu.size), on_gpu.backing).mapping
            for index, moved in zip(indices, making.fill(memory, on_gpu), strict=True):
                leaves[index], found[index] = moved, places.locate(moved)
    table = Table()
    for leaf, place in zip(leaves, found, strict=True):
        if place is None:
            table.add(leaf)
        else:
            table.add_reference(leaf, place)
    return table
