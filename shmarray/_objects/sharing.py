"""`share`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shmarray._arrays import copying, devices, dtypes, layout, places
from shmarray._arrays.layout import Array
from shmarray._client import anchors, catalog, creation
from shmarray._client import store as stores
from shmarray._client.creation import Naming
from shmarray._client.pages import Piece
from shmarray._objects import arguments, values
from shmarray._objects.arguments import Keep


def share(
    obj: Any,
    *,
    name: str | None = None,
    device: object = None,
    dims: Iterable[str] | None = None,
    keep: Keep = False,
    version: str | None = None,
    replace: bool = False,
    copy: bool = False,
) -> Any:
    """Put an array in the store and return its shared twin. The name appears once the data is whole.

    An array that is already in the store is not copied, unless `copy` is true. Without a `keep`, the name
    and the memory go with the last view, so hold on to the result. `replace` swaps a live name
    atomically and ends the old value's `keep`; its holders keep their views.
    """
    naming = arguments.naming(name, keep, replace)
    arguments.check_version(version)
    if device is not None:
        devices.require_host(device)
    if type(obj) not in (np.ndarray, np.memmap) and not isinstance(obj, np.generic):
        raise TypeError(f"share takes a plain NumPy array, not {type(obj).__name__}")
    array = np.asarray(obj)
    dtypes.require_shareable(array.dtype)
    dims = layout.dimension_names(dims, array.ndim)
    store = stores.current()
    place = None if copy else places.locate_unmodified(array)
    if place is not None and place.memory.store is store and catalog.is_in_store(place.memory):
        return _share_in_place(array, place, naming, dims, version)
    entry = layout.packed_entry(array.shape, array.dtype, layout.is_fortran(array), dims)
    descriptor = values.describe_array(entry, array.nbytes, array.nbytes, version)
    pieces = [Piece(0, layout.address_of(array), array.nbytes, array)] if array.flags.forc else []
    value = creation.create(store, descriptor, pieces, naming)
    twin = places.array_at(value, value, entry)
    if not pieces:
        copying.copy(twin, array)
    creation.publish(value, naming)
    return twin


def _share_in_place(
    array: Array, place: places.Place, naming: Naming, dims: tuple[str, ...] | None, version: str | None
) -> Array:
    if naming.name is None and dims is None and version is None:
        return array
    value, memory, _ = place
    entry, stored = place.entry(array), memory.descriptor
    entry.dims = stored.arrays[0].dims
    if value is memory and stored.type == values.ARRAY and stored.arrays == [entry]:
        dims = dims or entry.dims
        unchanged = dims == entry.dims and version in (None, stored.version)
        if unchanged and not catalog.was_named(memory) and creation.publish(memory, naming):
            return array
    # A view, or a second name: a value with no data of its own, which refers to the memory.
    entry.dims, entry.segment = dims, 0
    descriptor = values.describe_array(entry, 0, array.nbytes, version)
    descriptor.refers = (memory.id,)
    value = creation.create(memory.store, descriptor, (), naming)
    creation.publish(value, naming)
    if naming.name is not None:
        anchors.add(naming.name, value, [memory])
    twin = places.array_at(value, memory, entry)
    twin.flags.writeable &= array.flags.writeable
    return twin
