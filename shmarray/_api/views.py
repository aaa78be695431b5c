"""Checked reinterpretation of an array's bytes."""

import operator
import sys
from typing import Any

import numpy as np

from shmarray._arrays import ShapeLike, dtypes, layout, memories
from shmarray._interop import adapters


def view(a: Any, shape: ShapeLike, dtype: object = None, *, offset: int = 0, strides: ShapeLike | None = None) -> Any:
    """Return an array of another shape or dtype over the same bytes. It keeps them alive, and is read-only if `a` is.

    Args:
        a: A C-contiguous NumPy or CuPy array.
        shape: The shape of the view.
        dtype: Its dtype. None takes that of `a`.
        offset, strides: In bytes, and not negative.

    Raises:
        ValueError: The view would not lie inside `a`, or would not be aligned for its dtype.

    Example:
        >>> sa.view(sa.share(np.arange(4, dtype="i4")), 2, offset=8).tolist()
        [2, 3]
    """
    a = adapters.from_user(a)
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
    return adapters.for_user(memories.array_over(memories.span_of(a), full_shape, element, offset, steps))
