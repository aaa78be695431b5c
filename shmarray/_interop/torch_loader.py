"""The inside of torch's `DataLoader`. Without any of these private names, that part works as it does in stock torch."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from shmarray._arrays import Array, dtypes
from shmarray._interop import private, torch as tensors

T = TypeVar("T")

_utils = private.find(torch.utils.data, "_utils")
pin_batch = private.find(_utils, "pin_memory.pin_memory")


class Loader(torch.utils.data.DataLoader[T]):
    """A loader whose engine gets other attributes than its user sees."""

    def _engine_attributes(self) -> dict[str, Any]:
        return {}

    def _engine_context(self, context: Any) -> Any:
        return context

    if private.find(torch.utils.data.DataLoader, "_get_iterator") is not None:

        def _get_iterator(self) -> Any:
            context = self._engine_context(self.multiprocessing_context or torch.multiprocessing)
            seen: Any = _AsTheEngineSeesIt(self, {**self._engine_attributes(), "multiprocessing_context": context})
            return super(Loader, seen)._get_iterator()


class _AsTheEngineSeesIt:
    """A loader with a few attributes replaced. A copy of the loader would run its `__del__`."""

    def __init__(self, loader: object, replaced: dict[str, Any]) -> None:
        vars(self).update(replaced, _shmarray_loader=loader)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._shmarray_loader)

    def __getattr__(self, name: str) -> Any:
        # A method of another base class, such as torchdata's, may be what builds the iterator.
        found = getattr(self._shmarray_loader, name)
        is_method = isinstance(found, types.MethodType) and found.__self__ is self._shmarray_loader
        return types.MethodType(found.__func__, self) if is_method else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._shmarray_loader, name, value)

    def __len__(self) -> int:
        return len(self._shmarray_loader)


def replace_in_workers(replace: Callable[[Any, Any], tuple[Any, Any]]) -> bool:
    """Have each worker's engine use `replace(dataset, collate_fn)`. Their other users are not affected."""
    kinds = private.find(torch.utils.data.dataloader, "_DatasetKind")
    if (create := private.find(kinds, "create_fetcher")) is None:
        return False

    def create_fetcher(kind: Any, dataset: Any, batched: Any, collate_fn: Any, *rest: Any, **options: Any) -> Any:
        # A loader that runs inside a worker's data set makes a fetcher too.
        if (worker := torch.utils.data.get_worker_info()) is not None and worker.dataset is dataset:
            dataset, collate_fn = replace(dataset, collate_fn)
        return create(kind, dataset, batched, collate_fn, *rest, **options)

    kinds.create_fetcher = staticmethod(create_fetcher)
    return True


def is_default_collation(collate_fn: Any) -> bool:
    """False too if the program has registered a function of its own for some class."""
    functions = private.find(_utils, "collate.default_collate_fn_map", {None: None}).values()
    modules = {getattr(getattr(function, "func", function), "__module__", None) for function in functions}
    is_default = collate_fn is torch.utils.data.default_collate
    return is_default and modules <= {collate_fn.__module__, __name__}


def without_subsets(dataset: Any, indices: Any) -> tuple[Any, Any]:
    while type(dataset) is torch.utils.data.Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def take_tensor_rows(dataset: Any, take: Callable[[Array], Array | None]) -> Any:
    """The batch of a tensor or a `TensorDataset`, or None."""
    is_single = type(dataset) is torch.Tensor
    columns = [dataset] if is_single else dataset.tensors if type(dataset) is torch.utils.data.TensorDataset else []
    if not columns or not all(tensors.is_plain(column) and column.is_cpu and column.ndim for column in columns):
        return None
    taken = [rows for column in columns if (rows := take(tensors.elements_of(column))) is not None]
    if len(taken) < len(columns):
        return None
    return tensors.tensor_of(taken[0]) if is_single else list(map(tensors.tensor_of, taken))


def storage_id(owner: Any) -> int:
    """The same for a storage and all the tensors that view it, while they live."""
    storage = owner.untyped_storage() if isinstance(owner, torch.Tensor) else owner
    return private.find(storage, "_cdata") or storage.data_ptr()


def collated(stacked: Array) -> torch.Tensor | None:
    """What torch's collation makes of its rows, unless that is an error."""
    return torch.from_numpy(stacked) if tensors.takes_as_it_is(stacked.dtype) else None


def _packed_sequence(data: Any, batch_sizes: list[int], *indices: Any) -> Any:
    return torch.nn.utils.rnn.PackedSequence(data, torch.tensor(batch_sizes), *indices)


# For moving a batch to a GPU: the objects that have a tensor which must stay on the host.
MOVING_REDUCERS: dict[type, Callable[[Any], Any]] = {
    torch.nn.utils.rnn.PackedSequence: lambda obj: (_packed_sequence, (obj.data, obj.batch_sizes.tolist(), *obj[2:]))
}


def set_worker_info(info: object) -> None:
    """Make torch's `get_worker_info` answer in a worker of another loader."""
    if private.find(_utils, "worker._worker_info", False) is not False:
        _utils.worker._worker_info = info


def pin(batch: Any) -> Any:
    """torch leaves alone what is pinned already, copies the other tensors, and calls a batch's own `pin_memory`."""
    if not torch.cuda.is_available():
        return batch
    # Before this, torch reports that nothing is pinned.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return pin_batch(batch)


def stack_with(
    allocate: Callable[[tuple[int, ...], dtypes.DType], Array], stack: Callable[[Any], Array | None]
) -> None:
    """Make `default_collate` use these in all this process, so that a custom `collate_fn` which calls it gains too."""
    functions = private.find(_utils, "collate.default_collate_fn_map", {})
    for kind, name, ours in (
        (torch.Tensor, "collate_tensor_fn", functools.partial(_stack_tensors, allocate)),
        (np.ndarray, "collate_numpy_array_fn", functools.partial(_stack_arrays, stack)),
        (int, "collate_int_fn", _stack_integers),
    ):
        if functions.get(kind) is (theirs := private.find(_utils, f"collate.{name}", False)):
            functions[kind] = functools.partial(_try_first, ours, theirs)
        elif kind is torch.Tensor:
            # The user's own function for tensors must also get the arrays, which torch turns into tensors.
            return


def _try_first(ours: Callable[[Any], Any], theirs: Any, batch: Any, *, collate_fn_map: Any = None) -> Any:
    return theirs(batch, collate_fn_map=collate_fn_map) if (stacked := ours(batch)) is None else stacked


def _stack_tensors(allocate: Any, batch: Any) -> torch.Tensor | None:
    first = batch[0]
    if not all(issubclass(kind, torch.Tensor) for kind in set(map(type, batch))) or first.layout != torch.strided:
        return None
    if not first.is_cpu or first.is_nested or not tensors.is_plain(first.as_subclass(torch.Tensor).detach()):
        return None
    out = allocate((len(batch), *first.shape), dtypes.resolve(first.dtype)[0])
    return torch.stack(batch, 0, out=first.new(tensors.tensor_of(out)))


def _stack_arrays(stack: Any, batch: Any) -> torch.Tensor | None:
    # torch would make a tensor of each sample first.
    stacked = stack(batch) if tensors.takes_as_it_is(batch[0].dtype) else None
    return None if stacked is None else torch.from_numpy(stacked)


def _stack_integers(batch: Any) -> torch.Tensor | None:
    try:
        return torch.from_numpy(np.fromiter(batch, np.int64, len(batch))) if set(map(type, batch)) == {int} else None
    except OverflowError:
        return None
