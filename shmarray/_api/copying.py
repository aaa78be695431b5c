"""The calls that copy, pin and protect a user's array or tensor, wherever it is."""

from typing import Any, TypeVar

import numpy as np

from shmarray._arrays import Array, device_of, places
from shmarray._gpu import interface as gpu
from shmarray._interop.adapters import array_of
from shmarray._pickling import pairing

T = TypeVar("T")


def copy_into(dst: Any, src: Any, *, stream: object = None) -> None:
    """Copy `src` into `dst`, each on the host or on a GPU. Large host copies run on several threads.

    Args:
        dst, src: NumPy arrays, CuPy arrays or tensors. Either may be strided, and they may overlap. Or two
            objects of one structure, such as `state_dict`s. All their arrays are checked before any is copied.
        stream: CuPy's, torch's, or a handle as an integer. The copy is queued there, and both arrays stay alive
            until it is done.

    Raises:
        MismatchError: They differ in shape or dtype, byte order apart. Or two objects differ in anything but the
            contents of their arrays.
        ValueError: `dst` is read-only.

    Example:
        >>> a = sa.zeros(3, int)
        >>> sa.copy_into(a, np.arange(3))
        >>> a.tolist()
        [0, 1, 2]
    """
    found = pairing.pairs(dst, src)
    for index in pairing.overwritten_sources(found) if len(found) > 1 else ():
        gpu.copy(snapshot := np.empty_like(found[index].src, subok=False), found[index].src)
        found[index] = found[index]._replace(src=snapshot)
    for _, target, source in found:
        if stream is None and device_of(target) is device_of(source) is None and places.may_overlap(target, source):
            np.copyto(target, source if np.may_share_memory(target, source) else source.copy())
        else:
            gpu.copy(target, source, stream)


def record_stream(a: Any, stream: object) -> None:
    """Keep the memory of `a` until the work that is now queued on `stream` has run, even if `a` is dropped.

    Args:
        a: A NumPy array, a CuPy array or a tensor.
        stream: CuPy's, torch's, or a handle as an integer.

    Raises:
        CudaError: There is no GPU, or the driver refused.

    Example:
        >>> sa.record_stream(sa.zeros(3), 0)  # needs a GPU
    """
    array = array_of(a, "a")
    gpu.keep_for_stream((a, array), array, stream)


def _on_host(a: object) -> Array:
    array = array_of(a, "a")
    if device_of(array) is not None:
        raise ValueError(f"only host memory can be pinned, and this is on cuda:{device_of(array)}")
    return array


def pin(a: T) -> T:
    """Page-lock an array in place, for this process, and return it.

    It stays locked until `unpin`, or until its memory is dropped.

    Args:
        a: A NumPy array, or a shared tensor on the host.

    Raises:
        CudaError: There is no GPU, or the driver refused.
        ValueError: It is on a GPU, a private tensor, or a part of a `Vector`.

    Example:
        >>> sa.is_pinned(sa.pin(sa.zeros(3)))  # needs a GPU
        True
    """
    array = _on_host(a)
    if array is not a and array.nbytes and places.locate(array) is None:
        raise ValueError("only a shared tensor can be pinned in place; `share` it, or use its `pin_memory()`")
    gpu.pin(array)
    return a


def unpin(a: object) -> None:
    """Undo `pin` of an array and of the views inside it. Memory stays locked while another view of it is pinned.

    Args:
        a: A NumPy array or a tensor on the host.

    Raises:
        ValueError: It is on a GPU.

    Example:
        >>> a = sa.pin(sa.zeros(3))  # needs a GPU
        >>> sa.unpin(a)
        >>> sa.is_pinned(a)
        False
    """
    gpu.unpin(_on_host(a))


def is_pinned(a: object) -> bool:
    """Return whether `pin`, or a loader, has page-locked the memory of an array in this process.

    Args:
        a: A NumPy array, a CuPy array or a tensor.

    Raises:
        TypeError: It is none of those.

    Example:
        >>> sa.is_pinned(sa.zeros(3))
        False
    """
    array = array_of(a, "a")
    return device_of(array) is None and gpu.is_pinned(array)
