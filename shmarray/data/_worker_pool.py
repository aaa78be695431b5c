"""The consumer's side of the NumPy loader's workers. It has no thread, and never blocks on a send."""

import _socket
import collections
import contextlib
import ctypes
import itertools
import math
import os
import pickle
import select
import signal
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shmarray._client import store as stores
from shmarray._core import core
from shmarray._errors import Error, NotFoundError, WaitTimeoutError
from shmarray._os import native, process
from shmarray._transport import worker_slots
from shmarray.data import _worker
from shmarray.data._fetching import Failure, Fetcher
from shmarray.data._progress import Step, Task
from shmarray.data._worker import ANSWER_HEADER, GRACE_SECONDS, TASK_HEADER, Outcome, Start


class WorkerError(Error, RuntimeError):
    """A worker died, or raised what cannot be carried to this process."""


class _Worker:
    def __init__(self, number: int, process: Any, channel: core.Handle) -> None:
        self.number, self.process, self.channel = number, process, channel
        self.unsent, self.unread = bytearray(), bytearray()
        self.answers: collections.deque[tuple[int, bytes, bytearray]] = collections.deque()
        # Tasks that it has yet to answer, or whose answers have yet to be taken.
        self.pending: collections.deque[Task] = collections.deque()
        self.start: Start | None = None

    def __str__(self) -> str:
        return f"loader worker {self.number} (pid {self.process.pid})"

    def assign(self, task: Task) -> None:
        message = pickle.dumps((self.start, task.indices), 5)
        self.unsent += TASK_HEADER.pack(len(message)) + message
        self.start = None
        self.pending.append(task)
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.channel.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.report_death()

    def read(self) -> None:
        try:
            data = self.channel.receive(1 << 16, [])
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.report_death()
        self.unread += data
        while len(self.unread) >= ANSWER_HEADER.size:
            size, outcome, checkpoint_size = ANSWER_HEADER.unpack_from(self.unread)
            if len(self.unread) < (end := ANSWER_HEADER.size + size):
                break
            middle = ANSWER_HEADER.size + checkpoint_size
            self.answers.append((outcome, bytes(self.unread[ANSWER_HEADER.size : middle]), self.unread[middle:end]))
            del self.unread[:end]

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
        self.shut_down = weakref.finalize(self, _shut_down, self._workers, os.getpid())
        store = stores.current().path
        for number in range(count):
            with process.guard():
                ends = _socket.socketpair()
                # With no other copy of our end, a worker learns of this process's death at once.
                ours, theirs = core.Handle(ends[0].detach()), Connection(ends[1].detach())
            with theirs:
                child = context.Process(
                    target=_worker.run, args=(theirs, fetcher, init, number, count, store), daemon=True
                )
                try:
                    child.start()
                except BaseException:
                    ours.close()
                    self.shut_down()
                    raise
            os.set_blocking(ours.fileno(), False)
            self._workers.append(_Worker(number, child, ours))

    def is_intact(self) -> bool:
        """False if the program has closed our descriptors. Their numbers may then lead to its own files."""
        return all(worker.channel.is_ours() for worker in self._workers)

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
        queue: collections.deque[_Worker] = collections.deque()

        def assign(worker: _Worker) -> None:
            for task in itertools.islice(tasks, 1):
                worker.assign(task)
                queue.append(worker)

        for worker in (self._workers[first:] + self._workers[:first]) * prefetch:
            assign(worker)
        while queue:
            worker = self._wait_for([queue[0]] if in_order else list(dict.fromkeys(queue)), timeout)
            queue.remove(worker)
            if (step := worker.take()).result:
                assign(worker)
            yield step
            if not self.is_intact():
                raise WorkerError("the program has closed the loader's connections to its workers; iterate again")

    def _wait_for(self, candidates: list[_Worker], timeout: float) -> _Worker:
        deadline = time.monotonic() + (timeout or math.inf)
        while True:
            for worker in candidates:
                if worker.answers:
                    return worker
            by_fd = {worker.channel.fileno(): worker for worker in self._workers}
            wanted = {fd: select.POLLIN | select.POLLOUT * bool(worker.unsent) for fd, worker in by_fd.items()}
            if not (events := native.poll(wanted, deadline)):
                raise WaitTimeoutError(f"{candidates[0]} gave no batch within the timeout of {timeout:g} s")
            for fd, event in events:
                if event & select.POLLOUT:
                    by_fd[fd].flush()
                if event != select.POLLOUT:
                    by_fd[fd].read()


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
        if not worker.channel.is_ours():
            # Waiting for the `Process`, or freeing it, would use and close descriptors that are lost too.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(worker.process))
            _kill(worker.process)
            worker_slots.forget(worker.process)
            workers.remove(worker)
        worker.channel.close()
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
        worker_slots.forget(process)
