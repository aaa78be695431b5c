"""The one way to part an object from its arrays: a table of arrays, and a pickle that points into it.

A persistent id is an index into the table, or a tuple that begins with what to make of that array.
"""

import copy
import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import cupy_arrays, dtypes, layout
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import OnGpu
from shmarray._errors import CudaError, FormatError
from shmarray._objects import extras, kinds
from shmarray._objects.kinds import KINDS, CanRefer, Kind

ARRAY = "numpy.ndarray"
TENSOR = "torch.Tensor"
ALIGNMENT = 64

_FOREIGN_ARRAYS = (Kind.CUPY, Kind.DLPACK)
# Libraries whose objects would take the other device's arrays without complaint, and break later.
_CANNOT_MOVE_TO = {"cuda": ("pandas", "pyarrow", "scipy", "shmarray"), "cpu": ("cupyx",)}


class Packed(NamedTuple):
    type: str
    leaves: list[Array]
    # None for a bare array or tensor.
    pickle: bytes | None


def pack(
    obj: object, can_refer: CanRefer = lambda _: True, *, elements_only: bool = False, moving_to: str | None = None
) -> Packed:
    """With `elements_only` a tensor, an Arrow array or a container comes without the rest of its data set.

    `moving_to` is the kind of device that its arrays are meant for; what would not work there is refused.
    """
    kind = KINDS[type(obj)]
    if kind is Kind.ARRAY and _is_storable(array := np.asarray(obj)):
        return Packed(ARRAY, [array], None)
    if kind in _FOREIGN_ARRAYS:
        return Packed(ARRAY, [kinds.from_dlpack(obj)], None)
    if kind is Kind.TENSOR:
        from shmarray._objects import tensors

        if tensors.is_plain(obj):  # type: ignore[arg-type]
            return Packed(TENSOR, [tensors.array_of(obj)], None)  # type: ignore[arg-type]
    file = io.BytesIO()
    packer = _Packer(file, can_refer, elements_only, moving_to)
    packer.dump(obj)
    return Packed(f"{type(obj).__module__}.{type(obj).__qualname__}", packer.leaves, file.getvalue())


def private_copy(obj: Any) -> Any:
    """With no array in common with `obj`, unless it cannot be pickled."""
    try:
        packed = pack(obj, elements_only=True)
    except (pickle.PicklingError, AttributeError, TypeError):
        return obj
    if any(type(leaf) is OnGpu for leaf in packed.leaves):
        return copy.deepcopy(obj)
    return unpack(packed.type, list(map(layout.packed_copy, packed.leaves)), packed.pickle)


def unpack(type_name: str, leaves: Sequence[Array], pickled: bytes | None, *, immutable: bool = False) -> Any:
    """Tensors have no read-only flag, so those of something `immutable` are copies."""
    if pickled is not None:
        return _Unpacker(pickled, leaves, immutable).load()
    if type_name not in (ARRAY, TENSOR) or len(leaves) != 1:
        raise FormatError(f"this release cannot read a stored {type_name!r}; upgrade shmarray")
    if type_name == ARRAY:
        return cupy_arrays.for_user(leaves[0])
    return _tensors().tensor_of(layout.packed_copy(leaves[0]) if immutable else leaves[0])


@functools.cache
def _tensors() -> Any:
    extras.require("torch")
    from shmarray._objects import tensors

    return tensors


def _is_storable(array: Array) -> bool:
    if array.dtype.isbuiltin != 1 or array.dtype.hasobject:
        try:
            dtypes.encode(array.dtype)
        except TypeError:
            return False
    return array.ndim <= layout.MAX_DIMENSIONS


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, can_refer: CanRefer, elements_only: bool, moving_to: str | None) -> None:
        super().__init__(file, protocol=5)
        self.leaves: list[Array] = []
        self._can_refer = can_refer
        self._elements_only = elements_only
        self._moving_to = moving_to
        # Each object is kept, or its identity might pass to another.
        self._seen: dict[object, tuple[int, object]] = {}

    def persistent_id(self, obj: Any) -> object:
        kind = KINDS[type(obj)]
        if kind is Kind.OTHER:
            return None
        if kind is Kind.ARRAY:
            return self._index(id(obj), obj, np.asarray) if _is_storable(obj) else None
        if kind in _FOREIGN_ARRAYS:
            return self._index(id(obj), obj, kinds.from_dlpack)
        if kind is Kind.TENSOR and self._elements_only and (tensors := _tensors()).is_plain(obj):
            return "tensor", self._index(id(obj), obj, tensors.elements_of)
        if kind is Kind.BUFFER:
            if self._moving_to == "cuda":
                raise self._cannot_move(obj)
            return "buffer", self._index(id(obj), obj, lambda b: np.frombuffer(b.raw(), np.uint8)), obj.raw().readonly
        if kind in (Kind.STORAGE, Kind.TYPED_STORAGE):
            tensors = _tensors()
            storage, dtype = (obj, None) if kind is Kind.STORAGE else tensors.untyped_parts(obj)
            return "storage", self._index(("storage", storage._cdata), storage, tensors.bytes_of), dtype
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind = KINDS[type(obj)]
        if self._moving_to is not None:
            is_subclass = self._moving_to == "cuda" and kind in (Kind.ARRAY_SUBCLASS, Kind.MASKED)
            if is_subclass or type(obj).__module__.partition(".")[0] in _CANNOT_MOVE_TO[self._moving_to]:
                raise self._cannot_move(obj)
        if self._elements_only:
            if kind is Kind.CONTAINER:
                return NotImplemented
            if (reduced := kinds.without_parent(obj, kind)) is not NotImplemented:
                return reduced
        return kinds.take_apart(obj, kind, self._can_refer)

    def _cannot_move(self, obj: object) -> CudaError:
        return CudaError(
            f"a {type(obj).__name__} cannot be moved to {self._moving_to!r}. "
            "Share the arrays that are to move first, and then the whole without `device`"
        )

    def _index(self, identity: object, obj: Any, to_array: Callable[[Any], Array]) -> int:
        if identity not in self._seen:
            self._seen[identity] = len(self.leaves), obj
            self.leaves.append(to_array(obj))
        return self._seen[identity][0]


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, leaves: Sequence[Array], immutable: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leaves = leaves
        self._immutable = immutable
        self._made: dict[int, object] = {}

    def _for_torch(self, index: int) -> Array:
        return layout.packed_copy(self._leaves[index]) if self._immutable else self._leaves[index]

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case int():
                if type(leaf := self._leaves[pid]) is not OnGpu:
                    return leaf
                if pid not in self._made:
                    self._made[pid] = cupy_arrays.for_user(leaf)
                return self._made[pid]
            case ("buffer", index, readonly):
                buffer = self._leaves[index].data
                return buffer.toreadonly() if readonly else buffer
            case ("tensor", index):
                if index not in self._made:
                    self._made[index] = _tensors().tensor_of(self._for_torch(index))
                return self._made[index]
            case ("storage", index, dtype):
                tensors = _tensors()
                if index not in self._made:
                    self._made[index] = tensors.storage_of(self._for_torch(index))
                return self._made[index] if dtype is None else tensors.typed_storage(self._made[index], dtype)
        raise FormatError(f"this release cannot read a stored {pid!r}; upgrade shmarray")
