"""The calls that wait, for asyncio. They never block the loop, can be cancelled, and belong to the task."""

import time as _time
from typing import TYPE_CHECKING as _TYPE_CHECKING

from shmarray._api import NO_KEEP as _NO_KEEP, arguments as _arguments, finding as _finding
from shmarray._client import attachment as _attachment, store as _stores, value_lock as _value_lock
from shmarray._pickling import building as _building, values as _values

if _TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from contextlib import AbstractAsyncContextManager
    from typing import Any, TypeVar

    from shmarray._api import Keep
    from shmarray._client import Mode

    T = TypeVar("T")

__all__ = ["attach", "get_or_create", "lock"]


async def attach(name: str, *, mode: "Mode" = "r+", timeout: float | None = 0, newer_than: object = None) -> "Any":
    """As `shmarray.attach`.

    Args:
        name, mode, timeout, newer_than: As for `shmarray.attach`.

    Raises:
        NotFoundError: There is no such value, and `timeout` is 0.
        WaitTimeoutError: There was none within `timeout`.

    Example:
        >>> import asyncio
        >>> held = sa.full(2, 7, name="x")
        >>> asyncio.run(sa.aio.attach("x", timeout=None)).tolist()
        [7, 7]
    """
    _arguments.check_mode(mode)
    seconds, store = _arguments.timeout_seconds(timeout), _stores.current()
    old = None if newer_than is None else _finding.id_of(newer_than)
    if (
        found := await _values.attacher.await_name(store, name, mode, seconds and _time.monotonic() + seconds, old)
    ) is None:
        raise _attachment.not_in_time(store, name, seconds, is_newer=bool(old))
    return await _building.rebuilt(found)


async def get_or_create(
    name: str,
    factory: "Callable[[], Awaitable[T]] | Callable[[], T]",
    *,
    version: str | None = None,
    keep: "Keep" = _NO_KEEP,
    mode: "Mode" = "r+",
    timeout: float | None = None,
) -> "T":
    """As `shmarray.get_or_create`.

    Args:
        name, version, keep, mode, timeout: As for `shmarray.get_or_create`.
        factory: A coroutine function, which is cancelled with this call. Or a plain function, which runs in a thread,
            and whose result is published for the other callers even if this call is cancelled.

    Raises:
        WaitTimeoutError: Another caller was still building after `timeout`. With 0, it is `NotFoundError`.
        RuntimeError: The factory asked for its own name.

    Example:
        >>> import asyncio
        >>> asyncio.run(sa.aio.get_or_create("table", lambda: np.arange(3))).tolist()
        [0, 1, 2]
    """
    request = _finding.checked_build(name, factory, version, keep, mode, timeout)
    found: T = await _building.await_or_build(request, factory)
    return found


def lock(name_or_array: object, *, timeout: float | None = None) -> "AbstractAsyncContextManager[None]":
    """As `shmarray.lock`, for `async with`. It excludes other tasks too, and those who use `shmarray.lock`.

    Args:
        name_or_array, timeout: As for `shmarray.lock`.

    Raises:
        WaitTimeoutError: The lock was still taken after `timeout`.
        RuntimeError: This task holds the lock already.

    Example:
        >>> import asyncio
        >>> async def count(counter):
        ...     async with sa.aio.lock(counter):
        ...         counter += 1
        >>> asyncio.run(count(sa.zeros(1)))
    """
    return _value_lock.TaskLock(_finding.lock(name_or_array, timeout=timeout))
