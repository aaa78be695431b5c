"""`cached`: which samples belong to a data set, also after the program has changed it."""

import contextlib
import operator
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._api.references import Ref, ref
from shmarray._arrays import Array
from shmarray._errors import NotFoundError
from shmarray._pickling import records
from shmarray.data import _code, _identity, _samples
from shmarray.data._fetching import BatchReader, is_iterable_style
from shmarray.data._samples import Samples, Stored
from shmarray.data._watching import Watch

T = TypeVar("T", covariant=True)

if TYPE_CHECKING:
    # torch's loaders need only the two methods, but their annotations ask for this class.
    from torch.utils.data import Dataset as _Dataset

    class _MapStyle(Protocol[T]):
        def __getitem__(self, index: int, /) -> T: ...

else:
    _Dataset = Generic


def cached(
    dataset: "_MapStyle[T]",
    name: str,
    *,
    version: str | None = None,
    keep: Keep = NO_KEEP,
    max_bytes: int | None = None,
    directory: "str | os.PathLike[str] | None" = None,
) -> "_Cached[T]":
    """Wrap a data set so that each sample is computed once, for all workers, epochs and jobs that use `name`.

    Each read gives a private copy. Put random augmentation outside the cache, where it may work in place.

    Args:
        dataset: One with `__getitem__` and `__len__`.
        name: The name of the cache in the store.
        version: Without one, the cache is that of the data set's class, code and state. With one, you vouch for the
            samples: change it when they change. A cache of another data set or version is replaced.
        keep: As for `share`.
        max_bytes: Past this, or when the store is full, the remaining samples are computed each time.
        directory: Keep the samples in a file there, past the size of memory and past a restart. It leaves free a
            tenth of the disk, up to 10 GiB. The samples are unpickled, so use only a directory that you trust.

    Raises:
        MismatchError: The name belongs to something else, or to a cache of this version and another length.
        TypeError: The data set is only iterable, or it cannot be identified and there is no `version`.
        FormatError: The file in `directory` is of a later release.

    Example:
        >>> dataset = sa.data.cached([np.ones(2), np.zeros(2)], "samples")
        >>> dataset[0].tolist()
        [1.0, 1.0]
    """
    if is_iterable_style(dataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f"only a data set with `__getitem__` and `__len__` can be cached, not {type(dataset).__name__}")
    if max_bytes is not None and operator.index(max_bytes) < 0:
        raise ValueError(f"max_bytes cannot be negative: {max_bytes}")
    arguments.check_version(version)
    options: dict[str, Any] = {"version": version, "keep": keep, "max_bytes": max_bytes}
    if directory is not None:
        options["directory"] = os.path.abspath(os.path.expanduser(os.fsdecode(directory)))
    cache: _Cached[T] = _Cached(dataset, name, options)
    if version is None:
        cache._identify()
    else:
        cache._open(version)
    return cache


class _Cached(_Dataset[T], _identity.Wrapper):
    _samples: Samples
    # The version that it began with and the one that it has now: the user's, or the data set's identity.
    _first: str | None = None
    _version: str | None = None
    # None while the user vouches for the samples, and has got nothing through which to change them.
    _watch: Watch | None = None
    _surroundings: dict[_identity.Path, bytes] | None = None
    _is_suspect = False
    _name: str
    _options: dict[str, Any]
    _batches: BatchReader

    def __init__(self, dataset: Any, name: str, options: dict[str, Any]) -> None:
        vars(self).update(_dataset=dataset, _name=name, _options=options, _batches=BatchReader(dataset))

    def __reduce__(self) -> Any:
        stored = self._current().stored
        known = self._first, self._version, self._surroundings, self._watch is not None
        return _restore, (self._dataset, ref(stored), self._name, {**self._options, "known": known})

    def __getattr__(self, name: str) -> Any:
        # Only if the data set has it. A wrapper that passes on its attributes would otherwise be gone around.
        if name == "__getitems__" and self._batches.reads_at_once:
            return self._get_batch
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._dataset, name)
        if self._watch is None and not isinstance(found, str | int | float | None):
            vars(self)["_watch"] = Watch(self._dataset)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"setting {name!r} would not change the samples that are cached already. Apply it to what the cache "
            "returns, or set it on the data set before caching that"
        )

    def __len__(self) -> int:
        return self._current().length

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> T:
        samples = self._current()
        return samples.one(_position(index, samples.length), self._compute_each)  # type: ignore[no-any-return]

    def _get_batch(self, indices: Sequence[int]) -> list[T]:
        samples = self._current()
        return samples.many([_position(index, samples.length) for index in indices], self._compute_batch)

    def _find_records(self, positions: Array) -> records.Found | None:
        return self._current().find_records(positions)

    def _compute_each(self, indices: list[int]) -> Sequence[Any]:
        with self._reading():
            return [self._dataset[index] for index in indices]

    def _compute_batch(self, indices: list[int]) -> Sequence[Any]:
        with self._reading():
            return self._batches.read(indices)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._watch is None else self._watch.reading()

    def _identity(self) -> object:
        return self._current().length, self._name, self._version

    def _current(self) -> Samples:
        if self._watch is not None and (self._is_suspect or self._watch.has_changed()):
            self._identify()
        return self._samples

    def _identify(self) -> None:
        try:
            identity = _identity.identify(self._dataset)
        except _identity.UnidentifiedError:
            if self._options["version"] is None:
                raise
            # The user has given a version already, and it no longer holds.
            identity = _identity.Identity(f"data set {os.urandom(16).hex()}", [], {})
        if identity.digest != self._version:
            self._open(identity.digest)
        watch = Watch(self._dataset, identity.names)
        vars(self).update(_surroundings=identity.surroundings, _watch=watch, _is_suspect=False)

    def _open(self, version: str) -> None:
        name, options, first = self._name, self._options, version if self._first is None else self._first
        keep, max_bytes = options["keep"], options["max_bytes"]
        if version != first:
            # Not in place of the first, which other jobs may be using, and which the next run will begin with.
            name, keep = f"{name[:40]} {zlib.crc32(ascii(name).encode()):08x} changed", NO_KEEP
        stored = _samples.find(name, version, len(self._dataset), keep, max_bytes, options.get("directory"))
        vars(self).update(_samples=Samples(stored, max_bytes), _first=first, _version=version)


def _position(index: int, length: int) -> int:
    if not -length <= (index := operator.index(index)) < length:
        raise IndexError(f"index {index} is out of range for a data set of {length}")
    return index % length


def _restore(dataset: Any, reference: Ref[Stored], name: str, options: dict[str, Any]) -> _Cached[Any]:
    """Pickles name this. The data set's state comes with them, but the code and the globals are this process's."""
    first, version, surroundings, is_watched = options.pop("known", (options["version"],) * 2 + (None, False))
    cache: _Cached[Any] = _Cached(dataset, name, options)
    vars(cache).update(_first=first, _surroundings=surroundings)
    try:
        vars(cache).update(_samples=Samples(reference.get(), options["max_bytes"]), _version=version)
    except NotFoundError:
        if version is None or version != options["version"]:
            cache._identify()
            return cache
        cache._open(version)
    if is_watched:
        is_suspect = not _identity.has_same_surroundings(surroundings or {})
        vars(cache).update(_watch=Watch(dataset, map(_code.find, surroundings or ())), _is_suspect=is_suspect)
    return cache
