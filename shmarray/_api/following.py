"""`follow`."""

import os
import time
from typing import Any

from shmarray._api import arguments
from shmarray._client import Mapping, Mode, Store, attachment, store as stores
from shmarray._os import fork
from shmarray._pickling import values
from shmarray._store import names


class Follower:
    """The present value of a name, for a server whose model is replaced now and then. `follow` makes one.

    A pickled follower has only the name, and attaches it at its first `get`.
    """

    __module__ = "shmarray"

    def __init__(self, store_path: bytes, name: str, mode: Mode, seconds: float) -> None:
        self._store: Store = stores.at(os.fsdecode(store_path))
        self._name, self._mode, self._seconds = name, mode, seconds
        # The stored value and its object, in one attribute so that threads see them together.
        self._last: tuple[Mapping, Any] | None = None

    def get(self) -> Any:
        """Return the present value. It is the same object until the name is replaced, and that takes microseconds.

        While the name is missing, it returns the last value.

        Raises:
            NotFoundError, WaitTimeoutError: Only for a follower that was pickled, if the name is missing at first.

        Example:
            >>> old = sa.full(1, 1, name="model")
            >>> model = sa.follow("model")
            >>> new = sa.full(1, 2, name="model", replace=True)
            >>> model.get().tolist(), model.get() is model.get()
            ([2], True)
        """
        store, name = self._store, self._name
        if (last := self._last) is None:
            found = attachment.by_name(store, name, self._mode, self._seconds and time.monotonic() + self._seconds)
            if found is None:
                raise attachment.not_in_time(store, name, self._seconds)
        else:
            is_new = attachment.resolve(store, store.opened(), name) not in (None, last[0].id)
            if not is_new or (found := attachment.by_name(store, name, self._mode, other_than=last[0].id)) is None:
                return last[1]
        obj = values.rebuild(found)
        # Another thread may have got this value or a newer one meanwhile, and then its object counts.
        with fork.guard:
            if self._last is last or self._last is None:
                self._last = found, obj
            if self._last[0].id == found.id:
                return self._last[1]
        return self.get()

    def __reduce__(self) -> Any:
        return Follower, (self._store.raw_path, self._name, self._mode, self._seconds)

    def __repr__(self) -> str:
        return f"<shmarray.Follower of {self._name!r}>"


def follow(name: str, *, mode: Mode = "r", timeout: float | None = 0) -> Follower:
    """Attach `name`, and return a `Follower` whose `get` gives the value that has that name at the time.

    Args:
        name, mode, timeout: As for `attach`, except that the value is read-only by default.

    Raises:
        NotFoundError: There is no such value, and `timeout` is 0.
        WaitTimeoutError: There was none within `timeout`.

    Example:
        >>> held = sa.full(1, 7, name="model")
        >>> sa.follow("model").get().tolist()
        [7]
    """
    names.encode(name)
    arguments.check_mode(mode)
    follower = Follower(stores.current().raw_path, name, mode, arguments.timeout_seconds(timeout))
    follower.get()
    return follower
