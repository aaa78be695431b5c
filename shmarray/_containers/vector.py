"""`Vector`. Writers take a lock, write, and then raise the length; readers need no lock."""

import contextlib
import math
import operator
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, copying, dtypes
from shmarray._arrays.growing import ALWAYS_KEPT, Growing
from shmarray._client import store as stores
from shmarray._containers.container import Container
from shmarray._containers.string_heap import StringHeap, record
from shmarray._core import core
from shmarray._interop import adapters

# A process of 0.1 would go on reading memory that has been given back. It takes four items, and this for the dtype.
_GIVES_BACK = "this Vector needs shmarray 0.2 or later; upgrade"
# What each kind of number may be stored as.
_FITS = {"b": "biufc", "i": "iufc", "u": "iufc", "f": "fc", "c": "c"}


class Vector(Container):
    """A growable sequence of numbers, fixed-shape rows or strings, for many processes at once.

    Args:
        dtype: Any fixed-size dtype; one with a shape, such as `("f4", (3,))` or `"float32x3"`, for rows; or `str`
            or `bytes`, for strings of any length.
        name, keep, replace: As for `share`.
        capacity: For how many elements to reserve memory. The length starts at 0.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.

    Example:
        >>> steps = sa.Vector("float32x2", name="steps")
        >>> steps.append([0.5, 1.0])
        >>> len(sa.attach("steps"))
        1
    """

    __module__ = "shmarray"
    __slots__ = (
        "__dict__", "_element", "_heap", "_is_quick", "_numbers", "_reserved", "_row", "_rows", "_size", "_store",
        "_string_type", "_viewed",
    )  # fmt: skip

    def __init__(
        self, dtype: object, *, name: str | None = None, capacity: int = 0, keep: Keep = NO_KEEP, replace: bool = False
    ) -> None:
        naming = arguments.naming(name, keep, replace)
        if operator.index(capacity) < 0:
            raise ValueError(f"capacity cannot be negative: {capacity}")
        string_type = _string_type_of(dtype)
        element, row = dtypes.resolve(np.uint64 if string_type else dtype)
        if not (size := element.itemsize * math.prod(row)):
            raise ValueError(f"the elements of a Vector must have a size, and {dtype!r} has none")
        store = stores.current()
        heap = StringHeap.create(store).store.header if string_type else None
        elements = Growing.create(store, reserved := operator.index(capacity) * size)
        state = dtypes.encode(element), row, elements.header, heap
        self._publish((_GIVES_BACK, reserved, (*state, "bytes") if string_type is bytes else state, None), naming)

    def _load(self, state: Any) -> None:
        # The bytes that are never given back. None for a vector that 0.1 made, and so may still be reading.
        self._reserved: int | None = None
        if state[0] == _GIVES_BACK:
            self._reserved, state = state[1:3]
        spelling, self._row, header, heap = state[:4]
        self._string_type: type[str] | type[bytes] = bytes if state[4:] else str
        self._element = dtypes.decode(spelling)
        self._size = self._element.itemsize * math.prod(self._row)
        self._store = Growing(header)
        self._is_quick = self._store.writable and self._reserved is not None
        self._heap = None if heap is None else StringHeap(heap)
        self._viewed: tuple[Array, Array] | None = None
        self._numbers = _Numbers.of(self._element, math.prod(self._row))
        # Where an element is a view: the elements as they last were, since a claim for each would be slow.
        self._rows = self._slots[:0] if self._row or self._element.kind == "V" else None

    @property
    def _slots(self) -> Array:
        """Room for at least the elements that there are now."""
        data = self._store.bytes
        if (viewed := self._viewed) is None or viewed[0] is not data:
            self._viewed = viewed = data, np.ndarray((len(data) // self._size, *self._row), self._element, data)
        return viewed[1]

    def _shared_state(self, can_refer: Callable[[Array], bool]) -> Any:
        return self._state if can_refer(self._store.header) else _filled(*self._reduce_values()[1])._state

    def _reduce_values(self) -> Any:
        plain: Any = self._as_base()
        return _filled, (plain.dtype, plain[:])

    @property
    def dtype(self) -> np.dtype[Any] | type[str] | type[bytes]:
        """`str`, `bytes`, or a NumPy dtype, whose `shape` is that of a row."""
        if self._heap is not None:
            return self._string_type
        return np.dtype((self._element, self._row)) if self._row else self._element

    def __len__(self) -> int:
        return self._store.used

    def array(self) -> Array:
        """Return a view of the present elements. It stays valid and shared as the vector grows or shrinks.

        Raises:
            TypeError: The elements are strings.

        Example:
            >>> v = sa.Vector(int)
            >>> v.extend([1, 2])
            >>> v.array().tolist()
            [1, 2]
        """
        if self._heap is not None:
            raise TypeError("strings differ in length, so no array can view them; use list(vector)")
        length = len(self)
        if self._reserved is None or length * self._size <= max(self._reserved, ALWAYS_KEPT):
            return self._slots[:length]
        claimed = self._store.claim(length * self._size)
        # It may have been cut short just before the claim.
        return np.ndarray((min(length, len(self)), *self._row), self._element, claimed)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.array()[index] if self._heap is None else [self[i] for i in range(len(self))[index]]
        if (rows := self._rows) is not None:
            while (position := self._position(index)) >= len(rows):
                rows = self._rows = self.array()
            return rows[position]
        if (heap := self._heap) is None:
            return self._slot(index)
        data = None
        while data is None:
            reuses = heap.store.reuses
            data = heap.read(int(self._slot(index)), reuses)
        return data.decode("utf-8", "surrogatepass") if self._string_type is str else data

    def _slot(self, index: int) -> Any:
        before, after = -1, self._store.reuses
        while before != after:
            position = self._position(index)
            before, slot, after = after, self._slots[position], self._store.reuses
        return slot

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __setitem__(self, index: int, value: object) -> None:
        if isinstance(index, slice):
            raise TypeError("a Vector is assigned one element at a time; for many, assign to a slice of `array()`")
        self._write(self._assign, index, self._check([value]))

    def _write(self, action: Callable[..., None], *arguments: Any) -> None:
        self._store.require_writable()
        # The writers of 0.1 take the second lock.
        with self._store.writers_lock, self._store.locked() if self._reserved is None else contextlib.nullcontext():
            action(*arguments)

    def _assign(self, index: int, checked: Array | list[bytes]) -> None:
        position = self._position(index)
        if isinstance(checked, np.ndarray):
            self._slots[position : position + 1] = checked
            return
        assert self._heap is not None
        offset = self._heap.add(checked[0])
        self._heap.note_dead(self._heap.size_at(int(self._slots[position])))
        core.fence()
        self._slots[position] = offset
        self._heap.note_live(len(checked[0]))
        self._tidy_heap()

    def append(self, value: object) -> None:
        """Add one element.

        Args:
            value: A number, a row or a string.

        Raises:
            TypeError, ValueError, OverflowError: The type, the shape or the value does not fit the dtype.
            StoreFullError: There is no room.

        Example:
            >>> v = sa.Vector(str)
            >>> v.append("a")
            >>> v[0]
            'a'
        """
        # A subclass's `extend` sees every element.
        if type(self) is not Vector or self._heap is not None:
            return self.extend([value])
        element = self._bytes_of(value)
        if not (self._is_quick and self._store.writers_lock.append(self._store.mapping, element)):
            self._write(self._grow_by, np.frombuffer(element, self._element).reshape(1, *self._row))

    def _bytes_of(self, value: Any) -> bytes:
        """What needs no conversion is spared NumPy's, which would take most of an `append`."""
        kind, numbers = type(value), self._numbers
        if kind is np.ndarray and value.dtype is self._element and value.shape == self._row:
            return value.tobytes()  # type: ignore[no-any-return]
        try:
            if numbers and not self._row and kind is numbers.kind:
                return numbers.pack(value)
            if numbers and len(self._row) == 1 and kind in (list, tuple) and {*map(type, value)} == {numbers.kind}:
                return numbers.pack(*value)
        except (struct.error, OverflowError):
            pass
        return _as_elements([value], self._element, self._row).tobytes()

    def extend(self, values: Iterable[object]) -> None:
        """Add elements. They appear together and side by side, or not at all, even if this process is killed.

        Args:
            values: An array or any iterable.

        Raises:
            TypeError, ValueError, OverflowError: The type, the shape or the value does not fit the dtype.
            StoreFullError: There is no room.

        Example:
            >>> v = sa.Vector(int)
            >>> v.extend(range(3))
            >>> len(v)
            3
        """
        self._write(self._extend, self._check(values))

    def _extend(self, checked: Array | list[bytes]) -> None:
        if isinstance(checked, np.ndarray):
            return self._grow_by(checked)
        assert self._heap is not None
        # What a writer had added before it was killed or refused is dead too.
        self._tidy_heap()
        start = self._heap.add(data := b"".join(checked))
        self._grow_by(np.cumsum([start, *map(len, checked)], dtype=np.uint64)[:-1])
        self._heap.note_live(len(data))

    def resize(self, size: int) -> None:
        """Cut the vector short, which frees memory that no view covers; or add zeros or empty strings.

        Args:
            size: The new length.

        Raises:
            StoreFullError: There is no room.

        Example:
            >>> v = sa.Vector(int)
            >>> v.resize(2)
            >>> v.array().tolist()
            [0, 0]
        """
        if operator.index(size) < 0:
            raise ValueError(f"size cannot be negative: {size}")
        self._write(self._resize, operator.index(size))

    def _resize(self, size: int) -> None:
        if size > len(self):
            return self._grow_by(np.broadcast_to(np.zeros((), self._element), (size - len(self), *self._row)))
        if self._heap is not None:
            self._heap.note_dead(self._heap.size_of(self._slots[size : len(self)]))
        self._store.used = size
        self._store.begin_reuse()
        if self._rows is not None:
            self._rows = self._slots[:0]
        self._tidy_heap()
        if self._reserved is not None:
            self._store.trim(max(size * self._size, self._reserved))

    def _tidy_heap(self) -> None:
        if self._heap is not None and self._reserved is not None:
            self._heap.tidy(self._slots[: len(self)])

    def __repr__(self) -> str:
        return f"<shmarray.Vector of {len(self)} {self._string_type.__name__ if self._heap else self.dtype}>"

    def _position(self, index: int) -> int:
        length, index = self._store.used, operator.index(index)
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for a Vector of {length}")
        return index % length

    def _grow_by(self, slots: Array) -> None:
        start = len(self)
        stop = start + len(slots)
        self._store.reserve(stop * self._size)
        copying.copy(self._slots[start:stop], slots)
        self._store.used = stop

    def _check(self, values: Iterable[object]) -> Array | list[bytes]:
        if isinstance(values, str | bytes):
            raise TypeError("extend takes many elements; for one, use append")
        if self._heap is None:
            return _as_elements(values[:] if isinstance(values, Vector) else values, self._element, self._row)
        strings = map(_encode_text if self._string_type is str else _check_bytes, values)
        return list(map(record, strings))


class _Numbers(NamedTuple):
    """The Python type that a dtype holds without conversion, and what turns one element's worth of those into bytes."""

    kind: type
    pack: Callable[..., bytes]

    @classmethod
    def of(cls, dtype: dtypes.DType, count: int) -> "_Numbers | None":
        if dtype.isbuiltin != 1 or dtype.char not in "bBhHiIlLqQfd":
            return None
        # Only with "=" does a float that is too large raise.
        kind, checked = (float, "=") if dtype.kind == "f" else (int, "")
        return cls(kind, struct.Struct(f"{checked}{count}{dtype.char}").pack)


def _string_type_of(dtype: Any) -> type | None:
    """`str` or `bytes`, if it is any spelling of a string that has no length."""
    try:
        given = np.dtype(str if isinstance(dtype, str) and dtype == "string" else dtype)
    except (TypeError, ValueError):
        return None
    return str if given.kind == "T" else None if given.itemsize else {"U": str, "S": bytes}.get(given.kind)


def _encode_text(value: object) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"a Vector of str cannot hold {type(value).__name__}")
    return value.encode("utf-8", "surrogatepass")


def _check_bytes(value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a Vector of bytes cannot hold {type(value).__name__}")
    return bytes(value)


def _as_elements(values: Any, element: dtypes.DType, row: tuple[int, ...]) -> Array:
    """Convert, but never drop a fraction, wrap an integer or cut a string."""
    if not hasattr(values, "__array__"):
        values = list(values)
        if not values:
            return np.empty((0, *row), element)
        if adapters.is_tensor(values[0]):
            values = list(map(adapters.readable, values))
        if element.names and not row and all(isinstance(v, tuple) and len(v) == len(element.names) for v in values):
            records = np.zeros(len(values), element)
            for name, column in zip(element.names, zip(*values, strict=True), strict=True):
                records[name] = _as_elements(column, element[name].base, element[name].shape)
            return records
    values = adapters.readable(values)
    array = np.asarray(values, element if element.names and isinstance(values, list) else None)
    if array.dtype != element:
        source = _kind(array.dtype)
        if source in "fO" and element.kind in "iu" and isinstance(values, list):
            # NumPy reads integers that no one dtype holds as floats or objects.
            exact = np.asarray(values, object)
            if all(isinstance(value, int | np.integer) for value in exact.flat):
                array, source = exact, "i"
        widens = source == element.kind and np.can_cast(array.dtype, element, "safe")
        if not widens and _kind(element) not in _FITS.get(source, ""):
            raise TypeError(f"a Vector of {element} cannot hold {array.dtype} values")
        if element.kind in "iu" and not widens and array.size:
            bounds, low, high = np.iinfo(element), int(array.min()), int(array.max())
            if low < bounds.min or high > bounds.max:
                raise OverflowError(f"{low if low < bounds.min else high} is out of range for {element}")
        given, array = array, array.astype(element)
        if source in "mM" and not np.array_equal(array.astype(given.dtype), given, equal_nan=True):
            raise OverflowError(f"some of these {given.dtype} values are out of range for {element}")
    if array.shape[1:] != row or not array.ndim:
        raise ValueError(f"an element of this Vector has shape {row}, not {array.shape[1:]}")
    return array


def _kind(dtype: dtypes.DType) -> str:
    return ("i" if "int" in dtype.name else "f") if dtypes.is_extension(dtype) else dtype.kind


def _filled(dtype: Any, elements: Iterable[object]) -> Any:
    """Pickles name this."""
    vector: Any = Vector(dtype)
    vector.extend(elements)
    return vector
