"""Shapes, strides and dimension names, checked."""

import functools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from shmarray._arrays import dtypes
from shmarray._core import core
from shmarray._store.descriptor import ArrayEntry

Array = np.ndarray[Any, np.dtype[Any]]
ShapeLike = SupportsIndex | Sequence[SupportsIndex]

# NumPy 1's limit, so that a process with either NumPy can attach whatever another made.
MAX_DIMENSIONS = 32


def integers(values: ShapeLike, what: str) -> tuple[int, ...]:
    """One non-negative integer or a sequence of them, as a tuple."""
    try:
        try:
            found: tuple[int, ...] = tuple(map(operator.index, values))  # type: ignore[arg-type]
        except TypeError:
            found = (operator.index(values),)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{what} must be an integer or a sequence of integers, not {values!r}") from None
    if found and min(found) < 0:
        raise ValueError(f"{what} cannot be negative: {found}")
    return found


def check_shape(shape: tuple[int, ...], itemsize: int) -> None:
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"the shape has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    if math.prod(filter(None, shape)) * max(itemsize, 1) > sys.maxsize:
        raise ValueError(f"the shape {shape} is too large for any address space")


@functools.lru_cache(maxsize=256)
def packed_strides(shape: tuple[int, ...], itemsize: int, fortran: bool = False) -> tuple[int, ...]:
    strides = []
    for length in shape if fortran else reversed(shape):
        strides.append(itemsize)
        itemsize *= length or 1
    return tuple(strides if fortran else reversed(strides))


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The bytes that an array spans, as a half-open range from its first element."""
    low, high = 0, itemsize
    for length, stride in zip(shape, strides, strict=True):
        if length == 0:
            return 0, 0
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def byte_range(array: Array) -> tuple[int, int]:
    """The addresses that an array spans, as a half-open range."""
    address, (low, high) = address_of(array), extent(array.shape, array.strides, array.itemsize)
    return address + low, address + high


def unexpanded(array: Array) -> Array:
    """A broadcast array with each element once."""
    return array if all(array.strides) else array[tuple(slice(None if stride else 1) for stride in array.strides)]


def dimension_names(dims: Iterable[str] | None, ndim: int) -> tuple[str, ...] | None:
    if dims is None:
        return None
    found = (dims,) if isinstance(dims, str) else tuple(dims)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"dims must be strings, not {found!r}")
    if len(found) != ndim:
        raise ValueError(f"dims has {len(found)} names, {found!r}, for {ndim} dimensions")
    return tuple(map(str, found))


def packed_entry(
    shape: tuple[int, ...], dtype: dtypes.DType, fortran: bool, dims: Iterable[str] | None = None
) -> ArrayEntry:
    """The table entry of a new contiguous array."""
    check_shape(shape, dtype.itemsize)
    strides = packed_strides(shape, dtype.itemsize, fortran)
    return ArrayEntry(dtypes.encode(dtype), shape, strides, dims=dimension_names(dims, len(shape)))


def entry_if_plain(array: Array) -> ArrayEntry | None:
    """The table entry of a copy, if the array is of NumPy's own numbers and in C order."""
    dtype = array.dtype
    return plain_entry(dtype.char, array.shape) if dtype.isbuiltin == 1 and array.flags.c_contiguous else None


@functools.lru_cache(maxsize=256)
def plain_entry(char: str, shape: tuple[int, ...]) -> ArrayEntry | None:
    is_plain = np.dtype(char).kind in "biufc" and len(shape) <= MAX_DIMENSIONS
    return packed_entry(shape, np.dtype(char), False) if is_plain else None


def is_fortran(array: Array) -> bool:
    return array.flags.fnc


def strides_of_copy(array: Array) -> tuple[int, ...]:
    """One with no gaps keeps its layout, such as channels-last."""
    if array.flags.c_contiguous:
        return array.strides
    is_dense = min(array.strides) > 0 and extent(array.shape, array.strides, array.itemsize)[1] == array.nbytes
    return array.strides if is_dense else packed_strides(array.shape, array.itemsize, array.flags.fnc)


def packed_copy(array: Array) -> Array:
    """A contiguous copy that keeps the axes' order in memory. A broadcast array has no such order."""
    return array.copy("K" if all(array.strides) else "C")


address_of = core.address_of
