"""Checks of the arguments that many calls share."""

import math
import numbers
import operator
from datetime import timedelta
from typing import Any

from shmarray._client import catalog, store as stores
from shmarray._client.creation import UNNAMED, Naming
from shmarray._store.directory import name_path

Keep = bool | timedelta


class _NoKeep(int):
    """The default of `keep`. It acts as False, but shows that the caller passed nothing."""

    def __repr__(self) -> str:
        return "False"

    def __reduce__(self) -> Any:
        return bool, ()


NO_KEEP: Any = _NoKeep()


def naming(name: str | None, keep: Keep, replace: bool = False) -> Naming:
    is_kept = keep is not NO_KEEP and keep is not False
    if name is None and not is_kept and not replace:
        return UNNAMED
    seconds = keep_seconds(keep) if is_kept else 0.0
    if name is None and is_kept:
        raise ValueError("keep needs a name: without one, nobody could find or unlink what was kept")
    if name is None:
        raise ValueError("replace needs a name")
    name_path(name)
    if replace and keep is NO_KEEP:
        return Naming(name, catalog.keep_of(stores.current(), name), True, inherits=True)
    return Naming(name, seconds, bool(replace))


def keep_seconds(keep: Keep) -> float:
    if isinstance(keep, bool | _NoKeep):
        return math.inf if keep else 0.0
    if not isinstance(keep, timedelta):
        raise TypeError(f"keep must be False, True or a datetime.timedelta, not {keep!r}")
    if keep < timedelta(0):
        raise ValueError(f"keep cannot be negative: {keep!r}")
    return keep.total_seconds()


def keep_from_seconds(seconds: float) -> Keep:
    if seconds in (0.0, math.inf):
        return seconds > 0
    return timedelta.max if seconds >= timedelta.max.total_seconds() else timedelta(seconds=seconds)


def timeout_seconds(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if type(timeout) is not int and not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more, or None to wait for ever, not {timeout!r}")
    return float(timeout)


def count(value: Any, name: str, least: int, most: int, advice: str = "") -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}{advice}")
    return number


def check_mode(mode: str) -> None:
    if mode not in ("r+", "r", "c"):
        raise ValueError(f"mode must be 'r+', 'r' or 'c', not {mode!r}")


def check_version(version: str | None) -> None:
    if version is not None and not isinstance(version, str):
        raise TypeError(f"version must be a string, not {type(version).__name__}")
