"""The consumer's side of the NumPy loader's workers. It has no thread, and never blocks on a send."""

import _socket
import collections
import itertools
import math
import os
import pickle
import select
import signal
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shmarray._client import store as stores
from shmarray._errors import Error, NotFoundError, WaitTimeoutError
from shmarray._os import fork, native, sockets, tracking
from shmarray.data import _slots, _worker
from shmarray.data._fetching import Fetcher
from shmarray.data._worker import ANSWER_HEADER, GRACE_SECONDS, TASK_HEADER, Outcome

_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class WorkerError(Error, RuntimeError):
    """A worker died, or raised what cannot be carried to this process."""


class _Member:
    def __init__(self, number: int, process: Any, channel: sockets.Socket) -> None:
        self.number, self.process, self.channel = number, process, channel
        self.unsent, self.unread = bytearray(), bytearray()
        self.answers: collections.deque[tuple[int, bytearray]] = collections.deque()
        # Tasks that it has yet to answer, or whose answers have yet to be taken.
        self.pending = 0
        # To be sent with its first task of an epoch.
        self.seed: int | None = None

    def __str__(self) -> str:
        return f"loader worker {self.number} (pid {self.process.pid})"

    def assign(self, indices: object) -> None:
        task = pickle.dumps((self.seed, indices), 5)
        self.unsent += TASK_HEADER.pack(len(task)) + task
        self.seed, self.pending = None, self.pending + 1
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.channel.send(self.unsent, _NO_SIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.report_death()

    def read(self) -> None:
        try:
            data = self.channel.recv(1 << 16)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.report_death()
        self.unread += data
        while len(self.unread) >= ANSWER_HEADER.size:
            size, outcome = ANSWER_HEADER.unpack_from(self.unread)
            if len(self.unread) < (end := ANSWER_HEADER.size + size):
                break
            self.answers.append((outcome, self.unread[ANSWER_HEADER.size : end]))
            del self.unread[:end]

    def take(self) -> tuple[int, Any]:
        outcome, answer = self.answers.popleft()
        self.pending -= 1
        try:
            return outcome, pickle.loads(answer) if answer else None
        except NotFoundError:
            # Its slot went with it.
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


class Crew:
    def __init__(self, context: Any, count: int, fetcher: Fetcher, init: Callable[[int], object] | None) -> None:
        self._members: list[_Member] = []
        self.dismiss = weakref.finalize(self, _dismiss, self._members, os.getpid())
        store = stores.current().path
        for number in range(count):
            with fork.guard:
                ends = _socket.socketpair()
                ours, theirs = sockets.Socket(fileno=ends[0].detach()), Connection(ends[1].detach())
                # With no other copy of this end, a worker learns of this process's death at once.
                tracking.track(ours)
            with theirs:
                process = context.Process(
                    target=_worker.run, args=(theirs, fetcher, init, number, count, store), daemon=True
                )
                try:
                    process.start()
                except BaseException:
                    ours.close()
                    self.dismiss()
                    raise
            ours.setblocking(False)
            self._members.append(_Member(number, process, ours))

    def epoch(
        self, tasks: Iterator[object], seeds: list[int], prefetch: int, in_order: bool, timeout: float
    ) -> Iterator[Any]:
        for member, seed in zip(self._members, seeds, strict=True):
            # What an abandoned epoch left. Unpickling a batch is what returns its slot.
            while member.pending:
                self._wait_for([member], timeout).take()
            member.seed = seed
        # Who has each task that is out, oldest first.
        queue: collections.deque[_Member] = collections.deque()

        def assign(member: _Member) -> None:
            for indices in itertools.islice(tasks, 1):
                member.assign(indices)
                queue.append(member)

        for member in self._members * prefetch:
            assign(member)
        while queue:
            member = self._wait_for([queue[0]] if in_order else list(dict.fromkeys(queue)), timeout)
            queue.remove(member)
            outcome, *answer = member.take()
            if outcome == Outcome.ERROR:
                raise answer[0].rebuild(WorkerError, f"in {member}")
            if outcome == Outcome.BATCH:
                assign(member)
                # Popped, so that this frame does not keep the batch, and its slot, while the caller waits for the next.
                yield answer.pop()

    def _wait_for(self, candidates: list[_Member], timeout: float) -> _Member:
        deadline = time.monotonic() + (timeout or math.inf)
        while True:
            for member in candidates:
                if member.answers:
                    return member
            by_fd = {member.channel.fileno(): member for member in self._members}
            wanted = {fd: select.POLLIN | select.POLLOUT * bool(member.unsent) for fd, member in by_fd.items()}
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


def _dismiss(members: list[_Member], owner: int) -> None:
    if os.getpid() != owner:
        return
    for member in members:
        tracking.close(member.channel)
    deadline = time.monotonic() + 2 * GRACE_SECONDS
    while members:
        process = members.pop().process
        _await_exit(process, deadline - time.monotonic())
        process.kill()
        process.join()
        process.close()
        # A traceback may keep the Process, which must not keep the slots.
        _slots.forget(process)
