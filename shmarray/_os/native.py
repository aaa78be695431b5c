"""Real threads and real waits, even after eventlet or gevent has patched the standard library.

Those libraries edit modules in place: they remove `select.epoll` and `select.poll`, and turn threads into green ones.
A fresh copy of a C module has none of their edits.
"""

import functools
import importlib.util
import select as _shared_select
import time
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

from shmarray._core import core


def _fresh_copy(name: str) -> types.ModuleType:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import select as select
else:
    select, thread = _fresh_copy("select"), _fresh_copy("_thread")

__all__ = [
    "Guard",
    "has_green_threads",
    "new_guard",
    "poll",
    "select",
    "sleep",
    "start_thread",
    "stop_yielding",
    "thread",
]

# `poll` counts milliseconds in an int.
_LONGEST_POLL = 2_000_000.0

_may_yield = True


Guard = Callable[[], core.Holding]


def new_guard() -> Guard:
    """A re-entrant lock for `with guard():`, which Ctrl-C cannot leave taken."""
    return functools.partial(core.Holding, thread.RLock())


def start_thread(function: Callable[..., object], *arguments: object) -> int:
    """A real thread, for which Python does not wait at exit."""
    (started := thread.allocate_lock()).acquire()

    def run() -> None:
        started.release()
        function(*arguments)

    identity = thread.start_new_thread(run, ())
    # Before Python 3.11.6, a thread that is still starting when Python exits crashes the process.
    started.acquire()
    return identity


def has_green_threads() -> bool:
    """Whether a blocking system call would hold up other green threads."""
    return _may_yield and type(_shared_select.select) is not types.BuiltinFunctionType


def stop_yielding() -> None:
    """For a forked worker, in which its parent's green threads must not go on."""
    global _may_yield
    _may_yield = False


def poll(wanted: dict[int, int], until: float) -> list[tuple[int, int]]:
    """Wait for events on descriptors, and let green threads run meanwhile. Empty at the monotonic time `until`."""
    poller = select.poll()
    for fd, events in wanted.items():
        poller.register(fd, events)
    while True:
        seconds = min(max(until - time.monotonic(), 0.0), _LONGEST_POLL)
        if not has_green_threads():
            ready = poller.poll(1000 * seconds)
        elif not (ready := poller.poll(0)):
            # Through an epoll, because a forked child closes our descriptors, and gevent aborts if it watches one.
            with select.epoll() as watched:
                for fd, events in wanted.items():
                    watched.register(fd, events)
                _shared_select.select([watched.fileno()], [], [], seconds)
            ready = poller.poll(0)
        if ready or time.monotonic() >= until:
            return ready


def sleep(seconds: float) -> None:
    poll({}, time.monotonic() + seconds)
