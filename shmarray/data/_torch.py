"""torch's loader, with its engine as it is and its batches in slots.

All the state is in the wrapper around `collate_fn`, because Accelerate builds a stock loader from the attributes.
"""

import functools
import inspect
import types
from collections.abc import Callable, Generator, Iterator, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from shmarray._client import store as stores
from shmarray._gpu import interface as gpu
from shmarray._interop import adapters, torch_loader
from shmarray._interop.multiprocessing import is_starting_process
from shmarray._pickling import packing
from shmarray.data import _batches, _gathering
from shmarray.data._device import Mover
from shmarray.data._engine_queues import DirectQueues
from shmarray.data._fetching import Epoch, is_iterable_style, read_samples, result_of
from shmarray.data._progress import Step, Task

if TYPE_CHECKING:
    from torch.utils.data import Dataset

T = TypeVar("T")

_TO_GPU = packing.BATCH._replace(reducers=torch_loader.MOVING_REDUCERS)


class DataLoader(torch_loader.Loader[T]):
    """`torch.utils.data.DataLoader`, with the same batches in the same order, sent through reusable shared memory.

    A batch is valid as long as any view of it lives.

    Args:
        args, kwargs: The same as torch's.
        device: The batches' tensors arrive on this GPU, ready for the current stream. It needs no `pin_memory`.

    Raises:
        The same errors as torch's, and `StoreFullError` if there is no room for a batch.

    Example:
        >>> [batch.tolist() for batch in sa.torch.DataLoader(range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """

    __module__ = "shmarray.torch"
    # Apart from `device`, which a subclass may use for something of its own.
    __device: object = None

    # So that a type checker infers `T` from the data set, as it does for torch's class.
    @overload
    def __init__(self, dataset: "Dataset[T]", /, *args: Any, device: object = None, **kwargs: Any) -> None: ...
    @overload
    def __init__(self, /, *, dataset: "Dataset[T]", device: object = None, **kwargs: Any) -> None: ...
    def __init__(self, /, *args: Any, device: object = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if device is not None:
            # Lightning finds an argument by its name when it rebuilds a loader.
            self.device = self.__device = device

    def __iter__(self) -> Any:
        if (device := self._gpu()) is None:
            return super().__iter__()
        adapters.library("torch").require_cuda()
        mover = Mover(device, _TO_GPU, has_workers=bool(self.num_workers))
        # torchdata's state would count the batch that is on its way as delivered.
        return _OnDevice(mover.steps(_steps(super().__iter__()), ahead=not hasattr(self, "state_dict")), self)

    def _gpu(self) -> int | None:
        return None if self.__device is None else gpu.resolve(self.__device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn" and not isinstance(value, _Collate):
            value = _Collate(value)
        super().__setattr__(name, value)

    def _engine_context(self, context: Any) -> Any:
        return DirectQueues(context)

    def _engine_attributes(self) -> dict[str, Any]:
        function = vars(self.collate_fn)["__wrapped__"]
        if self._gpu() is not None:
            return {"pin_memory": False, "collate_fn": self.collate_fn if self.num_workers else function}
        if not self.num_workers:
            return {"collate_fn": function}
        # If we cannot pin, torch's own thread copies each batch into pinned memory, or says why it cannot.
        if self.pin_memory and _SENDS_MESSAGES and torch_loader.pin_batch and not gpu.why_unavailable():
            return {"pin_memory": False, "collate_fn": _Collate(function, pinned=True)}
        return {}


def _signature_with_device() -> inspect.Signature:
    theirs = inspect.signature(torch_loader.Loader.__init__)
    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None)
    # Sorted, since another library may have wrapped torch's in one that ends with `**kwargs`.
    parameters = sorted({**theirs.parameters, "device": device}.values(), key=lambda parameter: parameter.kind)
    return theirs.replace(parameters=parameters)


# Configuration libraries read a class's arguments there.
vars(DataLoader.__init__)["__signature__"] = _signature_with_device()


class _OnDevice(Epoch):
    def __init__(self, steps: Generator[Step, None, None], loader: Sized) -> None:
        super().__init__(steps, None)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)


def _steps(batches: Iterator[Any]) -> Generator[Step, None, None]:
    while result := result_of(batches.__next__, StopIteration):
        yield Step(Task(0, None), 0, b"", result)


class _Collate:
    """Marks a `collate_fn` as ours. Its user sees the class and the attributes of the function inside."""

    __wrapped__: Callable[[Any], Any]
    _settings: tuple[bool, str | None]

    def __init__(self, function: Callable[[Any], Any], pinned: bool = False, store_path: str | None = None) -> None:
        vars(self).update(__wrapped__=function, _settings=(pinned, store_path))

    def __reduce__(self) -> Any:
        # A forkserver's workers have the environment that it started with.
        store_path = stores.current().path if is_starting_process() else None
        return _Collate, (self.__wrapped__, self._settings[0], store_path)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # cloudpickle and dill would take a wrapper that claims to be a function or a class for one.
        is_code = isinstance(self.__wrapped__, types.FunctionType | types.MethodType | types.BuiltinFunctionType | type)
        return _Collate if is_code else type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if type(other) is _Collate else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __call__(self, samples: Any) -> Any:
        return self.__wrapped__(samples)


def _for_worker(dataset: Any, collate_fn: Any) -> tuple[Any, Any]:
    """Only the engine gets messages. Anybody else who calls `collate_fn` wants the batch."""
    if type(collate_fn) is not _Collate:
        return dataset, collate_fn
    function, (pinned, store_path) = collate_fn.__wrapped__, collate_fn._settings
    _batches.become_worker(store_path or stores.current().path)
    torch_loader.stack_with(_batches.allocate, _batches.stack)
    if not is_iterable_style(dataset) and torch_loader.is_default_collation(function):
        dataset = _Gathering(dataset)
    return dataset, functools.partial(_Message, function, pinned)


class _Collated(NamedTuple):
    batch: Any


class _Gathering:
    """What the engine reads in place of a map-style data set."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: Any) -> Any:
        dataset, indices = torch_loader.without_subsets(self._dataset, indices)
        if isinstance(gathered := _gathering.gather(dataset, indices), list):
            return gathered
        if gathered is not None:
            batch = torch_loader.collated(gathered)
        else:
            batch = torch_loader.take_tensor_rows(dataset, lambda column: _gathering.take_rows(column, indices))
        return read_samples(dataset, indices) if batch is None else _Collated(batch)


class _Message(_batches.Batch):
    def __init__(self, collate_fn: Callable[[Any], Any], pinned: bool, samples: Any) -> None:
        batch = samples.batch if type(samples) is _Collated else collate_fn(samples)
        super().__init__(batch, pinned, pins_small_ones=False)
        self._pinned = pinned

    def __reduce__(self) -> Any:
        return (_pinned, super().__reduce__()) if self._pinned else super().__reduce__()


def _pinned(receive: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    batch = receive(*arguments)
    # torch's allocator of pinned memory asks the driver about its events.
    with gpu.sparing_captures():
        return torch_loader.pin(batch)


_SENDS_MESSAGES = torch_loader.replace_in_workers(_for_worker)
