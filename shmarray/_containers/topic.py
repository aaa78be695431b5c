"""`Topic`, and its subscribers."""

from typing import Any, Generic, TypeVar

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._containers.stream import Reader, Stream, WhenFull, deadline
from shmarray._transport import channel

T = TypeVar("T")


class Topic(Stream, Generic[T]):
    """A stream in which each message goes to every subscriber, from one copy. Its arrays arrive read-only.

    Args:
        maxsize: How many messages a subscriber may be behind. With 0, only the store limits them, and none is dropped.
        name, keep, replace: As for `share`.
        when_full: With "drop", a subscriber that is further behind loses its oldest message, and `maxsize=1` gives each
            the latest. With "wait", `publish` waits for the slowest living subscriber.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.

    Example:
        >>> camera = sa.Topic(1, name="camera")
        >>> viewer = sa.attach("camera").subscribe()
        >>> for frame in range(3):
        ...     camera.publish(frame)
        >>> viewer.get(), viewer.dropped
        (2, 2)
    """

    __module__ = "shmarray"
    __slots__ = ()

    def __init__(
        self,
        maxsize: int = 0,
        *,
        name: str | None = None,
        keep: Keep = NO_KEEP,
        replace: bool = False,
        when_full: WhenFull = "drop",
    ) -> None:
        self._create(True, maxsize, when_full, arguments.naming(name, keep, replace))

    def publish(self, obj: T, timeout: float | None = None, *, copy: bool = False) -> None:
        """Give a snapshot of `obj` to each of the present subscribers.

        Args:
            obj: Anything that can be pickled. Arrays that you put in the store, and loans, go by reference.
            timeout: With `when_full="wait"`, the seconds to wait for the slowest subscriber. None waits for ever.
            copy: Take a snapshot of the arrays that would go by reference, too.

        Raises:
            queue.Full: There was no room in time.
            ShutDownError: The topic has been shut down.
            StoreFullError: The store has no room for the message. The topic can still be used.

        Example:
            >>> news = sa.Topic()
            >>> readers = news.subscribe(), news.subscribe()
            >>> news.publish("a")
            >>> [reader.get() for reader in readers]
            ['a', 'a']
        """
        self._channel.send(obj, deadline(True, timeout), copy)

    async def apublish(self, obj: T, *, copy: bool = False) -> None:
        """As `publish`, for asyncio. If it is cancelled, the message has not been published.

        Args:
            obj, copy: As for `publish`.

        Raises:
            ShutDownError, StoreFullError: As for `publish`.

        Example:
            >>> import asyncio
            >>> news = sa.Topic()
            >>> reader = news.subscribe()
            >>> asyncio.run(news.apublish(1))
            >>> reader.get()
            1
        """
        await self._channel.asend(obj, copy)

    def subscribe(self) -> Reader[T]:
        """Return a reader of what is published from now on. It ends when it is dropped, or its process dies.

        It has `get`, `get_nowait`, `aget`, `qsize`, `dropped` and both iterations, as a `Queue` has.

        Raises:
            StoreFullError: The topic has 256 subscribers already.

        Example:
            >>> news = sa.Topic()
            >>> reader = news.subscribe()
            >>> news.subscribers, reader.qsize()
            (1, 0)
        """
        return _Subscriber(self)

    @property
    def subscribers(self) -> int:
        """How many there are, in all processes."""
        return self._channel.ring.subscribers.count(self._channel.ring)

    def __repr__(self) -> str:
        return f"<shmarray.Topic with {self.subscribers} subscribers>"


class _Subscriber(Reader[T]):
    def __init__(self, topic: Topic[T]) -> None:
        # It holds the topic, and so the topic's name.
        self._topic, ring = topic, topic._channel.ring
        reader, self._file = ring.subscribers.add(ring)
        self._own = channel.Receiver(ring, reader)

    def _receiver(self) -> channel.Receiver:
        if not self._file.is_ours():
            raise ValueError(
                "this subscription has ended, because the process was forked or its descriptors were closed. "
                "Call `subscribe` again"
            )
        return self._own

    def __reduce__(self) -> Any:
        raise TypeError("a subscription belongs to one process; send the Topic, and call `subscribe` there")

    def __repr__(self) -> str:
        return "<subscriber of a shmarray.Topic>"
