"""`SharedList`.

Items lie in chunks of bytes, each of one encoding. Three arrays give each item's chunk, start and stop.
"""

import array
import ctypes
import enum
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._api.sharing import share
from shmarray._arrays import Array, layout
from shmarray._client import catalog, store as stores
from shmarray._containers.container import Container
from shmarray._pickling import moved, packing, records

T = TypeVar("T")

_SMALLEST_CHUNK = 8 << 20
_LARGEST_CHUNK = 1 << 30
_LARGEST_ITEM = (1 << 32) - 1
_OPTIONS = packing.ELEMENTS_ONLY._replace(is_stored=True)


class _Encoding(enum.IntEnum):
    """These numbers are stored, so they never change."""

    TEXT = 0
    BYTES = 1
    PICKLE = 2
    RECORD = 3


_State = tuple[list[int], list[Array], Array, Array, Array]
# Slicing one of these gives bytes in a single step. It is declared with the length of the largest item.
_Characters = ctypes.c_char * (_LARGEST_ITEM + 1)


class SharedList(Container, Sequence[T]):
    """An immutable sequence of strings, bytes, arrays or any picklable records, stored once for all processes.

    Reading it writes to no page, so forked workers do not grow as they do with a `list`. Arrays come back as
    read-only views, and tensors as copies.

    Args:
        items: Any iterable. It is read once, a chunk at a time.
        name, keep, replace: As for `share`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.
        ValueError: An item has more than 4 GiB.

    Example:
        >>> paths = sa.SharedList(f"{index}.jpg" for index in range(1000))
        >>> paths[-1], len(paths[::10])
        ('999.jpg', 100)
    """

    __module__ = "shmarray"
    __slots__ = ("_chunk_of", "_starts", "_stops", "_text")

    def __init__(
        self, items: Iterable[T], *, name: str | None = None, keep: Keep = NO_KEEP, replace: bool = False
    ) -> None:
        naming = arguments.naming(name, keep, replace)
        if name is not None and not replace:
            catalog.require_free(stores.current(), name)
        builder = _Builder()
        builder.extend(items)
        self._publish(builder.finish(), naming)

    def _reduce_values(self) -> Any:
        _, chunks, _, starts, stops = state = self._state
        # A slice has all the chunks of its list.
        if 2 * int((stops - starts).sum(dtype=np.uint64)) < sum(chunk.nbytes for chunk in chunks):
            builder = _Builder()
            builder.extend(self)
            state = builder.finish()
        return object.__new__, (type(self),), state

    def _load(self, state: _State) -> None:
        encodings, chunks, chunk_of, starts, stops = state
        for part in (*chunks, chunk_of, starts, stops):
            part.flags.writeable = False
        self._chunk_of, self._starts, self._stops = chunk_of.data, starts.data, stops.data
        self._text: list[Any] = [
            _Characters.from_address(layout.address_of(chunk)) if encoding == _Encoding.TEXT else None
            for encoding, chunk in zip(encodings, chunks, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "SharedList[T]": ...
    def __getitem__(self, index: Any) -> Any:
        # Text comes first and in one expression: each further step would cost a tenth of the lookup.
        try:
            if (text := self._text[self._chunk_of[index]]) is not None:
                return text[self._starts[index] : self._stops[index]].decode()
        except IndexError:
            raise IndexError(f"index {index} is out of range for a SharedList of {len(self)}") from None
        except (TypeError, NotImplementedError):
            if not isinstance(index, slice):
                raise TypeError(f"a SharedList takes an integer or a slice, not {type(index).__name__}") from None
            return self._sliced(index)
        return self._decode(operator.index(index))

    def _sliced(self, index: slice) -> "SharedList[T]":
        encodings, chunks, chunk_of, starts, stops = self._state
        part: SharedList[T] = object.__new__(type(self))
        part._set((encodings, chunks, chunk_of[index], starts[index], stops[index]))
        return part

    def _decode(self, index: int) -> Any:
        chunk = self._chunk_of[index]
        encoding, data = self._state[0][chunk], self._state[1][chunk][self._starts[index] : self._stops[index]]
        if encoding == _Encoding.RECORD:
            return records.read(data)
        return data.tobytes() if encoding == _Encoding.BYTES else moved.loads(data.data)

    def _find_records(self, positions: Array) -> records.Found | None:
        encodings, chunks, chunk_of, starts, stops = self._state
        chosen = chunk_of[positions]
        if any(encodings[chunk] != _Encoding.RECORD for chunk in set(chosen.tolist())):
            return None
        return records.Found(chunks, chosen, starts[positions], stops[positions])

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<shmarray.SharedList of {len(self)} items>"


class _Builder:
    """Shares each chunk as it fills, so that only a small part of the items is ever held twice."""

    def __init__(self) -> None:
        self._encodings: list[int] = []
        self._chunks: list[Array] = []
        self._open: dict[_Encoding, tuple[int, bytearray]] = {}
        # Each item's chunk, start and stop side by side, so that a lookup misses the cache once for all three.
        self._index = array.array("I")
        self._chunk_size = _SMALLEST_CHUNK
        self._shared_bytes = 0

    def extend(self, items: Iterable[object]) -> None:
        for item in items:
            encoding, data = _encode(item)
            if len(data) > _LARGEST_ITEM - packing.ALIGNMENT:
                raise ValueError(f"item {len(self._index) // 3} has {len(data)} bytes; the limit is 4 GiB")
            chunk, buffer = self._open.get(encoding) or self._begin(encoding)
            if buffer and len(buffer) + len(data) > self._chunk_size:
                self._close(chunk, buffer)
                chunk, buffer = self._begin(encoding)
            if encoding is _Encoding.RECORD:
                buffer += bytes(-len(buffer) % packing.ALIGNMENT)
            self._index.extend((chunk, len(buffer), len(buffer) + len(data)))
            buffer += data

    def finish(self) -> _State:
        for chunk, buffer in self._open.values():
            self._chunks[chunk] = np.frombuffer(buffer, np.uint8)
        index = np.frombuffer(self._index, np.uint32).reshape(-1, 3)
        if index.nbytes >= _SMALLEST_CHUNK:
            index = share(index)
        return self._encodings, self._chunks, index[:, 0], index[:, 1], index[:, 2]

    def _begin(self, encoding: _Encoding) -> tuple[int, bytearray]:
        self._open[encoding] = len(self._chunks), bytearray()
        self._encodings.append(int(encoding))
        self._chunks.append(np.empty(0, np.uint8))
        return self._open[encoding]

    def _close(self, chunk: int, buffer: bytearray) -> None:
        self._chunks[chunk] = share(np.frombuffer(buffer, np.uint8))
        self._shared_bytes += len(buffer)
        # Chunks grow with the list, so that a large one has few segments.
        self._chunk_size = min(max(_SMALLEST_CHUNK, self._shared_bytes // 8), _LARGEST_CHUNK)


def _encode(item: object) -> tuple[_Encoding, bytes | memoryview]:
    if type(item) is str:
        try:
            return _Encoding.TEXT, item.encode()
        except UnicodeEncodeError:  # Such as a path that is no valid UTF-8. A pickle holds it.
            pass
    elif type(item) is bytes:
        return _Encoding.BYTES, item
    packed = packing.pack(item, _OPTIONS)
    if packed.pickle is not None and not packed.leaves:
        return _Encoding.PICKLE, packed.pickle
    record = records.Record(packed)
    data = np.zeros(record.size, np.uint8)
    record.write(data)
    return _Encoding.RECORD, data.data
