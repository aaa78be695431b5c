"""`share`."""

import sys
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmarray._arrays import copying, cupy_arrays, devices, dtypes, layout, places
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import device_of
from shmarray._client import anchors, catalog, creation
from shmarray._client import store as stores
from shmarray._client.creation import Naming
from shmarray._client.mapping import Mapping
from shmarray._client.pages import Piece
from shmarray._client.store import Store
from shmarray._errors import PrivateCopyWarning
from shmarray._objects import arguments, packing, placing, values
from shmarray._objects.arguments import Keep
from shmarray._objects.kinds import KINDS, Kind
from shmarray._objects.table import Table
from shmarray._store import sizes
from shmarray._store.descriptor import CUDA, ArrayEntry, Descriptor

# Private bytes worth a warning, beyond an allowance for each array's key and place in the pickle.
_LARGE_PRIVATE = 1 << 20
_PRIVATE_FOR_EACH_ARRAY = 256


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
    """Put any picklable object in the store and return its shared twin. The name appears once the data is whole.

    Its arrays come back as the same types over shared memory; those already in the store are not copied, unless
    `copy` is true or `device` moves them.
    Without a `keep`, the name and the memory go with the last view, so hold on to the result.
    `replace` swaps a live name atomically and ends the old value's `keep`; its holders keep their views.
    """
    naming = arguments.naming(name, keep, replace)
    arguments.check_version(version)
    return put(stores.current(), obj, naming, version=version, dims=dims, copy=copy, device=device)[1]


def put(
    store: Store,
    obj: Any,
    naming: Naming,
    *,
    version: str | None = None,
    dims: Iterable[str] | None = None,
    copy: bool = False,
    device: object = None,
) -> tuple[Mapping, Any]:
    """The stored value, and the twin."""
    is_one_run = type(obj) is np.ndarray and obj.flags.c_contiguous and obj.size and obj.ndim <= layout.MAX_DIMENSIONS
    if is_one_run and device is None and dims is None and places.locate(obj) is None:
        return _store_private_array(store, obj, naming, version)
    if isinstance(obj, np.generic) or KINDS[type(obj)] is Kind.ARRAY:
        obj = np.asarray(obj)
        dtypes.encode(obj.dtype)
        layout.check_shape(obj.shape, obj.itemsize)
    referable = _Referable(store, copy)
    target = None if device is None else devices.resolve(device)
    moving_to = None if device is None else "cpu" if target is None else "cuda"
    packed = packing.pack(obj, lambda array: not copy and referable.place_of(array) is not None, moving_to=moving_to)
    targets = list(map(device_of, packed.leaves)) if device is None else [target] * len(packed.leaves)
    found = [
        referable.place_of(leaf) if device_of(leaf) == target else None
        for leaf, target in zip(packed.leaves, targets, strict=True)
    ]
    if packed.pickle is not None:
        if dims is not None:
            raise ValueError(f"dims names the axes of an array, and this is a {type(obj).__name__}")
        if not packed.leaves and not naming.keep:
            raise _nothing_to_hold(obj, "has no array")
        placing.onto_gpus(store, packed.leaves, found, targets)
        return _store_new(store, obj, packed, found, naming, version, None, None)
    (array,), (place,) = packed.leaves, found
    dims = layout.dimension_names(dims, array.ndim)
    if place is not None:
        stored = place.memory.descriptor
        is_whole = (
            place.value is place.memory and stored.pickle is None and _same_layout(stored.arrays[0], place, array)
        )
        dims = dims or (stored.arrays[0].dims if is_whole else None)
        if naming.name is None:
            suffices = version is None and (dims is None or (is_whole and dims == stored.arrays[0].dims))
        else:
            suffices = is_whole and (packed.type, dims) == (stored.type, stored.arrays[0].dims)
            suffices = suffices and version in (None, stored.version) and not catalog.was_named(place.memory)
        if suffices and creation.publish(place.value, naming):
            return place.value, cupy_arrays.for_user(array) if packed.type == packing.ARRAY else obj
    return _store_new(store, obj, packed, found, naming, version, dims, targets[0] if place is None else None)


def _store_private_array(store: Store, array: Array, naming: Naming, version: str | None) -> tuple[Mapping, Array]:
    """The usual case of `_store_new`, in the fewest steps."""
    size, strides = array.nbytes, layout.packed_strides(array.shape, array.itemsize)
    descriptor = values.describe(
        packing.ARRAY, [ArrayEntry(dtypes.encode(array.dtype), array.shape, strides)], size, size
    )
    descriptor.version = version
    return creation.create(store, descriptor, naming, [Piece(0, layout.address_of(array), size, array)], values.rebuild)


def _same_layout(entry: ArrayEntry, place: places.Place, array: Array) -> bool:
    return place.entry(array) == ArrayEntry(entry.dtype, entry.shape, entry.strides, entry.offset)


class _Referable:
    """Finds the arrays that need no copy, asking the store about each segment once."""

    def __init__(self, store: Store, copy: bool) -> None:
        self._copy = copy
        self._store = store
        self._in_store: dict[str, bool] = {}

    def place_of(self, array: Array) -> places.Place | None:
        place = places.locate_unmodified(array)
        if place is None:
            return None
        memory = place.memory
        # A container's header means nothing outside its segment. Asked to copy, the container has made a new one.
        if self._copy and not (
            memory.descriptor.adopts or (memory.descriptor.grows and array.size and not place.offset)
        ):
            return None
        if memory.id not in self._in_store:
            memory.note_export()
            self._in_store[memory.id] = memory.store is self._store and catalog.is_in_store(memory)
        return place if self._in_store[memory.id] else None


def _store_new(
    store: Store,
    obj: object,
    packed: packing.Packed,
    found: list[places.Place | None],
    naming: Naming,
    version: str | None,
    dims: tuple[str, ...] | None,
    device: int | None,
) -> tuple[Mapping, Any]:
    table = Table(on_gpu=device is not None)
    parts: dict[str, tuple[int, Mapping]] = {}
    for leaf, place in zip(packed.leaves, found, strict=True):
        if place is None:
            table.add(leaf, keep_strides=packed.type == packing.TENSOR and packed.pickle is None)
        else:
            table.entries.append(place.entry(leaf))
            table.entries[-1].segment = parts.setdefault(place.memory.id, (len(parts), place.memory))[0]
    descriptor = values.describe(packed.type, table.entries, 0, sum(leaf.nbytes for leaf in packed.leaves), device)
    if packed.pickle is None:
        table.entries[0].dims = dims
    else:
        size = len(packed.pickle)
        descriptor.pickle = table.add_bytes(np.frombuffer(packed.pickle, np.uint8), size), size
        # The most that it can come to, which leaves room in the trailer for the true figure.
        descriptor.private_nbytes = size + descriptor.nbytes
    memories = [memory for _, memory in parts.values()]
    descriptor.size, descriptor.version, descriptor.refers = table.size, version, tuple(parts)
    descriptor.growing = tuple(memory.id for memory in memories if memory.descriptor.grows)
    if on_gpus := tuple(memory.descriptor.gpu for memory in memories if memory.descriptor.gpu is not None):
        descriptor.gpus, descriptor.needs = on_gpus, (CUDA,)

    def finish(value: Mapping) -> Any:
        leaves = [
            places.array_at(value, value if place is None else place.memory, entry)
            for place, entry in zip(found, table.entries, strict=True)
        ]
        for index, source in table.strided.items():
            copying.copy(leaves[index], source)
        if parts:
            for index, place in enumerate(found):
                if place is not None and not packed.leaves[index].flags.writeable:
                    leaves[index].flags.writeable = False
        return _make_twin(obj, packed, leaves, descriptor, naming)

    value, twin = creation.create(store, descriptor, naming, table.pieces, finish)
    if naming.name is not None and memories:
        anchors.add(naming.name, value, memories)
    return value, twin


def _make_twin(obj: object, packed: packing.Packed, leaves: list[Array], descriptor: Descriptor, naming: Naming) -> Any:
    """Rebuild the object, and see which of its arrays its classes copied on the way. Empties `leaves`."""
    twin = packing.unpack(packed.type, leaves, packed.pickle)
    if packed.pickle is None:
        return twin
    writable = [(weakref.ref(leaf), leaf.nbytes) for leaf in leaves if leaf.flags.writeable]
    leaves.clear()
    copied = [nbytes for reference, nbytes in writable if reference() is None]
    if len(copied) == len(packed.leaves) and not naming.keep:
        raise _nothing_to_hold(obj, "copies its arrays when it is unpickled")
    descriptor.private_nbytes = private = len(packed.pickle) + sum(copied)
    if private > _LARGE_PRIVATE + _PRIVATE_FOR_EACH_ARRAY * len(packed.leaves):
        cause = (
            "arrays that its classes copy when unpickled"
            if 2 * sum(copied) > private
            else ("Python objects such as strings, lists and object columns. Put those in arrays or a SharedList")
        )
        message = f"each process gets its own copy of {sizes.show(private)} of this {type(obj).__name__}: {cause}"
        warnings.warn(message, PrivateCopyWarning, stacklevel=_callers_level())
    return twin


def _callers_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("shmarray."):
        frame, level = frame.f_back, level + 1
    return level


def _nothing_to_hold(obj: object, reason: str) -> ValueError:
    return ValueError(
        f"this {type(obj).__name__} {reason}, so no view would hold it and it would vanish at once. "
        "Give it a name and a `keep`"
    )
