"""New shared arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from shmarray._api import NO_KEEP, Keep, arguments, files
from shmarray._api.finding import attach
from shmarray._arrays import Array, OnGpu, ShapeLike, device_of, dtypes, layout
from shmarray._arrays.table import Table
from shmarray._client import store as stores
from shmarray._errors import ExistsError, MismatchError
from shmarray._gpu import interface as gpu
from shmarray._interop import adapters
from shmarray._pickling import making

if TYPE_CHECKING:
    from typing_extensions import Unpack

S = TypeVar("S", bound=np.generic)
Order = Literal["C", "F"]
Cpu = Literal["cpu"]
Path = str | bytes | os.PathLike[Any]


class Options(TypedDict, total=False):
    """For the overloads, which promise a NumPy array only on the host."""

    name: str | None
    order: Order
    dims: Iterable[str] | None
    keep: Keep
    replace: bool
    file: Path | None


def new(
    shape: ShapeLike,
    dtype: object,
    fill: Array | Literal["zeros"] | None,
    device: object,
    classic: bool = False,
    **options: Unpack[Options],
) -> Any:
    name, file, replace = options["name"], options.get("file"), options["replace"]
    naming = arguments.naming(name, options["keep"], replace and (name is not None or file is None))
    ordinal = gpu.resolve(device)
    if classic and ordinal is None:
        raise ValueError("a classic handle is for a GPU's memory, and the device is 'cpu'")
    if (order := options.get("order", "C")) not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    element, lanes = dtypes.resolve(dtype)
    if ordinal is not None:
        adapters.library("cupy").require_dtype(element)
        fill = np.zeros((), element) if isinstance(fill, str) else fill
    entry = layout.packed_entry(layout.integers(shape, "shape") + lanes, element, order == "F", options.get("dims"))
    table = Table(gpu.backing(ordinal, classic=classic))
    table.add_room(entry, math.prod(entry.shape) * element.itemsize)
    if isinstance(fill, np.ndarray):
        try:
            table.copies[0] = np.broadcast_to(fill.squeeze(tuple(range(fill.ndim - len(entry.shape)))), entry.shape)
        except ValueError:
            raise ValueError(f"a fill_value of shape {fill.shape} cannot fill {entry.shape}") from None
    if file is not None:
        if ordinal is not None:
            raise ValueError("an array in a file is on the host; leave out `file` or `device`")
        return files.make_npy(stores.current(), table, file, naming._replace(replace=replace), fortran=order == "F")
    return making.make(stores.current(), table, table.describe(), naming, zeroed=isinstance(fill, str))[1]


@overload
def empty(shape: ShapeLike, dtype: type[S] | np.dtype[S], *, device: Cpu = ..., **o: Unpack[Options]) -> NDArray[S]: ...
@overload
def empty(shape: ShapeLike, dtype: object = ..., *, device: Cpu = ..., **o: Unpack[Options]) -> NDArray[Any]: ...
@overload
def empty(shape: ShapeLike, dtype: object = ..., *, device: object, **o: Unpack[Options]) -> Any: ...
def empty(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    replace: bool = False,
    file: Path | None = None,
) -> Any:
    """Make a shared array whose contents are unspecified.

    The name appears at once. To publish the array only when it is filled, leave `name` out, and call
    `share(a, name=...)` afterwards.

    Args:
        shape: A length, or one for each axis.
        dtype: Any fixed-size NumPy dtype, "bfloat16", a torch dtype, or lanes such as "float32x4".
        name: What other processes pass to `attach`. Without one, they can only be sent the array.
        device: "cpu", "cuda" or "cuda:N". On a GPU the result is a CuPy array.
        order: "C" or "F", as in NumPy.
        dims: A name for each axis, which `info` gives back.
        keep: How long the name outlives the last view: False, a `timedelta`, or True for until `unlink`.
        replace: Take over a name that is in use, as in `share`, and a `file` that exists.
        file: The path of a new .npy file that is to have the array. It may be larger than memory, and it stays.

    Raises:
        ExistsError: The name is in use or the file exists, and `replace` is false.
        StoreFullError: There is no room. A full disk is an `OSError`.

    Example:
        >>> a = sa.empty((2, 3), np.float32, name="scratch")
        >>> sa.attach("scratch").shape
        (2, 3)
    """
    return new(shape, dtype, None, device, name=name, order=order, dims=dims, keep=keep, replace=replace, file=file)


@overload
def zeros(shape: ShapeLike, dtype: type[S] | np.dtype[S], *, device: Cpu = ..., **o: Unpack[Options]) -> NDArray[S]: ...
@overload
def zeros(shape: ShapeLike, dtype: object = ..., *, device: Cpu = ..., **o: Unpack[Options]) -> NDArray[Any]: ...
@overload
def zeros(shape: ShapeLike, dtype: object = ..., *, device: object, **o: Unpack[Options]) -> Any: ...
def zeros(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    replace: bool = False,
    file: Path | None = None,
) -> Any:
    """Make a shared array that is filled with zeros.

    Args:
        shape: A length, or one for each axis.
        dtype: Any fixed-size NumPy dtype, "bfloat16", a torch dtype, or lanes such as "float32x4".
        name: What other processes pass to `attach`. Without one, they can only be sent the array.
        device: "cpu", "cuda" or "cuda:N". On a GPU the result is a CuPy array.
        order: "C" or "F", as in NumPy.
        dims: A name for each axis, which `info` gives back.
        keep: How long the name outlives the last view: False, a `timedelta`, or True for until `unlink`.
        replace: Take over a name that is in use, as in `share`, and a `file` that exists.
        file: The path of a new .npy file that is to have the array. It may be larger than memory, and it stays.

    Raises:
        ExistsError: The name is in use or the file exists, and `replace` is false.
        StoreFullError: There is no room. A full disk is an `OSError`.

    Example:
        >>> sa.zeros(3, int).tolist()
        [0, 0, 0]
    """
    return new(shape, dtype, "zeros", device, name=name, order=order, dims=dims, keep=keep, replace=replace, file=file)


@overload
def ones(shape: ShapeLike, dtype: type[S] | np.dtype[S], *, device: Cpu = ..., **o: Unpack[Options]) -> NDArray[S]: ...
@overload
def ones(shape: ShapeLike, dtype: object = ..., *, device: Cpu = ..., **o: Unpack[Options]) -> NDArray[Any]: ...
@overload
def ones(shape: ShapeLike, dtype: object = ..., *, device: object, **o: Unpack[Options]) -> Any: ...
def ones(
    shape: ShapeLike,
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    replace: bool = False,
    file: Path | None = None,
) -> Any:
    """Make a shared array that is filled with ones before its name appears.

    Args:
        shape, dtype, name, device, order, dims, keep, replace, file: As for `empty`.

    Raises:
        ExistsError: The name is in use or the file exists, and `replace` is false.
        StoreFullError: There is no room. A full disk is an `OSError`.

    Example:
        >>> sa.ones(3, int).tolist()
        [1, 1, 1]
    """
    one = np.ones((), dtypes.resolve(dtype)[0])
    return new(shape, dtype, one, device, name=name, order=order, dims=dims, keep=keep, replace=replace, file=file)


@overload
def full(
    shape: ShapeLike, fill_value: object, dtype: type[S], *, device: Cpu = ..., **o: Unpack[Options]
) -> NDArray[S]: ...
@overload
def full(
    shape: ShapeLike, fill_value: object, dtype: object = ..., *, device: object = ..., **o: Unpack[Options]
) -> Any: ...
def full(
    shape: ShapeLike,
    fill_value: object,
    dtype: object = None,
    *,
    name: str | None = None,
    device: object = "cpu",
    order: Order = "C",
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    replace: bool = False,
    file: Path | None = None,
) -> Any:
    """Make a shared array that is filled with `fill_value` before its name appears.

    Args:
        fill_value: A scalar, or an array that can be broadcast to `shape`. Its dtype is the default.
        shape: A length, or one for each axis.
        dtype: Any fixed-size NumPy dtype, "bfloat16", a torch dtype, or lanes such as "float32x4".
        name: What other processes pass to `attach`. Without one, they can only be sent the array.
        device: "cpu", "cuda" or "cuda:N". On a GPU the result is a CuPy array.
        order: "C" or "F", as in NumPy.
        dims: A name for each axis, which `info` gives back.
        keep: How long the name outlives the last view: False, a `timedelta`, or True for until `unlink`.
        replace: Take over a name that is in use, as in `share`, and a `file` that exists.
        file: The path of a new .npy file that is to have the array. It may be larger than memory, and it stays.

    Raises:
        ExistsError: The name is in use or the file exists, and `replace` is false.
        StoreFullError: There is no room. A full disk is an `OSError`.

    Example:
        >>> sa.full(2, 7).tolist()
        [7, 7]
    """
    fill = np.asarray(fill_value, None if dtype is None else dtypes.resolve(dtype)[0])
    return new(
        shape,
        fill.dtype if dtype is None else dtype,
        fill,
        device,
        name=name,
        order=order,
        dims=dims,
        keep=keep,
        replace=replace,
        file=file,
    )


def empty_like(
    a: object,
    dtype: object = None,
    *,
    name: str | None = None,
    device: object = None,
    order: Order | None = None,
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    replace: bool = False,
) -> Any:
    """Make a shared array with the shape of `a`, whose contents are unspecified.

    Args:
        a: An array or a tensor. The result is a NumPy or CuPy array either way.
        dtype, device, order: As for `empty`. None takes that of `a`.
        name, dims, keep, replace: As for `empty`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.

    Example:
        >>> sa.empty_like(np.ones((2, 3), "f4")).dtype
        dtype('float32')
    """
    shape, dtype, device, order = _like(a, dtype, device, order)
    return new(shape, dtype, None, device, name=name, order=order, dims=dims, keep=keep, replace=replace)


def zeros_like(
    a: object,
    dtype: object = None,
    *,
    name: str | None = None,
    device: object = None,
    order: Order | None = None,
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    replace: bool = False,
) -> Any:
    """Make a shared array with the shape of `a`, filled with zeros.

    Args:
        a, dtype, name, device, order, dims, keep, replace: As for `empty_like`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.

    Example:
        >>> sa.zeros_like([1, 2]).tolist()
        [0, 0]
    """
    shape, dtype, device, order = _like(a, dtype, device, order)
    return new(shape, dtype, "zeros", device, name=name, order=order, dims=dims, keep=keep, replace=replace)


def _like(a: object, dtype: object, device: object, order: Order | None) -> tuple[ShapeLike, object, object, Order]:
    model = adapters.from_user(a if hasattr(a, "shape") and hasattr(a, "dtype") else np.asarray(a))
    is_array = isinstance(model, np.ndarray)
    if order is None:
        order = "F" if is_array and layout.is_fortran(model) else "C"
    if device is None:
        device = gpu.label(device_of(model)) if is_array else getattr(model, "device", "cpu")
    return model.shape, model.dtype if dtype is None else dtype, device, order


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

    Args:
        name, shape, dtype, device: As for `empty`.
        create: Whether to make the array, rather than attach it.
        timeout: When attaching, the seconds to wait for the name. None waits for ever.

    Raises:
        ExistsError: It is to be created, and the name is in use.
        NotFoundError: It is to be attached, and nothing has the name.
        MismatchError: The stored array has another shape, dtype or device.

    Example:
        >>> made = sa.empty_shared("features", (4, 2), "f4")
        >>> np.shares_memory(made, sa.empty_shared("features", (4, 2), "f4", create=False))
        True
    """
    if name is None:
        raise TypeError("empty_shared needs a name; `empty` makes an array without one")
    if create:
        try:
            return empty(shape, dtype, name=name, device=device)
        except ExistsError:
            raise ExistsError(
                f"the name {name!r} is in use. Pass `create=False` to attach it, or call `empty` with `replace=True` "
                "or `get_or_create`"
            ) from None
    ordinal = gpu.resolve(device)
    element, lanes = dtypes.resolve(dtype)
    wanted = layout.integers(shape, "shape") + lanes
    found = attach(name, timeout=timeout)
    array, actual = adapters.from_user(found), f"a {type(found).__name__}"
    if type(array) in (np.ndarray, OnGpu):
        if (array.shape, array.dtype, device_of(array)) == (wanted, element, ordinal):
            return found
        actual = f"{array.dtype} {array.shape} on {gpu.label(device_of(array))}"
    # The traceback keeps this frame, which must not keep the array.
    del found, array
    raise MismatchError(
        f"{name!r} is {actual}, not {element} {wanted} on {gpu.label(ordinal)}; `attach` takes it as it is"
    )
