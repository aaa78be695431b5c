"""Checked reinterpretation of an array's bytes."""

import operator
import sys
from typing import Any

import numpy as np

from shmarray._arrays import cupy_arrays, dtypes, layout, memories
from shmarray._arrays.layout import ShapeLike


def view(a: Any, shape: ShapeLike, dtype: object = None, *, offset: int = 0, strides: ShapeLike | None = None) -> Any:
    """An array of another shape or dtype over the bytes of the C-contiguous array `a`.

    `offset` and `strides` are in bytes and not negative. The view must lie inside `a` and be aligned
    for its dtype. It keeps `a`'s memory alive, and is read-only if `a` is.
    """
    a = cupy_arrays.from_user(a)
    if not isinstance(a, np.ndarray):
        raise TypeError(f"the source of a view must be a NumPy array or a CuPy array, not {type(a).__name__}")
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
    return cupy_arrays.for_user(memories.array_over(memories.span_of(a), full_shape, element, offset, steps))
