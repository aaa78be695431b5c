"""The NumPy loader: its arguments, and the order of its samples."""

import contextlib
import copy
import functools
import itertools
import multiprocessing
import operator
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from shmarray._api import arguments
from shmarray._arrays import OnGpu
from shmarray._client import store as stores
from shmarray._errors import MismatchError
from shmarray._gpu import interface as gpu
from shmarray._pickling import packing, sharing
from shmarray.data import _collate, _random
from shmarray.data._device import Mover
from shmarray.data._fetching import Epoch, Exhausted, Fetcher, Reader, is_iterable_style, is_stateful, result_of
from shmarray.data._progress import Checkpoint, EpochState, Progress, State, Step, Task
from shmarray.data._worker import Start
from shmarray.data._worker_pool import WorkerPool

_TO_GPU = packing.ELEMENTS_ONLY._replace(moving_to="cuda")


class DataLoader:
    """Batches of NumPy arrays, with torch's arguments and no need of torch.

    A batch is valid as long as any view of it lives.

    Args:
        dataset: One with `__getitem__` and `__len__`, or an iterable.
        batch_size, shuffle, sampler, batch_sampler, drop_last: Which samples each batch has, as in torch.
        num_workers, worker_init_fn, multiprocessing_context, prefetch_factor, persistent_workers, in_order: As in
            torch.
        collate_fn: Makes a batch from a list of samples. The default stacks arrays and numbers, field by field.
        pin_memory: Page-lock the batches, for fast copies to a GPU. `pin_memory_device` is ignored.
        timeout: The seconds to wait for a batch. 0 waits for ever.
        seed: Makes the shuffling, and each worker's random numbers, repeat from run to run. Each epoch differs.
        device: Batches arrive on this GPU as CuPy arrays, ready for the current stream. It needs no `pin_memory`.
        generator: A `numpy.random.Generator` to use instead of `seed`.

    Raises:
        ValueError: The arguments conflict.
        RuntimeError: A worker died. An exception in a worker is raised here as itself.
        WaitTimeoutError: No batch came within `timeout`.

    Example:
        >>> [batch.tolist() for batch in sa.data.DataLoader(range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """

    __module__ = "shmarray.data"
    _idle_pool: WorkerPool | None = None
    _device: object = None
    # Of the epoch that last began, delivered a batch or ended.
    _progress: Progress | None = None
    # What `load_state_dict` was given, until the next epoch begins.
    _resumed: State | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: np.random.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        device: object = None,
    ) -> None:
        iterable = is_iterable_style(dataset)
        if iterable and not hasattr(dataset, "__iter__"):
            raise TypeError(f"a data set needs `__getitem__` or `__iter__`, and {type(dataset).__name__} has neither")
        if generator is not None and not isinstance(generator, np.random.Generator):
            raise TypeError(f"generator must be a numpy.random.Generator, not {type(generator).__name__}")
        samples_itself = bool(shuffle) or sampler is not None
        conflicts = {
            "batch_size must be positive or None": batch_size is not None and operator.index(batch_size) < 1,
            "num_workers cannot be negative": operator.index(num_workers) < 0,
            "prefetch_factor must be positive": prefetch_factor is not None and operator.index(prefetch_factor) < 1,
            "seed cannot be negative": seed is not None and operator.index(seed) < 0,
            "give seed or generator, not both": seed is not None and generator is not None,
            "give shuffle or sampler, not both": shuffle and sampler is not None,
            "drop_last needs a batch_size": drop_last and batch_size is None,
            "batch_sampler replaces batch_size, shuffle, sampler and drop_last": batch_sampler is not None
            and (batch_size != 1 or samples_itself or drop_last),
            "an iterable data set takes no shuffle, sampler or batch_sampler": iterable
            and (samples_itself or batch_sampler is not None),
        }
        for problem, present in conflicts.items():
            if present:
                raise ValueError(problem)
        self.dataset = dataset
        self.batch_size = batch_size if batch_sampler is None else None
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.num_workers = num_workers
        self.drop_last = drop_last
        self.pin_memory = pin_memory
        self._batched = batch_size is not None
        self.collate_fn = collate_fn or (_collate.collate if self._batched else _collate.detach)
        self._shuffle = bool(shuffle)
        self._timeout = arguments.timeout_seconds(timeout)
        self._worker_init_fn = worker_init_fn
        named = isinstance(multiprocessing_context, str)
        self._context = multiprocessing.get_context(multiprocessing_context) if named else multiprocessing_context
        self._prefetch_factor = prefetch_factor or 2
        self._persistent_workers = persistent_workers
        self._in_order = in_order
        self._device = device
        self._generator = generator if seed is None else np.random.default_rng(seed)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_pool": None, "_progress": None}

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)  # type: ignore[arg-type]
        count = len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]
        size = self.batch_size or 1
        return count // size if self.drop_last else -(-count // size)

    def __iter__(self) -> Iterator[Any]:
        resumed, device = self._resumed, None if self._device is None else gpu.resolve(self._device)
        if resumed is not None and resumed.epoch is not None:
            epoch = copy.deepcopy(resumed.epoch)
        else:
            # One draw for each epoch, whatever the number of workers, and however much of it is read.
            entropy = np.random.randint(2**63) if self._generator is None else self._generator.integers(2**63)
            has_run = self._idle_pool is not None or (resumed is not None and bool(resumed.workers))
            epoch = EpochState(int(entropy), has_new_workers=not (has_run and self._persistent_workers))
        checkpoints = self._checkpoints_at_start()
        random, progress = np.random.default_rng(epoch.entropy), Progress(epoch, checkpoints, _setter_of_progress(self))
        tasks = progress.remaining(self._indices(random), is_checked=self._has_own_order())
        pins = bool(self.pin_memory) and device is None
        if why_not := pins and gpu.why_unavailable():
            warnings.warn(f"pin_memory is ignored: {why_not}", stacklevel=2)
        fetcher = self._fetcher(pinned=pins and not why_not)
        self._progress, self._resumed = progress, None
        if not self.num_workers:
            is_mid_epoch = resumed is not None and resumed.epoch is not None
            steps = _fetch_here(fetcher, tasks, checkpoints[0], is_mid_epoch)
        else:
            seeds = random.integers(2**32, size=self.num_workers).tolist()
            starts = [
                Start(seed, None if resumed is None else checkpoint, epoch.has_new_workers)
                for seed, checkpoint in zip(seeds, checkpoints, strict=True)
            ]
            steps = self._fetch_in_workers(fetcher, tasks, starts, epoch.next_worker % self.num_workers)
        if device is not None:
            steps = Mover(device, _TO_GPU, has_workers=bool(self.num_workers)).steps(steps)
        return Epoch(steps, progress)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the loader has come: up to the last batch that it has delivered.

        It is small, and has only dicts, lists, numbers and text, beside an iterable data set's own `state_dict`. It
        takes no arguments.

        Raises:
            RuntimeError: The data set's own `state_dict` raised, or gave something that cannot be pickled.

        Example:
            >>> import json
            >>> saved = json.dumps(sa.data.DataLoader(range(5), shuffle=True, seed=0).state_dict())
        """
        if self._resumed is not None:
            return copy.deepcopy(self._resumed.to_plain())
        progress = self._progress
        epoch, workers = (None, []) if progress is None else (progress.epoch_state(), progress.workers())
        if problem := next((worker.problem for worker in workers if worker.problem), None):
            raise RuntimeError(f"the state of the data set cannot be saved: {problem}")
        if epoch is None and self.num_workers and not self._persistent_workers:
            workers = []
        generator = None if self._generator is None else _random.plain_state(self._generator.bit_generator.state)
        state = State(1, self._settings(), generator, epoch, workers)
        if progress is None and not self.num_workers and is_iterable_style(self.dataset) and is_stateful(self.dataset):
            # Some have no state until they are iterated.
            with contextlib.suppress(Exception):
                state.initial = [copy.deepcopy(self.dataset.state_dict())]
        return state.to_plain()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on with the batches that were still to come when `state` was saved.

        Args:
            state: What `state_dict` returned, in this run or an earlier one.

        Raises:
            FormatError: It is not such a state.
            MismatchError: It is that of a loader with other batches, such as one of another `batch_size`.

        Example:
            >>> loader = sa.data.DataLoader(range(5), batch_size=2)
            >>> next(iter(loader)).tolist()
            [0, 1]
            >>> loader.load_state_dict(loader.state_dict())
            >>> [batch.tolist() for batch in loader]
            [[2, 3], [4]]
        """
        resumed = State.from_plain(state)
        for name, value in self._settings().items():
            if (saved := resumed.settings.get(name)) != value:
                raise MismatchError(f"the state was saved with {name} {saved!r}, and this loader has {value!r}")
        if self._generator is not None:
            self._generator.bit_generator.state = resumed.generator or {}
        for initial in resumed.initial:
            self.dataset.load_state_dict(copy.deepcopy(initial))
        if resumed.epoch is None and not self.num_workers:
            # Now, so that this does not undo what the program does to the data set between the epochs.
            for own in filter(None, [worker.earlier for worker in resumed.workers]):
                self._fetcher(pinned=False).finish_earlier_epoch(own)
        self._resumed, self._idle_pool = resumed, None

    def _settings(self) -> dict[str, Any]:
        settings = {
            "batch_size": self.batch_size and int(self.batch_size),
            "shuffle": self._shuffle,
            "drop_last": bool(self.drop_last),
            "the generator": self._generator and type(self._generator.bit_generator).__name__,
        }
        if is_iterable_style(self.dataset):
            return {**settings, "num_workers": int(self.num_workers)}
        return {**settings, "the number of samples": None if self._has_own_order() else len(self.dataset)}

    def _has_own_order(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def _checkpoints_at_start(self) -> list[Checkpoint]:
        count, progress = self.num_workers or 1, self._progress
        if self._resumed is not None:
            found = self._resumed.workers
        elif progress is not None and progress.is_over and (self._idle_pool is not None or not self.num_workers):
            found = progress.workers()
        else:
            found = []
        return found if len(found) == count else [Checkpoint() for _ in range(count)]

    def _fetcher(self, pinned: bool) -> Fetcher:
        return Fetcher(self.dataset, self.collate_fn, self._batched, self.batch_size, self.drop_last, pinned)

    def _indices(self, random: np.random.Generator) -> Iterator[Any]:
        if is_iterable_style(self.dataset):
            return itertools.repeat(None)
        if self.batch_sampler is not None:
            return iter(self.batch_sampler)
        order = self.sampler
        if order is None:
            order = _shuffled(random.permutation(len(self.dataset))) if self._shuffle else range(len(self.dataset))
        return iter(order) if self.batch_size is None else _batches(iter(order), self.batch_size, self.drop_last)

    def _fetch_in_workers(
        self, fetcher: Fetcher, tasks: Iterator[Task], starts: list[Start], first: int
    ) -> Generator[Step, None, None]:
        # Taken out while in use, so that a second iteration at the same time gets workers of its own.
        pool, self._idle_pool = self._idle_pool, None
        # Workers that have run before have data sets that are no longer at their start.
        if pool is None or not pool.is_intact() or starts[0].resumed is not None:
            # In a joblib task the default is loky's, which `multiprocessing.Process` cannot start.
            pool = WorkerPool(
                self._context or multiprocessing.get_context(), self.num_workers, fetcher, self._worker_init_fn
            )
        in_good_order = False
        try:
            yield from pool.epoch(tasks, starts, first, self._prefetch_factor, self._in_order, self._timeout)
            in_good_order = True
        except GeneratorExit:
            in_good_order = True
            raise
        finally:
            if in_good_order and self._persistent_workers and self._idle_pool is None:
                self._idle_pool = pool
            else:
                pool.shut_down()


def _setter_of_progress(loader: DataLoader) -> Callable[[Progress], None]:
    # Weakly, so that dropping the loader ends its persistent workers at once.
    reference = weakref.ref(loader)

    def set_progress(progress: Progress) -> None:
        if (found := reference()) is not None:
            found._progress = progress

    return set_progress


def _shuffled(order: np.ndarray[Any, Any]) -> Iterator[int]:
    # A piece at a time: as Python integers they would take five times the memory.
    return itertools.chain.from_iterable(order[start : start + 4096].tolist() for start in range(0, len(order), 4096))


def _batches(indices: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    while (batch := list(itertools.islice(indices, size))) and (len(batch) == size or not drop_last):
        yield batch


def _start_here(fetcher: Fetcher, start: Checkpoint, is_mid_epoch: bool) -> Reader:
    """An iterable data set may shuffle itself with the global generators, and must then do so as it did before."""
    if is_mid_epoch and start.done and start.random_at_start:
        with _random.undone():
            _random.restore(start.random_at_start)
            return fetcher.start_epoch(start)
    if is_iterable_style(fetcher.dataset) and not is_stateful(fetcher.dataset) and not start.done:
        start.random_at_start = _random.changed_since({})
    return fetcher.start_epoch(start if is_mid_epoch else None)


def _fetch_here(
    fetcher: Fetcher, tasks: Iterator[Task], start: Checkpoint, is_mid_epoch: bool
) -> Generator[Step, None, None]:
    reader = _start_here(fetcher, start, is_mid_epoch)
    is_fresh = fetcher.collate_fn in (_collate.collate, _collate.detach)
    deliver = _pinned_copy if fetcher.pinned else (lambda batch: batch) if is_fresh else _collate.detach

    def fetch(indices: Any) -> Any:
        try:
            return deliver(reader.fetch(indices))
        except StopIteration as error:
            # Raised from `next`, it would end the epoch without a word.
            raise RuntimeError("the data set or the collate_fn raised StopIteration") from error

    for task in tasks:
        if not (result := result_of(functools.partial(fetch, task.indices), Exhausted)):
            return
        yield Step(task, 0, reader.new_checkpoint({}), result)


def _pinned_copy(batch: Any) -> Any:
    packed = packing.pack(batch, packing.BATCH)
    if not packed.leaves or OnGpu in map(type, packed.leaves):
        return batch
    value, copies = sharing.put(stores.current(), packed.leaves, copy=True)
    gpu.pin_whole(value)
    return packing.unpack(packed.type, copies, packed.pickle)
