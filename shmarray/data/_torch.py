"""torch's loader, with its engine as it is and its batches in slots.

All the state is in the wrapper around `collate_fn`, because Accelerate builds a stock loader from the attributes.
"""

import multiprocessing.context
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data._utils import collate, pin_memory

from shmarray._arrays import dtypes
from shmarray._client import store as stores
from shmarray._objects import tensors
from shmarray.data import _shipping, _slots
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
        # Otherwise torch's own thread copies each batch into pinned memory, or says why it cannot.
        if self.pin_memory and self.num_workers and not _slots.why_not_pinned():
            function = vars(self.collate_fn)["__wrapped__"]
            vars(twin).update(pin_memory=False, collate_fn=_Collate(function, pinned=True))
        return super(DataLoader, twin)._get_iterator()


class _Collate:
    """To its user, it passes for the function that it wraps."""

    __wrapped__: Callable[[Any], Any]
    _settings: tuple[bool, str | None]

    def __init__(self, function: Callable[[Any], Any], pinned: bool = False, store_path: str | None = None) -> None:
        vars(self).update(__wrapped__=function, _settings=(pinned, store_path))

    def __reduce__(self) -> Any:
        # A forkserver's workers have the environment that it started with.
        store_path = multiprocessing.context.get_spawning_popen() and stores.current().path
        return _Collate, (self.__wrapped__, self._settings[0], store_path)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, samples: Any) -> Any:
        # Only what goes straight to a worker's queue may be a shipment. Anybody else who calls wants the batch.
        fetcher = sys._getframe(1)
        if fetcher.f_back is None or fetcher.f_back.f_code.co_name != "_worker_loop":
            return self.__wrapped__(samples)
        pinned, store_path = self._settings
        _shipping.become_worker(store_path or stores.current().path)
        _stack_into_slots()
        shipment = _shipping.Shipment(self.__wrapped__(samples), pinned, pins_small_ones=False)
        return _PinTheRest(shipment) if pinned else shipment


class _PinTheRest:
    """torch leaves alone what is pinned already, copies the small tensors, and calls a batch's own `pin_memory`."""

    def __init__(self, shipment: _shipping.Shipment) -> None:
        self._shipment = shipment

    def __reduce__(self) -> Any:
        return _pin_the_rest, (self._shipment,)


def _pin_the_rest(batch: Any) -> Any:
    if not torch.cuda.is_available():
        return batch
    # Until then, torch takes nothing for pinned.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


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
