"""The one way to part an object from its arrays: a table of arrays, and a pickle that points into it.

A persistent id is an index into the table, or a tuple that begins with what to make of that array.
"""

import copy
import io
import pickle
import types
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from shmarray._arrays import Array, OnGpu, layout, places
from shmarray._arrays.slices import Slices
from shmarray._client import Mapping
from shmarray._errors import CudaError, FormatError
from shmarray._interop import adapters
from shmarray._interop.adapter import OTHER, Adapter, Options
from shmarray._interop.adapters import ADAPTERS
from shmarray._os import process
from shmarray._pickling import moved
from shmarray._store.descriptor import ARRAY, TENSOR

ALIGNMENT = 64
AS_IT_IS, ELEMENTS_ONLY = Options(), Options(elements_only=True)
BATCH = Options(elements_only=True, keeps_types=True)

# Libraries whose objects would take the other device's arrays without complaint, and break later.
_CANNOT_MOVE_TO = {"cuda": ("pandas", "polars", "pyarrow", "scipy"), "cpu": ("cupyx",)}


class Packed(NamedTuple):
    type: str
    leaves: list[Array]
    # None for a bare array or tensor.
    pickle: bytes | None
    # The indices of the leaves that cannot overlap, and the objects that have separate columns. See `Adapter`.
    alone: Container[int] = ()
    tables: Sequence[object] = ()
    # For each leaf of a pickle: the tag and the owner of its `Leaf`.
    tags: Sequence[tuple[object, ...]] = ()
    owners: Sequence[object] = ()


def pack(obj: object, options: Options = AS_IT_IS) -> Packed:
    adapter = ADAPTERS[type(obj)]
    is_one_array = adapter.stored_as is not None and not (options.keeps_types and adapter.loses_class(obj))
    if is_one_array and (array := adapter.bare(obj)) is not None:
        return Packed(adapter.stored_as or ARRAY, [array], None)
    if not (options.is_stored or options.elements_only):
        return _Packer(options).pack(obj)
    options = options._replace(slices=(slices := Slices()))
    packed = _Packer(options).pack(obj)
    return _Packer(options).pack(obj) if slices.decide() else packed


def dumps_if_plain(obj: object, special: Container[type]) -> bytes | None:
    """Its ordinary pickle, which is quicker than `pack`. None if it has arrays, or objects of a `special` class."""
    idle = process.current[Picklers].idle
    try:
        pickler = idle.pop()
    except IndexError:
        pickler = _PlainPickler()
    pickler.special = special
    try:
        pickler.dump(obj)
        pickled = b"".join(pickler.chunks)
    except _NotPlain:
        pickled = None
    is_small = not pickler.chunks if pickled is None else _is_one_run(pickler.chunks)
    pickler.clear_memo()
    pickler.chunks.clear()
    # Its table stays as large as the largest object made it, and would take long to clear each time.
    if is_small:
        idle.append(pickler)
    return pickled


def _is_one_run(chunks: list[bytes]) -> bool:
    """Whether the pickle is short, apart from one long run of bytes."""
    return len(chunks) <= 3 and len(chunks[0]) + len(chunks[-1]) < 8192


class _NotPlain(BaseException):
    pass


class _PlainPickler(pickle.Pickler):
    """It runs no Python code for numbers, strings, lists and dicts, as `_Packer` must."""

    special: Container[type]

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        super().__init__(types.SimpleNamespace(write=self.chunks.append), 5)

    def reducer_override(self, obj: Any) -> Any:
        if ADAPTERS[type(obj)] is not OTHER or type(obj) in self.special:
            raise _NotPlain
        return NotImplemented


class Picklers(process.State):
    def __init__(self) -> None:
        self.idle: list[_PlainPickler] = []


def private_copy(obj: Any, options: Options = ELEMENTS_ONLY) -> Any:
    """A copy that has no array in common with `obj`. What cannot be pickled is returned as it is."""
    try:
        packed = pack(obj, options)
    except (pickle.PicklingError, AttributeError, TypeError):
        return obj
    if any(type(leaf) is OnGpu for leaf in packed.leaves):
        return copy.deepcopy(obj)
    return unpack(packed.type, list(map(layout.packed_copy, packed.leaves)), packed.pickle)


def unpack(type_name: str, leaves: Sequence[Array], pickled: bytes | None, *, immutable: bool = False) -> Any:
    """Tensors have no read-only flag, so those of something `immutable` are copies."""
    if pickled is not None:
        return _Unpacker(pickled, leaves, immutable).load()
    if type_name == ARRAY and len(leaves) == 1:
        return adapters.for_user(leaves[0])
    if type_name == TENSOR and len(leaves) == 1:
        return adapters.library("torch").tensor_of(_for_tensor(leaves[0], immutable, {}))
    raise FormatError(f"this release cannot read a stored {type_name!r}; upgrade shmarray")


def _for_tensor(leaf: Array, immutable: bool, own: dict[str, Mapping]) -> Array:
    return layout.packed_copy(leaf) if immutable else places.for_tensor(leaf, own)


def unpack_with(packed: Packed, made: dict[int, object]) -> Any:
    """As `unpack`, but with the array, tensor or storage for some of the leaves made already."""
    if packed.pickle is None:
        return made[0] if made else unpack(packed.type, packed.leaves, None)
    (unpacker := _Unpacker(packed.pickle, packed.leaves, False)).made = made
    return unpacker.load()


class _Packer(pickle.Pickler):
    def __init__(self, options: Options) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._leaves: list[Array] = []
        self._alone: set[int] = set()
        self._tables: list[object] = []
        self._tags: list[tuple[object, ...]] = []
        self._options = options
        # Each owner is kept, or its id might pass to another object.
        self._seen: dict[object, tuple[int, object]] = {}

    def pack(self, obj: object) -> Packed:
        self.dump(obj)
        type_name = f"{type(obj).__module__}.{type(obj).__qualname__}"
        owners = [owner for _, owner in self._seen.values()]
        return Packed(type_name, self._leaves, self._file.getvalue(), self._alone, self._tables, self._tags, owners)

    def persistent_id(self, obj: Any) -> object:
        if (adapter := ADAPTERS[type(obj)]) is OTHER or (leaf := adapter.leaf(obj, self._options)) is None:
            return None
        owner, to_array, tag, key = leaf
        if not adapter.can_move_to_gpu:
            self._check_move(obj, adapter)
        if (key := key or id(owner)) not in self._seen:
            self._seen[key] = len(self._leaves), owner
            self._leaves.append(to_array(owner))
            self._tags.append(tag)
        index = self._seen[key][0]
        if not adapter.can_overlap:
            self._alone.add(index)
        return (tag[0], index, *tag[1:]) if tag else index

    def reducer_override(self, obj: Any) -> Any:
        adapter = ADAPTERS[type(obj)]
        self._check_move(obj, adapter)
        if adapter.has_separate_columns:
            self._tables.append(obj)
        if adapter is OTHER and (reducer := self._options.reducers.get(type(obj))) is not None:
            return reducer(obj)
        return adapter.take_apart(obj, self._options)

    def _check_move(self, obj: object, adapter: Adapter) -> None:
        if (to := self._options.moving_to) is not None and (
            (to == "cuda" and not adapter.can_move_to_gpu)
            or type(obj).__module__.partition(".")[0] in _CANNOT_MOVE_TO[to]
        ):
            raise CudaError(
                f"a {type(obj).__name__} cannot be moved to {to!r}. "
                "Leave out `device`, and move only the arrays that are to be there"
            )


class _Unpacker(moved.Unpickler):
    def __init__(self, pickled: bytes, leaves: Sequence[Array], immutable: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leaves = leaves
        self._immutable = immutable
        self._own: dict[str, Mapping] = {}
        self.made: dict[int, object] = {}

    def _make_once(self, index: int, make: Any) -> Any:
        if index not in self.made:
            self.made[index] = make(_for_tensor(self._leaves[index], self._immutable, self._own))
        return self.made[index]

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case int():
                if type(leaf := self._leaves[pid]) is OnGpu:
                    return self._make_once(pid, adapters.for_user)
                return self.made.get(pid, leaf)
            case ("buffer", index, readonly):
                buffer = self._leaves[index].data
                return buffer.toreadonly() if readonly else buffer
            case ("tensor", index):
                return self._make_once(index, adapters.library("torch").tensor_of)
            case ("storage", index, dtype):
                storage = self._make_once(index, adapters.library("torch").storage_of)
                return storage if dtype is None else adapters.library("torch").typed_storage(storage, dtype)
        raise FormatError(f"this release cannot read a stored {pid!r}; upgrade shmarray")
