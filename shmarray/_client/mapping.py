"""A segment mapped into this process, and the tables that find it again.

Dropping a `Mapping` is `munmap` in C and nothing else. No Python runs, so Ctrl-C, the garbage collector
and interpreter exit cannot get in the way. The tables hold weak references without callbacks, and are
cleaned as they grow.
"""

import bisect
import errno
import gc
import mmap
import weakref
from collections.abc import Callable
from typing import Literal, NoReturn

from shmarray._client import gpus, releaser
from shmarray._client.store import Store
from shmarray._errors import CudaError, StoreFullError
from shmarray._os import cuda_driver, fork, memory, procfs
from shmarray._os.files import File
from shmarray._store import protocol, sizes
from shmarray._store.descriptor import Descriptor

Mode = Literal["r+", "r", "c"]


class Mapping(mmap.mmap):
    """An anonymous reservation, with a segment's data mapped over it from offset `start`."""

    __slots__ = ("address", "anchors", "descriptor", "export_flag", "gpu", "id", "mode", "start", "store", "undo")

    store: Store
    id: str
    descriptor: Descriptor
    mode: Mode
    start: int
    address: int
    # By name, the values that were published over this memory here. They live as long as it does.
    anchors: "dict[str, Mapping] | None"
    # For memory that is recycled: the offset of a byte which, once set, means that it must not be.
    export_flag: int | None
    # If the data is on a GPU, `address` is there, and the one page that is mapped here only carries the hold.
    gpu: gpus.Opened | None
    undo: Callable[[], None]

    def undo_before_unmapping(self, undo: Callable[[], None] | None) -> None:
        """Have `undo` called after the last drop, once the GPU has done its work. None cancels that."""
        if undo is not None:
            releaser.start()
            self.undo = undo
        self.__class__ = Mapping if undo is None else _KnownToTheDriver

    def note_export(self) -> None:
        """Call it before a view is made that does not descend from this process's present ones."""
        if self.export_flag is not None:
            self[self.start + self.export_flag] = 1

    def close(self) -> NoReturn:
        raise BufferError("shared memory cannot be closed under its arrays; drop them instead")

    def was_modified(self, address: int, size: int) -> bool:
        """Whether this process sees other bytes there than the store has."""
        return self.mode == "c" and size > 0 and procfs.has_private_pages(address, size)


class _KnownToTheDriver(Mapping):
    __slots__ = ()
    __del__ = releaser.QUEUE_WHEN_DROPPED


_by_id: dict[tuple[str, Mode], weakref.ref[Mapping]] = {}
# In order of address.
_sorted: list[tuple[int, weakref.ref[Mapping]]] = []
# Not yet in `_sorted`: few mappings are ever looked for by address.
_unsorted: list[weakref.ref[Mapping]] = []
_clean_at = 64
# True while those two lists are searched or rearranged, under the fork guard. A signal handler or a finalizer that
# finds it so is in the middle of that, and only reads and appends.
_is_busy = False


def find(segment: str, mode: Mode) -> Mapping | None:
    """The mapping that this process already has. Copy-on-write ones are never handed out twice."""
    reference = _by_id.get((segment, mode))
    mapping = None if reference is None else reference()
    # One that awaits its release can no longer be saved from it.
    return None if mapping is None or gc.is_finalized(mapping) else mapping


def containing(address: int) -> Mapping | None:
    global _is_busy
    with fork.guard:
        if _is_busy:
            candidates = _all_references()
        else:
            try:
                _is_busy = True
                if _unsorted:
                    _sort()
                index = bisect.bisect_left(_sorted, (address + 1,))
                candidates = [_sorted[index - 1][1]] if index else []
            finally:
                _is_busy = False
    for reference in candidates:
        if (mapping := reference()) is not None and 0 <= address - mapping.address < max(mapping.descriptor.size, 1):
            return None if gc.is_finalized(mapping) else mapping
    return None


def _all_references() -> list[weakref.ref[Mapping]]:
    return [*_unsorted, *(reference for _, reference in _sorted)]


def map_gpu_segment(
    store: Store, held: protocol.Held, descriptor: Descriptor, mode: Mode, files: list[File]
) -> Mapping:
    """As `map_segment`, from the daemon's answer."""
    assert descriptor.gpu is not None
    if mode == "c":
        raise CudaError("a GPU has no copy-on-write; attach with mode 'r', and copy what you mean to change")
    mapping = map_segment(store, held.id, descriptor, mode, files[0].fileno())
    mapping.gpu = gpus.open_memory(descriptor.gpu, held, files[1:], writable=mode == "r+")
    mapping.undo_before_unmapping(mapping.gpu.close)
    mapping.address = mapping.gpu.address
    _register(mapping)
    return mapping


def map_segment(store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int) -> Mapping:
    """Map a held file. The mapping then carries the hold, and the descriptor may be closed."""
    length = descriptor.size if descriptor.size and descriptor.gpu is None else 1
    try:
        if length < memory.HUGE_PAGE:
            mapping = Mapping(-1, length, memory.RESERVATION)
            mapping.start, mapping.address = 0, memory.address_of(mapping)
        else:
            # Huge pages are used only where the address is aligned, in every process.
            mapping = Mapping(-1, length + memory.HUGE_PAGE, memory.RESERVATION)
            mapping.start = -memory.address_of(mapping) % memory.HUGE_PAGE
            mapping.address = memory.address_of(mapping) + mapping.start
        # "r" is private too, so that a library that ignores the read-only flag harms nobody.
        memory.map_over(mapping.address, length, fd, memory.SHARED if mode == "r+" else memory.COPY_ON_WRITE)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise _cannot_map(length) from None
        raise
    mapping.store, mapping.id, mapping.descriptor = store, segment, descriptor
    mapping.mode = mode
    mapping.anchors = mapping.export_flag = mapping.gpu = None
    if descriptor.gpu is None:
        _register(mapping)
    return mapping


def _register(mapping: Mapping) -> None:
    global _is_busy
    reference = weakref.ref(mapping)
    with fork.guard:
        if len(_unsorted) > _clean_at and not _is_busy:
            try:
                _is_busy = True
                _clean()
            finally:
                _is_busy = False
        _unsorted.append(reference)
        if mapping.mode != "c":
            _by_id[mapping.id, mapping.mode] = reference


def _sort() -> None:
    count = len(_unsorted)
    for reference in _unsorted[:count]:
        if (mapping := reference()) is not None:
            start, stop = mapping.address, mapping.address + (mapping.descriptor.size or 1)
            # Whatever began inside this range has been unmapped.
            first = bisect.bisect_left(_sorted, (start,))
            _sorted[first : bisect.bisect_left(_sorted, (stop,), first)] = [(start, reference)]
    del _unsorted[:count]
    if len(_sorted) + len(_by_id) > 4 * _clean_at:
        _clean()


def _clean() -> None:
    global _clean_at
    count = len(_unsorted)
    _unsorted[:count] = [reference for reference in _unsorted[:count] if reference() is not None]
    _sorted[:] = [entry for entry in _sorted if entry[1]() is not None]
    for key, reference in _by_id.copy().items():
        if reference() is None and _by_id[key] is reference:
            del _by_id[key]
    _clean_at = 2 * (len(_sorted) + len(_unsorted)) + 64


def _keep_child_from_driver() -> None:
    if cuda_driver.was_inherited():
        for reference in _all_references():
            if (mapping := reference()) is not None:
                mapping.undo_before_unmapping(None)
    releaser.forget()


fork.at(fork.Step.FORGET_GPU, _keep_child_from_driver)


def _cannot_map(length: int) -> StoreFullError:
    count, limit = procfs.mapping_count(), procfs.mapping_limit()
    if count + 8 >= limit:
        return StoreFullError(
            f"this process has {count} mappings and vm.max_map_count allows {limit}. Drop arrays, "
            "share many small ones as one object, or raise it with sysctl"
        )
    return StoreFullError(f"no address space for {sizes.show(length)}; see `ulimit -v` and vm.overcommit_memory")
