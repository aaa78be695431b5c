"""shmarray for PyTorch."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

import numpy as _np

from shmarray._arrays import memories as _memories
from shmarray._interop import adapters as _adapters, torch as _tensors
from shmarray.data._torch import DataLoader

if _TYPE_CHECKING:
    from typing import Any

    from torch import Tensor

__all__ = ["DataLoader", "as_array", "as_tensor"]


def as_tensor(a: "Any") -> "Tensor":
    """Return a tensor over the same memory as an array, bfloat16 and float8 included.

    torch has no read-only flag, so a write to the tensor of a read-only shared array stays private to this process.

    Args:
        a: A NumPy or CuPy array.

    Raises:
        TypeError: torch has no such dtype.
        ValueError: The array has negative strides, or is not aligned.

    Example:
        >>> sa.torch.as_tensor(sa.full(2, 7))
        tensor([7, 7])
    """
    if not isinstance(array := _adapters.from_user(a), _np.ndarray):
        raise TypeError(f"as_tensor takes a NumPy array or a CuPy array, not {type(a).__name__}")
    return _tensors.tensor_of(array if type(array) is _memories.OnGpu else _np.asarray(array))


def as_array(t: "Tensor") -> "Any":
    """Return a NumPy or CuPy array over the same memory as a tensor, bfloat16 and float8 included.

    Args:
        t: A dense tensor. On the host, it can no longer be resized afterwards.

    Raises:
        TypeError: NumPy has no such dtype.
        ValueError: The tensor is sparse or nested.

    Example:
        >>> import torch
        >>> sa.torch.as_array(torch.ones(2, dtype=torch.bfloat16)).dtype
        dtype(bfloat16)
    """
    if not _adapters.is_tensor(t):
        raise TypeError(f"as_array takes a torch tensor, not {type(t).__name__}")
    array = _tensors.array_of(t)
    if not t.is_cuda:
        _tensors.forbid_resizing(t)
    return _adapters.for_user(array)
