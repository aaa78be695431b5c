"""Checked reinterpretation of an array's bytes."""

import operator
import sys

import numpy as np

from shmarray._arrays import dtypes, layout
from shmarray._arrays.layout import Array, ShapeLike


def require_array(array: object, what: str) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{what} must be a NumPy array, not {type(array).__name__}")


def as_bytes(array: Array) -> Array:
    """The bytes of a C-contiguous array, of any dtype, without a copy."""
    flat = np.asarray(array).reshape(-1)
    return flat.view(np.uint8) if flat.itemsize else np.empty(0, np.uint8)


def view(
    a: Array, shape: ShapeLike, dtype: object = None, *, offset: int = 0, strides: ShapeLike | None = None
) -> Array:
    """An array of another shape or dtype over the bytes of the C-contiguous array `a`.

    `offset` and `strides` are in bytes and not negative. The view must lie inside `a` and be aligned
    for its dtype. It keeps `a`'s memory alive, and is read-only if `a` is.
    """
    require_array(a, "the source of a view")
    dtypes.require_shareable(a.dtype)
    if not a.flags.c_contiguous:
        raise ValueError("the source of a view must be C-contiguous; for Fortran order, pass `a.T`")
    element, lanes = (a.dtype, ()) if dtype is None else dtypes.resolve(dtype)
    outer = layout.integers(shape, "shape")
    full_shape = outer + lanes
    layout.check_shape(full_shape, element.itemsize)
    (offset,) = layout.integers(operator.index(offset), "offset")
    steps = layout.packed_strides(full_shape, element.itemsize)
    if strides is not None:
        given = layout.integers(strides, "strides")
        if len(given) != len(outer) or max(given, default=0) > sys.maxsize:
            raise ValueError(f"the strides {given} do not fit the shape {outer}")
        steps = given + steps[len(outer) :]
    end = offset + layout.extent(full_shape, steps, element.itemsize)[1]
    if end > a.nbytes:
        raise ValueError(f"the view ends at byte {end}, and its source has {a.nbytes}")
    used_steps = [step for step, length in zip(steps, full_shape, strict=True) if length > 1]
    if end > offset and any(n % element.alignment for n in (layout.address_of(a) + offset, *used_steps)):
        raise ValueError(
            f"offset {offset} and strides {steps} leave {element} misaligned: "
            f"its elements must lie at multiples of {element.alignment} bytes"
        )
    return np.ndarray(full_shape, element, as_bytes(a), offset, steps)
