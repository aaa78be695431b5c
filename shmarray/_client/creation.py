"""Making a segment, and giving it a name once it is whole."""

import contextlib
import errno
import math
import mmap
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from shmarray._client import anchors, pages
from shmarray._client.connection import ask
from shmarray._client.mapping import Mapping, map_gpu_segment, map_segment
from shmarray._client.store import Store
from shmarray._errors import CudaError, NotFoundError, StoreFullError
from shmarray._os import limits, memory
from shmarray._os.files import NO_ROOM, File, write_all
from shmarray._store import holds, launch, protocol, sizes, trailer
from shmarray._store.descriptor import Descriptor

T = TypeVar("T")

_ATTEMPTS = 3
# Starting CUDA on a machine with many GPUs may take most of a minute.
_GPU_SECONDS = 120.0
_LEFT_FOR_PYTHON = 16 << 20
_WORTH_MEASURING = 32 << 20

# Bytes that this process has asked for since it last looked at how much memory is left.
_unmeasured = 0


class Naming(NamedTuple):
    """How a value is to be published."""

    name: str | None = None
    keep: float = 0.0
    replace: bool = False


def create(
    store: Store,
    value: Descriptor,
    naming: Naming,
    pieces: Sequence[pages.Piece],
    finish: Callable[[Mapping], T],
    *,
    zeroed: bool = False,
    classic: bool = False,
) -> tuple[Mapping, T]:
    """A new segment, held, committed and published. It is refused at once if its name is taken.

    `finish` completes the data, and may shorten an object's descriptor. The caller must hold what `value` refers to.
    `zeroed` is for host memory, and `classic` for a GPU's.
    """
    name, keep, replace = naming
    tail, claim, attempts_left = trailer.build(value, name, keep), None if replace else name, _ATTEMPTS
    while True:
        if value.gpu is None:
            request = protocol.Create(value.size + len(tail), claim, 0 if zeroed else value.size)
            if value.size >= protocol.SMALLEST_REUSED:
                request.cgroup = limits.cgroup_identity()
            file, mapping = _allocate_on_host(store, request, value, tail, pieces)
        else:
            file, mapping = _allocate_on_gpu(store, value, claim, classic, tail)
        with file:
            result = finish(mapping)
            if value.pickle is not None:
                write_all(file.fileno(), trailer.build(value, name, keep, len(tail)), value.size)
        # After the trailer, which is how the daemon finds these holds again.
        for part in value.refers:
            add_hold(store, part, holds.PartOf(mapping.id))
        try:
            if name is not None:
                publish(mapping, naming)
            return mapping, result
        except NotFoundError:
            # It was in the vault, and the daemon died meanwhile.
            del mapping, result
            if not (attempts_left := attempts_left - 1):
                raise


def _allocate_on_gpu(
    store: Store, value: Descriptor, claim: str | None, classic: bool, tail: bytes
) -> tuple[File, Mapping]:
    assert value.gpu is not None
    worker = launch.gpu_worker_command(), launch.gpu_worker_environment()
    while True:
        made, (hold,) = ask(store, protocol.Create(value.size + len(tail), claim, overflow=True, charge=len(tail)))
        assert isinstance(made, protocol.Held)
        request = protocol.Allocate(made.id, value.gpu.uuid, value.size or 1, *worker, classic)
        try:
            with hold:
                held, files = ask(store, request, until=time.monotonic() + _GPU_SECONDS)
        except NotFoundError:  # The daemon died in between.
            continue
        if not isinstance(held, protocol.Held):
            raise CudaError(f"{value.gpu.uuid} gave no memory within {_GPU_SECONDS:g} s; see `nvidia-smi`")
        try:
            write_all(files[0].fileno(), tail, value.size)
            return files[0], map_gpu_segment(store, held, value, "r+", files)
        except BaseException:
            for file in files:
                file.close()
            raise


def create_growing(store: Store, value: Descriptor) -> Mapping:
    """A new segment of which only the first page is committed."""
    tail = trailer.build(value)
    request = protocol.Create(value.size + len(tail), charge=2 * memory.PAGE)
    file, mapping = _allocate_on_host(store, request, value, tail, ())
    file.close()
    return mapping


def grow(mapping: Mapping, committed: int, wanted: int) -> int:
    """Commit a growing segment up to at least `wanted` bytes, and return how far that is."""
    wanted = memory.round_up(wanted, memory.HUGE_PAGE if wanted > memory.HUGE_PAGE else memory.PAGE)
    room = _room_if_short(mapping.store, wanted - committed)
    with ask(mapping.store, protocol.Grow(mapping.id, wanted + memory.PAGE, room))[1][0] as file:
        try:
            pages.commit_more(file, mapping, committed, wanted)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            # Give back what was got, and have the daemon count only what is left. gVisor cannot give it back,
            # and the next growth then uses it.
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_REMOVE, mapping.start + committed, wanted - committed)
            ask(mapping.store, protocol.Grow(mapping.id, committed + memory.PAGE))[1][0].close()
            raise StoreFullError(
                f"no room in {mapping.store.path!r} to grow to {sizes.show(wanted)}: {error.strerror}"
            ) from None
    return wanted


def _allocate_on_host(
    store: Store, request: protocol.Create, value: Descriptor, tail: bytes, pieces: Sequence[pages.Piece]
) -> tuple[File, Mapping]:
    while True:
        reply, (file,) = ask(store, request)
        assert isinstance(reply, protocol.Held)
        # Only now, since warm pages take no more memory. The daemon words the refusal.
        if request.room is None and not value.grows:
            request.room = _room_if_short(store, request.size - reply.warm)
            if request.room is not None and request.room < request.size - reply.warm:
                file.close()
                continue
        try:
            mapping = map_segment(store, reply.id, value, "r+", file.fileno())
            pages.commit(file, mapping, 0, memory.PAGE if value.grows else value.size, pieces, reply.warm)
            write_all(file.fileno(), tail, value.size)
            return file, mapping
        except OSError as error:
            file.close()
            if error.errno not in NO_ROOM:
                raise
            if request.overflow or error.errno == errno.EFBIG:
                advice = "; see `ulimit -f`" * (error.errno == errno.EFBIG)
                raise StoreFullError(
                    f"the kernel refused {sizes.show(request.size)}: {error.strerror}{advice}"
                ) from None
        # Somebody else took the room in /dev/shm first.
        del mapping
        request.overflow = True


def _room_if_short(store: Store, size: int) -> int | None:
    """The pages are charged to this process's cgroup, which need not be the daemon's."""
    global _unmeasured
    _unmeasured += size
    if _unmeasured < _WORTH_MEASURING:
        return None
    if size + _WORTH_MEASURING <= _room():
        _unmeasured = 0
        return None
    ask(store, protocol.Status(make_room=True))
    return _room()


def _room() -> int:
    return max(0, limits.available_memory() * 19 // 20 - _LEFT_FOR_PYTHON)


def add_hold(store: Store, segment: str, hold: holds.Hold) -> str:
    """Link a segment that this process holds."""
    if (directory := store.opened()) is not None:
        try:
            return holds.add(directory, segment, hold)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno in (*NO_ROOM, errno.EMLINK):
                raise StoreFullError(f"no room for another link in {store.path!r}: {error.strerror}") from None
            raise
    raise left_the_store(store)


def left_the_store(store: Store) -> NotFoundError:
    return NotFoundError(
        f"this array has left the store {store.label}: the directory was deleted, or it was overflow or GPU memory "
        "and the daemon died. It is still valid here, and `share` makes a copy that other processes can reach"
    )


def publish(mapping: Mapping, naming: Naming) -> bool:
    """False if the segment has had another name."""
    name, keep, replace = naming
    if name is None:
        return True
    request = protocol.Publish(mapping.id, name, None if keep == math.inf else keep, replace)
    if not isinstance(ask(mapping.store, request)[0], protocol.Done):
        return False
    anchors.release(mapping.store, name, unless=mapping.id)
    return True
