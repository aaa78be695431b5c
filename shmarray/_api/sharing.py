"""`share`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._client import store as stores
from shmarray._pickling import sharing

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class _Options(TypedDict, total=False):
    name: str | None
    dims: Iterable[str] | None
    keep: Keep
    version: str | None
    replace: bool
    copy: bool


@overload
def share(obj: T, *, device: Literal["cpu"] | None = None, **options: Unpack[_Options]) -> T: ...
@overload
def share(obj: object, *, device: object, **options: Unpack[_Options]) -> Any: ...
def share(
    obj: Any,
    *,
    name: str | None = None,
    device: object = None,
    dims: Iterable[str] | None = None,
    keep: Keep = NO_KEEP,
    version: str | None = None,
    replace: bool = False,
    copy: bool = False,
) -> Any:
    """Put an array, or any picklable object, in the store, and return a copy whose arrays are in shared memory.

    The name appears once all the data is there. Without a `keep`, the name and the memory go with the last view, so
    hold on to the result.

    Args:
        obj: Its arrays and tensors are shared. The rest is pickled, and each process gets its own copy of that.
        name: What other processes pass to `attach`.
        device: Where to move every array: "cpu", "cuda" or "cuda:N". None leaves each where it is.
        dims: For an array, a name for each axis.
        keep: How long the name outlives the last view: False, a `timedelta`, or True for until `unlink`.
        version: Any text, which `get_or_create` compares.
        replace: Take over a name that is in use, atomically. The old value's views stay valid. The new value gets
            its `keep`, unless you pass one.
        copy: Give every array memory of its own, even one that is in the store already or overlaps another.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.
        ValueError: The object has no array that could keep it alive, and no `keep`.

    Example:
        >>> graph = sa.share({"edges": np.arange(4), "title": "demo"}, name="graph")
        >>> sa.attach("graph")["edges"].tolist()
        [0, 1, 2, 3]
    """
    naming = arguments.naming(name, keep, replace)
    arguments.check_version(version)
    return sharing.put(stores.current(), obj, naming, version=version, dims=dims, copy=copy, device=device)[1]
