"""Pairing the arrays of two objects that have one structure, for `copy_into`."""

import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, device_of, layout, overlap, places
from shmarray._errors import MismatchError
from shmarray._interop.adapters import ADAPTERS, CONTAINERS, array_of
from shmarray._pickling import culprits


class Pair(NamedTuple):
    # Such as "['layer'].bias". It is empty for two bare arrays.
    path: str
    dst: Array
    src: Array


def pairs(dst: Any, src: Any) -> list[Pair]:
    """Raises unless every pair can be copied, and all else in the two is equal."""
    if not (found := list(_walk("", dst, src, {}))):
        raise TypeError(
            f"dst must be an array, a tensor or an object that has some, and this {type(dst).__name__} has none"
        )
    return found


def _walk(path: str, dst: Any, src: Any, seen: dict[tuple[int, int], object]) -> Iterator[Pair]:
    if (id(dst), id(src)) in seen:
        return
    # They are kept, or their ids might pass to other objects.
    seen[id(dst), id(src)] = dst, src
    arrays = [ADAPTERS[type(each)].array_of(each) for each in (dst, src)]
    if arrays[0] is not None and arrays[1] is not None:
        yield _checked(Pair(path, arrays[0], arrays[1]))
        if type(dst) is not np.ndarray and isinstance(dst, np.ma.MaskedArray) and isinstance(src, np.ma.MaskedArray):
            if dst.mask is not np.ma.nomask:
                yield _checked(Pair(f"{path}.mask", np.ma.getmaskarray(dst), np.ma.getmaskarray(src)))
            elif np.ma.flatten_mask(src.mask).any():
                raise MismatchError(f"src{path} has masked elements, and dst{path} has no mask to copy them to")
        return
    if not path and (arrays[0] is not None or arrays[1] is not None):
        # One of these raises.
        array_of(dst, "dst"), array_of(src, "src")
    ours, theirs = _parts(dst), _parts(src)
    if ours is None or theirs is None:
        if type(dst) is not type(src) and (ours is not theirs or arrays[0] is not arrays[1]):
            raise MismatchError(f"dst{path} is a {type(dst).__name__}, and src{path} is a {type(src).__name__}")
        if path and dst is not src and not _are_equal(dst, src):
            raise MismatchError(f"dst{path} differs from src{path}, and only arrays and tensors can be copied into")
        return
    for one, other, name in ((ours, theirs, "src"), (theirs, ours, "dst")):
        if missing := [step for step in one if step not in other]:
            raise MismatchError(f"dst and src differ in structure: there is no {name}{path}{missing[0]}")
    for step, part in ours.items():
        yield from _walk(path + step, part, theirs[step], seen)


def _parts(obj: Any) -> dict[str, object] | None:
    """None for something that can only be compared."""
    adapter = ADAPTERS[type(obj)]
    if adapter is CONTAINERS or (adapter.keys(obj) is not None and not isinstance(obj, Mapping)):
        raise TypeError(f"a {type(obj).__name__} cannot be copied into or from; pass its arrays")
    if isinstance(obj, type | types.ModuleType | types.FunctionType) or adapter.array_of(obj) is not None:
        return None
    if isinstance(obj, Mapping | list | tuple):
        return dict(culprits.items_of(obj))
    return {f".{name}": value for name, value in culprits.attributes_of(obj).items()} or None


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other) or bool(one != one and other != other)
    except (TypeError, ValueError):
        return False


def _checked(pair: Pair) -> Pair:
    path, dst, src = pair
    if dst.shape != src.shape or not np.can_cast(src.dtype, dst.dtype, "equiv"):
        raise MismatchError(
            f"cannot copy {src.dtype} {src.shape} into {dst.dtype} {dst.shape}{path and f' at dst{path}'}"
        )
    if not dst.flags.writeable:
        raise ValueError(f"dst{path} is read-only")
    return pair


def overwritten_sources(found: list[Pair]) -> set[int]:
    """The indices of the pairs whose source may be changed by the copy of another pair."""
    spaces: dict[object, int] = {}

    def range_of(array: Array) -> overlap.Range:
        # One segment may be mapped at two addresses.
        place, (start, stop) = places.locate(array), layout.byte_range(array)
        space = spaces.setdefault(place.memory.id if place else device_of(array), len(spaces))
        shift = (space << 64) - (place.memory.address if place else 0)
        return start + shift, stop + shift

    result = set()
    for _, members in overlap.groups([range_of(array) for pair in found for array in pair[1:]]):
        targets = {member // 2 for member in members if not member % 2}
        result |= {member // 2 for member in members if member % 2 and len(targets) > (member // 2 in targets)}
    return result
