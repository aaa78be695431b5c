"""An adapter tells shmarray how to find the arrays in the objects of one class.

An object with no adapter is pickled as usual, and the arrays inside it are still found.
"""

import copyreg
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, places
from shmarray._arrays.slices import Slices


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
        """The adapter of `cls`, which is the class that this one is listed for or a subclass."""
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

        Stored values name the function in it, so prefer a public one of its library. Ours can never be deleted.
        """
        return NotImplemented

    def send(self, obj: Any) -> Any:
        """As `take_apart`, for sending to another process. NotImplemented if the object has no shared memory.

        Without this method the object's own pickling is used, which may copy its arrays.
        """
        return NotImplemented


OTHER = Adapter()


def pickles_like(cls: type, base: type) -> bool:
    """False for a subclass with pickling of its own, which may have state that only it knows."""
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return cls not in copyreg.dispatch_table and all(getattr(cls, h, None) == getattr(base, h, None) for h in hooks)


class AnyArray(Adapter):
    """A NumPy array of a class that must be pickled in its own way."""

    def array_of(self, obj: Any) -> Array:
        return obj  # type: ignore[no-any-return]


class ArraySubclass(AnyArray):
    can_move_to_gpu = False

    def take_apart(self, obj: Any, options: Options) -> Any:
        return np.ndarray.view, (np.asarray(obj), type(obj))

    def send(self, obj: Any) -> Any:
        return NotImplemented if places.locate(obj) is None else self.take_apart(obj, Options())


class TensorBytes:
    """Pickles as the array under a tensor's storage."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __reduce__(self) -> Any:
        return np.asanyarray, (self.array,)
