"""`follow`."""

import gc
import math
import os
import sys
import time
from typing import Any, NamedTuple

from shmarray._api import arguments
from shmarray._client import Mapping, Mode, Store, attachment, store as stores
from shmarray._core import core
from shmarray._os import process
from shmarray._pickling import values
from shmarray._store import names
from shmarray._store.directory import name_path

_UNKNOWN = core.Stamp(), None


class _Value(NamedTuple):
    mapping: Mapping
    obj: Any
    # How many references the object had while nobody but the follower had it.
    references: int = 0


class Follower:
    """The present value of a name, for a server whose model is replaced now and then. `follow` makes one.

    A pickled follower has only the name, and attaches it at its first `get`.
    """

    __module__ = "shmarray"

    def __init__(self, store_path: bytes, name: str, mode: Mode, seconds: float) -> None:
        self._store: Store = stores.at(os.fsdecode(store_path))
        self._name, self._mode, self._seconds = name, mode, seconds
        # The stored value and its object, in one attribute so that threads see them together.
        self._last: _Value | None = None
        # While this stamp is true, that object is the present one.
        self._known: tuple[core.Stamp, Any] = _UNKNOWN
        # The values that were replaced and are still mapped, and when to collect garbage for them next.
        self._replaced = core.WeakTable[str, Mapping]()
        self._collect_at, self._pause = math.inf, 0.0

    def get(self) -> Any:
        """Return the present value. It is the same object until the name is replaced, and that takes no system call.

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
        stamp, obj = self._known
        if stamp:
            return obj
        del obj
        self._known = _UNKNOWN
        board = None if self._collect_at < math.inf else self._store.usable_board()
        stamp = _UNKNOWN[0] if board is None else board.stamp(name_path(self._name))
        obj = self._look_up()
        if self._collect_at == math.inf:
            self._known = stamp, obj
        return obj

    def _look_up(self) -> Any:
        if self._collect_at < math.inf:
            self._collect_replaced()
        store, name = self._store, self._name
        if (last := self._last) is None:
            found = values.attacher.by_name(store, name, self._mode, self._seconds and time.monotonic() + self._seconds)
            if found is None:
                raise attachment.not_in_time(store, name, self._seconds)
        else:
            is_new = attachment.resolve(store, store.opened(), name) not in (None, last.mapping.id)
            if (
                not is_new
                or (found := values.attacher.by_name(store, name, self._mode, other_than=last.mapping.id)) is None
            ):
                return last.obj
        new = _Value(found, values.rebuild(found))
        new = new._replace(references=sys.getrefcount(new.obj))
        # Another thread may have got this value or a newer one meanwhile, and then its object counts.
        with process.guard():
            if self._last is last or self._last is None:
                self._last = new
            present = self._last
        if last is not None and last.mapping.descriptor.pickle is not None:
            is_in_use = sys.getrefcount(last.obj) > last.references
            self._replaced[last.mapping.id] = last.mapping
            self._collect_at = self._pause = 0.0
            del last
            if not is_in_use:
                self._collect_replaced()
        return present.obj if present.mapping.id == found.id else self._look_up()

    def _collect_replaced(self) -> None:
        """One with a reference cycle would stay until Python next collects all garbage, which may be never."""
        if not self._replaced.count():
            self._collect_at = math.inf
        elif time.monotonic() >= self._collect_at:
            # Ever more seldom, since the program may keep one on purpose.
            self._pause = 2 * self._pause or 1.0
            self._collect_at = time.monotonic() + self._pause
            gc.collect()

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
