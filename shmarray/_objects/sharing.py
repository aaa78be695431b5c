"""`share` and `attach`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shmarray._arrays import copying, devices, dtypes, layout, places
from shmarray._arrays.layout import Array
from shmarray._client import attachment, catalog, creation
from shmarray._client import store as stores
from shmarray._client.mapping import Mode
from shmarray._client.pages import Piece
from shmarray._objects import arguments, values
from shmarray._objects.arguments import Keep, Naming
from shmarray._store import names


def share(
    obj: Any,
    *,
    name: str | None = None,
    device: object = None,
    dims: Iterable[str] | None = None,
    keep: Keep = False,
    version: str | None = None,
    copy: bool = False,
) -> Any:
    """Put an array in the store and return its shared twin. The name appears once the data is whole.

    An array that is already in the store is not copied, unless `copy` is true. Without a `keep`, the name
    and the memory go with the last view, so hold on to the result.
    """
    naming = arguments.naming(name, keep)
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
    if place is not None and place.memory.store is store:
        return _share_in_place(array, place, naming, dims, version)
    entry = layout.packed_entry(array.shape, array.dtype, layout.is_fortran(array), dims)
    descriptor = values.describe_array(entry, array.nbytes, array.nbytes, version)
    pieces = [Piece(0, layout.address_of(array), array.nbytes, array)] if array.flags.forc else []
    value = creation.create(store, descriptor, pieces, name)
    twin = places.array_at(value, value, entry)
    if not pieces:
        copying.copy(twin, array)
    values.publish(value, naming)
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
        if unchanged and not catalog.was_named(memory) and values.publish(memory, naming):
            return array
    # A view, or a second name: a value with no data of its own, which refers to the memory.
    entry.dims, entry.segment = dims, 0
    descriptor = values.describe_array(entry, 0, array.nbytes, version)
    descriptor.refers = (memory.id,)
    value = creation.create(memory.store, descriptor, (), naming.name)
    values.publish(value, naming)
    if naming.name is not None:
        memory.anchors = {**(memory.anchors or {}), naming.name: value}
    return places.array_at(value, memory, entry)


def attach(name: str, *, mode: Mode = "r+", timeout: float | None = 0) -> Any:
    """The value under `name`, with no copy.

    `mode` is "r+" (writes are shared), "r" (read-only) or "c" (copy-on-write). `timeout` is how many
    seconds to wait for the name: 0 raises `NotFoundError` at once, and None waits for ever.
    """
    names.encode(name)
    arguments.check_mode(mode)
    return values.rebuild(attachment.by_name(stores.current(), name, mode, arguments.timeout_seconds(timeout)))
