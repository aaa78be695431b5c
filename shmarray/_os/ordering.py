"""Making other processors see this one's reads and writes in the order in which they were made.

x86-64 keeps the orders that we need by itself. aarch64 and POWER do not, and Python has no fence. But releasing a
lock and then taking it is one: nothing from before may pass the release, and nothing from after may precede the take.
"""

import functools
import itertools
import os
from collections.abc import Callable

from shmarray._os import native

_KEEPS_ORDER = os.uname().machine == "x86_64"


def full_fence() -> None:
    """Also orders a write before a later read, which x86-64 does not do by itself."""
    lock = native.thread.allocate_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


# Both sides need one: the writer between the data and the flag, and the reader between the flag and the data.
fence: Callable[[], object] = tuple if _KEEPS_ORDER else full_fence


def after_fence(action: Callable[[], object]) -> Callable[[object], object]:
    """A weakref callback for a fence and then `action`. It is all C, so it cannot swallow a Ctrl-C."""
    lock = native.thread.allocate_lock()
    steps = () if _KEEPS_ORDER else (lock.acquire, lock.release, lock.acquire, lock.release)
    calls = [itertools.starmap(step, itertools.repeat(())) for step in (*steps, action)]
    return functools.partial(next, zip(*calls, strict=True))
