"""What a data set is: a digest of its class, code and state, which is equal in every process that builds it.

A pickle would not do. It has only the names of functions, and depends on the hash seed and on which equal objects are
one. Here each object's digest is made of those of its parts. In doubt a part counts, since two digests for one data set
cost only time, and one digest for two gives wrong samples.
"""

import copyreg
import functools
import gc
import hashlib
import logging
import marshal
import mmap
import multiprocessing.synchronize
import operator
import pathlib
import pickle
import random
import threading
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import OnGpu
from shmarray._core import core
from shmarray._interop import adapters
from shmarray._interop.adapter import OTHER, pickles_like
from shmarray._pickling import culprits, packing
from shmarray.data import _code
from shmarray.data._array_identity import Arrays
from shmarray.data._code import ABSENT, Name

Path = tuple[str, ...]

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_PLAIN = _ATOMS | {list, tuple, dict}
_RUN = 1024
# The flag of a class that is written in C.
_IS_IMMUTABLE = 1 << 8
# No sample depends on the state of these.
_STATELESS = type(threading.Lock()), type(threading.RLock()), multiprocessing.synchronize.SemLock, logging.Logger
_GLOBAL_GENERATORS = id(random.random.__self__), id(np.random.random.__self__)  # type: ignore[attr-defined]
_DESCRIPTORS = types.MemberDescriptorType, types.GetSetDescriptorType
# An instance's state has all that these did. What they read, such as the program's arguments, may differ among ranks.
_CONSTRUCTORS = "__init__", "__post_init__"
_HUGGING_FACE = "datasets.arrow_dataset", "datasets.table"
_PICKLING = "__reduce__", "__reduce_ex__", "__getstate__"


class UnidentifiedError(TypeError):
    """Something in a data set cannot be told from another of its kind."""


class Wrapper:
    """An object whose own state says nothing about its samples."""

    _dataset: Any

    def _identity(self) -> object:
        raise NotImplementedError


class Identity(NamedTuple):
    digest: str
    # The variables that its code reads, which its pickle does not have.
    names: list[Name]
    # The digests of those that another process can look up.
    surroundings: dict[Path, bytes]


def identify(dataset: Any) -> Identity:
    """Raises `UnidentifiedError`."""
    # First, since some load their index then.
    length = len(dataset)
    digest = (walk := _Walk()).digest(dataset, "dataset")
    names = list(walk.names.values())
    paths = [name.path for name in names if _code.find(name.path).value is name.value]
    return Identity(f"data set {digest.hex()[:32]} of {length}", names, _surroundings(paths, _Walk(walk)))


def has_same_surroundings(known: dict[Path, bytes]) -> bool:
    """In a process that has unpickled the data set. What is absent here cannot be read here."""
    try:
        return _surroundings(known, _Walk()).items() <= known.items()
    except UnidentifiedError:
        return False


def _surroundings(paths: Iterable[Path], walk: "_Walk") -> dict[Path, bytes]:
    found = {}
    for path in paths:
        # A class's attributes, and what a function reads, have paths of their own.
        if type(value := _code.find(path).value) is types.FunctionType and not _code.is_library(value.__module__):
            found[path] = walk.digest(_own_parts(value), path[-1])
        elif value is not ABSENT:
            found[path] = walk.digest(value.__name__ if isinstance(value, type | types.ModuleType) else value, path[-1])
    return found


def _own_parts(function: types.FunctionType) -> tuple[object, ...]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = _Named((name, gc.get_referents(cell)) for name, cell in cells if name != "__class__")
    return function.__code__, function.__defaults__, function.__kwdefaults__, closure, _Named(vars(function))


class _ClassOf(NamedTuple):
    """A class that is met only as that of an instance."""

    cls: type


class _Named(dict[str, Any]):
    """Parts that an error can name."""


class _Walk:
    def __init__(self, earlier: "_Walk | None" = None) -> None:
        self.names: dict[tuple[int, str], Name] = {}
        self._arrays: Arrays = Arrays() if earlier is None else earlier._arrays
        # By id. Each object is kept, or its id might pass to another.
        self._seen: dict[object, tuple[object, bytes]] = {}
        self._leaves: dict[int, tuple[object, object]] = {} if earlier is None else earlier._leaves
        # The way to the object in hand. Its text is for errors, and all of it stands for an object inside itself.
        self._path: list[str | int] = []
        self._open: dict[object, int] = {}
        self._is_library = functools.cache(_code.is_library)

    def digest(self, obj: Any, step: str | int) -> bytes:
        if type(obj) in _ATOMS:
            return _hash(obj)
        key = (id(obj.cls),) if type(obj) is _ClassOf else id(obj)
        if key in self._seen:
            return self._seen[key][1]
        if key in self._open:
            return _hash(["cycle", *self._path[: self._open[key]]])
        self._path.append(step)
        self._open[key] = len(self._path)
        try:
            self._seen[key] = obj, _hash(self._describe(obj))
        except UnidentifiedError:
            raise
        except Exception as error:
            where = ".".join([step for step in self._path if isinstance(step, str)][:12])
            raise UnidentifiedError(
                f"the cache cannot tell this data set from another, because of {where!r}, a {type(obj).__name__} "
                f"({error}). Give `cached` a `version`, and change it whenever the samples change"
            ) from None
        finally:
            del self._open[key], self._path[-1]
        return self._seen[key][1]

    def _describe(self, obj: Any) -> object:
        kind = type(obj)
        if kind is list or kind is tuple:
            return kind.__name__, self._items(obj)
        if kind is dict:
            return "dict", self._items(list(obj)), self._items(list(obj.values()))
        if kind is _Named:
            return "named", [(name, self.digest(obj[name], name)) for name in sorted(obj)]
        if kind is set or kind is frozenset:
            return kind.__name__, sorted(self.digest(item, 0) for item in obj)
        if kind is _ClassOf:
            return "class", self._items(self._class(obj.cls, is_called=False))
        if issubclass(kind, type):
            return "class", self._items(self._class(obj, is_called=True))
        return self.digest(_ClassOf(kind), -1), self._items(self._parts(obj))

    def _items(self, items: Sequence[Any]) -> list[object]:
        found: list[object] = []
        for start in range(0, len(items), _RUN):
            if _is_plain(run := items[start : start + _RUN]):
                found.append(_hash(run))
            elif len(kinds := set(map(type, run))) == 1 and (records := self._plain_records(run, *kinds)):
                found.append((self.digest(_ClassOf(*kinds), -1), _hash(records)))
            else:
                found.append([self.digest(item, index) for index, item in enumerate(run, start)])
        return found

    def _plain_records(self, run: Sequence[Any], kind: type) -> list[object] | None:
        """A data set may have millions of paths, named tuples or data classes."""
        if issubclass(kind, pathlib.PurePath) and self._is_library(kind.__module__):
            return list(map(str, run))
        if issubclass(kind, tuple) and kind.__bases__ == (tuple,) and not kind.__dictoffset__:
            records: list[object] = [tuple.__getitem__(record, slice(None)) for record in run]
        elif "__dataclass_fields__" in vars(kind) and kind.__bases__ == (object,) and "__slots__" not in vars(kind):
            records = list(map(vars, run))
        else:
            return None
        return records if _is_plain(records) and pickles_like(kind, kind.__bases__[0]) else None

    def _parts(self, obj: Any) -> Sequence[object]:
        kind = type(obj)
        if kind is np.ndarray:
            return [self._state(obj)]
        if issubclass(kind, _STATELESS) or id(obj) in _GLOBAL_GENERATORS:
            return ()
        if kind is types.FunctionType:
            return self._function(obj)
        if kind is types.CodeType:
            return _code.parts_of(obj)
        if issubclass(kind, types.ModuleType):
            if self._is_library(obj.__name__):
                return _code.release_of(obj.__name__)
            return [self._read(Name((obj.__name__, name), vars(obj)) for name in _code.public_names(obj))]
        if kind is types.BuiltinFunctionType:
            is_method = not isinstance(obj.__self__, types.ModuleType | None) and obj.__module__ is None
            return obj.__qualname__, obj.__self__ if is_method else _code.release_of(str(obj.__module__))
        if kind is types.MethodType:
            return obj.__func__, obj.__self__
        if issubclass(kind, staticmethod | classmethod):
            return [obj.__func__]
        if issubclass(kind, property):
            return obj.fget, obj.fset
        if kind in _DESCRIPTORS:
            return [obj.__name__]
        if kind is types.MappingProxyType:
            return [dict(obj)]
        if kind is weakref.ref:
            return [obj()]
        if kind in (memoryview, mmap.mmap, core.Mapping):
            return [np.asarray(memoryview(obj))]
        if issubclass(kind, Wrapper):
            return [obj._identity()]
        is_hugging_faces = any(cls.__module__ in _HUGGING_FACE for cls in kind.__mro__)
        if is_hugging_faces and (parts := adapters.library("datasets").parts_of(obj, self._arrays.in_file)):
            return [_Named(parts)]
        return self._state(obj), self._left_out(obj)

    def _state(self, obj: Any) -> object:
        """What its pickle would have."""
        kind, adapter = type(obj), adapters.ADAPTERS[type(obj)]
        if (leaf := adapter.leaf(obj, packing.ELEMENTS_ONLY)) is not None:
            if id(obj) not in self._leaves:
                if type(array := leaf.to_array(leaf.owner)) is OnGpu:
                    raise TypeError("it is on a GPU")
                dtype = array.dtype if array.dtype.names or array.dtype.metadata else _spelling(array.dtype)
                self._leaves[id(obj)] = obj, (leaf.tag, dtype, self._arrays.identify(array))
            return self._leaves[id(obj)][1]
        if issubclass(kind, set | frozenset):
            return set(obj), dict(_code.attributes(obj))
        if (reduced := adapter.take_apart(obj, packing.ELEMENTS_ONLY)) is NotImplemented:
            reduced = copyreg.dispatch_table[kind](obj) if kind in copyreg.dispatch_table else obj.__reduce_ex__(5)
        if isinstance(reduced, str):
            if "__wrapped__" in _code.attributes(obj) and not self._is_library(obj.__module__):
                return obj.__wrapped__
            # This raises unless the name leads to it.
            pickle.dumps(obj)
            return reduced, _code.release_of(str(getattr(obj, "__module__", kind.__module__)))
        padded: list[Any] = [*reduced, None, None, None, None]
        make, arguments, state, items, pairs, setter = padded[:6]
        if type(state) is dict and set(map(type, state)) == {str}:
            state = _Named(state)
        call = [ABSENT if part is kind else part for part in (make, *arguments)]
        return call, state, list(items or ()), list(pairs or ()), setter

    def _left_out(self, obj: Any) -> object:
        """The user's own pickling may leave out what matters, such as a lambda, as well as open files."""
        own = [cls for cls in type(obj).__mro__ if not self._is_library(cls.__module__)]
        is_array = adapters.ADAPTERS[type(obj)] is not OTHER
        if not any(is_array or not vars(cls).keys().isdisjoint(_PICKLING) for cls in own):
            return None
        found = {}
        for name, value in culprits.attributes_of(obj).items():
            try:
                found[name] = self.digest(value, name)
            except UnidentifiedError:
                pass
        return found

    def _is_in_library(self, obj: Any) -> bool:
        path = obj.__module__, *obj.__qualname__.split(".")
        return self._is_library(obj.__module__) and _code.find(path).value is obj

    def _function(self, function: types.FunctionType) -> Sequence[object]:
        if self._is_in_library(function):
            return function.__qualname__, _code.release_of(function.__module__)
        parts = _own_parts(function)
        if self._is_library(module := function.__globals__.get("__name__")):
            return *parts, _code.release_of(str(module))
        return *parts, self._read(_code.names_read_by(function))

    def _class(self, cls: type, *, is_called: bool) -> Sequence[object]:
        if self._is_in_library(cls) or cls.__flags__ & _IS_IMMUTABLE:
            return cls.__qualname__, _code.release_of(cls.__module__)
        path, members = (cls.__module__, *cls.__qualname__.split(".")), vars(cls)
        names = [name for name, value in members.items() if _is_behaviour(name, value)]
        unread = [name for name in names if name in _CONSTRUCTORS and not is_called]
        found = self._read(Name((*path, name), members) for name in names if name not in unread)
        constructors = [getattr(members[name], "__code__", None) for name in unread]
        return cls.__qualname__, [base if is_called else _ClassOf(base) for base in cls.__bases__], found, constructors

    def _read(self, names: Iterable[Name]) -> _Named:
        found = _Named()
        for path, name in {name.path: name for name in names}.items():
            # Without the module, which is `__main__` in one process and `__mp_main__` in another.
            found.setdefault(".".join(path[1:]), []).append(name.value)
            self.names[id(name.namespace), path[-1]] = name
        return found


def _is_behaviour(name: str, value: object) -> bool:
    """False for what Python notes in a class: its module, its line, its annotations and its caches."""
    if name.startswith("__") and name.endswith("__"):
        return hasattr(type(value), "__get__") and not name.startswith("__annotate")
    return name != "_abc_impl"


def _is_plain(level: Sequence[Any]) -> bool:
    """Whether it has only numbers and text, in lists, tuples and dicts. No Python code runs for each of those."""
    for _ in range(8):
        if (kinds := set(map(type, level))) <= _ATOMS:
            return True
        # The limit is for a large list that is there many times.
        if not kinds <= _PLAIN or sum(map(operator.length_hint, level)) > 16 * _RUN * _RUN:
            return False
        level = gc.get_referents(*level)
    return False


_spelling = functools.lru_cache(maxsize=64)(repr)


def _hash(plain: Any) -> bytes:
    # Later versions of the format depend on which objects are the same.
    return hashlib.sha256(marshal.dumps(plain, 2)).digest()
