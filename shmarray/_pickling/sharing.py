"""The plan for `share`: which of an object's arrays stay where they are, and which are copied."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmarray._arrays import Array, device_of, dtypes, layout, overlap, places
from shmarray._arrays.places import Place
from shmarray._arrays.table import Table
from shmarray._client import Mapping, Store, catalog, creation
from shmarray._client.creation import UNNAMED, Naming
from shmarray._gpu import interface as gpu
from shmarray._interop import adapters
from shmarray._interop.adapter import Options
from shmarray._interop.adapters import ADAPTERS, ARRAYS
from shmarray._pickling import culprits, making, packing
from shmarray._store.descriptor import ARRAY, TENSOR, ArrayEntry

_MOST_KEYS = 1000


def put(
    store: Store,
    obj: Any,
    naming: Naming = UNNAMED,
    *,
    version: str | None = None,
    dims: Iterable[str] | None = None,
    copy: bool = False,
    device: object = None,
    is_loaded: bool = False,
    depth: int = 1,
) -> tuple[Mapping, Any]:
    """The stored value, and the object over it. `depth` counts our functions between the user's code and this one.

    With `is_loaded`, its arrays have just been read or mapped. They stay, whatever has become of their files.
    """
    if type(obj) is np.ndarray and dims is device is version is None and (made := making.copy_of(store, obj, naming)):
        return made
    finder, target = _Finder(store, copy, is_loaded), None if device is None else gpu.resolve(device)
    options = Options(finder.can_refer, False, None if device is None else "cpu" if target is None else "cuda", True)
    try:
        packed = packing.pack(np.asarray(obj) if isinstance(obj, np.generic) else obj, options)
    except culprits.ERRORS as error:
        raise culprits.explain(obj, error).with_traceback(error.__traceback__) from None
    type_name, leaves, pickled = packed[:3]
    if naming.name is not None:
        gpu.before_handing_over(leaves)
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
        targets = list(map(device_of, leaves)) if device is None else [target] * len(leaves)
        table = _plan_object(finder, packed, targets, naming)
        start = table.add_bytes(np.frombuffer(pickled, np.uint8), len(pickled))
        descriptor = table.describe(type_name)
        # We write the largest possible `private_nbytes` now, so that the true figure fits in the trailer later.
        descriptor.pickle, descriptor.private_nbytes = (
            (start, len(pickled)),
            len(pickled) + sum(leaf.nbytes for leaf in leaves),
        )
        descriptor.keys = _keys_of(obj)
    descriptor.version = version
    return making.make(store, table, descriptor, naming, depth=depth + 1)


class _Finder:
    """Finds the arrays that need no copy, asking the store about each segment once."""

    def __init__(self, store: Store, copy: bool, is_loaded: bool) -> None:
        self.store, self.copy, self.is_loaded = store, copy, is_loaded
        self._in_store: dict[str, bool] = {}

    def can_refer(self, array: Array) -> bool:
        return not self.copy and self.place_of(array, device_of(array)) is not None

    def place_of(self, array: Array, device: int | None) -> Place | None:
        """Where the array lies, if it may stay there when it is wanted on `device`."""
        if (place := places.locate_unmodified(array)) is None or device_of(array) != device:
            return None
        if place.is_in_carrier or (self.copy and not place.is_container_header(array)):
            return None
        if (memory := place.memory).id not in self._in_store:
            is_ours = memory.store is self.store and catalog.is_in_store(memory)
            self._in_store[memory.id] = is_ours and (self.is_loaded or places.has_file(place))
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
    if stored.bytes_only and place.value is place.memory:
        return False
    if naming.name is None:
        return version is None and dims in (None, _stored_dims(array, place))
    if not _is_whole(array, place) or (type_name, dims) != (stored.type, stored.arrays[0].dims):
        return False
    return (
        version in (None, stored.version)
        and catalog.given_name(place.memory) is None
        and creation.publish(place.value, naming)
    )


def _check_object(obj: Any, type_name: str, leaves: list[Array], naming: Naming, dims: object) -> None:
    if isinstance(obj, np.generic) or ADAPTERS[type(obj)] is ARRAYS:
        # It needed a pickle, so one of these raises.
        dtypes.encode(obj.dtype)
        layout.check_shape(obj.shape, obj.itemsize)
    if dims is not None:
        raise ValueError(f"dims names the axes of an array, and this is a {type(obj).__name__}")
    if not (leaves or naming.keep or ADAPTERS[type(obj)].is_tabular):
        raise making.nothing_to_hold(type_name, "has no array")


def _keys_of(obj: Any) -> tuple[str | int, ...] | None:
    if (keys := ADAPTERS[type(obj)].keys(obj)) is None:
        return None
    return tuple(map(_as_stored_key, itertools.islice(keys, _MOST_KEYS)))


def _as_stored_key(key: Any) -> str | int:
    if type(key) is str and key.isascii():
        return key
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and int(key).bit_length() < 64:
        return int(key)
    return str(key).encode(errors="backslashreplace").decode()


def _plan_object(finder: _Finder, packed: packing.Packed, targets: list[int | None], naming: Naming) -> Table:
    """The object's own segment gets its new arrays only if all are on the host and it refers to no other segment.

    Otherwise they first get a segment for each device. A later value that uses those arrays then keeps their bytes
    alive, and not all that this object refers to.
    """
    leaves = packed.leaves
    found = list(map(finder.place_of, leaves, targets))
    if any(leaf.size for leaf in leaves):
        # An empty view must not keep a segment alive.
        found = [
            place if leaf.size or device_of(leaf) is not None else None
            for leaf, place in zip(leaves, found, strict=True)
        ]
    new = [index for index, place in enumerate(found) if place is None]
    spans = {}
    if not finder.copy and any(leaf.base is not None for leaf in leaves):
        on_host = {i: leaves[i] for i in new if targets[i] is device_of(leaves[i]) is None and leaves[i].size}
        spans = _find_spans(on_host, packed)

    def add(table: Table, index: int) -> None:
        table.add_view(spans[index], index) if index in spans else table.add(leaves[index])

    if len(new) < len(leaves) or any(target is not None for target in targets):
        by_device: dict[int | None, list[int]] = {}
        for index in new:
            if leaves[index].size or targets[index] is not None:
                by_device.setdefault(targets[index], []).append(index)
        if by_device and naming.name is not None and not naming.replace:
            catalog.require_free(finder.store, naming.name)
        for device, indices in by_device.items():
            table = Table(gpu.backing(device))
            for index in indices:
                add(table, index)
            for index, moved in zip(indices, making.store_bytes(finder.store, table), strict=True):
                leaves[index], found[index] = moved, places.locate(moved)
    table = Table()
    for index, place in enumerate(found):
        if place is None:
            add(table, index)
        else:
            # What was copied from a file that is mapped for reading must be as read-only as the rest.
            is_copy = finder.is_loaded and place.memory.mode != "r+" and place.memory.descriptor.file is None
            readonly = spans[index].is_readonly(index) if index in spans else is_copy
            table.add_reference(leaves[index], place, readonly=readonly)
    return table


def _find_spans(arrays: dict[int, Array], packed: packing.Packed) -> dict[int, overlap.Span]:
    arrays = {index: array for index, array in arrays.items() if index not in packed.alone}
    if not (spans := overlap.find_spans(arrays)) or not packed.tables:
        return spans
    # The columns of a table are independent values, even while they share memory.
    tables_at: dict[overlap.Range, set[int]] = {}
    for number, table in enumerate(packed.tables):
        for leaf in packing.pack(table).leaves:
            # Arrow's buffers, which come as memoryviews, are never written to.
            if not isinstance(leaf.base, memoryview):
                tables_at.setdefault(layout.byte_range(leaf), set()).add(number)
    for span in {id(span): span for span in spans.values()}.values():
        owners = [tables_at.get(layout.byte_range(view), set()) for view in span.views.values()]
        span.is_writable &= not any(owners)
        if set.intersection(*owners):
            # Within one table they get a copy each, so that they stay writable.
            for index in span.views:
                del spans[index]
    return spans
