"""What sort of thing an object is, as far as its arrays go, and how to take apart those that pickle by copying."""

import contextlib
import copyreg
import enum
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmarray._arrays import cupy_arrays
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import OnGpu

# Whether an array may be referred to where it lies.
CanRefer = Callable[[Array], bool]

_DLPACK_HOST_DEVICES = (1, 3)


class Kind(enum.Enum):
    OTHER = enum.auto()
    ARRAY = enum.auto()
    CUPY = enum.auto()
    ON_GPU = enum.auto()
    ARRAY_SUBCLASS = enum.auto()
    MASKED = enum.auto()
    BUFFER = enum.auto()
    ARROW_ARRAY = enum.auto()
    ARROW_BUFFER = enum.auto()
    ARROW_COLUMN = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    TYPED_STORAGE = enum.auto()
    DLPACK = enum.auto()
    # Ours, with a `_reduce_shared(can_refer)` beside the `__reduce__` that stores its values.
    CONTAINER = enum.auto()


_FOREIGN_BASES = {
    ("numpy.ma", "MaskedArray"): Kind.MASKED,
    ("cupy", "ndarray"): Kind.CUPY,
    ("pyarrow", "Array"): Kind.ARROW_ARRAY,
    ("pyarrow", "Buffer"): Kind.ARROW_BUFFER,
    ("pandas.arrays", "ArrowExtensionArray"): Kind.ARROW_COLUMN,
    ("torch", "Tensor"): Kind.TENSOR,
    ("torch", "UntypedStorage"): Kind.STORAGE,
    ("torch", "TypedStorage"): Kind.TYPED_STORAGE,
}


class _Kinds(dict[type, Kind]):
    def __missing__(self, cls: type) -> Kind:
        # Classes that are made on the fly must not pile up here.
        if len(self) > 4096:
            self.clear()
        kind = self[cls] = _classify(cls)
        return kind


KINDS = _Kinds()


def _classify(cls: type) -> Kind:
    if cls in (np.ndarray, np.memmap):
        return Kind.ARRAY
    if cls is OnGpu:
        return Kind.ON_GPU
    if cls is pickle.PickleBuffer:
        return Kind.BUFFER
    for (module, name), kind in _FOREIGN_BASES.items():
        base = getattr(sys.modules.get(module), name, None)
        if isinstance(base, type) and issubclass(cls, base):
            return kind if kind is not Kind.MASKED or _pickles_like(cls, base) else Kind.OTHER
    if issubclass(cls, np.ndarray):
        return Kind.ARRAY_SUBCLASS if _pickles_like(cls, np.ndarray) else Kind.OTHER
    if hasattr(cls, "_reduce_shared") and cls.__module__.startswith("shmarray"):
        return Kind.CONTAINER
    # Arrow arrays speak DLPack too, but come back as themselves through their buffers.
    if hasattr(cls, "__dlpack__") and not cls.__module__.startswith("pyarrow"):
        return Kind.DLPACK
    return Kind.OTHER


def _pickles_like(cls: type, base: type) -> bool:
    """A subclass with pickling of its own may have state that only it knows."""
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return cls not in copyreg.dispatch_table and all(getattr(cls, h, None) == getattr(base, h, None) for h in hooks)


def from_dlpack(producer: Any) -> Array:
    if cupy_arrays.is_cupy(producer):
        producer = cupy_arrays.from_user(producer)
    if isinstance(producer, OnGpu):
        return producer
    if hasattr(producer, "__dlpack_device__") and producer.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        on_gpu: Array = cupy_arrays.from_user(cupy_arrays.require_cupy().from_dlpack(producer))
        return on_gpu
    try:
        return np.from_dlpack(producer)
    except (BufferError, RuntimeError, TypeError):
        # NumPy's side of DLPack has no bfloat16.
        if hasattr(producer, "__array__"):
            return np.asarray(producer)
        raise


def is_torchs_own(tensor: object) -> bool:
    """The classes that torch's multiprocessing reducer takes, which cannot export GPU memory that it did not make."""
    return type(tensor) in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter)


def readable(obj: Any) -> Any:
    """A host tensor as an array, since NumPy cannot convert those of bfloat16; anything else as it is."""
    if KINDS[type(obj)] is Kind.TENSOR and obj.is_cpu:
        from shmarray._objects import tensors

        return tensors.elements_of(obj) if tensors.is_plain(obj) else obj
    return obj


def without_parent(obj: Any, kind: Kind) -> Any:
    """A pickle reduction for a slice that would bring the whole of its parent along, or NotImplemented."""
    if kind is Kind.ARROW_ARRAY:
        pyarrow = sys.modules["pyarrow"]
        # Not every release can measure and join every type.
        with contextlib.suppress(pyarrow.ArrowException):
            if obj.nbytes < obj.get_total_buffer_size() // 2:
                return pyarrow.concat_arrays([obj]).__reduce__()
    elif kind is Kind.TENSOR and _pickles_like(type(obj), sys.modules["torch"].Tensor):
        from shmarray._objects import tensors

        return tensors.reduce_without_parent(obj)
    return NotImplemented


def take_apart(obj: Any, kind: Kind, can_refer: CanRefer) -> Any:
    """A pickle reduction whose arguments are plain arrays, or NotImplemented.

    Stored values name these functions, so they are other libraries' public ones.
    """
    if kind is Kind.ARRAY_SUBCLASS:
        return np.ndarray.view, (np.asarray(obj), type(obj))
    if kind is Kind.MASKED:
        # After data and mask: dtype, copy, subok, ndmin, fill_value, keep_mask, hard_mask, shrink.
        fill = None if obj._fill_value is None else obj.fill_value
        return np.ma.MaskedArray.__new__, (
            type(obj),
            obj.data,
            obj._mask,
            None,
            False,
            True,
            0,
            fill,
            True,
            obj.hardmask,
            False,
        )
    if kind is Kind.ARROW_COLUMN:
        # pandas would join the chunks into a new buffer first.
        state = {**vars(obj), **({"_cache": {}} if "_cache" in vars(obj) else {})}
        return object.__new__, (type(obj),), state
    if kind is Kind.TENSOR and is_torchs_own(obj):
        from shmarray._objects import tensors

        return tensors.reduce(obj)
    if kind is Kind.CONTAINER:
        return obj._reduce_shared(can_refer)
    return NotImplemented
