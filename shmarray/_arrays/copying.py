"""Copies between arrays, threaded when they are large."""

import numpy as np

from shmarray._arrays import Array
from shmarray._client import parallel


def copy(dst: Array, src: Array) -> None:
    """Copy between host arrays of one shape that do not overlap."""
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
