"""What `Queue` and `Topic` have in common, and what a queue has in common with a topic's subscriber."""

import abc
import functools
import math
import operator
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Literal, TypeVar

from shmarray._api import arguments
from shmarray._arrays import Array, ShapeLike, dtypes, layout, live
from shmarray._client import store as stores
from shmarray._client.creation import Naming
from shmarray._containers.container import Container
from shmarray._transport import channel, ring
from shmarray._transport.errors import ShutDownError

T = TypeVar("T")
WhenFull = Literal["wait", "drop"]


def deadline(block: bool, timeout: float | None) -> float:
    if not block:
        return 0.0
    if timeout is None:
        return math.inf
    # As in `multiprocessing`, a time that has passed already is no error.
    is_past = isinstance(timeout, int | float) and timeout < 0
    return time.monotonic() + arguments.timeout_seconds(0 if is_past else timeout)


def _checked(shape: Any, dtype: Any) -> tuple[tuple[int, ...], dtypes.DType]:
    element, lanes = dtypes.resolve(dtype)
    layout.check_shape(whole := layout.integers(shape, "shape") + lanes, element.itemsize)
    dtypes.encode(element)
    return whole, element


_checked_once = functools.lru_cache(maxsize=64)(_checked)


class Stream(Container, abstract=True):
    __slots__ = ("__dict__", "_channel")

    def _create(self, is_topic: bool, maxsize: int, when_full: WhenFull, naming: Naming) -> None:
        if when_full not in ("wait", "drop"):
            raise ValueError(f"when_full must be 'wait' or 'drop', not {when_full!r}")
        # As in `multiprocessing`, a negative size is no limit.
        rules = ring.Rules(is_topic, max(operator.index(maxsize), 0), when_full == "drop")
        self._publish((live.header_of(ring.create(stores.current(), rules)), *rules), naming)

    def _load(self, state: tuple[Array, bool, int, bool]) -> None:
        mapping = live.mapping_of(state[0], type(self).__name__)
        if mapping.descriptor.grows:
            from shmarray._transport import first_layout

            mapping = first_layout.successor(mapping, ring.Rules(*state[1:]))
        self._channel = channel.over(mapping)

    def loan(self, shape: ShapeLike, dtype: object = float) -> Array:
        """Return an array to fill in place. Sending it, alone or inside an object, copies nothing.

        Its contents are unspecified. Sending it makes it read-only, because its memory is then the readers'.

        Args:
            shape, dtype: As for `empty`.

        Raises:
            StoreFullError: There is no room.

        Example:
            >>> q = sa.Queue()
            >>> frame = q.loan((2, 2), "u1")
            >>> frame[:] = 7
            >>> q.put(frame)
            >>> np.shares_memory(q.get(), frame)
            True
        """
        # Checking the arguments would take as long as all the rest.
        is_plain = type(shape) is int or (type(shape) is tuple and set(map(type, shape)) == {int})
        check: Any = _checked_once if is_plain and type(dtype) in (str, type) else _checked
        return self._channel.loan(*check(shape, dtype))

    def shutdown(self) -> None:
        """End the stream for every process. It never waits and raises nothing, so a signal handler may call it.

        Sending then raises `ShutDownError`, and so does `get` once the reader has had the rest.

        Example:
            >>> q = sa.Queue()
            >>> q.put(1)
            >>> q.shutdown()
            >>> list(q)
            [1]
        """
        self._channel.ring.shut_down()


class Reader(Generic[T]):
    __slots__ = ()

    @abc.abstractmethod
    def _receiver(self) -> channel.Receiver:
        """Raises if it can no longer be used."""

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Take the next message. Its arrays are not copied, and stay valid for as long as you have any view of them.

        Args:
            block: Whether to wait for a message.
            timeout: The seconds to wait. None waits for ever.

        Raises:
            queue.Empty: There was no message in time.
            ShutDownError: The stream has been shut down, and there are no more.

        Example:
            >>> q = sa.Queue()
            >>> q.put(np.arange(3))
            >>> q.get().tolist()
            [0, 1, 2]
        """
        message: T = self._receiver().receive(deadline(block, timeout))
        return message

    def get_nowait(self) -> T:
        """The same as `get(False)`."""
        return self.get(False)

    async def aget(self) -> T:
        """As `get`, for asyncio. Cancelling it loses no message.

        Raises:
            ShutDownError: The stream has been shut down, and there are no more.

        Example:
            >>> import asyncio
            >>> q = sa.Queue()
            >>> q.put(1)
            >>> asyncio.run(q.aget())
            1
        """
        message: T = await self._receiver().areceive()
        return message

    def qsize(self) -> int:
        """How many messages are waiting."""
        return self._receiver().unread()

    @property
    def dropped(self) -> int:
        """How many messages were dropped before they could be read here."""
        return self._receiver().dropped()

    def __iter__(self) -> Iterator[T]:
        try:
            while True:
                yield self.get()
        except ShutDownError:
            return

    def __aiter__(self) -> AsyncIterator[T]:
        return _AsyncMessages(self)


class _AsyncMessages(AsyncIterator[T]):
    """Not a generator, which could not go on after one of its waits had been cancelled."""

    def __init__(self, reader: Reader[T]) -> None:
        self._reader = reader

    async def __anext__(self) -> T:
        try:
            return await self._reader.aget()
        except ShutDownError:
            raise StopAsyncIteration from None
