"""`Semaphore`."""

import operator
import time
from typing import TYPE_CHECKING, Any

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, live
from shmarray._client import Mapping, presence, store as stores
from shmarray._containers.container import Container
from shmarray._containers.stream import deadline
from shmarray._core import core
from shmarray._store.descriptor import SIGNALS
from shmarray._transport.bells import Bell

_MOST_PERMITS = 1 << 20
_PERMITS_AT = 64
_AT_LEAST = 1e-9


class _Permits(core.Permits):
    def __init__(self, mapping: Mapping, count: int) -> None:
        self.store, self.bell = mapping.store, Bell(mapping, 0)

    def presence(self) -> core.Presence:
        return presence.in_store(self.store)

    def has_free(self) -> bool:
        return bool(self.count_free(None) or self.count_free(self.presence()))

    def wait(self, block: bool, timeout: float | None) -> float:
        until = deadline(block, timeout)
        if not self.bell.wait_for(self.has_free, until, presence.SECONDS_BETWEEN_LOOKS):
            return 0.0
        return max(until - time.monotonic(), _AT_LEAST)


class _FromCore(property):
    def __call__(self, semaphore: object, *arguments: object) -> Any:
        """`ExitStack` looks for the method in the class."""
        return self.__get__(semaphore)(*arguments)


class Semaphore(Container):
    """Permits that processes acquire and release, as `multiprocessing.Semaphore`. Those of a dead process come back.

    So a permit belongs to the process that acquired it. Use it with `with` or `async with`.

    Args:
        value: How many permits there are, up to 2**20.
        name, keep, replace: As for `share`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.

    Example:
        >>> gpus = sa.Semaphore(2, name="gpus")
        >>> with sa.attach("gpus"):
        ...     gpus.get_value()
        1
    """

    __module__ = "shmarray"
    __slots__ = ("__dict__", "_enter", "_exit", "_permits")

    def __init__(self, value: int = 1, *, name: str | None = None, keep: Keep = NO_KEEP, replace: bool = False) -> None:
        naming = arguments.naming(name, keep, replace)
        advice = ". A process can release only what it has acquired; to signal, use an Event" if value == 0 else ""
        count = arguments.count(value, "value", 1, _MOST_PERMITS, advice)
        self._publish((live.header_of(live.create(stores.current(), _PERMITS_AT + 8 * count, SIGNALS)), count), naming)

    def _load(self, state: tuple[Array, int]) -> None:
        self._permits = permits = _Permits(live.mapping_of(state[0], "Semaphore"), state[1])
        self._enter, self._exit = permits.__enter__, permits.__exit__
        if type(self) is Semaphore:
            # As multiprocessing does. A call through Python would take longer than all the rest.
            vars(self).update(acquire=permits.acquire, release=permits.release)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        """Take a permit and return True. Return False if none is free after `timeout`, or without `block` now."""
        return self._permits.acquire(block, timeout)

    def release(self) -> None:
        """Give back a permit. It is a `ValueError` if this process has none."""
        self._permits.release()

    def get_value(self) -> int:
        """Return how many permits are free."""
        return self._permits.count_free(self._permits.presence())

    if TYPE_CHECKING:

        def __enter__(self) -> bool: ...
        def __exit__(self, *error: object) -> None: ...
    else:
        # The core's own methods, so that no Ctrl-C can come between taking a permit and the block.
        __enter__, __exit__ = (_FromCore(operator.attrgetter(name)) for name in ("_enter", "_exit"))

    async def __aenter__(self) -> bool:
        from shmarray._client.turns import turn

        permits = self._permits
        async with turn(id(permits)):
            return await permits.bell.await_for(
                lambda: permits.has_free() and permits.try_acquire(), presence.SECONDS_BETWEEN_LOOKS
            )

    async def __aexit__(self, *error: Any) -> None:
        self._permits.release()

    def __repr__(self) -> str:
        return f"<shmarray.Semaphore with {self.get_value()} of {self._permits.count} permits free>"
