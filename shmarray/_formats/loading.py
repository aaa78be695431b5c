"""`load`."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any, Literal

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, dtypes, places
from shmarray._client import Mode, Store, catalog, store as stores
from shmarray._client.creation import Naming
from shmarray._errors import FormatError, MismatchError
from shmarray._formats import choice, parquet, reading, sources, tables
from shmarray._formats.sources import Contents, Request, Unread
from shmarray._gpu import interface as gpu
from shmarray._interop import adapters
from shmarray._pickling import sharing, values


def load(
    file: Any,
    *,
    name: str | None = None,
    device: object = "cpu",
    keep: Keep = NO_KEEP,
    version: str | None = None,
    replace: bool = False,
    format: str | None = None,
    framework: Literal["numpy", "torch", "pandas", "polars"] | None = None,
    keys: Iterable[str | int] | None = None,
    mmap: bool = False,
    mode: Mode = "r",
    allow_pickle: bool = False,
) -> Any:
    """Read a file straight into the store, or map it, and return what it holds. By default no code in it is run.

    Args:
        file: A path, a binary file object, a Hugging Face model's folder, or a folder of Parquet files.
        name, device, keep, version, replace: As for `share`.
        format: "npy", "npz", "safetensors", "shmarray", "parquet", "feather", "torch", "dgl", "arrow" or
            "graphlearn". None tells it from the content.
        framework: "numpy" gives arrays and "torch" tensors; "pandas" and "polars" give a table as a frame. With None,
            tensors that torch or `save` wrote as such stay tensors, and a table is a `pyarrow.Table`.
        keys: Only these keys or columns are read.
        mmap: Copy nothing. The arrays lie in the file's own pages, and may be larger than memory.
        mode: For a mapped file: "r", "c" for writes that stay private, or "r+" for writes that go to the file.
        allow_pickle: Load a .shmarray file that has more than arrays in dicts, lists and tuples, or a checkpoint that
            torch's `weights_only` refuses. Such a file can run code.

    Raises:
        FormatError: The file is damaged or of another format, or cannot be mapped. No name is left behind.
        MismatchError: It lacks one of `keys`.
        ExistsError: The name is in use.
        StoreFullError: There is no room.

    Example:
        >>> np.save("x.npy", np.arange(3))
        >>> sa.load("x.npy", name="x").tolist(), sa.load("x.npy", mmap=True).tolist()
        ([0, 1, 2], [0, 1, 2])
    """
    naming, ordinal = arguments.naming(name, keep, replace), gpu.resolve(device)
    arguments.check_version(version)
    arguments.check_mode(mode)
    if framework not in (None, "numpy", "torch", *tables.FRAMEWORKS):
        raise ValueError(f"framework must be 'numpy', 'torch', 'pandas' or 'polars', not {framework!r}")
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys must be a list, such as [{keys!r}]")
    if mode != "r" and not mmap:
        raise ValueError("mode is only for a mapped file; pass `mmap=True`")
    if mmap and ordinal is not None:
        raise ValueError("a mapped file is on the host; leave out `mmap` or `device`")
    wanted = None if keys is None else tuple(dict.fromkeys(keys))
    request = Request(wanted, mode if mmap else None, framework, bool(allow_pickle), ordinal)
    return load_as(file, naming, version, format, request)


def load_as(file: Any, naming: Naming, version: str | None, format: str | None, request: Request) -> Any:
    store, path = stores.current(), sources.path_of(file)
    if format is not None:
        choice.named(format)
        format = format.lower()
    if naming.name is not None and not naming.replace:
        catalog.require_free(store, naming.name)
    try:
        with contextlib.ExitStack() as stack:
            if path is not None and not hasattr(file, "read") and os.path.isdir(path):
                file = choice.file_in(path, format, request.framework)
                path = file or path
            if file is None and path is not None:
                obj = _build(store, contents := parquet.read_folder(path, request), request)
            else:
                source = sources.open_source(file, stack, request)
                contents = choice.read(source, format)
                obj = _build(store, contents, request)
                source.file.seek(source.start + source.end)
            if request.mode == "r+" and contents.build and not all(map(_is_in_a_file, values.arrays_in(obj))):
                request.refuse_mapping("its object copies some arrays, so writes would not reach it; use mode 'r'")
    except (FormatError, MismatchError, EOFError) as error:
        problem = f"it is cut short or damaged: {error}" if isinstance(error, EOFError) else error
        kind = MismatchError if isinstance(error, MismatchError) else FormatError
        raise kind(f"cannot load {'the file' if path is None else repr(path)}: {problem}") from error.__cause__
    if naming.name is None and (contents.build or not contents.arrays) and _could_not_hold_a_value(obj):
        return obj
    dims = contents.arrays.dims if isinstance(contents.arrays, Unread) else contents.dims
    is_to_move = request.device is not None and contents.build is not None and not contents.builds_on_gpu
    device = gpu.label(request.device) if is_to_move else None
    return sharing.put(store, obj, naming, version=version, dims=dims, device=device, is_loaded=True, depth=2)[1]


def _is_in_a_file(array: Array) -> bool:
    return not array.size or ((place := places.locate(array)) is not None and place.memory.descriptor.file is not None)


def _could_not_hold_a_value(obj: Any) -> bool:
    return not adapters.ADAPTERS[type(obj)].is_tabular and not values.arrays_in(obj)


def _build(store: Store, contents: Contents, request: Request) -> Any:
    is_dict = isinstance(contents.arrays, dict)
    unread = contents.arrays if isinstance(contents.arrays, dict) else {"": contents.arrays}
    if contents.build is not None:
        return contents.build(_fetch(store, unread, request, request.device if contents.builds_on_gpu else None, True))
    if request.framework in tables.FRAMEWORKS:
        raise FormatError(f"it holds arrays, and no table for {request.framework}")
    if request.keys is not None and not is_dict:
        raise MismatchError("it holds one array, which has no keys")
    whole = (contents.rest or {}) | unread
    unread = {key: unread[key] for key in request.chosen(whole) if key in unread}
    for array in unread.values():
        array.is_tensor = request.framework == "torch"
    arrays = _fetch(store, unread, request, request.device, is_dict)
    made = {key: sources.as_loaded(arrays[key], is_tensor=unread[key].is_tensor) for key in unread}
    return {key: made.get(key, whole[key]) for key in request.chosen(whole)} if is_dict else made[""]


def _fetch(
    store: Store, unread: dict[str, Unread], request: Request, device: int | None, is_dict: bool
) -> dict[str, Any]:
    stored = {key: _dtype_for(array, device, request) for key, array in unread.items()}
    to_read = {key: array for key, array in unread.items() if request.mode is None or _is_unaligned_tensor(array)}
    to_map = {key: array for key, array in unread.items() if key not in to_read}
    found: dict[str, Any] = {}
    if to_read:
        if request.mode == "r+":
            request.refuse_mapping("torch needs its elements aligned, and writes to copies would not reach it")
        as_dtypes = [stored[key] for key in to_read]
        arrays = reading.read_arrays(store, list(to_read.values()), as_dtypes, device, is_dict, request.progress)
        found |= zip(to_read, arrays if request.mode is None else reading.in_mode(arrays, request.mode), strict=True)
    if to_map and request.mode is not None:
        found |= zip(to_map, reading.map_arrays(store, list(to_map.values()), request.mode, is_dict), strict=True)
    return found


def _is_unaligned_tensor(array: Unread) -> bool:
    return bool(array.is_tensor and array.nbytes and array.place and array.place[1] % array.dtype.alignment)


def _dtype_for(array: Unread, device: int | None, request: Request) -> dtypes.DType:
    """Neither torch nor CuPy knows another byte order."""
    if device is None and not array.is_tensor:
        return array.dtype
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not array.is_tensor:
        adapters.library("cupy").require_dtype(native)
    elif not adapters.library("torch").has_dtype(native):
        raise FormatError(f"torch has no dtype for its {array.dtype}")
    elif native != array.dtype:
        request.refuse_mapping("torch needs its elements in this machine's byte order; save it as .shmarray")
    return native
