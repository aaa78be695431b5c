"""The one owner of this process's state, and of fork. No module has variables of its own, or registers a hook.

A module that must remember something defines a subclass of `State`, and finds its instance as `process.current[Kind]`.
A forked child gets a new `Process`, which begins with only the states that are inherited.
"""

import functools
import os
from typing import TYPE_CHECKING, TypeVar

from shmarray._core import core
from shmarray._os import native


class State:
    """One part of what a process knows. It is made at its first use."""

    is_inherited = False

    def before_fork(self) -> None:
        """In the parent, under the guard. A fork in C does not call it."""

    def after_fork(self) -> None:
        """In the child, on its copy of the parent's state."""


S = TypeVar("S", bound=State)


class Process(dict[type[State], State]):
    def __init__(self, inherited: list[State]) -> None:
        super().__init__((type(state), state) for state in inherited)
        self.pid = os.getpid()

    def __missing__(self, kind: type[State]) -> State:
        return self.setdefault(kind, kind())

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[S]) -> S: ...


current = Process([])
# A fork takes it first, and so never sees another thread half way through a section that has it. It is re-entrant,
# since a signal handler or a finalizer may make a call in the middle of another.
_lock = native.thread.RLock()
guard = functools.partial(core.Holding, _lock)
_LONGEST_GUARD = 1.0


def notice_fork() -> None:
    """Start the child's `Process` if C code has forked without telling Python, as uWSGI does."""
    if os.getpid() != current.pid:
        if _lock.acquire(timeout=_LONGEST_GUARD):
            _lock.release()
        else:
            # Such a fork does not wait for the guard, so its owner may be a thread that exists only in the parent.
            _lock._at_fork_reinit()  # type: ignore[attr-defined]
        with guard():
            if os.getpid() != current.pid:
                _start_child()


def _prepare() -> None:
    for state in list(current.values()):
        state.before_fork()


def _start_child() -> None:
    global current
    for state in list(current.values()):
        state.after_fork()
    current = Process([state for state in current.values() if state.is_inherited])


# Python runs `before` hooks in reverse. The guard has hooks of its own, in C, so that Ctrl-C cannot unbalance it.
os.register_at_fork(before=_prepare)
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
os.register_at_fork(after_in_child=_start_child)
