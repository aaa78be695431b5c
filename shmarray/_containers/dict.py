"""`Dict`."""

import math
from collections.abc import (
    Awaitable,
    Callable,
    Coroutine,
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    ValuesView,
)
from typing import Any, TypeVar

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, live
from shmarray._client import catalog, locks, store as stores
from shmarray._client.value_lock import Keys, TaskLock, ValueLock
from shmarray._containers import dict_table
from shmarray._containers.container import Container
from shmarray._errors import WaitTimeoutError

K = TypeVar("K")
V = TypeVar("V")
_ABSENT: Any = object()


class Dict(Container, MutableMapping[K, V]):
    """A dict for any number of processes and threads, which no killed process can tear or block.

    Keys are `str`, `bytes` or `int`. Each value is a snapshot of a picklable object, and its arrays are read-only.

    Args:
        items: A mapping, or pairs of a key and a value.
        name, keep, replace: As for `share`.
        max_bytes: Past this, entries that were not used lately are evicted. With None, none ever is.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.

    Example:
        >>> vocabulary = sa.Dict({"cat": 1}, name="vocabulary")
        >>> vocabulary["dog"] = 2
        >>> sorted(sa.attach("vocabulary").items())
        [('cat', 1), ('dog', 2)]
    """

    __module__ = "shmarray"
    __slots__ = ("__dict__", "_table", "_writer")
    _is_counted = True

    def __init__(
        self,
        items: Mapping[K, V] | Iterable[tuple[K, V]] = (),
        *,
        name: str | None = None,
        max_bytes: int | None = None,
        keep: Keep = NO_KEEP,
        replace: bool = False,
    ) -> None:
        naming = arguments.naming(name, keep, replace)
        most = 0 if max_bytes is None else arguments.count(max_bytes, "max_bytes", 1, 1 << 62)
        if name is not None and not replace:
            catalog.require_free(stores.current(), name)
        header = dict_table.create(stores.current(), most)
        dict_table.over(header).update(_pairs(items))
        self._publish((header,), naming)

    def _load(self, state: tuple[Array]) -> None:
        self._table = dict_table.over(state[0])
        self._writer: Any = self._table if live.is_writable(state[0]) else _Refusal()

    def _shared_state(self, can_refer: Callable[[Array], bool]) -> Any:
        return self._state if can_refer(self._state[0]) else _filled(*self._reduce_values()[1])._state

    def _reduce_values(self) -> Any:
        plain: Any = self._as_base()
        return _filled, (self.max_bytes, list(plain.items()))

    @property
    def max_bytes(self) -> int | None:
        """The limit that it was made with."""
        return self._table.max_bytes or None

    @property
    def nbytes(self) -> int:
        """Its keys and values, with about 35 bytes more for each. A large value counts in whole pages."""
        return self._table.counts()[1]

    @property
    def evicted(self) -> int:
        """How many entries have been evicted, by any process."""
        return self._table.counts()[2]

    def __len__(self) -> int:
        return self._table.counts()[0]

    def __getitem__(self, key: K) -> V:
        if (value := self._table.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        return self._table.has(key)

    def __setitem__(self, key: K, value: V) -> None:
        self._writer.put(key, value, False, False)

    def __delitem__(self, key: K) -> None:
        if self._writer.pop(key, _ABSENT, False) is _ABSENT:
            raise KeyError(key)

    def __iter__(self) -> Iterator[K]:
        start: int | None = 0
        while start is not None:
            keys, start = self._table.scan(start)
            yield from keys

    def get(self, key: K, default: Any = None) -> Any:
        """Return the value of `key`, or `default`."""
        return self._table.get(key, default)

    def items(self) -> ItemsView[K, V]:
        """Return a view of the keys with their values, which leaves out what others remove meanwhile."""
        return _Items(self)

    def values(self) -> ValuesView[V]:
        """Return a view of the values, which leaves out what others remove meanwhile."""
        return _Values(self)

    def setdefault(self, key: K, default: Any = None) -> Any:
        """Store `default` unless `key` is there, in one step, and return the key's value."""
        found = self._table.get(key, _ABSENT)
        return self._writer.put(key, default, True, True) if found is _ABSENT else found

    def pop(self, key: K, default: Any = _ABSENT) -> Any:
        """Remove `key` and return its value, in one step. Without it, return `default` or raise `KeyError`."""
        if (value := self._writer.pop(key, default, True)) is _ABSENT:
            raise KeyError(key)
        return value

    def popitem(self) -> tuple[K, V]:
        """Remove any key and return it with its value, in one step. If there is none, raise `KeyError`."""
        if (item := self._writer.pop_oldest(True)) is None:
            raise KeyError("the Dict is empty")
        return item  # type: ignore[no-any-return]

    def clear(self) -> None:
        """Remove every key, one at a time."""
        while self._writer.pop_oldest(False):
            pass

    def update(self, items: Any = (), /, **more: V) -> None:
        """Add a mapping's items or some pairs, one at a time. It is the quick way to add many."""
        self._writer.update(_pairs(items))
        self._writer.update(more.items())

    def get_or_create(self, key: K, factory: Callable[[], V], *, timeout: float | None = None) -> V:
        """Return the value of `key`. If there is none, one of the callers runs `factory()` and stores the result.

        The other callers for that key wait. If that one dies or raises, one of them takes over.

        Args:
            key: A `str`, `bytes` or an `int`.
            factory: A function with no arguments. A result that is larger than `max_bytes` is returned unstored.
            timeout: The seconds to wait for another caller's factory. None waits for ever.

        Raises:
            WaitTimeoutError: Another caller's factory was still running after `timeout`.
            RuntimeError: The factory asked for its own key.

        Example:
            >>> sa.Dict().get_or_create("row", lambda: np.arange(3)).tolist()
            [0, 1, 2]
        """
        if (value := self._table.get(key, _ABSENT)) is _ABSENT:
            with self._lock_for(key, factory, timeout):
                if (value := self._table.get(key, _ABSENT)) is _ABSENT:
                    value = self._store_made(key, factory())
        return value  # type: ignore[no-any-return]

    async def aget_or_create(
        self, key: K, factory: Callable[[], Awaitable[V]] | Callable[[], V], *, timeout: float | None = None
    ) -> V:
        """As `get_or_create`, for asyncio.

        Args:
            key, timeout: As for `get_or_create`.
            factory: A coroutine function, which is cancelled with this call. Or a plain function, which runs in a
                thread, and whose result is stored for the other callers even if this call is cancelled.

        Raises:
            WaitTimeoutError, RuntimeError: As for `get_or_create`.

        Example:
            >>> import asyncio
            >>> asyncio.run(sa.Dict().aget_or_create("answer", lambda: 42))
            42
        """
        import asyncio
        import inspect

        from shmarray._client.async_connection import in_thread

        def make_and_store() -> Any:
            return made if inspect.isawaitable(made := factory()) else self._store_made(key, made)

        if (value := self._table.get(key, _ABSENT)) is _ABSENT:
            async with (lock := TaskLock(self._lock_for(key, factory, timeout))):
                if (value := self._table.get(key, _ABSENT)) is not _ABSENT:
                    return value  # type: ignore[no-any-return]
                if inspect.iscoroutinefunction(factory):
                    value = factory()
                else:
                    lock.keep_until(thread := in_thread(make_and_store))
                    value = await asyncio.shield(thread)
                if inspect.isawaitable(value):
                    value = self._store_made(key, await value)
        return value  # type: ignore[no-any-return]

    def _lock_for(self, key: Any, factory: object, timeout: float | None) -> ValueLock:
        if not callable(factory):
            raise TypeError(f"factory must be a function that makes the value, not {type(factory).__name__}")
        # Refused now, rather than after the factory's work.
        self._writer.update(())
        seconds, table = math.inf if timeout is None else arguments.timeout_seconds(timeout), self._table
        return _KeyLock(table.mapping.store, f"{table.mapping.id} {table.plain_key(key)!r}", seconds, None)

    def _store_made(self, key: K, value: Any) -> Any:
        if isinstance(value, Coroutine):
            value.close()
            raise TypeError("the factory has returned a coroutine; call `aget_or_create` instead")
        try:
            return self._writer.put(key, value, True, True)
        except dict_table.TooLargeError:
            return value

    def __repr__(self) -> str:
        return f"<shmarray.Dict of {len(self)} entries>"


class _KeyLock(ValueLock):
    __slots__ = ()

    def look_up(self) -> Keys:
        return locks.board_of(self.store).stamp(b""), None, locks.key_of(self.target, b"key")

    def may_need_daemon(self) -> bool:
        return self.store.usable_board() is None

    def still_taken(self) -> WaitTimeoutError:
        return WaitTimeoutError(f"another caller was still making the value of that key after {self.seconds:g} s")


class _Refusal:
    def __getattr__(self, name: str) -> Any:
        raise ValueError("it was attached read-only or copy-on-write; attach it with mode 'r+' to change it")


class _Items(ItemsView[K, V]):
    _mapping: Dict[K, V]

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return ((key, value) for key in self._mapping if (value := self._mapping.get(key, _ABSENT)) is not _ABSENT)


class _Values(ValuesView[V]):
    _mapping: Dict[Any, V]

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping.items())

    def __contains__(self, value: object) -> bool:
        return any(each is value or each == value for each in self)


def _pairs(items: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(items, Mapping):
        return items.items()
    return ((key, items[key]) for key in items.keys()) if hasattr(items, "keys") else items  # noqa: SIM118


def _filled(max_bytes: int | None, items: Iterable[tuple[Any, Any]]) -> Any:
    """Pickles name this."""
    return Dict(items, max_bytes=max_bytes)
