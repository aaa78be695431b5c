"""Letting the tasks of one loop that want the same thing wait for it one at a time.

A thousand tasks then need one connection to the daemon rather than a thousand, and a message wakes one of them.
"""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import AsyncIterator

from shmarray._core import core
from shmarray._os import process


class Line:
    def __init__(self) -> None:
        self.waiting: collections.deque[asyncio.Future[bool]] = collections.deque()
        # What an earlier task has found, which must stay alive for the later ones.
        self.found: object = None


class Lines(process.State):
    def __init__(self) -> None:
        self._lines = core.WeakTable[object, Line]()

    def line_for(self, key: object) -> Line:
        if (line := self._lines.get(key)) is None:
            self._lines[key] = line = Line()
        return line


def finish(future: "asyncio.Future[bool]", result: bool) -> None:
    if not future.done():
        future.set_result(result)


@contextlib.asynccontextmanager
async def turn(*key: object, until: float = math.inf) -> AsyncIterator[Line | None]:
    """Gives None if other tasks were still ahead at the monotonic time `until`."""
    loop = asyncio.get_running_loop()
    line, ours = process.current[Lines].line_for((id(loop), *key)), loop.create_future()
    line.waiting.append(ours)
    timer = None
    try:
        if line.waiting[0] is ours:
            ours.set_result(True)
        elif until < math.inf:
            timer = loop.call_later(until - time.monotonic(), finish, ours, False)
        yield line if await ours else None
    finally:
        if timer is not None:
            timer.cancel()
        line.waiting.remove(ours)
        if line.waiting:
            finish(line.waiting[0], True)
        else:
            # A traceback may keep the line, which must not keep the value.
            line.found = None
