"""Adapters. Each tells shmarray how to find the arrays in the objects of one class.

NumPy's own are here. Another library's are in its file under `_interop`, which registers them when that library is
imported. An object with no adapter is pickled as usual, and the arrays inside it are still found.
"""

import copyreg
import functools
import importlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, OnGpu, dtypes, layout, places
from shmarray._pickling.slices import Slices
from shmarray._store.descriptor import ARRAY, TENSOR

_DLPACK_HOST_DEVICES = (1, 3)


class Options(NamedTuple):
    # Whether an array may stay where it lies, rather than be copied.
    can_refer: Callable[[Array], bool] = lambda _: True
    # Whether a tensor or a container is to come without the rest of the data that it is a part of.
    elements_only: bool = False
    # "cpu" or "cuda", if the arrays are to be moved there.
    moving_to: str | None = None
    # Whether the result is for the store, where many processes read it at once.
    is_stored: bool = False
    # With `elements_only`: whether what is in the store already, containers too, is still to be referred to.
    by_reference: bool = False
    # Whether an array that would come back as a plain one, such as JAX's or a `memmap`, is to keep its class.
    keeps_types: bool = False
    # By class, reducers for the objects that have no adapter.
    reducers: Mapping[type, Callable[[Any], Any]] = {}
    # `pack` sets this if private arrays are going to be copied, so that it matters how large they are.
    slices: Slices | None = None

    @property
    def may_refer(self) -> bool:
        return self.by_reference or not self.elements_only


class Leaf(NamedTuple):
    """An object that is stored as one entry of the table."""

    # Objects with the same owner get the same entry, and `to_array(owner)` is called once.
    owner: Any
    to_array: Callable[[Any], Array]
    # What to make of the array when it is read, as docs/format.md lists. If empty, it stays an array.
    tag: tuple[object, ...] = ()
    # For finding duplicates. Set it if different owner objects stand for the same bytes.
    key: object = None


class Adapter:
    """Each method's default is "nothing special".

    Most classes need only `take_apart`, for `share`, and `send`, for travelling by reference. A class whose objects
    are each one array also sets `stored_as`, and has `array_of`, `bare` and `leaf`.
    """

    # ARRAY or TENSOR, for a class whose objects can each be one array.
    stored_as: str | None = None
    can_move_to_gpu = True
    # Whether its leaves may be stored over the same bytes as others that they overlap.
    can_overlap = True
    # Whether it is a table whose columns may be written to one by one, even if they now share memory.
    has_separate_columns = False
    # Whether it is a table or a column, which holds its stored value itself if it has no array that would.
    is_tabular = False

    def for_class(self, cls: type) -> "Adapter":
        """The adapter of `cls`, which is the class that this one was registered for or a subclass."""
        return self

    def array_of(self, obj: Any) -> Array | None:
        """The one array over the object's own memory, for calls such as `copy_into`."""
        return None

    def bare(self, obj: Any) -> Array | None:
        """The array to store for `share(obj)`, if no pickle is needed beside it."""
        return None

    def loses_class(self, obj: Any) -> bool:
        """Whether its one array comes back as an object of another class."""
        return False

    def readable(self, obj: Any) -> Any:
        """Something that `np.asarray` takes."""
        return obj

    def keys(self, obj: Any) -> Iterable[Any] | None:
        """Its top-level keys or columns."""
        # Not `iter`: a TensorDict then gives its rows.
        return obj.keys() if isinstance(obj, Mapping) else None

    def leaf(self, obj: Any, options: Options) -> Leaf | None:
        """How to store it as one entry of the table, when it is inside another object."""
        return None

    def take_apart(self, obj: Any, options: Options) -> Any:
        """A pickle reduction that has plain arrays as arguments, for an object whose own would copy them.

        Stored values name the function in it, so that must be a public one of its library, or one of `frozen`.
        """
        return NotImplemented

    def send(self, obj: Any) -> Any:
        """As `take_apart`, for sending to another process. NotImplemented if the object has no shared memory.

        Without this method the object's own pickling is used, which may copy its arrays.
        """
        return NotImplemented


OTHER = Adapter()


class _Adapters(dict[type, Adapter]):
    def __missing__(self, cls: type) -> Adapter:
        # Classes that are made on the fly must not pile up here.
        if len(self) > 4096:
            self.clear()
        default = FOREIGN if hasattr(cls, "__dlpack__") else OTHER
        found = self[cls] = next(filter(None, map(_registered.get, cls.__mro__)), default).for_class(cls)
        return found


ADAPTERS = _Adapters()
_registered: dict[type, Adapter] = {}


def register(cls: type, adapter: Adapter) -> None:
    _registered[cls] = adapter
    ADAPTERS.clear()


@functools.cache
def library(name: str) -> Any:
    """A library's file under `_interop`, for reading a value that needs it. A missing library names its extra."""
    return importlib.import_module(f"shmarray._interop.{name}")


def array_of(obj: object, argument: str) -> Array:
    if (array := ADAPTERS[type(obj)].array_of(obj)) is None:
        raise TypeError(f"{argument} must be a NumPy array, a CuPy array or a tensor, not {type(obj).__name__}")
    return array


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


def pickles_like(cls: type, base: type) -> bool:
    """False for a subclass with pickling of its own, which may have state that only it knows."""
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return cls not in copyreg.dispatch_table and all(getattr(cls, h, None) == getattr(base, h, None) for h in hooks)


class AnyArray(Adapter):
    """A NumPy array of a class that must be pickled in its own way."""

    def array_of(self, obj: Any) -> Array:
        return obj  # type: ignore[no-any-return]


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


class ArraySubclass(AnyArray):
    can_move_to_gpu = False

    def take_apart(self, obj: Any, options: Options) -> Any:
        return np.ndarray.view, (np.asarray(obj), type(obj))

    def send(self, obj: Any) -> Any:
        return NotImplemented if places.locate(obj) is None else self.take_apart(obj, Options())


class _Buffer(Adapter):
    """What Arrow, and others that use pickle's protocol 5, hand over."""

    can_move_to_gpu = False

    def leaf(self, obj: pickle.PickleBuffer, options: Options) -> Leaf:
        # Arrow hands over a new object each time that it meets one buffer.
        array, readonly = np.frombuffer(obj.raw(), np.uint8), obj.raw().readonly
        return Leaf(array, np.asarray, ("buffer", readonly), layout.byte_range(array))


class DLPack(Adapter):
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
        return None if options.keeps_types and self.loses_class(obj) else Leaf(obj, self.bare)

    def loses_class(self, obj: Any) -> bool:
        return self is FOREIGN


class _Container(Adapter):
    """For our containers, whose `_reduce_shared` pickles by reference and whose `__reduce__` pickles by value."""

    can_move_to_gpu = False

    def take_apart(self, obj: Any, options: Options) -> Any:
        return obj._reduce_shared(options.can_refer) if options.may_refer else NotImplemented

    def send(self, obj: Any) -> Any:
        return self.take_apart(obj, Options())


ARRAYS, GPU_ARRAYS, CONTAINERS, FOREIGN = _PlainArray(), AnyArray(), _Container(), DLPack()
register(np.ndarray, ARRAYS)
register(OnGpu, GPU_ARRAYS)
register(pickle.PickleBuffer, _Buffer())
