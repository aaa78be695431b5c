"""A segment mapped into this process, and the tables that find it again.

Dropping a `Mapping` is `munmap` in C and nothing else. No Python runs, so Ctrl-C, the garbage collector
and interpreter exit cannot get in the way. The tables hold weak references without callbacks, and are
cleaned as they grow.
"""

import bisect
import errno
import gc
import mmap
import os
import resource
import weakref
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from shmarray._client.store import Store
from shmarray._errors import StoreFullError
from shmarray._os import fork, memory, procfs, weak
from shmarray._store import sizes, trailer
from shmarray._store.descriptor import ArrayEntry, Descriptor, decode_arrays

if TYPE_CHECKING:
    from shmarray._client.backings import Backing

Mode = Literal["r+", "r", "c"]


class Mapping(mmap.mmap):
    """A range of addresses that we reserved, with a segment's data mapped over it from offset `start`."""

    __slots__ = (
        "address", "aliases", "backing", "clean_at_fault", "descriptor", "export_flag", "id", "is_file_kept",
        "loan", "mode", "origin", "start", "store", "undo", "value",
    )  # fmt: skip

    store: Store
    id: str
    descriptor: Descriptor
    backing: "Backing"
    mode: Mode
    start: int
    # Of the data. If the backing is a GPU, it is an address there, and the one page mapped here only keeps the hold.
    address: int
    # By name, the values that this process published over this memory. They live as long as it does.
    aliases: "dict[str, Mapping] | None"
    # For a mapped file: whether the daemon has it open.
    is_file_kept: bool
    # Only for a slot: the offset of the flag that tells its writer not to use it again.
    export_flag: int | None
    # Only for a slot: the base of the array that this process has borrowed to fill, until a reader may write to it.
    loan: "weakref.ref[Any] | None"
    # For a read-only mapping that `find` never gives: the one that it was made beside.
    origin: "Mapping | None"
    # For a segment that is only bytes: the value that they belong to, which an address alone would not tell.
    value: "weakref.ref[Mapping] | None"
    # The pid, and its count of page faults, when the mapping was last found to have no private write.
    clean_at_fault: tuple[int, int] | None
    # What the GPU driver must be told before this is unmapped; or an object that has it told afterwards.
    undo: object

    def note_export(self) -> None:
        """Call it before another process or value gets a view of this memory, so that a slot is not reused under it."""
        if self.export_flag is not None:
            target = self if self.origin is None else self.origin
            target[target.start + self.export_flag] = 1

    def entries(self) -> list[ArrayEntry]:
        """The descriptor's `arrays`. A long list of them is read at the first call."""
        if (unread := self.descriptor.unread) is not None:
            self.descriptor.arrays = decode_arrays(self[self.start + unread[0] : self.start + sum(unread)])
            self.descriptor.unread = None
        return self.descriptor.arrays

    def close(self) -> NoReturn:
        raise BufferError("shared memory cannot be closed under its arrays; drop them instead")

    def was_modified(self, address: int, size: int) -> bool:
        """Whether this process sees other bytes there than the store has."""
        if self.mode == "r+" or not size or self.backing.device is not None:
            return False
        # A write in mode "r" is rare, so where the kernel will not say, we take it that there was none.
        return procfs.has_private_pages(address, size, if_unknown=self.mode == "c")

    def has_stray_write(self) -> bool:
        """For mode "r": whether a library such as torch has ignored the read-only flag, and so made a page private."""
        # The check takes longer the larger the mapping is. But such a write is a page fault, and those are counted.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = os.getpid(), usage.ru_minflt + usage.ru_majflt
        if self.backing.device is not None or (faults == self.clean_at_fault and usage.ru_minflt):
            return False
        size = (
            trailer.GROWING_HEADER.unpack_from(self, self.start)[1] if self.descriptor.grows else self.descriptor.size
        )
        if size and procfs.has_private_pages(self.address, min(size, self.descriptor.size)):
            return True
        self.clean_at_fault = faults
        return False


_by_id: dict[tuple[str, Mode], weakref.ref[Mapping]] = {}
# In order of address.
_sorted: list[tuple[int, weakref.ref[Mapping]]] = []
# Not yet in `_sorted`: few mappings are ever looked for by address.
_unsorted: list[weakref.ref[Mapping]] = []
_clean_at = 64
# True while those two lists are in use, under the fork guard. A signal handler or a finalizer that sees True has
# interrupted that work, and may only read and append.
_is_busy = False


def find(segment: str, mode: Mode) -> Mapping | None:
    """The mapping that this process already has. One that has or may get private writes is never handed out again."""
    reference = _by_id.get((segment, mode))
    mapping = None if reference is None else reference()
    # A finalized one is waiting for the GPU before it is unmapped, and that cannot be cancelled.
    if mapping is None or gc.is_finalized(mapping) or (mode == "r" and mapping.has_stray_write()):
        return None
    return mapping


def containing(address: int) -> Mapping | None:
    global _is_busy
    with fork.guard:
        if _is_busy:
            candidates = all_references()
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


def all_references() -> list[weakref.ref[Mapping]]:
    return [*_unsorted, *(reference for _, reference in _sorted)]


def map_file(fd: int, length: int, mode: Mode) -> Mapping:
    """Map the start of a file. The mapping then keeps the file's lock, and the descriptor may be closed."""
    try:
        # Huge pages are used only where the address is aligned, in every process.
        is_large = length >= memory.HUGE_PAGE
        mapping = Mapping(-1, length + memory.HUGE_PAGE * is_large, memory.RESERVATION)
        reserved = memory.address_of(mapping)
        mapping.start = start = -reserved % memory.HUGE_PAGE if is_large else 0
        # "r" is private too, so that a library that ignores the read-only flag harms nobody.
        memory.map_over(reserved + start, length, fd, memory.SHARED if mode == "r+" else memory.COPY_ON_WRITE)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise _cannot_map(length) from None
        raise
    mapping.address, mapping.mode = reserved + start, mode
    return mapping


def register(mapping: Mapping, store: Store, segment: str, descriptor: Descriptor, backing: "Backing") -> Mapping:
    """Record which segment a new mapping is, so that `find` and `containing` give it."""
    global _is_busy
    mapping.store, mapping.id, mapping.descriptor, mapping.backing = store, segment, descriptor, backing
    mapping.aliases = mapping.export_flag = mapping.loan = mapping.origin = mapping.value = None
    mapping.clean_at_fault, mapping.is_file_kept = None, False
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
            _by_id[segment, mapping.mode] = reference
    return mapping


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
    weak.prune_list(_unsorted)
    _sorted[:] = [entry for entry in _sorted if entry[1]() is not None]
    weak.prune_dict(_by_id)
    _clean_at = 2 * (len(_sorted) + len(_unsorted)) + 64


def _cannot_map(length: int) -> StoreFullError:
    count, limit = procfs.mapping_count(), procfs.mapping_limit()
    if count + 8 >= limit:
        return StoreFullError(
            f"this process has {count} mappings and vm.max_map_count allows {limit}. Drop arrays, "
            "share many small ones as one object, or raise it with sysctl"
        )
    return StoreFullError(f"no address space for {sizes.show(length)}; see `ulimit -v` and vm.overcommit_memory")
