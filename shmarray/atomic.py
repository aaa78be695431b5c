"""Atomic operations on one element of an array or a tensor. They are sequentially consistent, and need no lock."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

import numpy as _np

from shmarray._arrays import atomics as _atomics, indexing as _indexing
from shmarray._core import core as _core
from shmarray._interop import adapters as _adapters

if _TYPE_CHECKING:
    from typing import Any, SupportsIndex

    Index = SupportsIndex | tuple[SupportsIndex, ...]

__all__ = ["add", "add_at", "compare_exchange", "exchange", "load", "store"]

_atomic, _ndarray, _ADD = _core.atomic, _np.ndarray, _atomics.ADD


def load(a: "Any", index: "Index") -> "Any":
    """Return one element, as a Python number.

    Args:
        a: A host array or tensor of native, aligned integers or floats of 32 or 64 bits.
        index: An integer, or a tuple with one for each axis.

    Raises:
        TypeError, ValueError: The array is not of that kind.
        IndexError: There is no such element.

    Example:
        >>> sa.atomic.load(sa.full((2, 2), 7), (0, 1))
        7
    """
    return _atomic(_atomics.LOAD, _adapters.plain_host_array(a), index, None, None)


def store(a: "Any", index: "Index", value: "Any") -> None:
    """Set one element.

    Args:
        a, index: As for `load`. The array must be writable.
        value: A number.

    Raises:
        TypeError, ValueError, IndexError, OverflowError: As for `load`, or `value` does not fit the dtype.

    Example:
        >>> sa.atomic.store(flags := sa.zeros(2, int), 1, 5)
        >>> flags.tolist()
        [0, 5]
    """
    _atomic(_atomics.STORE, _adapters.plain_host_array(a), index, value, None)


def add(a: "Any", index: "Index", value: "Any" = 1) -> "Any":
    """Add to one element, and return what it was before. Integers wrap around.

    Args:
        a, index: As for `load`. The array must be writable.
        value: A number. It may be negative even if the dtype is unsigned.

    Raises:
        TypeError, ValueError, IndexError, OverflowError: As for `load`, or `value` does not fit the dtype.

    Example:
        >>> counter = sa.zeros(1, int)
        >>> sa.atomic.add(counter, 0), sa.atomic.add(counter, 0)
        (0, 1)
    """
    return _atomic(_ADD, a if type(a) is _ndarray else _adapters.plain_host_array(a), index, value, None)


def exchange(a: "Any", index: "Index", value: "Any") -> "Any":
    """Set one element, and return what it was before.

    Args:
        a, index: As for `load`. The array must be writable.
        value: A number.

    Raises:
        TypeError, ValueError, IndexError, OverflowError: As for `load`, or `value` does not fit the dtype.

    Example:
        >>> sa.atomic.exchange(sa.ones(1), 0, 2.5)
        1.0
    """
    return _atomic(_atomics.EXCHANGE, _adapters.plain_host_array(a), index, value, None)


def compare_exchange(a: "Any", index: "Index", expected: "Any", value: "Any") -> "Any":
    """Set one element if it equals `expected`, and return what it was before.

    Args:
        a, index: As for `load`. The array must be writable.
        expected, value: Numbers. `expected` is not rounded to the dtype, and NaN equals nothing.

    Raises:
        TypeError, ValueError, IndexError, OverflowError: As for `load`, or `value` does not fit the dtype.

    Example:
        >>> owner = sa.zeros(1, int)
        >>> sa.atomic.compare_exchange(owner, 0, 0, 7), sa.atomic.compare_exchange(owner, 0, 0, 8)
        (0, 7)
    """
    return _atomic(_atomics.COMPARE_EXCHANGE, _adapters.plain_host_array(a), index, value, expected)


def add_at(a: "Any", indices: "Any", values: "Any") -> None:
    """As `np.add.at` on the first axis. Each element's addition is atomic, but the whole is not.

    Args:
        a: As for `add`.
        indices: Integers in a list or an array, which may repeat.
        values: They are broadcast to the shape of `a[indices]`.

    Raises:
        TypeError, ValueError, IndexError, OverflowError: As for `add`. Nothing has then been added.

    Example:
        >>> sa.atomic.add_at(counts := sa.zeros(3, int), [0, 2, 2], 1)
        >>> counts.tolist()
        [1, 0, 2]
    """
    array = _adapters.plain_host_array(a)
    _atomics.add_at(array, _indexing.rows_of(array, _adapters.readable(indices)), _adapters.on_host(values))
