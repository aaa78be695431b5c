"""From a data set to batches, in whichever process does the work."""

import contextlib
import copy
import functools
import inspect
import itertools
import operator
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from shmarray.data import _collate, _gathering, _random
from shmarray.data._progress import Checkpoint, Progress, Step, checksum_of


class Exhausted(Exception):
    """An iterable data set has no more."""


class Failure(list[Exception]):
    """In place of a batch that raised. It has that error, until that is taken out to be raised."""


def result_of(make: Callable[[], Any], end: type[Exception]) -> list[Any]:
    """A step's result, which is empty if `make` raises `end`.

    No generator catches the error, since whoever clears its traceback's frames, as unittest does, would close that.
    """
    try:
        return [make()]
    except end:
        return []
    except Exception as error:
        return [Failure([error])]


class Epoch(Iterator[Any]):
    """The loader's iterator. Unlike a generator, it goes on after a batch has raised."""

    def __init__(self, steps: Generator[Step, None, None], progress: Progress | None) -> None:
        self._batches = _deliver(steps, progress)
        self.close = self._batches.close

    def __next__(self) -> Any:
        if type(batch := next(self._batches)) is Failure:
            raise batch.pop()
        return batch


def _deliver(steps: Generator[Step, None, None], progress: Progress | None) -> Generator[Any, None, None]:
    with contextlib.closing(steps):
        for step in steps:
            if progress is not None:
                progress.record(step)
            while step.result:
                yield step.result.pop()
    if progress is not None:
        progress.end()


def is_iterable_style(dataset: object) -> bool:
    # torch's IterableDataset inherits a `__getitem__` that only raises.
    return not hasattr(dataset, "__getitem__") or any(c.__name__ == "IterableDataset" for c in type(dataset).__mro__)


def read_samples(dataset: Any, indices: Any) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class BatchReader:
    """Reads several samples in one call, where that gives what `__getitem__` would."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._gives_samples = dataset, False
        # A subclass with a `__getitem__` of its own has other samples than its parent's `__getitems__`.
        classes = [vars(cls) for cls in type(dataset).__mro__]
        nearest: Mapping[str, Any] = next((own for own in classes if "__getitem__" in own or "__getitems__" in own), {})
        self.reads_at_once = bool(
            nearest.keys() & {"__getitems__", "_find_records"} and getattr(dataset, "__getitems__", None)
        )

    def read(self, indices: list[int]) -> Sequence[Any]:
        if self.reads_at_once and self._are_samples(found := self._dataset.__getitems__(indices), indices):
            self._gives_samples = True
            return found  # type: ignore[no-any-return]
        self.reads_at_once = False
        return [self._dataset[index] for index in indices]

    def _are_samples(self, found: Any, indices: list[int]) -> bool:
        """Some return a collated batch, such as `[images, labels]`."""
        if type(found) not in (list, tuple) or len(found) != len(indices):
            return False
        if self._gives_samples or not any(map(functools.partial(_could_be_field, len(indices)), found)):
            return True
        # The number of fields does not follow that of the indices.
        others = indices[:1] if len(indices) > 1 else indices * 2
        return len(self._dataset.__getitems__(others)) == len(others)


def _could_be_field(count: int, item: Any) -> bool:
    if isinstance(item, Mapping):
        return bool(item) and all(_could_be_field(count, value) for value in item.values())
    return operator.length_hint(item, -1) == count


@dataclass
class Fetcher:
    """What a process needs to make batches."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    pinned: bool
    # Whether the last batch was made without the program's own code, and so without random numbers.
    was_gathered = False

    def fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        self.was_gathered = False
        if not self.batched:
            return self.collate_fn(dataset[indices])
        if self.collate_fn is _collate.collate and (gathered := _gathering.gather(dataset, indices)) is not None:
            self.was_gathered = True
            return self.collate_fn(gathered) if isinstance(gathered, list) else gathered
        return self.collate_fn(read_samples(dataset, indices))

    def start_epoch(self, resumed: Checkpoint | None) -> "Reader":
        if not is_iterable_style(self.dataset):
            return Reader(self)
        if resumed is not None and resumed.earlier:
            self.finish_earlier_epoch(resumed.earlier)
        return _IterableReader(self, resumed or Checkpoint())

    def finish_earlier_epoch(self, own: dict[str, Any]) -> None:
        """A data set may carry something over to its next epoch, so it reads the last samples of that one again."""
        with _random.undone():
            _IterableReader(self, Checkpoint(own, done=1))


class Reader:
    """One epoch of a data set, in one process."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._checkpoint = Checkpoint()
        self._own_before: dict[str, Any] = {}
        self._reported = pickle.dumps(self._checkpoint, 5)

    def fetch(self, indices: Any) -> Any:
        return self._fetcher.fetch(indices)

    def new_checkpoint(self, random: dict[str, str]) -> bytes:
        """Pickled, since the data set may go on changing what it gave us. Empty if nothing has changed."""
        checkpoint = self._checkpoint
        if not (random or checkpoint.random or checkpoint.own or checkpoint.problem):
            return b""
        checkpoint = msgspec.structs.replace(checkpoint, random=random)
        if random and checkpoint.own:
            checkpoint.own_before, checkpoint.own_checksum = [self._own_before], checksum_of(checkpoint.own)
        pickled, before = pickle.dumps(checkpoint, 5), self._reported
        self._reported = pickled
        return b"" if pickled == before else pickled


class _IterableReader(Reader):
    def __init__(self, fetcher: Fetcher, resumed: Checkpoint) -> None:
        super().__init__(fetcher)
        if not (resumed.own_before and self._reaches_again(resumed)):
            self._open(resumed.own, resumed.own_after)
            self._own_before = resumed.own_before[0] if resumed.own_before else {}
        for _ in range(resumed.done - resumed.own_after):
            self._skip()

    def _open(self, own: dict[str, Any], done: int) -> None:
        dataset, self._checkpoint = self._fetcher.dataset, Checkpoint(own, done)
        if "dataset" in own:
            dataset.load_state_dict(copy.deepcopy(own["dataset"]))
        self._samples: Any = iter(dataset)
        if "iterator" in own:
            self._samples.load_state_dict(copy.deepcopy(own["iterator"]))
        parts = {"dataset": dataset, "iterator": self._samples}
        self._stateful = {role: part for role, part in parts.items() if is_stateful(part)}
        self._done, self._has_ended = done, False
        # Hugging Face's would begin every later epoch at the state that it has loaded.
        self._keeps_what_it_loaded = "dataset" in own and any(
            cls.__module__.startswith("datasets.") for cls in type(dataset).__mro__
        )

    def _reaches_again(self, resumed: Checkpoint) -> bool:
        """Read the last batch again, while the generators are still as they were seeded.

        A data set may shuffle itself with them when it begins. If instead they steer it from sample to sample, it now
        comes to another state, and must begin with the generators that were saved.
        """
        self._open(resumed.own_before[0], resumed.own_after - 1)
        self._skip()
        return checksum_of(self._checkpoint.own) == resumed.own_checksum

    def _skip(self) -> None:
        # An error was delivered the first time.
        with contextlib.suppress(Exception):
            self._take()

    def fetch(self, indices: Any) -> Any:
        fetcher, samples = self._fetcher, self._take()
        if not samples or (fetcher.drop_last and self._has_ended):
            raise Exhausted
        return fetcher.collate_fn(samples if fetcher.batched else samples[0])

    def _take(self) -> list[Any]:
        self._done += 1
        wanted = self._fetcher.batch_size or 1
        # Not `islice`, which calls `__iter__` again. That restarts a data set that is its own iterator.
        samples = [] if self._has_ended else list(map(next, itertools.repeat(self._samples, wanted)))
        self._has_ended = len(samples) < wanted
        if self._keeps_what_it_loaded:
            self._fetcher.dataset.load_state_dict({})
            self._keeps_what_it_loaded = False
        # At its end, a data set may have gone back to its start, and would then be resumed from there.
        if self._stateful and not self._has_ended:
            self._save_own_state()
        return samples

    def _save_own_state(self) -> None:
        self._own_before = self._checkpoint.own
        try:
            own = {role: part.state_dict() for role, part in self._stateful.items()}
            self._checkpoint = Checkpoint(pickle.loads(pickle.dumps(own, 5)), self._done)
        except Exception as error:
            self._checkpoint = Checkpoint(problem=repr(error))


def is_stateful(obj: object) -> bool:
    # Not `hasattr`: a `__getattr__` may raise anything, or answer for a data set inside this one.
    return all(inspect.getattr_static(obj, name, None) for name in ("state_dict", "load_state_dict"))
