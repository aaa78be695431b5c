"""Threads for one large copy. They start when it does and end with it, so a fork never meets one."""

import collections
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Large enough for the C library to write past the cache, small enough for Ctrl-C to be prompt.
BYTES_PER_STEP = 64 << 20
# Starting a thread costs about as much as copying 1 MiB.
_BYTES_PER_THREAD = 4 << 20
# More do not get more out of the memory bus.
_MOST_THREADS = 8


def thread_count(nbytes: int) -> int:
    if nbytes < 2 * _BYTES_PER_THREAD:
        return 1
    return min(nbytes // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MOST_THREADS)


def for_each(work: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """Run `work` on every item, here and on `threads - 1` helpers. The first error is raised."""
    pending = iter(items)
    errors: list[BaseException] = []

    def abandon() -> None:
        collections.deque(pending, maxlen=0)

    def help_out() -> None:
        try:
            for item in pending:
                work(item)
        except BaseException as error:
            errors.append(error)
            abandon()

    helpers = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=help_out, name="shmarray-copy")
            try:
                helper.start()
            except RuntimeError:  # No thread is to be had, so this one does it all.
                break
            helpers.append(helper)
        for item in pending:
            work(item)
    finally:
        abandon()
        for helper in helpers:
            helper.join()
    if errors:
        # Popped, or the error's traceback would hold the memory in a cycle.
        del errors[1:]
        raise errors.pop()
