"""The consumer's side of the NumPy loader's workers. It has no thread."""

import _socket
import collections
import contextlib
import ctypes
import itertools
import math
import os
import pickle
import queue
import select
import signal
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shmarray._core import core
from shmarray._errors import Error, NotFoundError, WaitTimeoutError
from shmarray._os import native, process
from shmarray._transport import channel
from shmarray.data import _batches, _worker
from shmarray.data._fetching import Failure, Fetcher
from shmarray.data._progress import Step, Task
from shmarray.data._worker import GRACE_SECONDS, Outcome, Start

_SECONDS_BETWEEN_LOOKS = 0.05


class WorkerError(Error, RuntimeError):
    """A worker died, or raised what cannot be carried to this process."""


class _Worker:
    def __init__(self, number: int, process: Any, tasks: channel.Channel, lifeline: core.Handle) -> None:
        self.number, self.process, self.tasks, self.lifeline = number, process, tasks, lifeline
        self.answers: collections.deque[tuple[int, bytes, bytes]] = collections.deque()
        # Tasks that it has yet to answer, or whose answers have yet to be taken.
        self.pending: collections.deque[Task] = collections.deque()
        self.start: Start | None = None

    def __str__(self) -> str:
        return f"loader worker {self.number} (pid {self.process.pid})"

    def assign(self, task: Task) -> None:
        self.tasks.send(pickle.dumps((self.start, task.indices), 5), math.inf, False)
        self.start = None
        self.pending.append(task)

    def take(self) -> Step:
        outcome, checkpoint, answer = self.answers.popleft()
        step = Step(self.pending.popleft(), self.number, checkpoint, [])
        if outcome == Outcome.ERROR:
            step.result.append(Failure([pickle.loads(answer).rebuild(WorkerError, f"in {self}")]))
        try:
            if outcome == Outcome.BATCH:
                step.result.append(pickle.loads(answer))
            return step
        except NotFoundError:
            # The slot is gone, which means that the worker has died.
            _await_exit(self.process, GRACE_SECONDS)
            if self.process.exitcode is None:
                raise
        self.report_death()

    def report_death(self) -> NoReturn:
        _await_exit(self.process, 5 * GRACE_SECONDS)
        status = self.process.exitcode
        if status is None or status >= 0:
            raise WorkerError(f"{self} exited with status {status}") from None
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        hint = "; if nobody sent that, the machine ran out of memory" * (-status == signal.SIGKILL)
        raise WorkerError(f"{self} was killed by {name}{hint}") from None


class WorkerPool:
    def __init__(self, context: Any, count: int, fetcher: Fetcher, init: Callable[[int], object] | None) -> None:
        self._workers: list[_Worker] = []
        self._finalizer = weakref.finalize(self, _shut_down, self._workers, os.getpid())
        self._answers, self._look_at = channel.create(), 0.0
        for number in range(count):
            with process.guard():
                ends = _socket.socketpair()
                # With no other copy of our end, a worker learns of this process's death at once.
                ours, theirs = core.Handle(ends[0].detach()), Connection(ends[1].detach())
            with theirs:
                try:
                    link = _worker.Link(channel.create(), self._answers, theirs)
                    child = context.Process(target=_worker.run, args=(link, fetcher, init, number, count), daemon=True)
                    child.start()
                except BaseException:
                    ours.close()
                    self.shut_down()
                    raise
            self._workers.append(_Worker(number, child, link.tasks, ours))

    def shut_down(self) -> None:
        self._finalizer()
        # A traceback may keep this object.
        vars(self).pop("_answers", None)

    def is_intact(self) -> bool:
        """False if the program has closed our descriptors. Their numbers may then lead to its own files."""
        return all(worker.lifeline.is_ours() for worker in self._workers)

    def epoch(
        self, tasks: Iterator[Task], starts: list[Start], first: int, prefetch: int, in_order: bool, timeout: float
    ) -> Iterator[Step]:
        """The workers take turns, beginning with number `first`."""
        for worker, start in zip(self._workers, starts, strict=True):
            # What an abandoned epoch left. Unpickling a batch is what returns its slot.
            while worker.pending:
                self._wait_for([worker], timeout).take()
            worker.start = start
        # The worker of each unanswered task, oldest first.
        waiting: collections.deque[_Worker] = collections.deque()

        def assign(worker: _Worker) -> None:
            for task in itertools.islice(tasks, 1):
                worker.assign(task)
                waiting.append(worker)

        for worker in (self._workers[first:] + self._workers[:first]) * prefetch:
            assign(worker)
        while waiting:
            worker = self._wait_for([waiting[0]] if in_order else list(dict.fromkeys(waiting)), timeout)
            waiting.remove(worker)
            if (step := worker.take()).result:
                assign(worker)
            yield step

    def _wait_for(self, candidates: list[_Worker], timeout: float) -> _Worker:
        deadline = time.monotonic() + (timeout or math.inf)
        while True:
            for worker in candidates:
                if worker.answers:
                    return worker
            if time.monotonic() >= self._look_at:
                self._look_for_deaths()
            try:
                number, *answer = self._answers.receiver.receive(min(deadline, self._look_at))
                self._workers[number].answers.append(tuple(answer))
            except queue.Empty:
                if time.monotonic() >= deadline:
                    raise WaitTimeoutError(
                        f"{candidates[0]} gave no batch within the timeout of {timeout:g} s"
                    ) from None

    def _look_for_deaths(self) -> None:
        """What a worker has sent before it died is taken first."""
        if not self.is_intact():
            raise WorkerError("the program has closed the loader's connections to its workers; iterate again")
        by_fd = {worker.lifeline.fileno(): worker for worker in self._workers}
        if not (events := native.poll(dict.fromkeys(by_fd, select.POLLIN), 0)):
            self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        elif not self._answers.receiver.unread():
            by_fd[events[0][0]].report_death()


def _await_exit(process: Any, seconds: float) -> None:
    # In steps: `join` waits on a pipe, which the worker's own children may keep open.
    deadline = time.monotonic() + seconds
    while process.exitcode is None and time.monotonic() < deadline:
        process.join(0.02)


def _kill(process: Any) -> None:
    # Not `process.kill`, which fails for loky's. A process that has not been collected still has its pid.
    if process.exitcode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


def _shut_down(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in list(workers):
        worker.tasks.ring.shut_down()
        del worker.tasks
        if not worker.lifeline.is_ours():
            # Waiting for the `Process`, or freeing it, would use and close descriptors that are lost too.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(worker.process))
            _kill(worker.process)
            _batches.forget(worker.process)
            workers.remove(worker)
        worker.lifeline.close()
    deadline = time.monotonic() + 2 * GRACE_SECONDS
    while workers:
        process = workers.pop().process
        _await_exit(process, deadline - time.monotonic())
        _kill(process)
        process.join()
        # loky's processes cannot be closed, and close their descriptors when they are freed.
        with contextlib.suppress(AttributeError):
            process.close()
        # A traceback may keep the Process, which must not keep the slots.
        _batches.forget(process)
