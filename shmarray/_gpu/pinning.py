"""Page-locking host memory.

The driver refuses ranges that overlap. So what is registered is a whole mapping, or all of a private array's
owner, and it stays so while any range in it is pinned.
"""

import contextlib
import functools
import mmap
import warnings
from collections.abc import Callable

import numpy as np

from shmarray._arrays import Array, layout, places
from shmarray._client import Mapping
from shmarray._client.connection import ask
from shmarray._core import core
from shmarray._errors import CudaError, NotFoundError
from shmarray._gpu import captures, driver, release
from shmarray._os import memory, native, process
from shmarray._store import protocol

_Range = tuple[int, int]
# The range of `pin_whole`. It lies inside no array, so `unpin` never removes it.
_WHOLE = (0, 0)


class _Registration:
    def __init__(self, device: int, address: int, *, is_private: bool) -> None:
        self.device, self.address, self.is_private = device, address, is_private
        self.ranges: set[_Range] = set()


class Pins(process.State):
    def __init__(self) -> None:
        # By the id of the mapping or the owner.
        self.registered: dict[int, _Registration] = {}
        # Not the fork guard, which every call needs: the driver may take seconds to pin, and may wait for the GPU.
        self.lock = native.new_guard()


def _whole_of(array: Array) -> Mapping | Array:
    if (place := places.locate(array)) is not None:
        return place.memory
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def pin(array: Array) -> None:
    if array.nbytes:
        if not isinstance(whole := _whole_of(array), Mapping) and id(whole) not in process.current[Pins].registered:
            _finish_with_dropped_arrays()
        with process.current[Pins].lock():
            ranges = _register(whole).ranges
            ranges.add(layout.byte_range(array))
            # A loader waits for copies from a slot only if it pinned that slot itself, so it must not reuse this one.
            if isinstance(whole, Mapping) and _WHOLE not in ranges:
                whole.note_export()


def _finish_with_dropped_arrays() -> None:
    """One of them may lie in the same buffer; and a loop that pins must not get ahead of the freeing."""
    release.look_for_drops()
    registered = process.current[Pins].registered.copy()
    if any(each.is_private and not release.is_watched(key) for key, each in registered.items()):
        release.wait_for_dropped_memory()


def pin_whole(mapping: Mapping) -> None:
    """For as long as it is mapped. If the driver refuses, it stays pageable, which is slower and safe."""
    try:
        with process.current[Pins].lock():
            _register(mapping).ranges.add(_WHOLE)
    except CudaError as error:
        warnings.warn(f"a batch could not be pinned: {error}", stacklevel=1)


def _register(whole: Mapping | Array) -> _Registration:
    if (found := process.current[Pins].registered.get(id(whole))) is not None:
        return found
    if isinstance(whole, Mapping):
        if whole.descriptor.grows:
            raise ValueError("a growing container cannot be pinned; pin a shared copy of its array")
        if whole.descriptor.file is not None:
            raise ValueError("an array in a mapped file cannot be pinned; load it without `mmap`")
        start, stop = whole.address, whole.address + memory.round_up(whole.descriptor.size, memory.PAGE)
        if read_only := whole.mode == "r":
            if whole.has_stray_write():
                raise CudaError("this process has written to that read-only array, so pinning would copy all of it")
            _map_again(whole, is_shared=True)
    else:
        (start, stop), read_only = layout.byte_range(whole), _is_mapped_read_only(whole)
    registration = _Registration(driver.device_in_use(), start, is_private=not isinstance(whole, Mapping))
    try:
        driver.pin(registration.device, start, stop - start, read_only=read_only)
    except BaseException:
        _make_private_again(whole)
        raise
    process.current[Pins].registered[id(whole)] = registration
    _after_last_drop(whole, functools.partial(_unregister, id(whole)))
    return registration


def _after_last_drop(whole: Mapping | Array, undo: Callable[[], None] | None) -> None:
    if isinstance(whole, Mapping):
        release.before_unmapping(whole, undo)
    else:
        release.before_freeing(whole, undo)


def _is_mapped_read_only(array: Array) -> bool:
    owner = array.base.obj if isinstance(array.base, memoryview) else array.base
    if not isinstance(owner, mmap.mmap | core.Mapping) or array.flags.writeable:
        return False
    if not memoryview(owner).readonly:
        raise CudaError(
            "this read-only array may be a private mapping, as those of `attach_posix` are. Pinning would copy all "
            "its pages, and it would no longer see the writer; attach it with mode 'r+'"
        )
    return True


def _map_again(mapping: Mapping, *, is_shared: bool) -> None:
    """Mode "r" is a private mapping, and the kernel would copy each page of that to pin it, even for reading."""
    with ask(mapping.store, protocol.Open(mapping.id))[1][0] as file:
        mapping.map_over(0, mapping.descriptor.size, file.fileno(), is_shared, not is_shared)


def _make_private_again(whole: Mapping | Array) -> None:
    if isinstance(whole, Mapping) and whole.mode == "r":
        with contextlib.suppress(NotFoundError):
            _map_again(whole, is_shared=False)


def _unregister(key: int) -> None:
    if (registration := process.current[Pins].registered.pop(key, None)) is not None:
        driver.unpin(registration.device, registration.address)


def unpin(array: Array) -> None:
    whole, (start, stop) = _whole_of(array), layout.byte_range(array)
    with process.current[Pins].lock():
        if (registration := process.current[Pins].registered.get(id(whole))) is None:
            return
        registration.ranges = set(filter(lambda each: not start <= each[0] < each[1] <= stop, registration.ranges))
        if registration.ranges:
            return
    captures.wait_for_all()
    with process.current[Pins].lock():
        # Another thread may have pinned or unpinned it meanwhile.
        if not registration.ranges and process.current[Pins].registered.get(id(whole)) is registration:
            _unregister(id(whole))
            _after_last_drop(whole, None)
            _make_private_again(whole)


def is_pinned(array: Array) -> bool:
    return array.nbytes > 0 and id(_whole_of(array)) in process.current[Pins].registered
