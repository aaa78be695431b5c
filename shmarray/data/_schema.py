"""The structure, shapes and dtypes of a replay buffer's records."""

import collections
import contextlib
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, dtypes
from shmarray._core import core
from shmarray._errors import MismatchError
from shmarray._interop import adapters
from shmarray._pickling import culprits, moved

# What each kind of Python number may be stored as.
_FITS = {"b": "biufc", "i": "iufc", "u": "iufc", "f": "fc", "c": "c"}


class Leaf(NamedTuple):
    dtype: dtypes.DType
    shape: tuple[int, ...]
    is_tensor: bool


class Branch(NamedTuple):
    kind: type
    # None for a tuple.
    keys: tuple[Any, ...] | None
    children: tuple["Leaf | Branch", ...]
    # Only for a TensorDict.
    batch_size: tuple[int, ...] | None


class Schema:
    def __init__(self, root: Leaf | Branch) -> None:
        self.root, self.leaves, self.plan = root, list(_leaves_of(root)), _plan_of(root)
        self.sizes = tuple(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    @classmethod
    def of(cls, record: object, axes: int) -> "Schema":
        """`axes` is 1 for a batch of records, and otherwise 0."""
        if not (schema := cls(_describe(record, axes, "the record"))).leaves:
            raise ValueError("a record must have an array, a tensor or a number")
        return schema

    def dumps(self) -> bytes:
        try:
            return pickle.dumps(_plain(self.root), 5)
        except culprits.ERRORS as error:
            raise TypeError(f"the classes and keys of a record must be picklable: {error}") from None

    @classmethod
    def loads(cls, pickled: bytes) -> "Schema":
        return cls(_from_plain(moved.loads(pickled)))

    def fields_of(self, record: object, batch: tuple[int, ...]) -> list[Array]:
        """In C order and in the schema's dtypes."""
        return list(_fitted(self.root, record, batch, "the record"))

    def empty(self, count: int) -> list[Array]:
        return [np.empty((count, *shape), dtype) for dtype, shape, _ in self.leaves]

    def build(self, fields: list[Array]) -> Any:
        return _build(self.root, iter(fields), len(fields[0]))


def length_of(batch: object) -> int:
    first = next(_values_in(batch), 0)
    if not (array := _as_array(first, "the batch")).ndim:
        raise MismatchError("each array of a batch must have a leading axis")
    return len(array)


def _values_in(value: object) -> Iterator[object]:
    if (items := _items(value)) is None:
        yield value
    else:
        for child in items.values():
            yield from _values_in(child)


def _is_tensordict(value: object) -> bool:
    return any(cls.__name__ == "TensorDictBase" for cls in type(value).__mro__)


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple):
        return dict(enumerate(value))
    return dict(value.items()) if isinstance(value, Mapping) else None


def _as_array(value: Any, where: str) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise MismatchError(f"{where} is a masked array, whose mask would be lost")
    if isinstance(value, list):
        return _stacked(value, where)
    is_array = hasattr(value, "__array__") and not isinstance(value, str | bytes)
    if (
        not (is_array or isinstance(value, int | float | complex))
        or (array := np.asarray(adapters.on_host(value))).dtype.hasobject
    ):
        raise MismatchError(
            f"{where} must be an array, a tensor or a number of up to 64 bits, not {type(value).__name__}"
        )
    return array


def _stacked(items: list[Any], where: str) -> Array:
    if any(_items(item) is not None for item in items):
        raise MismatchError(f"{where} is a list of records; stack each of their fields into one array")
    parts = [_as_array(item, where) for item in items]
    if len({part.shape for part in parts}) > 1:
        raise MismatchError(f"{where} is ragged")
    array: Array = np.array(parts)
    if any(part.dtype != array.dtype and not _is_same(part, made) for part, made in zip(parts, array, strict=True)):
        raise MismatchError(f"{where} has numbers that no one dtype holds without loss")
    return array


def _is_same(given: Array, cast: Array) -> bool:
    """Integers are compared as Python's numbers, which is exact."""
    if given.dtype.kind not in "iu":
        return given.dtype.kind in "bfc" or dtypes.is_extension(given.dtype)
    return bool((cast.astype(complex) if dtypes.is_extension(cast.dtype) else cast).tolist() == given.tolist())


def _describe(value: Any, axes: int, where: str) -> Leaf | Branch:
    if (items := _items(value)) is None:
        array = _as_array(value, where)
        dtypes.encode(array.dtype)
        return Leaf(array.dtype, array.shape[axes:], adapters.is_tensor(value))
    children = tuple(_describe(child, axes, f"{where}[{key!r}]") for key, child in items.items())
    if isinstance(value, tuple):
        return Branch(type(value) if hasattr(value, "_fields") else tuple, None, children, None)
    if _is_tensordict(value):
        return Branch(type(value.to_tensordict()), tuple(items), children, tuple(value.batch_size[axes:]))
    return Branch(
        collections.OrderedDict if type(value) is collections.OrderedDict else dict, tuple(items), children, None
    )


def _fitted(node: Leaf | Branch, value: Any, batch: tuple[int, ...], where: str) -> Iterator[Array]:
    items = _items(value)
    if isinstance(node, Leaf):
        if items is not None:
            raise MismatchError(
                f"{where} must be an array or a number, as in the first record, not {type(value).__name__}"
            )
        if (array := _as_array(value, where)).shape != batch + node.shape:
            raise MismatchError(f"{where} must have the shape {batch + node.shape}, not {array.shape}")
        is_python = type(value) in (bool, int, float, complex) or (type(value) is list and _has_only_numbers(value))
        yield np.asarray(array if array.dtype == node.dtype else _cast(array, node.dtype, is_python, where), order="C")
        return
    if getattr(value, "_fields", None) not in (None, fields := getattr(node.kind, "_fields", None)) and fields:
        raise MismatchError(f"{where} must have the fields {fields}, as in the first record, and not {value._fields}")
    keys = range(len(node.children)) if node.keys is None else node.keys
    if items is None or isinstance(value, tuple) != (node.keys is None) or items.keys() != set(keys):
        wanted = f"be a tuple of {len(keys)}" if node.keys is None else f"have the keys {list(keys)}"
        given = f"be {type(value).__name__}" if items is None else f"have {list(items)}"
        raise MismatchError(f"{where} must {wanted}, as in the first record, and not {given}")
    for key, child in zip(keys, node.children, strict=True):
        yield from _fitted(child, items[key], batch, f"{where}[{key!r}]")


def _has_only_numbers(items: list[Any]) -> bool:
    return all(
        _has_only_numbers(item) if type(item) is list else type(item) in (bool, int, float, complex) for item in items
    )


def _cast(array: Array, dtype: dtypes.DType, is_python: bool, where: str) -> Array:
    kind = ("i" if "int" in dtype.name else "f") if dtypes.is_extension(dtype) else dtype.kind
    if not array.size or (kind in _FITS.get(array.dtype.kind, "") if is_python else np.can_cast(array.dtype, dtype)):
        # Newer NumPy raises for a date that the unit cannot hold.
        with np.errstate(all="ignore"), contextlib.suppress(OverflowError):
            cast = array.astype(dtype)
            has_overflowed = is_python and kind in "fc" and (np.isfinite(cast) != np.isfinite(array)).any()
            if not array.size or (_is_same(array, cast) and not has_overflowed):
                return cast
    given = "Python numbers" if is_python and array.ndim else repr(array.item()) if is_python else str(array.dtype)
    raise MismatchError(f"{where} must fit {dtype} without loss, as in the first record, and is {given}")


def _leaves_of(node: Leaf | Branch) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    else:
        for child in node.children:
            yield from _leaves_of(child)


def _plan_of(node: Leaf | Branch) -> Any:
    if isinstance(node, Leaf):
        return core.Field(np.ndarray, node.dtype, node.shape, math.prod(node.shape) * node.dtype.itemsize)
    return node.kind if node.keys is None else dict, node.keys, tuple(map(_plan_of, node.children))


def _build(node: Leaf | Branch, fields: Iterator[Array], count: int) -> Any:
    if isinstance(node, Leaf):
        return adapters.library("torch").tensor_of(next(fields)) if node.is_tensor else next(fields)
    children = [_build(child, fields, count) for child in node.children]
    if node.keys is None:
        return tuple(children) if node.kind is tuple else node.kind(*children)
    items = zip(node.keys, children, strict=True)
    return node.kind(items) if node.batch_size is None else node.kind(dict(items), batch_size=(count, *node.batch_size))


def _plain(node: Leaf | Branch) -> Any:
    """A leaf is a list and a branch a tuple, so that what is stored names none of our classes."""
    if isinstance(node, Leaf):
        return [dtypes.encode(node.dtype), node.shape, node.is_tensor]
    return node.kind, node.keys, tuple(map(_plain, node.children)), node.batch_size


def _from_plain(plain: Any) -> Leaf | Branch:
    if isinstance(plain, list):
        return Leaf(dtypes.decode(plain[0]), plain[1], plain[2])
    return Branch(plain[0], plain[1], tuple(map(_from_plain, plain[2])), plain[3])
