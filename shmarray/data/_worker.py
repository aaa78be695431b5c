"""A worker process of the NumPy loader."""

import contextlib
import enum
import math
import os
import pickle
import random
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from shmarray._os import fork, native, sockets, tracking
from shmarray._pickling import adapters
from shmarray._pickling.exceptions import RemoteError
from shmarray._transport import messages
from shmarray.data._fetching import Exhausted, Fetcher

# Each message is its length and a pickle. An answer has its outcome between them.
TASK_HEADER = struct.Struct("<Q")
ANSWER_HEADER = struct.Struct("<QB")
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


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker of `data.DataLoader`, return its `id`, `num_workers`, `seed` for this epoch, and `dataset`.

    In any other process, return None. It takes no arguments and raises nothing.

    Example:
        >>> sa.data.get_worker_info() is None
        True
    """
    return _info


def run(
    connection: Connection, fetcher: Fetcher, init: Callable[[int], object] | None, number: int, count: int, store: str
) -> None:
    global _info
    # Ctrl-C reaches the whole process group, and is the consumer's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Its closing is how the consumer learns of this worker's death.
    with fork.guard, connection:
        tracking.track(channel := sockets.Socket(fileno=os.dup(connection.fileno())))
    # Whatever default timeout the program has set for sockets.
    channel.setblocking(True)
    messages.become_worker(store)
    native.start_thread(_leave_after_hangup, channel.fileno())
    fetch: Callable[[Any], Any] | None = None
    with contextlib.closing(channel), open(channel.fileno(), "rb", closefd=False) as tasks:
        try:
            while len(header := tasks.read(TASK_HEADER.size)) == TASK_HEADER.size:
                task = tasks.read(TASK_HEADER.unpack(header)[0])
                try:
                    seed, indices = pickle.loads(task)
                    if seed is not None:
                        _info, fetch = WorkerInfo(number, count, seed, fetcher.dataset), None
                        _seed(seed)
                    # Until it has worked, since the consumer may catch its error and go on.
                    if init is not None:
                        init(number)
                        init = None
                    fetch = fetch or fetcher.start_epoch()
                    outcome, answer = Outcome.BATCH, pickle.dumps(messages.Message(fetch(indices), fetcher.pinned), 5)
                except Exhausted:
                    outcome, answer = Outcome.EXHAUSTED, b""
                except Exception as error:
                    outcome, answer = Outcome.ERROR, pickle.dumps(RemoteError(error))
                channel.sendall(ANSWER_HEADER.pack(len(answer), outcome) + answer, socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if sys.modules.get("torch") is not None:
        adapters.library("torch").seed_worker(seed)
        # Otherwise each worker would give all of a data set that splits itself by torch's `get_worker_info`.
        adapters.library("torch_loader").set_worker_info(_info)


def _leave_after_hangup(fd: int) -> None:
    """Even if the data set never returns."""
    native.poll({fd: select.POLLRDHUP}, math.inf)
    native.sleep(GRACE_SECONDS)
    os._exit(0)
