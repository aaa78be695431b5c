"""New shared arrays."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from shmarray._arrays import copying, cupy_arrays, devices, dtypes, layout, places, transfers
from shmarray._arrays.layout import Array, ShapeLike
from shmarray._arrays.memories import OnGpu, device_of
from shmarray._client import creation
from shmarray._client import store as stores
from shmarray._client.mapping import Mapping
from shmarray._errors import MismatchError
from shmarray._objects import arguments, packing, values
from shmarray._objects.arguments import Keep
from shmarray._objects.finding import attach

Order = Literal["C", "F"]


def new(
    shape: ShapeLike,
    dtype: object,
    fill: Array | Literal["zeros"] | None,
    name: str | None,
    device: object,
    order: str,
    dims: Iterable[str] | None,
    keep: Keep,
    *,
    classic: bool = False,
) -> Any:
    naming = arguments.naming(name, keep)
    ordinal = devices.resolve(device)
    if classic and ordinal is None:
        raise ValueError("a classic handle is for a GPU's memory, and the device is 'cpu'")
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    element, lanes = dtypes.resolve(dtype)
    if ordinal is not None:
        cupy_arrays.require_dtype(element)
        if isinstance(fill, str):
            fill = np.zeros((), element)
    entry = layout.packed_entry(layout.integers(shape, "shape") + lanes, element, order == "F", dims)
    if isinstance(fill, np.ndarray):
        try:
            fill = np.broadcast_to(fill.squeeze(tuple(range(fill.ndim - len(entry.shape)))), entry.shape)
        except ValueError:
            raise ValueError(f"a fill_value of shape {fill.shape} cannot fill {entry.shape}") from None
    size = math.prod(entry.shape) * element.itemsize
    descriptor = values.describe(packing.ARRAY, [entry], size, size, ordinal)

    def finish(value: Mapping) -> Any:
        array = places.array_at(value, value, entry)
        if isinstance(fill, np.ndarray):
            (copying.copy if ordinal is None else transfers.fill)(array, fill)
        return cupy_arrays.for_user(array)

    zeroed = isinstance(fill, str)
    return creation.create(stores.current(), descriptor, naming, (), finish, zeroed=zeroed, classic=classic)[1]


def empty(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Any:
    """A new shared array with unspecified contents. Without a name it travels by reference only.

    A name appears at once. To publish only when it is filled, leave it out and `share(a, name=...)` then.
    """
    return new(shape, dtype, None, name, device, order, dims, keep)


def zeros(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Any:
    """As `empty`, filled with zeros."""
    return new(shape, dtype, "zeros", name, device, order, dims, keep)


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
) -> Any:
    """As `empty`, filled with `fill_value` before the name appears. The dtype defaults to that value's."""
    fill = np.asarray(fill_value, None if dtype is None else dtypes.resolve(dtype)[0])
    return new(shape, fill.dtype if dtype is None else dtype, fill, name, device, order, dims, keep)


def empty_like(
    a: object,
    dtype: object = None,
    *,
    name: str | None = None,
    device: object = None,
    order: Order | None = None,
    dims: Iterable[str] | None = None,
    keep: Keep = False,
) -> Any:
    """As `empty`, with the shape of `a`, and its dtype, device and order unless they are given."""
    model = a if hasattr(a, "shape") and hasattr(a, "dtype") else np.asarray(a)
    model = cupy_arrays.from_user(model)
    if order is None:
        order = "F" if isinstance(model, np.ndarray) and layout.is_fortran(model) else "C"
    if device is None:
        device = devices.label(device_of(model)) if isinstance(model, np.ndarray) else getattr(model, "device", "cpu")
    return new(model.shape, model.dtype if dtype is None else dtype, None, name, device, order, dims, keep)


def empty_shared(
    name: str,
    shape: ShapeLike,
    dtype: object,
    device: object = "cpu",
    create: bool = True,
    *,
    timeout: float | None = 0,
) -> Any:
    """DGL's `EmptyShared`: create the named array, or with `create=False` attach it and check it.

    Creating a live name raises `ExistsError`; attaching another shape, dtype or device, `MismatchError`.
    """
    if name is None:
        raise TypeError("empty_shared needs a name; `empty` makes an array without one")
    if create:
        return empty(shape, dtype, name=name, device=device)
    ordinal = devices.resolve(device)
    element, lanes = dtypes.resolve(dtype)
    wanted = layout.integers(shape, "shape") + lanes
    found = attach(name, timeout=timeout)
    array, actual = cupy_arrays.from_user(found), f"a {type(found).__name__}"
    if type(array) in (np.ndarray, OnGpu):
        if (array.shape, array.dtype, device_of(array)) == (wanted, element, ordinal):
            return found
        actual = f"{array.dtype} {array.shape} on {devices.label(device_of(array))}"
    # The traceback keeps this frame, which must not keep the array.
    del found, array
    raise MismatchError(
        f"{name!r} is {actual}, not {element} {wanted} on {devices.label(ordinal)}; `attach` takes it as it is"
    )
