"""The one way to part an object from its arrays: a table of arrays, and a pickle that points into it.

A persistent id is an index into the table, or a tuple that begins with what to make of that array.
"""

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import dtypes, layout
from shmarray._arrays.layout import Array
from shmarray._errors import FormatError
from shmarray._objects import extras, kinds
from shmarray._objects.kinds import KINDS, CanRefer, Kind

ARRAY = "numpy.ndarray"
TENSOR = "torch.Tensor"
ALIGNMENT = 64


class Packed(NamedTuple):
    type: str
    leaves: list[Array]
    # None for a bare array or tensor.
    pickle: bytes | None


def pack(obj: object, can_refer: CanRefer = lambda _: True, *, elements_only: bool = False) -> Packed:
    """With `elements_only` a tensor comes without the rest of its storage, which for a sample is the whole data set."""
    kind = KINDS[type(obj)]
    if kind is Kind.ARRAY and _is_storable(array := np.asarray(obj)):
        return Packed(ARRAY, [array], None)
    if kind is Kind.DLPACK:
        return Packed(ARRAY, [kinds.from_dlpack(obj)], None)
    if kind is Kind.TENSOR:
        from shmarray._objects import tensors

        if tensors.is_plain(obj):  # type: ignore[arg-type]
            return Packed(TENSOR, [tensors.array_of(obj)], None)  # type: ignore[arg-type]
    file = io.BytesIO()
    packer = _Packer(file, can_refer, elements_only)
    packer.dump(obj)
    return Packed(f"{type(obj).__module__}.{type(obj).__qualname__}", packer.leaves, file.getvalue())


def unpack(type_name: str, leaves: Sequence[Array], pickled: bytes | None) -> Any:
    if pickled is not None:
        return _Unpacker(pickled, leaves).load()
    if type_name not in (ARRAY, TENSOR) or len(leaves) != 1:
        raise FormatError(f"this release cannot read a stored {type_name!r}; upgrade shmarray")
    if type_name == ARRAY:
        return leaves[0]
    return _tensors().tensor_of(leaves[0])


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
    def __init__(self, file: io.BytesIO, can_refer: CanRefer, elements_only: bool) -> None:
        super().__init__(file, protocol=5)
        self.leaves: list[Array] = []
        self._can_refer = can_refer
        self._elements_only = elements_only
        # Each object is kept, or its identity might pass to another.
        self._seen: dict[object, tuple[int, object]] = {}

    def persistent_id(self, obj: Any) -> object:
        kind = KINDS[type(obj)]
        if kind is Kind.OTHER:
            return None
        if kind is Kind.ARRAY:
            return self._index(id(obj), obj, np.asarray) if _is_storable(obj) else None
        if kind is Kind.DLPACK:
            return self._index(id(obj), obj, kinds.from_dlpack)
        if kind is Kind.TENSOR and self._elements_only and (tensors := _tensors()).is_plain(obj):
            return "tensor", self._index(id(obj), obj, tensors.elements_of)
        if kind is Kind.BUFFER:
            return "buffer", self._index(id(obj), obj, lambda b: np.frombuffer(b.raw(), np.uint8)), obj.raw().readonly
        if kind in (Kind.STORAGE, Kind.TYPED_STORAGE):
            tensors = _tensors()
            storage, dtype = (obj, None) if kind is Kind.STORAGE else tensors.untyped_parts(obj)
            return "storage", self._index(("storage", storage._cdata), storage, tensors.bytes_of), dtype
        return None

    def reducer_override(self, obj: Any) -> Any:
        return kinds.take_apart(obj, KINDS[type(obj)], self._can_refer)

    def _index(self, identity: object, obj: Any, to_array: Callable[[Any], Array]) -> int:
        if identity not in self._seen:
            self._seen[identity] = len(self.leaves), obj
            self.leaves.append(to_array(obj))
        return self._seen[identity][0]


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, leaves: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leaves = leaves
        self._made: dict[int, object] = {}

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case int():
                return self._leaves[pid]
            case ("buffer", index, readonly):
                buffer = self._leaves[index].data
                return buffer.toreadonly() if readonly else buffer
            case ("tensor", index):
                if index not in self._made:
                    self._made[index] = _tensors().tensor_of(self._leaves[index])
                return self._made[index]
            case ("storage", index, dtype):
                tensors = _tensors()
                if index not in self._made:
                    self._made[index] = tensors.storage_of(self._leaves[index])
                return self._made[index] if dtype is None else tensors.typed_storage(self._made[index], dtype)
        raise FormatError(f"this release cannot read a stored {pid!r}; upgrade shmarray")
