"""A segment mapped into this process, and the tables that find it again."""

import bisect
import errno
import gc
import os
import resource
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from shmarray._client.store import Store
from shmarray._core import core
from shmarray._errors import StoreFullError
from shmarray._os import memory, process, procfs
from shmarray._store import sizes, trailer
from shmarray._store.descriptor import ArrayEntry, Descriptor, decode_arrays

Mode = Literal["r+", "r", "c"]
T = TypeVar("T")
_WINDOW_STEP = 256 << 10


class Mapping(core.Mapping):
    """On a GPU, `address` is an address there, and the one page that is mapped here only keeps the hold."""

    __slots__ = ("__dict__", "descriptor", "id", "store")

    store: Store
    id: str
    descriptor: Descriptor
    mode: Mode
    # The GPU that has the data, or None if the host can read it; and on a GPU, its classic IPC handle if it has one.
    device: int | None = None
    classic_handle: bytes | None = None
    # By name, the values that this process published over this memory. They live as long as it does.
    aliases: "dict[str, Mapping] | None" = None
    # For a mapped file: whether the daemon has it open.
    is_file_kept = False
    # Only for a slot: the offset of the flag that tells its writer not to use it again.
    export_flag: int | None = None
    # Only for a slot: the base of the array that this process has borrowed to fill, until a reader may write to it.
    loan: "weakref.ref[Any] | None" = None
    # For a read-only mapping that `find` never gives: the one that it was made beside.
    origin: "Mapping | None" = None
    # For a segment that is only bytes: the value that they belong to, which an address alone would not tell.
    value: "weakref.ref[Mapping] | None" = None
    # The pid, and its count of page faults, when the mapping was last found to have no private write.
    clean_at_fault: tuple[int, int] | None = None
    # What the GPU driver must be told before this is unmapped; or an object that has it told afterwards.
    undo: object = None
    # What `ValueLock` has looked up.
    lock_keys: Any = None

    @property
    def extent(self) -> int:
        """How much of its data is at `address`. Of a growing segment, that may be only the start."""
        return min(self.descriptor.size, len(self)) if self.descriptor.grows else self.descriptor.size

    def is_outgrown(self) -> bool:
        return self.descriptor.grows and len(self) < min(
            trailer.GROWING_HEADER.unpack_from(self)[1], self.descriptor.size
        )

    def note_export(self) -> None:
        """Call it before another process or value gets a view of this memory, so that a slot is not reused under it."""
        if self.export_flag is not None:
            (self if self.origin is None else self.origin).write(self.export_flag, b"\1")

    def entries(self) -> list[ArrayEntry]:
        """The descriptor's `arrays`. A long list of them is read at the first call."""
        if (unread := self.descriptor.unread) is not None:
            self.descriptor.arrays = decode_arrays(self.read(*unread))
            self.descriptor.unread = None
        return self.descriptor.arrays

    def was_modified(self, address: int, size: int) -> bool:
        """Whether this process sees other bytes there than the store has."""
        if self.mode == "r+" or not size or self.device is not None:
            return False
        # A write in mode "r" is rare, so where the kernel will not say, we take it that there was none.
        return procfs.has_private_pages(address, size, if_unknown=self.mode == "c")

    def has_stray_write(self) -> bool:
        """For mode "r": whether a library such as torch has ignored the read-only flag, and so made a page private."""
        # The check takes longer the larger the mapping is. But such a write is a page fault, and those are counted.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = os.getpid(), usage.ru_minflt + usage.ru_majflt
        if self.device is not None or (faults == self.clean_at_fault and usage.ru_minflt):
            return False
        size = trailer.GROWING_HEADER.unpack_from(self)[1] if self.descriptor.grows else self.descriptor.size
        if size and procfs.has_private_pages(self.address, min(size, self.extent)):
            return True
        self.clean_at_fault = faults
        return False


class Mappings(process.State):
    is_inherited = True

    def __init__(self) -> None:
        self.by_id = core.WeakTable[tuple[str, Mode], Mapping]()
        # In order of address.
        self._sorted: list[tuple[int, weakref.ref[Mapping]]] = []
        # Not yet in `_sorted`: few mappings are ever looked for by address.
        self._unsorted: list[weakref.ref[Mapping]] = []
        self._clean_at = 64
        # True while those two lists are in use, under the guard. A signal handler or a finalizer that sees True has
        # interrupted that work, and may only read and append.
        self._is_busy = False

    def add(self, mapping: Mapping, store: Store, segment: str, descriptor: Descriptor) -> Mapping:
        """Record which segment a new mapping is, so that `find` and `containing` give it."""
        mapping.store, mapping.id, mapping.descriptor = store, segment, descriptor
        if len(self._unsorted) > self._clean_at:
            self._unless_busy(self._clean)
        self._unsorted.append(weakref.ref(mapping))
        if mapping.mode != "c":
            self.by_id[mapping.id, mapping.mode] = mapping
        return mapping

    def all(self) -> list[Mapping]:
        return _alive([*self._unsorted, *(reference for _, reference in self._sorted)])

    def containing(self, address: int) -> Mapping | None:
        candidates = self._unless_busy(self._last_before, address)
        for mapping in self.all() if candidates is None else candidates:
            if 0 <= address - mapping.address < max(mapping.extent, 1):
                return None if gc.is_finalized(mapping) else mapping
        return None

    def _unless_busy(self, work: Callable[..., T], *arguments: object) -> T | None:
        with process.guard():
            if self._is_busy:
                return None
            try:
                self._is_busy = True
                return work(*arguments)
            finally:
                self._is_busy = False

    def _last_before(self, address: int) -> list[Mapping]:
        if self._unsorted:
            self._sort()
        index = bisect.bisect_left(self._sorted, (address + 1,))
        return [mapping] if index and (mapping := self._sorted[index - 1][1]()) is not None else []

    def _sort(self) -> None:
        count, ordered = len(self._unsorted), self._sorted
        for mapping in _alive(self._unsorted[:count]):
            start, stop = mapping.address, mapping.address + (mapping.extent or 1)
            # Whatever began inside this range has been unmapped.
            first = bisect.bisect_left(ordered, (start,))
            ordered[first : bisect.bisect_left(ordered, (stop,), first)] = [(start, weakref.ref(mapping))]
        del self._unsorted[:count]
        if len(ordered) > 2 * self._clean_at:
            self._clean()

    def _clean(self) -> None:
        count = len(self._unsorted)
        self._unsorted[:count] = [reference for reference in self._unsorted[:count] if reference() is not None]
        self._sorted[:] = [entry for entry in self._sorted if entry[1]() is not None]
        self._clean_at = 2 * (len(self._sorted) + len(self._unsorted)) + 64


def _alive(references: list[weakref.ref[Mapping]]) -> list[Mapping]:
    return [mapping for reference in references if (mapping := reference()) is not None]


def find(segment: str, mode: Mode) -> Mapping | None:
    """The mapping that this process already has. One that has or may get private writes is never handed out again."""
    mapping = process.current[Mappings].by_id.get((segment, mode))
    # A finalized one is waiting for the GPU before it is unmapped, and that cannot be cancelled.
    if mapping is None or gc.is_finalized(mapping) or mapping.is_outgrown():
        return None
    return None if mode == "r" and mapping.has_stray_write() else mapping


def map_segment(store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int, least: int = 0) -> Mapping:
    """Under `ulimit -v`, a growing segment is mapped only somewhat beyond what is committed, or beyond `least`."""
    # A list of arrays that is read later must be mapped too, since the file is closed by then.
    length = sum(descriptor.unread) if descriptor.unread else descriptor.size or 1
    if descriptor.grows and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        committed = max(least, trailer.GROWING_HEADER.unpack(os.pread(fd, trailer.GROWING_HEADER.size, 0))[1])
        length = min(length, memory.round_up(committed + committed // 2 + 1, _WINDOW_STEP))
    return process.current[Mappings].add(map_file(fd, length, mode), store, segment, descriptor)


def map_file(fd: int, length: int, mode: Mode) -> Mapping:
    """Map the start of a file. The mapping then keeps the file's lock, and the descriptor may be closed."""
    try:
        return Mapping(fd, length, mode)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise _cannot_map(length) from None
        raise


def _cannot_map(length: int) -> StoreFullError:
    count, limit = procfs.mapping_count(), procfs.mapping_limit()
    if count + 8 >= limit:
        return StoreFullError(
            f"this process has {count} mappings and vm.max_map_count allows {limit}. Drop arrays, "
            "share many small ones as one object, or raise it with sysctl"
        )
    return StoreFullError(f"no address space for {sizes.show(length)}; see `ulimit -v` and vm.overcommit_memory")
