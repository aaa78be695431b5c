"""A worker process of the NumPy loader."""

import contextlib
import enum
import math
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from shmarray._core import core
from shmarray._interop import adapters
from shmarray._os import native, process
from shmarray._pickling.exceptions import RemoteError
from shmarray._transport.channel import Channel
from shmarray._transport.errors import ShutDownError
from shmarray.data import _batches, _random
from shmarray.data._fetching import Exhausted, Fetcher, Reader
from shmarray.data._progress import Checkpoint

# After the loader has hung up: time to finish the sample in hand and leave in good order.
GRACE_SECONDS = 1.0


class Outcome(enum.IntEnum):
    BATCH = 0
    EXHAUSTED = 1
    ERROR = 2


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


class Start(NamedTuple):
    """Sent with a worker's first task of an epoch."""

    seed: int
    resumed: Checkpoint | None
    # False if this worker takes the place of a persistent one, which ran `worker_init_fn` in an earlier epoch.
    is_new: bool


class Role(process.State):
    is_inherited = True
    worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker of `data.DataLoader`, return its `id`, `num_workers`, `seed` for this epoch, and `dataset`.

    In any other process, return None. It takes no arguments and raises nothing.

    Example:
        >>> sa.data.get_worker_info() is None
        True
    """
    return process.current[Role].worker


class Link(NamedTuple):
    """A task is a pickle. An answer is the worker's number, an outcome, a checkpoint and a pickle."""

    tasks: Channel
    answers: Channel
    # Nothing is sent over it. Its closing tells each side of the other's death.
    lifeline: Connection


def run(link: Link, fetcher: Fetcher, init: Callable[[int], object] | None, number: int, count: int) -> None:
    # Ctrl-C reaches the whole process group, and is the consumer's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with link.lifeline:
        lifeline = core.Handle(os.dup(link.lifeline.fileno()))
    _batches.become_worker(link.tasks.ring.store.path)
    native.start_thread(_leave_after_hangup, lifeline.fileno(), link.tasks)
    work = _Work(fetcher, init, number, count)
    with lifeline, contextlib.suppress(ShutDownError):
        while not link.tasks.ring.is_shut:
            outcome, answer = work.do(link.tasks.receiver.receive(math.inf))
            link.answers.send_pickle(pickle.dumps((number, int(outcome), work.new_checkpoint(), answer), 5))


class _Work:
    def __init__(self, fetcher: Fetcher, init: Callable[[int], object] | None, number: int, count: int) -> None:
        self._fetcher, self._init, self._number, self._count = fetcher, init, number, count
        self._reader: Reader | None = None

    def do(self, task: bytes) -> tuple[Outcome, bytes]:
        try:
            start, indices = pickle.loads(task)
            if start is not None:
                self._start, self._reader = start, None
            # Until it has worked, since the consumer may catch its error and go on.
            self._reader = self._reader or self._start_epoch()
            return Outcome.BATCH, pickle.dumps(_batches.Batch(self._reader.fetch(indices), self._fetcher.pinned), 5)
        except Exhausted:
            return Outcome.EXHAUSTED, b""
        except Exception as error:
            return Outcome.ERROR, pickle.dumps(RemoteError(error))

    def new_checkpoint(self) -> bytes:
        if self._reader is None or self._fetcher.was_gathered:
            return b""
        return self._reader.new_checkpoint(_random.changed_since(self._seeded))

    def _start_epoch(self) -> Reader:
        seed, resumed, is_new = self._start
        process.current[Role].worker = info = WorkerInfo(self._number, self._count, seed, self._fetcher.dataset)
        self._seeded = _random.seed(seed)
        if sys.modules.get("torch") is not None:
            # Otherwise each worker would give all of a data set that splits itself by torch's `get_worker_info`.
            adapters.library("torch_loader").set_worker_info(info)
        if self._init is not None:
            self._init(self._number)
            self._init = None
            if not is_new:
                _random.seed(seed)
        reader = self._fetcher.start_epoch(resumed)
        if resumed is not None:
            _random.restore(resumed.random)
        return reader


def _leave_after_hangup(fd: int, tasks: Channel) -> None:
    """Even if the data set never returns."""
    native.poll({fd: select.POLLRDHUP}, math.inf)
    tasks.ring.shut_down()
    native.sleep(GRACE_SECONDS)
    os._exit(0)
