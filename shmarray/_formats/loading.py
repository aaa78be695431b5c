"""`load`."""

import contextlib
from typing import Any, Literal

import numpy as np

from shmarray._arrays import copying, cupy_arrays, devices, dtypes, layout, memories, places
from shmarray._arrays.layout import Array
from shmarray._client import catalog, creation, parallel
from shmarray._client import store as stores
from shmarray._client.creation import Naming
from shmarray._client.mapping import Mapping
from shmarray._client.store import Store
from shmarray._errors import FormatError
from shmarray._formats import choice, sources
from shmarray._formats.sources import Contents, Progress, Unread
from shmarray._objects import arguments, extras, packing, sharing, values
from shmarray._objects.arguments import Keep
from shmarray._objects.table import Table
from shmarray._os import native

_BYTES_PER_READ = 16 << 20


def load(
    file: Any,
    *,
    name: str | None = None,
    device: object = "cpu",
    keep: Keep = False,
    version: str | None = None,
    replace: bool = False,
    format: str | None = None,
    framework: Literal["numpy", "torch"] = "numpy",
) -> Any:
    """Read a path or a binary file object straight into the store: an array, or a dict of them.

    The format (npy, npz, safetensors, dgl, arrow or graphlearn) is told from the content unless it is given.
    `framework="torch"` gives tensors. Nothing is unpickled, and a bad file is a `FormatError` that leaves no name.
    """
    naming = arguments.naming(name, keep, replace)
    arguments.check_version(version)
    if framework not in ("numpy", "torch"):
        raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    return load_as(file, naming, version, devices.resolve(device), format, as_tensors=framework == "torch")


def load_as(
    file: Any,
    naming: Naming,
    version: str | None = None,
    device: int | None = None,
    format: str | None = None,
    *,
    as_tensors: bool = False,
    progress: Progress = lambda done, total: None,
) -> Any:
    reader, store = None if format is None else choice.named(format), stores.current()
    if naming.name is not None and not naming.replace:
        catalog.require_free(store, naming.name)
    try:
        with contextlib.ExitStack() as stack:
            source = sources.open_source(file, stack)
            contents: Contents = choice.read_by_content(source) if reader is None else reader.read(source)
            obj = _build(store, contents, device, as_tensors, progress)
            source.file.seek(source.start + source.end)
    except (FormatError, EOFError) as error:
        path = sources.path_of(file)
        problem = f"it is cut short or damaged: {error}" if isinstance(error, EOFError) else error
        raise FormatError(f"cannot load {'the file' if path is None else repr(path)}: {problem}") from None
    if isinstance(obj, dict) and not obj and not naming.keep and naming.name is None:
        return obj
    dims = contents.arrays.dims if isinstance(contents.arrays, Unread) else None
    return sharing.put(store, obj, naming, version=version, dims=dims)[1]


def _build(store: Store, contents: Contents, device: int | None, as_tensors: bool, progress: Progress) -> Any:
    if contents.build is not None and (as_tensors or device is not None):
        raise FormatError("it holds a sparse matrix or strings, which load only on the host and not as tensors")
    is_dict = isinstance(contents.arrays, dict)
    unread = contents.arrays if isinstance(contents.arrays, dict) else {"": contents.arrays}
    stored = [_dtype_for(array.dtype, device, as_tensors) for array in unread.values()]
    arrays = _read(store, list(unread.values()), stored, device, is_dict, progress) if unread else []
    kind = packing.TENSOR if as_tensors else packing.ARRAY
    made = {key: packing.unpack(kind, [array], None) for key, array in zip(unread, arrays, strict=True)}
    obj = made if is_dict else made[""]
    return obj if contents.build is None else contents.build(obj)


def _dtype_for(dtype: dtypes.DType, device: int | None, as_tensors: bool) -> dtypes.DType:
    """Neither torch nor CuPy knows another byte order."""
    if device is None and not as_tensors:
        return dtype
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if not as_tensors:
        cupy_arrays.require_dtype(native)
    elif not isinstance(getattr(torch := extras.require("torch"), native.name, None), torch.dtype):
        raise FormatError(f"torch has no dtype for its {dtype}")
    return native


def _read(
    store: Store,
    unread: list[Unread],
    stored: list[dtypes.DType],
    device: int | None,
    is_dict: bool,
    progress: Progress,
) -> list[Array]:
    """Into one new segment, which has no name yet."""
    table = Table(on_gpu=device is not None)
    for array, dtype in zip(unread, stored, strict=True):
        table.add_room(layout.packed_entry(array.shape, dtype, array.fortran, array.dims), array.nbytes)
    descriptor = values.describe_bytes(table.size, device)
    if not is_dict:
        descriptor.arrays = table.entries
    memory: Mapping = creation.create(store, descriptor, Naming(), (), lambda memory: memory)[0]
    arrays = [places.array_at(memory, memory, entry) for entry in table.entries]
    steps = [
        (source, array, start)
        for source, array in zip(unread, arrays, strict=True)
        for start in range(0, source.nbytes, _BYTES_PER_READ)
    ]
    done, total, lock = 0, sum(array.nbytes for array in unread), native.RLock()

    def read(step: tuple[Unread, Array, int]) -> None:
        nonlocal done
        source, array, start = step
        target = memories.span_of(array)[start : start + _BYTES_PER_READ]
        landing = target if device is None else np.empty(len(target), np.uint8)
        source.read(start, landing.data)
        if source.dtype != array.dtype:
            landing.view(array.dtype).byteswap(inplace=True)
        if landing is not target:
            copying.copy(target, landing)
        with lock:
            done += len(target)
            progress(done, total)

    try:
        parallel.for_each(read, steps, parallel.thread_count(total) if all(a.any_order for a in unread) else 1)
    except BaseException:
        # A traceback that somebody keeps must not keep the memory.
        steps.clear()
        del memory, arrays
        raise
    return arrays
