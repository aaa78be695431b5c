"""The adapter of each class. Those of NumPy and of our own classes are here, and a library's are in its file."""

import functools
import importlib
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmarray._arrays import Array, OnGpu, dtypes, layout
from shmarray._interop.adapter import OTHER, Adapter, AnyArray, ArraySubclass, Leaf, Options, TensorBytes, pickles_like
from shmarray._store.descriptor import ARRAY, TENSOR

# By the package whose classes they adapt, the files here that have a table called `ADAPTERS`.
LIBRARIES = {
    "cupy": "cupy",
    "numpy.ma": "numpy",
    "pandas": "pandas",
    "polars": "polars",
    "pyarrow": "pyarrow",
    "scipy.sparse": "scipy",
    "torch": "torch",
}
_DLPACK_HOST_DEVICES = (1, 3)


@functools.cache
def library(name: str) -> Any:
    """A library's file, which is imported only when it is needed. A missing library names its extra."""
    return importlib.import_module(f"shmarray._interop.{name}")


def array_of(obj: object, argument: str) -> Array:
    if (array := ADAPTERS[type(obj)].array_of(obj)) is None:
        raise TypeError(f"{argument} must be a NumPy array, a CuPy array or a tensor, not {type(obj).__name__}")
    return array


def plain_host_array(obj: Any) -> Array:
    """Over the memory of an array or a tensor that is nothing but its elements."""
    if type(obj) is np.ndarray:
        return obj
    if type(obj) is np.memmap:
        return np.asarray(obj)
    if is_tensor(obj) and obj.is_cpu:
        return array_of(obj, "it")
    raise TypeError(f"it must be a plain NumPy array or a tensor on the host, not {type(obj).__name__}")


def is_tensor(obj: object) -> bool:
    return ADAPTERS[type(obj)].stored_as == TENSOR


def from_user(obj: Any) -> Any:
    """Our kind of array for a CuPy array, and anything else as it is."""
    return obj if is_tensor(obj) or (array := ADAPTERS[type(obj)].array_of(obj)) is None else array


def for_user(array: Array) -> Any:
    """A CuPy array if it is on a GPU."""
    return library("cupy").from_array(array) if type(array) is OnGpu else array


def readable(obj: Any) -> Any:
    return ADAPTERS[type(obj)].readable(obj)


def on_host(obj: Any) -> Any:
    """As `readable`, also for a tensor that has a gradient or is on a GPU."""
    return readable(obj.detach().cpu().resolve_conj().resolve_neg() if is_tensor(obj) else obj)


class _PlainArray(AnyArray):
    stored_as = ARRAY

    def for_class(self, cls: type) -> Adapter:
        if cls in (np.ndarray, np.memmap):
            return self
        return ArraySubclass() if pickles_like(cls, np.ndarray) else AnyArray()

    def bare(self, obj: Any) -> Array | None:
        if obj.dtype.isbuiltin != 1 or obj.dtype.hasobject:
            try:
                dtypes.encode(obj.dtype)
            except TypeError:
                return None
        return np.asarray(obj) if obj.ndim <= layout.MAX_DIMENSIONS else None

    def leaf(self, obj: Any, options: Options) -> Leaf | None:
        if self.bare(obj) is None or (options.keeps_types and self.loses_class(obj)):
            return None
        return Leaf(obj, np.asarray)

    def loses_class(self, obj: Any) -> bool:
        return type(obj) is np.memmap

    def take_apart(self, obj: Any, options: Options) -> Any:
        return (np.ndarray.view, (np.asarray(obj), np.memmap)) if self.loses_class(obj) else NotImplemented


class _Buffer(Adapter):
    """What Arrow, and others that use pickle's protocol 5, hand over."""

    can_move_to_gpu = False

    def leaf(self, obj: pickle.PickleBuffer, options: Options) -> Leaf:
        # Arrow hands over a new object each time that it meets one buffer.
        array, readonly = np.frombuffer(obj.raw(), np.uint8), obj.raw().readonly
        return Leaf(array, np.asarray, ("buffer", readonly), layout.byte_range(array))


class _DLPack(Adapter):
    """Any other array that speaks DLPack. It comes back as NumPy's or CuPy's."""

    stored_as = ARRAY

    def bare(self, obj: Any) -> Array:
        if hasattr(obj, "__dlpack_device__") and obj.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
            return library("cupy").from_dlpack(obj)  # type: ignore[no-any-return]
        try:
            return np.from_dlpack(obj)
        except (BufferError, RuntimeError, TypeError):
            # NumPy's side of DLPack has no bfloat16.
            if hasattr(obj, "__array__"):
                return np.asarray(obj)
            raise

    def leaf(self, obj: Any, options: Options) -> Leaf | None:
        return None if options.keeps_types else Leaf(obj, self.bare)

    def loses_class(self, obj: Any) -> bool:
        return True


class _Container(Adapter):
    """For our containers, whose `_reduce_shared` pickles by reference and whose `__reduce__` pickles by value."""

    can_move_to_gpu = False

    def keys(self, obj: Any) -> Iterable[Any] | None:
        """Those of a `Dict` change. That none are stored tells `info` to look at the container itself."""
        return () if obj._is_counted else None

    def take_apart(self, obj: Any, options: Options) -> Any:
        return obj._reduce_shared(options.can_refer) if options.may_refer else NotImplemented

    def send(self, obj: Any) -> Any:
        return self.take_apart(obj, Options())


ARRAYS, GPU_ARRAYS, TENSOR_BYTES, CONTAINERS = _PlainArray(), AnyArray(), Adapter(), _Container()
_OWN = {np.ndarray: ARRAYS, OnGpu: GPU_ARRAYS, TensorBytes: TENSOR_BYTES, pickle.PickleBuffer: _Buffer()}


def _listed_for(cls: type) -> Adapter | None:
    module = getattr(cls, "__module__", "")
    for package, file in LIBRARIES.items():
        if f"{module}.".startswith(f"{package}."):
            return library(file).ADAPTERS.get(cls)  # type: ignore[no-any-return]
    return CONTAINERS if "_reduce_shared" in vars(cls) else _OWN.get(cls)


class _Adapters(dict[type, Adapter]):
    def __missing__(self, cls: type) -> Adapter:
        # Classes that are made on the fly must not pile up here.
        if len(self) > 4096:
            self.clear()
        default = _DLPack() if hasattr(cls, "__dlpack__") else OTHER
        found = self[cls] = next(filter(None, map(_listed_for, cls.__mro__)), default).for_class(cls)
        return found


ADAPTERS = _Adapters()
