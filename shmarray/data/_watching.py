"""Noticing, in a microsecond or two, that a program has changed a data set after it was cached.

A watch remembers which objects the data set's attributes, lists and dicts held. It only raises a suspicion, which the
data set's identity then settles. What a data set does to itself while a cache reads it, such as opening a file or
counting, is no change.
"""

import collections
import contextlib
import functools
import gc
import logging
import operator
import os
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from shmarray._core import core
from shmarray._interop import adapters
from shmarray._interop.adapter import OTHER
from shmarray._os import process
from shmarray.data import _code
from shmarray.data._code import Name
from shmarray.data._identity import Wrapper

# A longer list or dict is data rather than settings, and only its length is watched.
_LONGEST = 256
# Those that are nearest to the data set come first.
_MOST_WATCHED = 2048
_IGNORED = str, bytes, int, float, types.NoneType, type, types.ModuleType, logging.Logger
_CODE = operator.attrgetter("__code__")

_Read = Callable[[], Collection[Any]]


class Watches(process.State):
    is_inherited = True

    def __init__(self) -> None:
        self.all = core.WeakTable[int, "Watch"]()


class Watch:
    def __init__(self, dataset: object, names: Iterable[Name] = ()) -> None:
        # The key of a read is the same in every watch that has it.
        reads = dict(_reads(dataset, list(names)))
        self._positions, self._reads = {key: index for index, key in enumerate(reads)}, list(reads.values())
        self._states = self._look()
        # So that no other object gets the id of one that has been replaced.
        self._held = [_kept(read()) for read in self._reads]
        self._readers: list[None] = []
        process.current[Watches].all[id(self)] = self

    def has_changed(self) -> bool:
        states = self._states
        return self._look() != states and not self._readers and states is self._states

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around the cache's own calls of the data set."""
        try:
            self._readers.append(None)
            yield
        finally:
            try:
                self._accept_changes()
            finally:
                self._readers.pop()

    def _look(self) -> list[object]:
        return [tuple(map(id, items)) if len(items := read()) <= _LONGEST else len(items) for read in self._reads]

    def _accept_changes(self) -> None:
        if (now := self._look()) == (before := self._states):
            return
        watches = process.current[Watches].all.values()
        # In other watches too: the caches of two subsets read one data set.
        for key in [key for key, index in self._positions.items() if now[index] != before[index]]:
            old, new = before[self._positions[key]], now[self._positions[key]]
            for watch in watches:
                if (index := watch._positions.get(key)) is not None and (watch is self or watch._states[index] == old):
                    watch._held[index] = _kept(watch._reads[index]())
                    watch._states = [*watch._states[:index], new, *watch._states[index + 1 :]]


def _kept(items: Collection[Any]) -> list[Any]:
    return list(items) if len(items) <= _LONGEST else []


def _reads(dataset: object, names: list[Name]) -> Iterator[tuple[object, _Read]]:
    # One read for the methods and functions, which are many and seldom change. A notebook may replace their code.
    fixed = [name for name in names if _is_code(name.value)]
    functions = [name.value for name in fixed if type(name.value) is types.FunctionType]
    for start in range(0, len(fixed), _LONGEST // 2):
        yield object(), _reader(fixed[start : start + _LONGEST // 2])
    for start in range(0, len(functions), _LONGEST):
        yield object(), lambda part=functions[start : start + _LONGEST]: list(map(_CODE, part))  # type: ignore[misc]
    # The environment is slow to read, and gives a new string each time.
    variables = [name for name in names if not _is_code(name.value) and name.namespace is not os.environ]
    # For `args.size`, that is `args` too.
    variables += [_code.find(name.path[:2]) for name in variables if len(name.path) > 2]
    yield from ((name.path, _reader([name])) for name in variables)
    queue, seen, count = collections.deque([dataset, *(name.value for name in names)]), {}, 0
    while queue and count < _MOST_WATCHED:
        if issubclass(type(obj := queue.popleft()), _IGNORED) or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        changing, constant = _insides(obj)
        for index, read in enumerate(changing):
            yield (id(obj), index), read
            queue.extend(items := _kept(read()))
            count += 8 + len(items)
        queue.extend(_kept(constant))


def _is_code(value: object) -> bool:
    return isinstance(value, types.FunctionType | types.ModuleType | type)


def _reader(names: list[Name]) -> _Read:
    pairs = [(name.namespace.get, name.path[-1]) for name in names]
    return lambda: [get(key) for get, key in pairs]


def _insides(obj: Any) -> tuple[list[_Read], Collection[Any]]:
    """How to read the parts that can be replaced, and those that cannot."""
    kind = type(obj)
    if issubclass(kind, Wrapper):
        return [], [obj._dataset]
    # Arrays, tables and our containers are data. What changes inside them is their own bookkeeping.
    if adapters.ADAPTERS[kind] is not OTHER:
        return [], ()
    if kind is types.FunctionType:
        return [], obj.__closure__ or ()
    if kind is types.MethodType:
        return [], [obj.__self__]
    if kind is functools.partial:
        return [], [obj.func, obj.args, obj.keywords]
    if issubclass(kind, tuple):
        return [], obj
    reads: list[_Read] = []
    if type(attributes := _code.attributes(obj)) is dict and kind.__dictoffset__:
        reads.append(attributes.values)
    if issubclass(kind, dict):
        reads.append(functools.partial(dict.values, obj))
    elif kind in (list, set, collections.deque):
        reads.append(lambda: obj)
    elif kind is types.CellType or getattr(kind, "__slots__", None):
        reads.append(functools.partial(gc.get_referents, obj))
    return reads, ()
