"""torch tensors as arrays, and back. Only reached once torch is imported."""

import functools
import math
from typing import Any

import numpy as np
import torch

from shmarray._arrays import dtypes, layout, memories, places
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import OnGpu
from shmarray._errors import CudaError
from shmarray._os import cuda_driver

# Set on a storage that we made: its address alone cannot say which stored value it belongs to.
_ROOT = "_shmarray_root"
_DEVICES = ("cpu", "cuda")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The NumPy types that torch converts by itself.
NUMPY_TYPES = "?bBhHiIlLefdFD"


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


def is_ours(storage: torch.UntypedStorage) -> bool:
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


def _cuda_bytes(array: OnGpu) -> torch.Tensor:
    cuda_driver.api()
    if not torch.cuda.is_available():
        raise CudaError(f"this value has CUDA tensors, and torch {torch.__version__} has no CUDA; install a CUDA build")
    device = torch.device("cuda", array.ordinal)
    if not array.size:
        return torch.empty(0, dtype=torch.uint8, device=device)
    return torch.as_tensor(_CudaBytes(array), device=device)


def typed_storage(storage: torch.UntypedStorage, dtype: str) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=getattr(torch, dtype), _internal=True)  # type: ignore[no-untyped-call]


def untyped_parts(typed: Any) -> tuple[torch.UntypedStorage, str]:
    return typed._untyped_storage, str(typed.dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether an array can say all there is to say about it."""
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


def tensor_of(array: Array) -> torch.Tensor:
    is_simple = array.dtype.isbuiltin == 1 and array.dtype.char in NUMPY_TYPES and array.flags.carray
    if is_simple and array.size and type(array) is not OnGpu:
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


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if (reduced := reduce_sparse(tensor)) is not NotImplemented:
        return [part.untyped_storage() for part in reduced[1][:-1]]
    return [tensor.untyped_storage()] if tensor.layout == torch.strided else []


def reduce(tensor: torch.Tensor) -> Any:
    """torch's own reduction, where that works without `torch.load`."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor.__reduce_ex__(2)  # type: ignore[no-untyped-call]
    if tensor.layout != torch.strided:
        return reduce_sparse(tensor)
    rebuild, arguments = tensor.__reduce_ex__(2)  # type: ignore[no-untyped-call]
    if rebuild is torch._tensor._rebuild_from_type_v2:
        return rebuild, (*arguments[:2], _with_typed_storage(arguments[2]), *arguments[3:])
    return rebuild, _with_typed_storage(arguments)


def reduce_without_parent(tensor: torch.Tensor) -> Any:
    """`reduce`, but a view of less than half its storage does not bring the rest."""
    # A subclass that dispatches by itself may have a storage with no memory behind it.
    if tensor.layout != torch.strided or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return NotImplemented
    rebuild, arguments = reduce(tensor)
    if rebuild is torch._tensor._rebuild_from_type_v2:
        return rebuild, (*arguments[:2], _cut(arguments[0], arguments[2], tensor), *arguments[3:])
    return rebuild, _cut(rebuild, arguments, tensor)


def _cut(rebuild: Any, arguments: tuple[Any, ...], tensor: torch.Tensor) -> tuple[Any, ...]:
    if rebuild not in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
        return arguments
    (storage, dtype), (offset, shape, strides) = untyped_parts(arguments[0]), arguments[1:4]
    unexpanded = [length if stride else min(length, 1) for length, stride in zip(shape, strides, strict=True)]
    if 2 * math.prod(unexpanded) * tensor.itemsize >= storage.nbytes():
        return arguments
    # Bare integers, since a subclass may have its own ideas of a copy, and torch cannot copy every dtype.
    bare = torch.empty(0, dtype=_INTEGERS.get(tensor.itemsize, tensor.dtype), device=storage.device)
    elements = bare.set_(storage, offset, unexpanded, strides).clone().expand(shape)
    return typed_storage(elements.untyped_storage(), dtype), 0, shape, elements.stride(), *arguments[4:]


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
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced(), **options)
        return make, (tensor._indices(), tensor._values(), tuple(tensor.shape))
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return NotImplemented
    make = functools.partial(torch.sparse_compressed_tensor, layout=tensor.layout, **options)
    return make, (*indices, tensor.values(), tuple(tensor.shape))
