"""Page-locking host memory.

The driver refuses ranges that overlap. So what is registered is a whole mapping, or all of a private array's
owner, and it stays so while any range in it is pinned.
"""

import functools
import warnings
import weakref

import numpy as np

from shmarray._arrays import Array, layout, places
from shmarray._client import Mapping
from shmarray._errors import CudaError
from shmarray._gpu import driver, release
from shmarray._os import fork, memory

_Range = tuple[int, int]
# The range of `pin_whole`. It lies inside no array, so `unpin` never removes it.
_WHOLE = (0, 0)


class _Registration:
    def __init__(self, device: int, address: int) -> None:
        self.device, self.address = device, address
        self.ranges: set[_Range] = set()
        # For a private array. The callback unregisters the memory before NumPy frees it.
        self.owner: weakref.ref[Array] | None = None


# By the id of the mapping or the owner.
_registered: dict[int, _Registration] = {}
fork.at(fork.Step.FORGET_GPU, _registered.clear)


def _whole_of(array: Array) -> Mapping | Array:
    if (place := places.locate(array)) is not None:
        return place.memory
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def pin(array: Array) -> None:
    if array.nbytes:
        with fork.guard:
            ranges = _register(whole := _whole_of(array)).ranges
            ranges.add(layout.byte_range(array))
            # A loader waits for copies from a slot only if it pinned that slot itself, so it must not reuse this one.
            if isinstance(whole, Mapping) and _WHOLE not in ranges:
                whole.note_export()


def pin_whole(mapping: Mapping) -> None:
    """For as long as it is mapped. If the driver refuses, it stays pageable, which is slower and safe."""
    try:
        with fork.guard:
            _register(mapping).ranges.add(_WHOLE)
    except CudaError as error:
        warnings.warn(f"a batch could not be pinned: {error}", stacklevel=1)


def _register(whole: Mapping | Array) -> _Registration:
    if (found := _registered.get(id(whole))) is not None:
        return found
    if isinstance(whole, Mapping):
        if whole.descriptor.grows:
            raise ValueError("a growing container cannot be pinned; pin a shared copy of its array")
        start, stop = whole.address, whole.address + memory.round_up(whole.descriptor.size, memory.PAGE)
        # To pin a private mapping for writing would copy every page of it.
        read_only = whole.mode == "r"
    else:
        (start, stop), read_only = layout.byte_range(whole), isinstance(whole, np.memmap) and whole.mode == "r"
    registration = _Registration(driver.device_in_use(), start)
    driver.pin(registration.device, start, stop - start, read_only=read_only)
    _registered[id(whole)] = registration
    if isinstance(whole, Mapping):
        release.before_unmapping(whole, functools.partial(_unregister, id(whole)))
    else:
        registration.owner = weakref.ref(whole, functools.partial(_wait_and_unregister, id(whole)))
    return registration


def _unregister(key: int) -> None:
    if (registration := _registered.pop(key, None)) is not None:
        registration.owner = None
        driver.unpin(registration.device, registration.address)


def _wait_and_unregister(key: int, _: object = None) -> None:
    if key in _registered:
        try:
            release.wait_for_all_work()
        finally:
            _unregister(key)


def unpin(array: Array) -> None:
    whole, (start, stop) = _whole_of(array), layout.byte_range(array)
    with fork.guard:
        if (registration := _registered.get(id(whole))) is None:
            return
        registration.ranges = set(filter(lambda each: not start <= each[0] < each[1] <= stop, registration.ranges))
        if not registration.ranges:
            _wait_and_unregister(id(whole))
            if isinstance(whole, Mapping):
                release.before_unmapping(whole, None)


def is_pinned(array: Array) -> bool:
    return array.nbytes > 0 and id(_whole_of(array)) in _registered
