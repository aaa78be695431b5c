"""Saying which part of an object could not be pickled."""

import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any

from shmarray._pickling import packing

ERRORS = (pickle.PicklingError, AttributeError, TypeError)
_DEEPEST = 50


def explain(obj: object, error: Exception, verb: str = "share") -> Exception:
    """An error of the same class, which names the attribute or the item."""
    path, seen = type(obj).__name__, {id(obj)}
    while len(seen) < _DEEPEST and not _is_local(obj):
        step = next((each for each in _children(obj) if id(each[1]) not in seen and _fails(each[1], error)), None)
        if step is None:
            break
        path, obj = path + step[0], step[1]
        seen.add(id(obj))
    advice = "Leave that part out"
    if _is_local(obj):
        advice = "Other processes find a function or a class by its name, so define it at the top level of a module"
    return type(error)(f"cannot {verb} {path}: {error}. {advice}") if type(error) in ERRORS else error


def _is_local(obj: object) -> bool:
    return "<" in (obj if isinstance(obj, type | types.FunctionType) else type(obj)).__qualname__


def _fails(obj: object, error: Exception) -> bool:
    try:
        packing.pack(obj)
    except Exception as own:
        # The message must be the same, because the parent may not pickle this child at all.
        return str(own) == str(error)
    return False


def items_of(obj: Any) -> Iterator[tuple[str, object]]:
    """Each with its subscript, as text."""
    if isinstance(obj, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))


def _children(obj: Any) -> Iterator[tuple[str, object]]:
    yield from items_of(obj)
    if not isinstance(obj, type | types.ModuleType):
        yield from ((f".{name}", value) for name, value in attributes_of(obj).items())


def attributes_of(obj: object, *, after: type = object) -> dict[str, object]:
    """Those in its `__dict__`, and those in the `__slots__` of the classes that `after` does not derive from."""
    slots = (
        name
        for cls in type(obj).__mro__
        if not issubclass(after, cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return {**getattr(obj, "__dict__", {}), **{name: getattr(obj, name) for name in slots if hasattr(obj, name)}}
