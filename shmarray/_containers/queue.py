"""`Queue`."""

import os
from typing import Any, TypeVar

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._containers.stream import Reader, Stream, WhenFull, deadline
from shmarray._transport import channel

T = TypeVar("T")


class Queue(Stream, Reader[T]):
    """A queue between processes that copies each array once, and that no killed process can block.

    It has the methods of `multiprocessing.Queue`. Each message goes to one reader, in order. Iterating over it gives
    the messages until `shutdown`.

    Args:
        maxsize: How many messages may be unread. With 0, only the store limits them.
        name, keep, replace: As for `share`.
        when_full: "wait" makes `put` wait for room. "drop" drops the oldest message, and counts it in `dropped`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.

    Example:
        >>> frames = sa.Queue(8, name="frames")
        >>> frames.put({"image": np.zeros((2, 2)), "time": 0.5})
        >>> sa.attach("frames").get()["time"]
        0.5
    """

    __module__ = "shmarray"
    __slots__ = ("_closed_in",)

    def __init__(
        self,
        maxsize: int = 0,
        *,
        name: str | None = None,
        keep: Keep = NO_KEEP,
        replace: bool = False,
        when_full: WhenFull = "wait",
    ) -> None:
        self._create(False, maxsize, when_full, arguments.naming(name, keep, replace))

    def _load(self, state: Any) -> None:
        super()._load(state)
        # A pid, since a forked child may go on using a queue that its parent has closed.
        self._closed_in = 0

    def _open_channel(self) -> channel.Channel:
        if self._closed_in and self._closed_in == os.getpid():
            raise ValueError(f"{self!r} is closed")
        return self._channel

    def _receiver(self) -> channel.Receiver:
        return self._open_channel().receiver

    def put(self, obj: T, block: bool = True, timeout: float | None = None, *, copy: bool = False) -> None:
        """Add a snapshot of `obj`. Once this returns, the message is delivered even if this process is killed.

        Args:
            obj: Anything that can be pickled. Arrays that you put in the store, and loans, go by reference.
            block: Whether to wait for room.
            timeout: The seconds to wait. None waits for ever.
            copy: Take a snapshot of the arrays that would go by reference, too.

        Raises:
            queue.Full: There was no room in time.
            ShutDownError: The queue has been shut down.
            StoreFullError: The store has no room for the message. The queue can still be used.

        Example:
            >>> q = sa.Queue()
            >>> q.put("a")
            >>> q.qsize()
            1
        """
        self._open_channel().send(obj, deadline(block, timeout), copy)

    def put_nowait(self, obj: T) -> None:
        """The same as `put(obj, False)`."""
        self.put(obj, False)

    async def aput(self, obj: T, *, copy: bool = False) -> None:
        """As `put`, for asyncio. If it is cancelled, the message has not been added.

        Args:
            obj, copy: As for `put`.

        Raises:
            ShutDownError, StoreFullError: As for `put`.

        Example:
            >>> import asyncio
            >>> q = sa.Queue()
            >>> asyncio.run(q.aput(1))
            >>> q.get()
            1
        """
        await self._open_channel().asend(obj, copy)

    def qsize(self) -> int:
        """How many messages are waiting."""
        return self._channel.receiver.unread()

    def empty(self) -> bool:
        """Whether no message is waiting."""
        return not self.qsize()

    def full(self) -> bool:
        """Whether `maxsize` messages are waiting."""
        return bool(0 < self._state[2] <= self.qsize())

    def close(self) -> None:
        """As in `multiprocessing`, make `put` and `get` on this object raise `ValueError`. It is never needed."""
        self._closed_in = os.getpid()

    def join_thread(self) -> None:
        """Do nothing. Unlike `multiprocessing.Queue`, this one has no thread to wait for."""

    def cancel_join_thread(self) -> None:
        """Do nothing. Unlike `multiprocessing.Queue`, this one has no thread to wait for."""

    def __repr__(self) -> str:
        return f"<shmarray.Queue of {self.qsize()} messages>"
