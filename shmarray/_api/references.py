"""`Ref`: a reference that any pickler carries."""

import os
from datetime import timedelta
from typing import Any, Generic, Literal, TypeVar

from shmarray._api import arguments
from shmarray._client import signed_text, store as stores
from shmarray._errors import NotFoundError
from shmarray._pickling import moved, references

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Ref(Generic[T]):
    """A small reference to something shared, which any pickler carries. `ref` makes one.

    `str` turns it into one word of text, for JSON or a command line, and `Ref.parse` turns that back.
    """

    __module__ = "shmarray"

    # A stored one may have none.
    _store_path = b""

    def __init__(self, message: bytes, store_path: bytes = b"") -> None:
        self._message, self._store_path = message, store_path

    @staticmethod
    def parse(text: str) -> "Ref[Any]":
        """Return the `Ref` whose `str` is `text`.

        The text is signed with a secret of its store. So text that another user made up runs no code here, and its
        `get` raises `NotFoundError`.

        Args:
            text: What `str(ref)` gave.

        Raises:
            ValueError: It is not the text of a `Ref`, or it is damaged.

        Example:
            >>> a = sa.full(2, 7)
            >>> sa.Ref.parse(str(sa.ref(a))).get().tolist()
            [7, 7]
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        store_path, message = signed_text.decode(text)
        return Ref(message, store_path)

    def get(self) -> T:
        """Attach the object that was referred to.

        Raises:
            NotFoundError: Its last view has gone.

        Example:
            >>> a = sa.full(2, 7)
            >>> sa.ref(a[1:]).get().tolist()
            [7]
        """
        if not self._message:
            raise NotFoundError(
                f"the referenced array is not in the store {os.fsdecode(self._store_path)!r}. That store has been "
                "empty since the Ref's text was made, or the text is another machine's or user's"
            )
        obj: T = moved.loads(self._message)
        return obj

    def __str__(self) -> str:
        return signed_text.encode(self._store_path or stores.current().raw_path, self._message)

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
    return Ref(*references.dumps(obj, seconds))
