"""torch's loader, with its engine as it is and its batches in slots.

All the state is in the wrapper around `collate_fn`, because Accelerate builds a stock loader from the attributes.
"""

import multiprocessing.context
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data._utils import collate

from shmarray._arrays import dtypes
from shmarray._client import store as stores
from shmarray._objects import tensors
from shmarray.data import _shipping
from shmarray.data._queues import DirectQueues

T = TypeVar("T")


class DataLoader(torch.utils.data.DataLoader[T]):
    """`torch.utils.data.DataLoader`, with the same arguments, batches and order, over reusable shared memory.

    A batch is valid as long as any view of it lives.
    """

    __module__ = "shmarray.torch"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn" and not isinstance(value, _Collate):
            value = _Collate(value)
        super().__setattr__(name, value)

    def _get_iterator(self) -> Any:
        # On a twin, so that this loader's attributes stay as its user set them.
        twin = object.__new__(type(self))
        context = DirectQueues(self.multiprocessing_context or torch.multiprocessing)
        vars(twin).update(vars(self), _DataLoader__multiprocessing_context=context)
        return super(DataLoader, twin)._get_iterator()


class _Collate:
    def __init__(self, function: Callable[[Any], Any], store_path: str | None = None) -> None:
        self.__wrapped__ = function
        self._store_path = store_path

    def __reduce__(self) -> Any:
        # A forkserver's workers have the environment that it started with.
        return _Collate, (self.__wrapped__, multiprocessing.context.get_spawning_popen() and stores.current().path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, samples: Any) -> Any:
        # Only what goes straight to a worker's queue may be a shipment. Anybody else who calls wants the batch.
        fetcher = sys._getframe(1)
        if fetcher.f_back is None or fetcher.f_back.f_code.co_name != "_worker_loop":
            return self.__wrapped__(samples)
        _shipping.become_worker(self._store_path or stores.current().path)
        _stack_into_slots()
        return _shipping.Shipment(self.__wrapped__(samples))


def _stack_into_slots() -> None:
    """For this whole worker, so that a custom `collate_fn` which calls `default_collate` gains too."""
    functions = collate.default_collate_fn_map
    if functions[torch.Tensor] is collate.collate_tensor_fn:
        functions[torch.Tensor] = _stack_tensors
        if functions[np.ndarray] is collate.collate_numpy_array_fn:
            functions[np.ndarray] = _stack_arrays
        if functions[int] is collate.collate_int_fn:
            functions[int] = _stack_integers


def _stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.device.type != "cpu" or not tensors.is_plain(first.as_subclass(torch.Tensor).detach()):
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    out = _shipping.allocate((len(batch), *first.shape), dtypes.resolve(first.dtype)[0])
    return torch.stack(batch, 0, out=first.new(tensors.tensor_of(out)))


def _stack_integers(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if set(map(type, batch)) == {int}:
        try:
            return torch.from_numpy(np.fromiter(batch, np.int64, len(batch)))
        except OverflowError:
            pass
    return collate.collate_int_fn(batch, collate_fn_map=collate_fn_map)


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    # torch would make a tensor of each sample first.
    if batch[0].dtype.isbuiltin == 1 and batch[0].dtype.char in tensors.NUMPY_TYPES:
        stacked = _shipping.stack(batch)
        if stacked is not None:
            return torch.from_numpy(stacked)
    return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
