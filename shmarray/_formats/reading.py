"""From arrays in a file to arrays in the store: by reading them, or by mapping the file."""

import contextlib
import os

from shmarray._arrays import Array, dtypes, layout, memories, places
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mode, Store, attachment, parallel
from shmarray._client.backings.user_file import MappedFile
from shmarray._errors import FormatError
from shmarray._formats.sources import Progress, Source, Unread
from shmarray._gpu import interface as gpu
from shmarray._os import File, identity, native
from shmarray._os.files import fill_holes
from shmarray._pickling import making

_BYTES_PER_READ = 16 << 20


def map_arrays(store: Store, unread: list[Unread], mode: Mode, is_dict: bool) -> list[Array]:
    """Each file gets one new segment, which has no name yet."""
    tables: dict[Source, Table] = {}
    homes = []
    for array in unread:
        assert array.place is not None
        source, offset = array.place
        table = tables[source] if source in tables else tables.setdefault(source, Table())
        homes.append((source, len(table.entries)))
        table.entries.append(entry := layout.packed_entry(array.shape, array.dtype, array.fortran, array.dims))
        entry.offset, table.nbytes = offset, table.nbytes + array.nbytes
    mapped = {source: _map_file(store, source, table, mode, is_dict) for source, table in tables.items()}
    return [mapped[source][index] for source, index in homes]


def _map_file(store: Store, source: Source, table: Table, mode: Mode, is_dict: bool) -> list[Array]:
    opened, status = f"/proc/self/fd/{source.fd}", os.fstat(source.fd or 0)
    path = os.path.realpath(opened)
    if not identity.is_at(path, status):
        if source.path is None or source.path.startswith(("/proc/", "/dev/fd/", "/dev/stdin")):
            raise FormatError("it cannot be mapped, because it has no path by which other processes could open it")
        # It has been replaced since we opened it, as it may be at any later time.
        path = os.path.realpath(source.path)
    descriptor = describe_bytes(status.st_size) if is_dict else table.describe()
    descriptor.bytes_only = is_dict
    with source.reopen_for_writing() if mode == "r+" else File(opened) as file:
        if mode == "r+" and 512 * status.st_blocks < status.st_size:
            # A write into a hole would be a bus error on a full disk.
            fill_holes(file.fileno(), 0, status.st_size)
        table.backing = MappedFile(file, path, mode, min(entry.offset for entry in table.entries))
        return making.store_arrays(store, table, descriptor)


def in_mode(arrays: list[Array], mode: Mode) -> list[Array]:
    """Arrays that `read_arrays` gave, as if they had been mapped."""
    found = [place for place in map(places.locate, arrays) if place is not None]
    memory = attachment.on_host.by_id(found[0].memory.store, found[0].memory.id, mode, through_hold=False)
    return [places.array_at(memory, memory, place.entry(array)) for place, array in zip(found, arrays, strict=True)]


def read_arrays(
    store: Store,
    unread: list[Unread],
    stored: list[dtypes.DType],
    device: int | None,
    is_dict: bool,
    progress: Progress,
) -> list[Array]:
    """Into one new segment, which has no name yet."""
    table = Table(gpu.backing(device))
    for array, dtype in zip(unread, stored, strict=True):
        table.add_room(layout.packed_entry(array.shape, dtype, array.fortran, array.dims), array.nbytes)
    arrays = making.store_bytes(store, table) if is_dict else making.store_arrays(store, table, table.describe())
    chunk = _BYTES_PER_READ if device is None else gpu.CHUNK
    steps = [
        (source, array, start)
        for source, array in zip(unread, arrays, strict=True)
        for start in range(0, source.nbytes, chunk)
    ]
    done, total, lock = 0, sum(array.nbytes for array in unread), native.new_guard()

    def read(step: tuple[Unread, Array, int]) -> None:
        nonlocal done
        source, array, start = step
        target, dtype = memories.span_of(array)[start : start + chunk], array.dtype

        def fill(landing: Array) -> None:
            source.read(start, landing.data)
            if source.dtype != dtype:
                landing.view(dtype).byteswap(inplace=True)

        fill(target) if upload is None else upload.send(target, fill)
        with lock():
            done += len(target)
            progress(done, total)

    threads = parallel.thread_count(total) if all(array.any_order for array in unread) else 1
    sizes = [min(chunk, source.nbytes - start) for source, _, start in steps]
    try:
        with contextlib.nullcontext() if device is None else gpu.Upload(device, sizes, threads) as upload:
            parallel.for_each(read, steps, threads)
    except BaseException:
        # A traceback that somebody keeps must not keep the memory.
        steps.clear()
        del arrays
        raise
    return arrays
