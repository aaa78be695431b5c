"""torch's tensors and storages as arrays, and back."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shmarray import _extras
from shmarray._arrays import Array, OnGpu, dtypes, layout, memories, places
from shmarray._errors import CudaError
from shmarray._gpu import interface as gpu
from shmarray._interop import private, torch_optim
from shmarray._interop.adapter import Adapter, Leaf, Options, TensorBytes, pickles_like
from shmarray._store.descriptor import TENSOR

if TYPE_CHECKING:
    import torch
else:
    torch = _extras.require("torch")

# Set on a storage that we made: its address alone cannot say which stored value it belongs to.
_ROOT = "_shmarray_root"
# Functions that torch's own reductions name. Without them, a slice is stored with all of its parent.
_REBUILD_SUBCLASS = private.find(torch, "_tensor._rebuild_from_type_v2")
_REBUILD_DENSE = [private.find(torch, f"_utils._rebuild_tensor_v{version}") for version in (2, 3)]
# Without this argument, torch warns that typed storages are deprecated.
_QUIETLY = {"_internal": True} if "_internal" in private.find(torch, "TypedStorage.__init__.__kwdefaults__", ()) else {}
_DEVICES = ("cpu", "cuda")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The NumPy types that torch converts by itself.
_NUMPY_TYPES = "?bBhHiIlLefdFD"


class _CudaBytes:
    def __init__(self, array: Array) -> None:
        self.array = array
        data = layout.address_of(array), False
        self.__cuda_array_interface__ = {"version": 2, "typestr": "|u1", "shape": array.shape, "data": data}


def bytes_of(storage: torch.UntypedStorage) -> Array:
    if storage.device.type not in _DEVICES:
        raise CudaError(f"cannot take a tensor on {storage.device}, but only on the host or a CUDA device")
    device = storage.device.index if storage.device.type == "cuda" else None
    address, size = storage.data_ptr(), storage.nbytes()
    root: Array | None = getattr(storage, _ROOT, None)
    if root is not None and root.size == size and (not size or layout.address_of(root) == address):
        return root
    if not size and device is None:
        return np.empty(0, np.uint8)
    # Not through `.numpy()`, which would forbid the caller's tensor ever to be resized.
    return memories.bytes_at(address, size, storage, device)


def _is_ours(storage: torch.UntypedStorage) -> bool:
    return storage.device.type in _DEVICES and places.locate(bytes_of(storage)) is not None


def storage_of(array: Array) -> torch.UntypedStorage:
    """A storage over a flat array of bytes."""
    if isinstance(array, OnGpu):
        storage = _cuda_bytes(array).untyped_storage()
        setattr(storage, _ROOT, array)
        return storage
    if not array.flags.writeable:
        alias = places.privately_writable(array)
        # torch has no read-only flag, and a write to somebody's read-only mapping would crash.
        array = array.copy() if alias is None else alias
    storage = torch.from_numpy(array).untyped_storage()
    setattr(storage, _ROOT, array)
    return storage


def require_cuda() -> None:
    gpu.start()
    if not torch.cuda.is_available():
        raise CudaError(f"this needs CUDA tensors, and torch {torch.__version__} has no CUDA; install a CUDA build")


def current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def empty_on_gpu(shape: tuple[int, ...], dtype: dtypes.DType, strides: tuple[int, ...], device: int) -> Any:
    """From torch's own allocator."""
    steps = [stride // dtype.itemsize for stride in strides]
    with gpu.using(device):
        return torch.empty_strided(shape, steps, dtype=getattr(torch, dtype.name), device=torch.device("cuda", device))


def _cuda_bytes(array: OnGpu) -> torch.Tensor:
    require_cuda()
    device = torch.device("cuda", array.ordinal)
    if not array.size:
        return torch.empty(0, dtype=torch.uint8, device=device)
    return torch.as_tensor(_CudaBytes(array), device=device)


def typed_storage(storage: torch.UntypedStorage, dtype: str) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=getattr(torch, dtype), **_QUIETLY)  # type: ignore[no-untyped-call]


def _untyped_parts(typed: Any) -> tuple[torch.UntypedStorage, str]:
    storage = private.find(typed, "_untyped_storage")
    return typed.untyped() if storage is None else storage, str(typed.dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether nothing would be lost by storing it as an array: no gradient, attribute, subclass or special layout."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or vars(tensor) or not _is_dense(tensor):
        return False
    return not tensor.is_meta and _numpy_dtype(tensor.dtype) is not None


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> dtypes.DType | None:
    try:
        return dtypes.resolve(dtype)[0]
    except TypeError:
        return None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def array_of(tensor: torch.Tensor) -> Array:
    if not _is_dense(tensor):
        raise ValueError("only a dense tensor has an array; see `to_dense`, `resolve_conj` and `resolve_neg`")
    if (dtype := _numpy_dtype(tensor.dtype)) is None:
        raise TypeError(f"neither NumPy nor ml_dtypes has a dtype for {tensor.dtype}")
    offset = int(tensor.storage_offset()) * dtype.itemsize if tensor.numel() else 0
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    array = memories.array_over(bytes_of(tensor.untyped_storage()), tensor.shape, dtype, offset, strides)
    if (place := places.locate(array)) is not None and place.memory.mode == "r":
        array.flags.writeable = False
    return array


def elements_of(tensor: torch.Tensor) -> Array:
    """`array_of` for a plain tensor that is only to be read."""
    # `.numpy()` is much quicker, but would forbid a resizable tensor ever to be resized.
    if tensor.is_cpu and not tensor.untyped_storage().resizable():
        try:
            return tensor.numpy()
        except TypeError:
            pass
    return array_of(tensor)


def takes_as_it_is(dtype: dtypes.DType) -> bool:
    """Whether `torch.from_numpy` does. An unpickled dtype, as in a spawned worker, has an `isbuiltin` of 0."""
    return dtype.char in _NUMPY_TYPES and dtype.isbuiltin != 2 and dtype.isnative and dtype.names is None


def tensor_of(array: Array) -> torch.Tensor:
    if takes_as_it_is(array.dtype) and array.flags.carray and array.size and type(array) is not OnGpu:
        tensor = torch.from_numpy(array)
        setattr(tensor.untyped_storage(), _ROOT, np.ndarray(array.nbytes, np.uint8, array))
        return tensor
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype) or not array.dtype.isnative:
        raise TypeError(f"torch has no dtype for {array.dtype}")
    steps = [
        stride if length > 1 else max(stride, 0) for stride, length in zip(array.strides, array.shape, strict=True)
    ]
    if any(step < 0 or step % array.itemsize for step in steps) or not array.flags.aligned:
        raise ValueError(f"torch cannot view {array.dtype} elements with strides {array.strides}; copy them first")
    storage = storage_of(memories.span_of(array))
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, 0, array.shape, [s // array.itemsize for s in steps])


def tensor_to_read(array: Array) -> torch.Tensor:
    """`tensor_of` in fewer steps, for a tensor that is only copied from."""
    if takes_as_it_is(array.dtype) and array.flags.carray:
        return torch.from_numpy(array)
    return tensor_of(array)


def _storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if (reduced := reduce_sparse(tensor)) is not NotImplemented:
        return [part.untyped_storage() for part in reduced[1][:-1]]
    return [tensor.untyped_storage()] if tensor.layout == torch.strided else []


def is_shared(tensor: torch.Tensor) -> bool:
    return not _dispatches_by_itself(tensor) and any(map(_is_ours, _storages_of(tensor)))


def _dispatches_by_itself(tensor: torch.Tensor) -> bool:
    """Such a subclass may have a storage with no memory behind it."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _reduce(tensor: torch.Tensor) -> Any:
    """torch's own reduction, where that works without `torch.load`."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor.__reduce_ex__(2)  # type: ignore[no-untyped-call]
    if tensor.layout != torch.strided:
        return reduce_sparse(tensor)
    rebuild, arguments = tensor.__reduce_ex__(2)  # type: ignore[no-untyped-call]
    if rebuild is _REBUILD_SUBCLASS:
        return rebuild, (*arguments[:2], _with_typed_storage(arguments[2]), *arguments[3:])
    return rebuild, _with_typed_storage(arguments)


def _reduce_without_parent(tensor: torch.Tensor, is_batch: bool) -> Any:
    """As `_reduce`, but a view of less than half its storage does not bring the rest."""
    if tensor.layout != torch.strided or _dispatches_by_itself(tensor):
        return NotImplemented
    rebuild, arguments = _reduce(tensor)
    if rebuild is _REBUILD_SUBCLASS:
        inner, inner_arguments = _cut(arguments[0], arguments[2], tensor, is_batch)
        return rebuild, (inner, arguments[1], inner_arguments, *arguments[3:])
    return _cut(rebuild, arguments, tensor, is_batch)


def _cut(rebuild: Any, arguments: tuple[Any, ...], tensor: torch.Tensor, is_batch: bool) -> tuple[Any, Any]:
    if rebuild not in _REBUILD_DENSE:
        return rebuild, arguments
    (storage, dtype), (offset, shape, strides) = _untyped_parts(arguments[0]), arguments[1:4]
    if is_batch and _is_dense(tensor) and _numpy_dtype(tensor.dtype) is not None:
        # A batch's plain tensors are cut together, so that those which overlap still do.
        plain = torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage, offset, shape, strides)
        return torch.Tensor.requires_grad_, (plain, tensor.requires_grad)
    unexpanded = [length if stride else min(length, 1) for length, stride in zip(shape, strides, strict=True)]
    if 2 * math.prod(unexpanded) * tensor.itemsize >= storage.nbytes():
        return rebuild, arguments
    # Bare integers, since a subclass may have its own ideas of a copy, and torch cannot copy every dtype.
    bare = torch.empty(0, dtype=_INTEGERS.get(tensor.itemsize, tensor.dtype), device=storage.device)
    elements = bare.set_(storage, offset, unexpanded, strides).clone().expand(shape)
    return rebuild, (typed_storage(elements.untyped_storage(), dtype), 0, shape, elements.stride(), *arguments[4:])


def _with_typed_storage(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    # For newer dtypes, torch pickles an untyped storage and counts on getting back a typed one.
    if isinstance(arguments[0], torch.UntypedStorage):
        return typed_storage(arguments[0], "uint8"), *arguments[1:]
    return arguments


def reduce_sparse(tensor: torch.Tensor) -> Any:
    """torch's own rebuild parks each sparse tensor in a global list, where it would hold our memory."""
    if tensor.layout == torch.strided:
        return NotImplemented
    options: dict[str, Any] = {"requires_grad": tensor.requires_grad, "check_invariants": False}
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        # The public methods refuse a tensor that is not coalesced, and coalescing copies it.
        if private.find(tensor, "_indices") is None or private.find(tensor, "_values") is None:
            tensor = tensor.coalesce()
        parts = (tensor.indices(), tensor.values()) if tensor.is_coalesced() else (tensor._indices(), tensor._values())
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced(), **options)
        return make, (*parts, tuple(tensor.shape))
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return NotImplemented
    make = functools.partial(torch.sparse_compressed_tensor, layout=tensor.layout, **options)
    return make, (*indices, tensor.values(), tuple(tensor.shape))


def has_dtype(dtype: dtypes.DType) -> bool:
    return isinstance(getattr(torch, dtype.name, None), torch.dtype)


def forbid_resizing(tensor: torch.Tensor) -> None:
    """As `.numpy()` does, so that no resize can leave an array over its storage dangling."""
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def seed_worker(seed: int) -> None:
    torch.manual_seed(seed)
    # Its thread pool does not survive a fork.
    torch.set_num_threads(1)


def random_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def set_random_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class _Tensor(Adapter):
    stored_as = TENSOR

    def array_of(self, obj: Any) -> Array:
        return array_of(obj)

    def bare(self, obj: Any) -> Array | None:
        return array_of(obj) if is_plain(obj) else None

    def readable(self, obj: Any) -> Any:
        # NumPy cannot convert a tensor of bfloat16 by itself.
        return elements_of(obj) if obj.is_cpu and is_plain(obj) else obj

    def leaf(self, obj: Any, options: Options) -> Leaf | None:
        if not (options.elements_only and is_plain(obj)):
            return None
        return Leaf(obj, array_of if options.by_reference else elements_of, ("tensor",))

    def take_apart(self, obj: Any, options: Options) -> Any:
        can_cut = options.elements_only and pickles_like(type(obj), torch.Tensor)
        if can_cut and options.by_reference:
            can_cut = not any(_is_ours(each) and options.can_refer(bytes_of(each)) for each in _storages_of(obj))
        is_batch = options.keeps_types and not options.by_reference
        if can_cut and (reduced := _reduce_without_parent(obj, is_batch)) is not NotImplemented:
            return reduced
        return _reduce(obj) if type(obj) in (torch.Tensor, torch.nn.Parameter) else NotImplemented

    def send(self, obj: Any) -> Any:
        # These are the classes that torch's own reducer takes, and it cannot export GPU memory that it did not make.
        if type(obj) in (torch.Tensor, torch.nn.Parameter) and (obj.is_leaf or not obj.requires_grad):
            return _reduce(obj) if is_shared(obj) else NotImplemented
        return NotImplemented


class _Storage(Adapter):
    # torch has no read-only flag.
    can_overlap = False

    def leaf(self, obj: Any, options: Options) -> Leaf:
        storage, dtype = (obj, None) if isinstance(obj, torch.UntypedStorage) else _untyped_parts(obj)
        return Leaf(storage, bytes_of, ("storage", dtype))

    def send(self, obj: Any) -> Any:
        storage, dtype = (obj, None) if isinstance(obj, torch.UntypedStorage) else _untyped_parts(obj)
        # Even when it must go by value, because torch's own reducer would move the storage out of our memory.
        if not _is_ours(storage):
            return NotImplemented
        if dtype:
            return typed_storage, (storage, dtype)
        return storage_of, (TensorBytes(bytes_of(storage)),)


def _answer_for_our_storages(name: str, answer: Callable[[Any], object]) -> None:
    if (original := private.find(torch.UntypedStorage, name)) is not None:

        @functools.wraps(original)
        def method(storage: Any, *args: Any, **kwargs: Any) -> object:
            return answer(storage) if _is_ours(storage) else original(storage, *args, **kwargs)

        setattr(torch.UntypedStorage, name, method)


def _private(obj: Any) -> Any:
    if isinstance(obj, torch.Tensor) and is_shared(obj):
        return obj.detach().clone().requires_grad_(obj.requires_grad)
    return obj


ADAPTERS: dict[type, Adapter] = {torch.Tensor: _Tensor(), torch.UntypedStorage: _Storage()}
# torch has announced that it will remove this class.
if hasattr(torch, "TypedStorage"):
    ADAPTERS[torch.TypedStorage] = _Storage()
# `share_memory_` would move a storage into torch's own shared memory, and unmap ours under its views.
_answer_for_our_storages("share_memory_", lambda storage: storage)
_answer_for_our_storages("is_shared", lambda _: True)
torch_optim.replace_on_load(torch.optim.Optimizer, _private)
torch_optim.replace_on_load(torch.optim.lr_scheduler.LRScheduler, _private)
