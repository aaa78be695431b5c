"""shmarray for PyTorch."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

import numpy as _np

from shmarray._arrays import cupy_arrays as _cupy_arrays
from shmarray._objects import extras as _extras

_extras.require("torch")

from shmarray._objects import tensors as _tensors  # noqa: E402
from shmarray.data._torch import DataLoader  # noqa: E402

if _TYPE_CHECKING:
    from typing import Any

    from torch import Tensor


__all__ = ["DataLoader", "as_array", "as_tensor"]


def as_tensor(a: "Any") -> "Tensor":
    """A tensor over the same memory as the array `a`, bfloat16 and float8 included.

    torch has no read-only flag, so a write to the tensor of a read-only shared array stays private to this process.
    """
    if _cupy_arrays.is_cupy(a):
        return _tensors.tensor_of(_cupy_arrays.from_user(a))
    if not isinstance(a, _np.ndarray):
        raise TypeError(f"as_tensor takes a NumPy array or a CuPy array, not {type(a).__name__}")
    return _tensors.tensor_of(_np.asarray(a))


def as_array(t: "Tensor") -> "Any":
    """A NumPy or CuPy array over the same memory as the dense tensor `t`, bfloat16 and float8 included."""
    if not isinstance(t, _extras.require("torch").Tensor):
        raise TypeError(f"as_array takes a torch tensor, not {type(t).__name__}")
    array = _tensors.array_of(t)
    if t.is_cuda:
        return _cupy_arrays.for_user(array)
    # As `.numpy()` does, this fixes the storage's size, so that no resize can leave the array dangling.
    t.new_empty(0, dtype=_extras.require("torch").uint8).set_(t.untyped_storage()).numpy()
    return array
