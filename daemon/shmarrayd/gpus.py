"""GPU memory: having workers allocate it, and keeping it for as long as its segment lives.

Such a segment is in a memfd. It has the trailer and the holders' locks, and a hole in place of its data.
"""

import collections
import functools
import logging
import os
import socket
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from shmarray._errors import CudaError
from shmarray._os import File
from shmarray._store import protocol
from shmarrayd.keeping import Keeping, kill, path_descriptor
from shmarrayd.loop import Loop

_IDLE_SECONDS = 10.0

log = logging.getLogger(__name__)


class _Worker:
    """It is given one order at a time, so that the daemon never blocks on it."""

    def __init__(self, request: protocol.Allocate, keeping: Keeping) -> None:
        self.uuid = request.uuid
        self._kept = keeping.kept
        self.orders: collections.deque[protocol.Allocate | protocol.Free] = collections.deque()
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel.setblocking(False)
        with theirs:
            try:
                environment = {**os.environ, **request.environment}
                self.process = subprocess.Popen(
                    request.command, stdin=theirs.fileno(), env=environment, start_new_session=True
                )
            except OSError as error:
                raise CudaError(f"the daemon cannot run {request.command[0]!r} to reach the GPU: {error}") from None

    def order(self, order: protocol.Allocate | protocol.Free) -> None:
        self.orders.append(order)
        if len(self.orders) == 1:
            self.send_next()

    def send_next(self) -> None:
        kept = self._kept.get((order := self.orders[0]).id)
        # The worker tells by the segment whether the memory still has holders, should we die.
        fds = [] if kept is None else [path_descriptor(kept)]
        try:
            socket.send_fds(self.channel, [protocol.encode(order)], fds)
        except ConnectionError:  # Its death is about to be read.
            pass
        finally:
            for fd in fds:
                os.close(fd)


class Allocation(NamedTuple):
    held: protocol.Held
    # Memory behind a descriptor is kept by that; behind a classic handle, by its worker.
    owner: File | _Worker


class Gpus:
    def __init__(
        self, loop: Loop, keeping: Keeping, answered: Callable[[str], None], lost: Callable[[str], None]
    ) -> None:
        self.allocations = {segment: Allocation(*kept.gpu) for segment, kept in keeping.kept.items() if kept.gpu}
        self._keeping = keeping
        self._loop, self._answered, self._lost = loop, answered, lost
        self._workers: dict[str, _Worker] = {}
        # By segment: None while a worker is at it, and then its failure.
        self._asked: dict[str, protocol.Failure | None] = {}

    @property
    def descriptors(self) -> int:
        return len(self.allocations) + len(self._workers)

    def allocate(self, request: protocol.Allocate) -> bool:
        """Whether the segment has its memory by now. If not, `answered` will be called."""
        if request.id in self.allocations:
            return True
        if request.id not in self._asked:
            if request.uuid not in self._workers:
                worker = self._workers[request.uuid] = _Worker(request, self._keeping)
                self._loop.add_reader(worker.channel.fileno(), functools.partial(self._read, worker))
            self._asked[request.id] = None
            self._workers[request.uuid].order(request)
        if (failure := self._asked[request.id]) is not None:
            raise protocol.error_of(failure)
        return False

    def release(self, segment: str) -> None:
        self._asked.pop(segment, None)
        if (allocation := self.allocations.pop(segment, None)) is None:
            return
        if isinstance(allocation.owner, File):
            allocation.owner.close()
        else:
            allocation.owner.order(protocol.Free(segment))

    def _read(self, worker: _Worker) -> None:
        try:
            packet, fds, flags, _ = socket.recv_fds(worker.channel, protocol.MAX_MESSAGE, 1)
        except BlockingIOError:
            return
        except OSError:
            packet, fds, flags = b"", [], 0
        if not packet or flags & socket.MSG_CTRUNC:
            self._dismiss(worker)
            return
        files = list(map(File, fds))
        order, reply = worker.orders.popleft(), protocol.decode_reply(packet)
        if worker.orders:
            worker.send_next()
        if isinstance(reply, protocol.Held):
            self.allocations[order.id] = Allocation(reply, files[0] if files else worker)
            if order.id not in self._asked:
                self.release(order.id)
            elif files:
                self._keeping.keep(order.id, self._keeping.kept[order.id]._replace(gpu=(reply, files[0])))
            else:
                # No other process can keep what is behind a classic handle.
                self._keeping.forget(order.id)
            self._asked.pop(order.id, None)
        elif isinstance(reply, protocol.Failure) and order.id in self._asked:
            self._asked[order.id] = reply
        # One that failed may have the wrong libraries, and the next client better ones.
        patience = 0.0 if isinstance(reply, protocol.Failure) else _IDLE_SECONDS
        self._loop.call_at(worker, time.monotonic() + patience, functools.partial(self._dismiss_if_idle, worker))
        self._answered(order.id)

    def _kept_by(self, worker: _Worker) -> list[str]:
        return [segment for segment, allocation in self.allocations.items() if allocation.owner is worker]

    def _dismiss_if_idle(self, worker: _Worker) -> None:
        if not worker.orders and not self._kept_by(worker):
            self._dismiss(worker)

    def _dismiss(self, worker: _Worker) -> None:
        del self._workers[worker.uuid]
        self._loop.cancel(worker)
        self._loop.remove_reader(worker.channel.fileno())
        worker.channel.close()
        kill(self._loop, worker.process.pid)
        lost = self._kept_by(worker)
        for segment in lost:
            log.warning("the GPU memory of %s went with its worker", segment)
            del self.allocations[segment]
        for segment in lost:
            self._lost(segment)
        died = CudaError(f"the daemon's helper for {worker.uuid} died; see the daemon's log, and try again")
        for order in worker.orders:
            if order.id in self._asked:
                self._asked[order.id] = protocol.failure_of(died)
                self._answered(order.id)
