"""A table of weak references. Unlike `WeakValueDictionary`, it has no callbacks, which would swallow a Ctrl-C."""

import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_FEWEST_TO_CLEAN = 64


class WeakTable(Generic[K, V]):
    """It is cleaned as it grows. Threads and signal handlers need no lock, since each change is one step in C."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}
        self._clean_at = _FEWEST_TO_CLEAN

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def __setitem__(self, key: K, value: V) -> None:
        if len(self._references) > self._clean_at:
            self.count()
        self._references[key] = weakref.ref(value)

    def discard(self, key: K) -> None:
        self._references.pop(key, None)

    def values(self) -> list[V]:
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]

    def count(self) -> int:
        """Forget the dead, and count the others."""
        for key in self._references.copy():
            _remove_dead_weakref(self._references, key)
        self._clean_at = 2 * len(self._references) + _FEWEST_TO_CLEAN
        return len(self._references)
