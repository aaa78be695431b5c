"""The one owner of fork. No other module registers a hook.

A fork first takes `guard`, so it never sees another thread half way through a section that holds it. Then the
`BEFORE` steps run. The child runs the other steps, in the order in which `Step` lists them.
"""

import enum
import os
from collections.abc import Callable

from shmarray._os import native

Action = Callable[[], object]


class Step(enum.Enum):
    # In the parent, under the guard: the child is about to share the batches that are in use.
    BEFORE = enum.auto()
    # First, since an inherited descriptor keeps the parent's locks and segments.
    CLOSE_DESCRIPTORS = enum.auto()
    FORGET_CONNECTIONS = enum.auto()
    FORGET_LOCKS = enum.auto()
    # The child may not call the CUDA driver, so this comes before any step that drops a mapping.
    FORGET_GPU = enum.auto()
    FORGET_SLOTS = enum.auto()


# Re-entrant, since a signal handler or a finalizer may make a call in the middle of another.
guard = native.RLock()

_LONGEST_GUARD = 1.0
_actions: dict[Step, list[Action]] = {step: [] for step in Step}
# The process for which the child's steps have last run.
pid = os.getpid()


def at(step: Step, action: Action) -> None:
    _actions[step].append(action)


def notice() -> None:
    """Run the child's steps if C code has forked without telling Python, as uWSGI does."""
    if os.getpid() != pid:
        if guard.acquire(timeout=_LONGEST_GUARD):
            guard.release()
        else:
            # Such a fork does not wait for the guard, so its owner may be a thread that exists only in the parent.
            guard._at_fork_reinit()  # type: ignore[attr-defined]
        with guard:
            if os.getpid() != pid:
                _start_child()


def _prepare() -> None:
    for action in _actions[Step.BEFORE]:
        action()


def _start_child() -> None:
    global pid
    for step in list(Step)[1:]:
        for action in _actions[step]:
            action()
    pid = os.getpid()


# Python runs `before` hooks in reverse. The guard has hooks of its own, in C, so that Ctrl-C cannot unbalance it.
os.register_at_fork(before=_prepare)
os.register_at_fork(before=guard.acquire, after_in_parent=guard.release, after_in_child=guard.release)
os.register_at_fork(after_in_child=_start_child)
