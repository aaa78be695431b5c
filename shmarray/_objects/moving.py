"""The calls that copy, pin and protect a user's array or tensor, wherever it is."""

from typing import Any, TypeVar

import numpy as np

from shmarray._arrays import copying, cupy_arrays, pinning, places, transfers
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import device_of
from shmarray._client import releaser
from shmarray._errors import MismatchError
from shmarray._objects.kinds import KINDS, Kind

T = TypeVar("T")


def array_from(obj: Any, what: str) -> Array:
    if KINDS[type(obj)] is Kind.TENSOR:
        from shmarray._objects import tensors

        return tensors.array_of(obj)
    array = cupy_arrays.from_user(obj)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{what} must be a NumPy array, a CuPy array or a tensor, not {type(obj).__name__}")
    return array


def copy_into(dst: Any, src: Any, *, stream: object = None) -> None:
    """Copy `src` into `dst`, each on the host or on a GPU. Large host copies run on several threads.

    They must agree in shape and dtype, byte order apart. Either may be strided, and they may overlap. With a
    `stream` (CuPy's, torch's or an integer) the copy is queued there, and both stay alive until it is done.
    """
    dst, src = array_from(dst, "dst"), array_from(src, "src")
    if dst.shape != src.shape or not np.can_cast(src.dtype, dst.dtype, "equiv"):
        raise MismatchError(f"cannot copy {src.dtype} {src.shape} into {dst.dtype} {dst.shape}")
    if not dst.flags.writeable:
        raise ValueError("dst is read-only")
    if stream is not None:
        transfers.copy_on(*transfers.resolve_stream(stream, dst, src), dst, src)
    elif device_of(dst) is device_of(src) is None and places.may_overlap(dst, src):
        np.copyto(dst, src if np.may_share_memory(dst, src) else src.copy())
    else:
        copying.copy(dst, src)


def record_stream(a: Any, stream: object) -> None:
    """Keep `a`'s memory until the work that is by now queued on `stream` has run, even if `a` is dropped."""
    array = array_from(a, "a")
    handle, device = transfers.resolve_stream(stream, array)
    releaser.keep_until_done((a, array), device, handle)


def _on_host(a: object) -> Array:
    array = array_from(a, "a")
    if device_of(array) is not None:
        raise ValueError(f"only host memory can be pinned, and this is on cuda:{device_of(array)}")
    return array


def pin(a: T) -> T:
    """Page-lock `a` in place, for this process, until `unpin` or until its memory is dropped. Returns `a`."""
    array = _on_host(a)
    if array is not a and array.nbytes and places.locate(array) is None:
        raise ValueError("only a shared tensor can be pinned in place; `share` it, or use its `pin_memory()`")
    pinning.pin(array)
    return a


def unpin(a: object) -> None:
    """Undo `pin` of `a` and of views inside it. The memory stays locked while another view of it is pinned."""
    pinning.unpin(_on_host(a))


def is_pinned(a: object) -> bool:
    """Whether `pin`, or a loader, has page-locked `a`'s memory in this process."""
    array = array_from(a, "a")
    return device_of(array) is None and pinning.is_pinned(array)
