"""The calls that may wait: `attach`, `get_or_create` and `lock`."""

import math
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._client import Mapping, Mode, attachment, store as stores
from shmarray._client.value_lock import ValueLock
from shmarray._pickling import building, values
from shmarray._store import names

T = TypeVar("T")


def attach(name: str, *, mode: Mode = "r+", timeout: float | None = 0, newer_than: object = None) -> Any:
    """Return the value under `name`, without copying its arrays.

    Args:
        name: The name that the value was given.
        mode: "r+" shares writes with every process, "r" is read-only, and "c" keeps writes private.
        timeout: The seconds to wait for the name. None waits for ever.
        newer_than: An object that you hold, or an `Info.id`. Only a value that has replaced that one is returned.

    Raises:
        NotFoundError: There is no such value, and `timeout` is 0.
        WaitTimeoutError: There was none within `timeout`.

    Example:
        >>> held = sa.full(2, 7, name="x")
        >>> sa.attach("x", mode="r").tolist()
        [7, 7]
    """
    if mode != "r+":
        arguments.check_mode(mode)
    seconds, store = 0.0 if timeout == 0 else arguments.timeout_seconds(timeout), stores.current()
    old = None if newer_than is None else id_of(newer_than)
    if (found := values.attacher.by_name(store, name, mode, seconds and time.monotonic() + seconds, old)) is not None:
        return values.rebuild(found)
    raise attachment.not_in_time(store, name, seconds, is_newer=bool(old))


def id_of(held: object) -> str:
    if isinstance(held, str):
        if not re.fullmatch("[0-9a-f]{32}", held):
            raise ValueError(f"newer_than must be a held object or an Info.id, not {held[:80]!r}")
        return held
    return values.value_of(held).id


def get_or_create(
    name: str,
    factory: Callable[[], T],
    *,
    version: str | None = None,
    keep: Keep = NO_KEEP,
    mode: Mode = "r+",
    timeout: float | None = None,
) -> T:
    """Attach `name`. If there is no such value, exactly one of the callers runs `factory()` and shares the result.

    The other callers wait. If that one dies or raises, one of them takes over.

    Args:
        name: The name of the value.
        factory: A function with no arguments that returns anything that `share` takes.
        version: If it is given, a stored value of any other version is built again and replaced.
        keep: As for `share`. It lengthens the keep of a value that exists, and never shortens it. A value that is
            built again gets the old one's keep, unless you pass one.
        mode: As for `attach`.
        timeout: The seconds to wait for another caller's factory. None waits for ever.

    Raises:
        WaitTimeoutError: Another caller was still building after `timeout`. With 0, it is `NotFoundError`.
        RuntimeError: The factory asked for its own name.

    Example:
        >>> table = sa.get_or_create("table", lambda: np.arange(3), version="1")
        >>> sa.get_or_create("table", lambda: 1 / 0, version="1").tolist()
        [0, 1, 2]
    """
    request = checked_build(name, factory, version, keep, mode, timeout)
    found: T = building.get_or_build(request, factory)
    return found


def checked_build(
    name: str, factory: object, version: str | None, keep: Keep, mode: Mode, timeout: float | None
) -> building.Request:
    naming = arguments.naming(name, keep)
    names.encode(name)
    arguments.check_version(version)
    arguments.check_mode(mode)
    if not callable(factory):
        raise TypeError(f"factory must be a function that makes the value, not {type(factory).__name__}")
    given, seconds = None if keep is NO_KEEP else naming.keep, arguments.timeout_seconds(timeout)
    return building.Request(stores.current(), name, given, version, mode, seconds)


def lock(name_or_array: object, *, timeout: float | None = None) -> AbstractContextManager[None]:
    """Return a context manager that locks a name or a shared array, across processes and threads.

    The lock is released if its owner is killed, and a forked child does not inherit it.

    Args:
        name_or_array: A name need not exist. If it does, its lock and that of its array exclude each other.
        timeout: The seconds to wait. None waits for ever.

    Raises:
        WaitTimeoutError: The lock was still taken after `timeout`.
        RuntimeError: This thread holds the lock already.

    Example:
        >>> counter = sa.zeros(1, int)
        >>> with sa.lock(counter):
        ...     counter += 1
    """
    seconds = math.inf if timeout is None else arguments.timeout_seconds(timeout)
    if isinstance(name_or_array, str):
        store = stores.current()
        if (keys := store.lock_keys.get(name_or_array)) is None:
            names.encode(name_or_array)
        return ValueLock(store, name_or_array, seconds, keys)
    value: Any = name_or_array.base if type(name_or_array) is np.ndarray else None
    if type(value) is not Mapping:
        value = values.value_of(name_or_array)
    return ValueLock(value.store, value, seconds, value.lock_keys)
