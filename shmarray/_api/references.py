"""`Ref`: a reference that any pickler carries."""

import pickle
from datetime import timedelta
from typing import Generic, Literal, TypeVar

from shmarray._api import arguments
from shmarray._pickling import references

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Ref(Generic[T]):
    """A small reference to something shared, which any pickler carries. `ref` makes one."""

    __module__ = "shmarray"

    def __init__(self, message: bytes) -> None:
        self._message = message

    def get(self) -> T:
        """Attach the object that was referred to.

        Raises:
            NotFoundError: Its last view has gone.

        Example:
            >>> a = sa.full(2, 7)
            >>> sa.ref(a[1:]).get().tolist()
            [7]
        """
        obj: T = pickle.loads(self._message)
        return obj

    def __repr__(self) -> str:
        return f"<shmarray.Ref of {len(self._message)} bytes>"


def ref(obj: U, *, keep: Literal[False] | timedelta = False) -> Ref[U]:
    """Return a `Ref`, for Dask, Ray, Celery or anything else that would pickle a shared array as a copy.

    Args:
        obj: A shared object, or a view or a part of one.
        keep: How long the value stays after its last view. By default the `Ref` does not keep it alive.

    Raises:
        ValueError: `obj` is not in the store, or `keep` is True.

    Example:
        >>> import pickle
        >>> a = sa.zeros(1_000_000)
        >>> np.shares_memory(pickle.loads(pickle.dumps(sa.ref(a))).get(), a)
        True
    """
    seconds = arguments.keep_seconds(keep)
    if keep is True:  # type: ignore[comparison-overlap]
        raise ValueError("a Ref's keep must be a timedelta: nothing could release one that is kept for ever")
    return Ref(references.dumps(obj, seconds))
