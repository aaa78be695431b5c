"""Copies between arrays, threaded when they are large."""

import numpy as np

from shmarray._arrays import places
from shmarray._arrays.layout import Array
from shmarray._arrays.views import require_array
from shmarray._client import parallel
from shmarray._errors import CudaError, MismatchError


def copy_into(dst: Array, src: Array, *, stream: object = None) -> None:
    """Copy `src` into `dst`, on several threads if they are large.

    They must agree in shape and dtype, byte order apart. Either may be strided, and they may overlap.
    """
    require_array(dst, "dst")
    require_array(src, "src")
    if stream is not None:
        raise CudaError("cannot use a stream: this release stores host arrays only")
    if dst.shape != src.shape or not np.can_cast(src.dtype, dst.dtype, "equiv"):
        raise MismatchError(f"cannot copy {src.dtype} {src.shape} into {dst.dtype} {dst.shape}")
    if not dst.flags.writeable:
        raise ValueError("dst is read-only")
    if np.may_share_memory(dst, src):
        np.copyto(dst, src)
    else:
        copy(dst, src.copy() if _are_aliases(dst, src) else src)


def _are_aliases(dst: Array, src: Array) -> bool:
    """Whether they are two mappings of one segment, an overlap that NumPy cannot see."""
    one, other = places.locate(dst), places.locate(src)
    if one is None or other is None:
        return False
    return one.memory is not other.memory and one.memory.id == other.memory.id


def copy(dst: Array, src: Array) -> None:
    """Copy between arrays of one shape that do not overlap."""
    threads = parallel.thread_count(dst.nbytes)
    if threads == 1 or dst.dtype.hasobject:
        np.copyto(dst, src)
        return
    steps = max(threads, dst.nbytes // parallel.BYTES_PER_STEP)
    # The slowest axis that can be cut gives each thread whole runs of memory.
    axis = max(range(dst.ndim), key=lambda i: (dst.shape[i] >= steps, abs(dst.strides[i])), default=None)
    if axis is None:
        np.copyto(dst, src)
        return
    pairs = list(zip(np.array_split(dst, steps, axis), np.array_split(src, steps, axis), strict=True))
    parallel.for_each(lambda pair: np.copyto(*pair), pairs, threads)
