"""`Event`."""

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, live
from shmarray._client import store as stores
from shmarray._containers.container import Container
from shmarray._containers.stream import deadline
from shmarray._store.descriptor import SIGNALS
from shmarray._transport.bells import Bell


class Event(Container):
    """A flag that processes wait for, as `multiprocessing.Event`. A killed waiter or setter blocks nobody.

    Args:
        name, keep, replace: As for `share`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.

    Example:
        >>> ready = sa.Event(name="ready")
        >>> sa.attach("ready").set()
        >>> ready.wait()
        True
    """

    __module__ = "shmarray"
    __slots__ = ("__dict__", "_bell")

    def __init__(self, *, name: str | None = None, keep: Keep = NO_KEEP, replace: bool = False) -> None:
        naming = arguments.naming(name, keep, replace)
        self._publish((live.header_of(live.create(stores.current(), 8, SIGNALS)),), naming)

    def _load(self, state: tuple[Array]) -> None:
        self._bell = Bell(live.mapping_of(state[0], "Event"), 0)

    def is_set(self) -> bool:
        """Return whether the flag is set."""
        return self._bell.flag() & 1 == 1

    def set(self) -> None:
        """Set the flag, and wake every waiter."""
        self._bell.raise_flag()

    def clear(self) -> None:
        """Clear the flag. Whoever was waiting when it was set still goes on."""
        self._bell.lower_flag()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the flag is set, and return True. After `timeout` seconds, return False."""
        before, flag = self._bell.flag(), self._bell.flag
        return before & 1 == 1 or self._bell.wait_for(lambda: flag() != before, deadline(True, timeout))

    async def wait_async(self) -> bool:
        """As `wait`, for asyncio."""
        before, flag = self._bell.flag(), self._bell.flag
        return before & 1 == 1 or await self._bell.await_for(lambda: flag() != before)

    def __repr__(self) -> str:
        return f"<shmarray.Event, {'set' if self.is_set() else 'unset'}>"
