"""Raw POSIX shared memory, as DGL, `multiprocessing.shared_memory` and C use it."""

import math
import operator

import numpy as np

from shmarray._api import arguments
from shmarray._arrays import Array, ShapeLike, dtypes, layout, places
from shmarray._client import Mode, posix
from shmarray._interop.adapters import array_of


def attach_posix(posix_name: str, shape: ShapeLike, dtype: object, *, offset: int = 0, mode: Mode = "r+") -> Array:
    """Return an array over a POSIX segment that another library made. shmarray never unlinks that segment.

    Args:
        posix_name: The name that was given to `shm_open`.
        shape, dtype: Those of the array, since such a segment does not record them.
        offset: The byte at which the array begins.
        mode: As for `attach`.

    Raises:
        NotFoundError: There is no such segment.
        MismatchError: The segment is too small.

    Example:
        >>> from multiprocessing.shared_memory import SharedMemory
        >>> theirs = SharedMemory(create=True, size=8)
        >>> sa.attach_posix(theirs.name, 2, "i4").tolist()
        [0, 0]
        >>> theirs.unlink()
    """
    arguments.check_mode(mode)
    element, lanes = dtypes.resolve(dtype)
    full_shape = layout.integers(shape, "shape") + lanes
    layout.check_shape(full_shape, element.itemsize)
    (offset,) = layout.integers(operator.index(offset), "offset")
    end = offset + math.prod(full_shape) * element.itemsize
    mapping = posix.map_segment(posix_name, mode, offset, end, f"{element} {full_shape}")
    array: Array = np.ndarray(full_shape, element, mapping, offset)  # type: ignore[arg-type, unused-ignore]
    array.flags.writeable = mode != "r"
    return array


def posix_name(a: object) -> str:
    """Return a name under which other libraries can `shm_open` a shared array. Its data is at offset 0.

    The name does not keep the array alive. The segment is longer than the data, and the rest must be left alone.

    Args:
        a: A whole, C-ordered shared array on the host.

    Raises:
        ValueError: It is a view, a part of an object, or in a store outside /dev/shm.
        StoreFullError: It did not fit in /dev/shm.

    Example:
        >>> a = sa.full(2, 7)
        >>> sa.attach_posix(sa.posix_name(a), 2, a.dtype).tolist()
        [7, 7]
    """
    array = array_of(a, "a")
    place = places.locate(array)
    if place is None or place.memory.device is not None:
        raise ValueError("only a shared host array can have a POSIX name; `share` it first")
    stored = place.memory.descriptor
    if stored.file is not None:
        raise ValueError("an array in a mapped file can have no POSIX name; give the other library the file's path")
    if stored.pickle or stored.grows or place.offset or array.nbytes != stored.size or not array.flags.c_contiguous:
        raise ValueError("only a whole C-ordered array, and no part of an object, can have a POSIX name; share a copy")
    return posix.add_name(place.memory)
