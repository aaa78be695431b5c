"""Threads for one large copy. They start when it does and end with it, so a fork never meets one."""

import collections
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shmarray._os import native

T = TypeVar("T")

# Large enough for the C library to write past the cache, small enough for Ctrl-C to be prompt.
BYTES_PER_STEP = 512 << 20
# Starting a thread costs about as much as copying 1 MiB.
_BYTES_PER_THREAD = 4 << 20
LEAST_FOR_THREADS = 2 * _BYTES_PER_THREAD
# More do not get more out of the memory bus.
_MOST_THREADS = 8


def thread_count(nbytes: int) -> int:
    if nbytes < LEAST_FOR_THREADS:
        return 1
    return min(nbytes // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MOST_THREADS)


def for_each(work: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """Run `work` on every item, here and on `threads - 1` helpers. The first error is raised."""
    # Not a shared iterator, which without the GIL may give an item twice or not at all.
    pending = collections.deque(items)
    errors: list[BaseException] = []
    # A thread whose start Ctrl-C interrupted is remembered for ever, and must not keep the memory.
    job = [work]
    busy = [native.new_guard() for _ in range(threads - 1)]

    def help_out(lock: native.Guard) -> None:
        with lock():
            try:
                for item in _taken_from(pending):
                    job[0](item)
            except BaseException as error:
                errors.append(error)
                pending.clear()

    def finish() -> None:
        pending.clear()
        for lock in busy:
            with lock():
                pass
        job.clear()

    helpers = [threading.Thread(target=help_out, args=(lock,), name="shmarray-copy", daemon=True) for lock in busy]
    try:
        started = list(itertools.takewhile(_start, helpers))
        for item in _taken_from(pending):
            work(item)
        finish()
    except BaseException:
        # The caller is about to close the file that the helpers write to.
        finish()
        errors.clear()
        raise
    for helper in started:
        helper.join()
    if errors:
        # Popped, or the error's traceback would hold the memory in a cycle.
        del errors[1:]
        raise errors.pop()


def _taken_from(pending: collections.deque[T]) -> Iterator[T]:
    try:
        while True:
            yield pending.popleft()
    except IndexError:
        return


def _start(helper: threading.Thread) -> bool:
    try:
        helper.start()
    except RuntimeError as error:
        # A Ctrl-C inside `Thread.start` can appear as an error from its internal lock.
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        return False
    return True
