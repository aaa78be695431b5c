"""How far the NumPy loader has come, for `state_dict`.

An epoch's order follows from one number, its entropy, so a resumed epoch makes the same tasks again and leaves out
those that were delivered. Workers run ahead of the consumer. So each batch brings a *checkpoint* of its worker as it
was just after that batch, and this counts only when the batch is delivered.
"""

import copy
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from shmarray._errors import FormatError, MismatchError


class Task(NamedTuple):
    number: int
    indices: Any
    # Of all the indices so far, if they are from the program's own sampler.
    checksum: int = 0


class Step(NamedTuple):
    """A task that has been done."""

    task: Task
    worker: int
    # A pickled `Checkpoint`, or nothing if that has not changed.
    checkpoint: bytes
    # Its batch or its `Failure`, to be popped so that no frame keeps it. Empty if the data set had no more.
    result: list[Any]


class Checkpoint(msgspec.Struct, omit_defaults=True):
    """Where one process is in an epoch."""

    # What `state_dict` of an iterable data set gave after its last full batch, under "dataset" or "iterator".
    own: dict[str, Any] = {}
    # The number of its tasks that it had done by then, and by now.
    own_after: int = 0
    done: int = 0
    # If the worker has drawn random numbers: `own` as it was one batch earlier, in a list, and the checksum of `own`.
    own_before: list[dict[str, Any]] = []
    own_checksum: int = 0
    # While it would be resumed from its start: `own` of the epoch before, if the same process read all of that.
    earlier: dict[str, Any] = {}
    # By library, the global random generators that a worker has drawn from.
    random: dict[str, str] = {}
    # Without workers, for an iterable data set that is read again to resume: those generators when the epoch began.
    random_at_start: dict[str, str] = {}
    # Why the data set's `state_dict` failed. It is reported only to somebody who asks for the state.
    problem: str = ""


class EpochState(msgspec.Struct):
    entropy: int
    # Whether its workers were started for it, and so ran `worker_init_fn` after they were seeded.
    has_new_workers: bool = True
    # The tasks before this number have been delivered, except those in `late`.
    reached: int = 0
    late: list[int] = []
    # That of the task before `reached`, to notice a sampler that does not repeat itself.
    checksum: int = 0
    next_worker: int = 0


class State(msgspec.Struct):
    """The loader's whole state. Users save it, so fields are only ever added."""

    format: Literal[1]
    # The arguments that decide the batches.
    settings: dict[str, Any]
    generator: dict[str, Any] | None
    # None between two epochs.
    epoch: EpochState | None
    workers: list[Checkpoint]
    # Before the first epoch of a loader with no workers: an iterable data set's own state, in a list.
    initial: list[Any] = []

    def to_plain(self) -> dict[str, Any]:
        workers = [{key: value for key, value in msgspec.structs.asdict(w).items() if value} for w in self.workers]
        return {**msgspec.structs.asdict(self), "epoch": msgspec.to_builtins(self.epoch), "workers": workers}

    @classmethod
    def from_plain(cls, plain: object) -> "State":
        try:
            return copy.deepcopy(msgspec.convert(plain, cls))
        except msgspec.ValidationError as error:
            raise FormatError(f"this is not what `state_dict` of shmarray.data.DataLoader returns: {error}") from None


class Progress:
    """One epoch's deliveries. Each calls `on_delivery`."""

    def __init__(self, epoch: EpochState, workers: list[Checkpoint], on_delivery: Callable[["Progress"], None]) -> None:
        self.epoch, self.is_over, self._on_delivery = epoch, False, on_delivery
        self._at_start = workers
        self._checkpoints = [b""] * len(workers)
        self._done = [worker.done for worker in workers]

    def remaining(self, all_indices: Iterator[Any], *, is_checked: bool) -> Iterator[Task]:
        tasks = _with_checksums(all_indices) if is_checked else map(Task, itertools.count(), all_indices)
        late, last = [], None
        for last in itertools.islice(tasks, self.epoch.reached):
            late += [last] * (last.number in self.epoch.late)
        if self.epoch.reached and (last is None or last.checksum != self.epoch.checksum):
            raise MismatchError(
                "the sampler does not give the order that it gave before the state was saved. "
                "Put it as it was when that epoch began: its `set_epoch`, or the state of its generator"
            )
        return itertools.chain(late, tasks)

    def record(self, step: Step) -> None:
        self._on_delivery(self)
        epoch, number = self.epoch, step.task.number
        if number < epoch.reached:
            epoch.late.remove(number)
        else:
            epoch.late += range(epoch.reached, number)
            epoch.reached, epoch.checksum = number + 1, step.task.checksum
        epoch.next_worker = (step.worker + 1) % len(self._done)
        self._done[step.worker] += 1
        self._checkpoints[step.worker] = step.checkpoint or self._checkpoints[step.worker]

    def end(self) -> None:
        self._on_delivery(self)
        self.is_over = True

    def epoch_state(self) -> EpochState | None:
        return None if self.is_over else self.epoch

    def workers(self) -> list[Checkpoint]:
        found = []
        for at_start, pickled, done in zip(self._at_start, self._checkpoints, self._done, strict=True):
            now = pickle.loads(pickled) if pickled else copy.deepcopy(at_start)
            resumes_midway = bool(now.own) and all(now.own_before)
            now.done, now.earlier = done, {} if resumes_midway else copy.deepcopy(at_start.earlier)
            found.append(Checkpoint(earlier=now.own or now.earlier, problem=now.problem) if self.is_over else now)
        return found


def _with_checksums(all_indices: Iterator[Any]) -> Iterator[Task]:
    checksum = 0
    for number, indices in enumerate(all_indices):
        checksum = checksum_of(indices, checksum)
        yield Task(number, indices, checksum)


def checksum_of(obj: object, earlier: int = 0) -> int:
    """It is the same in the next run. What has no such form counts for nothing."""
    try:
        return zlib.crc32(_encode(obj), earlier)
    except Exception:
        return earlier


def _comparable(obj: Any) -> object:
    if isinstance(obj, range | slice):
        return repr(obj)
    # Most other objects show only their address.
    return obj.tolist() if hasattr(obj, "tolist") else type(obj).__name__


_encode = msgspec.json.Encoder(enc_hook=_comparable, order="deterministic").encode
