"""From a data set to batches, in whichever process does the work."""

import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any


class Exhausted(Exception):
    """An iterable data set has no more."""


class Failure(list[Exception]):
    """In place of a batch that raised. It has that error, until that is taken out to be raised."""


class Epoch(Iterator[Any]):
    """The batches of a generator. Unlike a generator, it goes on after one of them has raised."""

    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches, self.close = batches, batches.close

    def __next__(self) -> Any:
        if type(batch := next(self._batches)) is Failure:
            raise batch.pop()
        return batch


def is_iterable_style(dataset: object) -> bool:
    # torch's IterableDataset inherits a `__getitem__` that only raises.
    return not hasattr(dataset, "__getitem__") or any(c.__name__ == "IterableDataset" for c in type(dataset).__mro__)


@dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    pinned: bool

    def start_epoch(self) -> Callable[[Any], Any]:
        """A function from a sampler's indices to their batch."""
        if is_iterable_style(self.dataset):
            samples = iter(self.dataset)
            return lambda _: self._next_batch(samples)
        return self._fetch

    def _fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self.batched:
            return self.collate_fn(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate_fn(dataset.__getitems__(indices))
        return self.collate_fn([dataset[index] for index in indices])

    def _next_batch(self, samples: Iterator[Any]) -> Any:
        wanted = self.batch_size or 1
        batch = list(itertools.islice(samples, wanted))
        if not batch or (self.drop_last and len(batch) < wanted):
            raise Exhausted
        return self.collate_fn(batch if self.batched else batch[0])
