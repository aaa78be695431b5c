"""When to judge a segment: after a close, when a keep or a hold runs out, and all of them at the start."""

import functools
import math
import os
import time
from collections.abc import Callable

from shmarray._os import procfs
from shmarray._store.refcount import Verdict
from shmarrayd.expiry import HoldExpiry
from shmarrayd.loop import Callback, Loop
from shmarrayd.segments import Judgement, Segments
from shmarrayd.watcher import SECOND_LOOKS

# Most tickets are received within this time, and then cost the daemon nothing.
_REVIEW_DELAY = 0.25
_NO_PIDFD_POLL = 1.0
# Each costs a descriptor, and the daemon may have few.
_MOST_PIDFDS = 8


class Reaper:
    def __init__(
        self, loop: Loop, segments: Segments, expiry: HoldExpiry, catch_up: Callable[[], bool], unheld: Callback
    ) -> None:
        """`unheld` is called when a segment is found to have no holder."""
        self.catch_up, self._unheld = catch_up, unheld
        self._loop = loop
        self._segments = segments
        self._expiry = expiry
        self._doubtful: set[str] = set()
        self._pidfds: list[int] = []

    def sweep(self) -> None:
        self.review_holds()
        for segment in list(self._segments.sizes):
            self._judge(segment)

    def closed(self, segment: str, attempt: int = 0) -> None:
        """Somebody closed the segment, and its lock may be just about to go."""
        if self._expiry.streams.note_close(segment):
            self.review_holds_soon()
        if self._judge(segment, just_closed=True) is Verdict.HELD and attempt < len(SECOND_LOOKS):
            self._doubtful.add(segment)
            look_again = functools.partial(self.closed, segment, attempt + 1)
            self._loop.call_at(segment, time.monotonic() + SECOND_LOOKS[attempt], look_again)
        else:
            self._doubtful.discard(segment)

    def settle(self) -> None:
        """Free now whatever has died."""
        for segment in list(self._doubtful if self.catch_up() else self._segments.sizes):
            self._judge(segment)

    def is_live(self, segment: str) -> bool:
        verdict = self._judge(segment)
        if verdict is Verdict.LINKED:
            # The segment that refers to it may have died unnoticed.
            self.settle()
            verdict = self._judge(segment)
        return verdict is not Verdict.DEAD

    def _judge(self, segment: str, *, just_closed: bool = False) -> Verdict:
        judgement = self._judge_one(segment, just_closed)
        # Not by recursion: a chain of parts may be of any length.
        parts = list(judgement.parts)
        while parts:
            parts += self._judge_one(parts.pop(), False).parts
        return judgement.verdict

    def _judge_one(self, segment: str, just_closed: bool) -> Judgement:
        verdict, expiry, *_ = judgement = self._segments.judge(segment, just_closed=just_closed)
        if verdict is Verdict.HELD:
            return judgement
        self._doubtful.discard(segment)
        self._loop.cancel(segment)
        self._unheld()
        if verdict is Verdict.LINKED:
            self._expiry.cycles.suspects[segment] = 0.0
        if verdict is Verdict.LINKED or judgement.adopted:
            self.review_holds_soon()
        elif expiry < math.inf:
            self._loop.call_at(segment, expiry, functools.partial(self._judge, segment))
        return judgement

    def review_holds_soon(self) -> None:
        self._loop.call_within("review soon", _REVIEW_DELAY, self.review_holds)

    def review_holds(self) -> None:
        self._loop.cancel("review due")
        while self._pidfds:
            self._loop.remove_reader(self._pidfds[-1])
            os.close(self._pidfds.pop())
        released, senders, due = self._expiry.review()
        for pid in senders:
            pidfd = procfs.open_pidfd(pid) if len(self._pidfds) < _MOST_PIDFDS else None
            if pidfd is None:
                due = min(due, time.monotonic() + _NO_PIDFD_POLL)
            else:
                self._pidfds.append(pidfd)
                self._loop.add_reader(pidfd, self.review_holds)
        if due < math.inf:
            self._loop.call_at("review due", due, self.review_holds)
        for segment in released:
            self._judge(segment)
