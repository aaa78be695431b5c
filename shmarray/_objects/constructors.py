"""New shared arrays."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from shmarray._arrays import copying, devices, dtypes, layout, places
from shmarray._arrays.layout import Array, ShapeLike
from shmarray._client import creation
from shmarray._client import store as stores
from shmarray._client.mapping import Mapping
from shmarray._errors import MismatchError
from shmarray._objects import arguments, packing, values
from shmarray._objects.arguments import Keep
from shmarray._objects.finding import attach

Order = Literal["C", "F"]


def _new(
    shape: ShapeLike,
    dtype: object,
    fill: Array | Literal["zeros"] | None,
    name: str | None,
    device: object,
    order: str,
    dims: Iterable[str] | None,
    keep: Keep,
) -> Array:
    naming = arguments.naming(name, keep)
    devices.require_host(device)
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    element, lanes = dtypes.resolve(dtype)
    entry = layout.packed_entry(layout.integers(shape, "shape") + lanes, element, order == "F", dims)
    if isinstance(fill, np.ndarray):
        try:
            fill = np.broadcast_to(fill.squeeze(tuple(range(fill.ndim - len(entry.shape)))), entry.shape)
        except ValueError:
            raise ValueError(f"a fill_value of shape {fill.shape} cannot fill {entry.shape}") from None
    size = math.prod(entry.shape) * element.itemsize
    descriptor = values.describe(packing.ARRAY, [entry], size, size)

    def finish(value: Mapping) -> Array:
        array = places.array_at(value, value, entry)
        if isinstance(fill, np.ndarray):
            copying.copy(array, fill)
        return array

    return creation.create(stores.current(), descriptor, naming, (), finish, zeroed=isinstance(fill, str))[1]


def empty(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Array:
    """A new shared array with unspecified contents. Without a name it travels by reference only.

    A name appears at once. To publish only when it is filled, leave it out and `share(a, name=...)` then.
    """
    return _new(shape, dtype, None, name, device, order, dims, keep)


def zeros(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Array:
    """As `empty`, filled with zeros."""
    return _new(shape, dtype, "zeros", name, device, order, dims, keep)


def full(
    shape: ShapeLike,
    fill_value: object,
    dtype: object = None,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Array:
    """As `empty`, filled with `fill_value` before the name appears. The dtype defaults to that value's."""
    fill = np.asarray(fill_value, None if dtype is None else dtypes.resolve(dtype)[0])
    return _new(shape, fill.dtype if dtype is None else dtype, fill, name, device, order, dims, keep)


def empty_like(
    a: object,
    dtype: object = None,
    *,
    name: str | None = None,
    device: object = None,
    order: Order | None = None,
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Array:
    """As `empty`, with the shape of `a`, and its dtype, device and order unless they are given."""
    model = a if hasattr(a, "shape") and hasattr(a, "dtype") else np.asarray(a)
    if order is None:
        order = "F" if isinstance(model, np.ndarray) and layout.is_fortran(model) else "C"
    if device is None:
        device = getattr(model, "device", "cpu")
    return _new(model.shape, model.dtype if dtype is None else dtype, None, name, device, order, dims, keep)


def empty_shared(
    name: str,
    shape: ShapeLike,
    dtype: object,
    device: object = "cpu",
    create: bool = True,
    *,
    timeout: float | None = 0,
) -> Array:
    """DGL's `EmptyShared`: create the named array, or with `create=False` attach it and check it.

    Creating a live name raises `ExistsError`; attaching another shape or dtype, `MismatchError`.
    """
    if name is None:
        raise TypeError("empty_shared needs a name; `empty` makes an array without one")
    if create:
        return empty(shape, dtype, name=name, device=device)
    devices.require_host(device)
    element, lanes = dtypes.resolve(dtype)
    wanted = layout.integers(shape, "shape") + lanes
    found = attach(name, timeout=timeout)
    if type(found) is np.ndarray and found.shape == wanted and found.dtype == element:
        return found
    actual = f"{found.dtype} {found.shape}" if type(found) is np.ndarray else f"a {type(found).__name__}"
    # The traceback keeps this frame, which must not keep the array.
    del found
    raise MismatchError(f"{name!r} is {actual}, not {element} {wanted}; `attach` takes it as it is")
