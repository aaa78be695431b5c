"""The daemon's parts put together, and what each request does."""

import logging
import math
import os

from shmarray._errors import NotFoundError
from shmarray._store import protocol
from shmarray._store.directory import SEGMENTS
from shmarrayd.allocator import Allocator
from shmarrayd.catalog import Catalog
from shmarrayd.claim import Claim
from shmarrayd.lapses import Lapses
from shmarrayd.loop import Loop
from shmarrayd.pool import Pool
from shmarrayd.reaper import Reaper
from shmarrayd.segments import Segments
from shmarrayd.server import Answer, Server, Wait
from shmarrayd.waiters import Waiters
from shmarrayd.watcher import Watcher

_DONE = Answer(protocol.Done())

log = logging.getLogger(__name__)


class Registry:
    def __init__(self, loop: Loop, claim: Claim, idle_seconds: float) -> None:
        self._loop = loop
        self._claim = claim
        self._idle_seconds = idle_seconds
        self._leaving: str | None = None
        self._waiters = Waiters()
        self._pool = Pool(loop, claim.directory)
        self._segments = Segments(claim.directory, self._pool)
        self._reaper = Reaper(loop, self._segments, Lapses(self._segments, claim.lock.fileno()), self._catch_up)
        self._catalog = Catalog(self._segments, self._reaper)
        self._watcher = Watcher(
            loop,
            claim.directory,
            closed={SEGMENTS: self._reaper.closed},
            hold_added=self._reaper.review_holds,
            entry_removed=self._check_directory,
            missed_events=self._look_at_everything,
        )
        self._reaper.sweep()
        self._catalog.drop_dangling()
        self._allocator = Allocator(self._segments, self._pool, self._reaper)
        self._server = Server(loop, claim.directory, self._waiters, self._serve)

    def run(self) -> None:
        log.info(
            "serving %r: %d segments, %d of %d bytes",
            self._claim.directory.path,
            len(self._segments.sizes),
            self._segments.nbytes,
            self._allocator.capacity,
        )
        while self._leaving is None:
            if self._is_idle():
                self._loop.call_within("idle", self._idle_seconds, self._leave_if_idle)
            else:
                self._loop.cancel("idle")
            self._loop.run_once()
        log.info("leaving: %s", self._leaving)
        if self._claim.is_intact():
            self._reaper.settle()
            self._pool.give_up()
            self._claim.clear_away()

    def leave(self, reason: str) -> None:
        self._leaving = self._leaving or reason

    def _is_idle(self) -> bool:
        return not (self._segments.sizes or self._waiters) and self._idle_seconds < math.inf

    def _leave_if_idle(self) -> None:
        if self._is_idle():
            self.leave("the store is empty and idle")

    def _check_directory(self) -> None:
        if not self._claim.is_intact():
            self.leave("the store's directory was deleted or moved")

    def _look_at_everything(self) -> None:
        self._check_directory()
        self._reaper.sweep()

    def _catch_up(self) -> None:
        self._watcher.catch_up()

    def _serve(self, request: protocol.Request) -> Answer | Wait:
        try:
            return self._dispatch(request)
        except OSError:
            self._check_directory()
            if self._leaving is None:
                raise
            # The connection is about to close, and the client then asks the next daemon.
            return Wait(())

    def _dispatch(self, request: protocol.Request) -> Answer | Wait:
        match request:
            case protocol.Create():
                if request.name is not None:
                    self._catalog.require_free(request.name)
                segment, file, warm = self._allocator.allocate(request.size, request.reusable)
                return Answer(protocol.Held(segment, warm), (file,))
            case protocol.Publish():
                if not self._catalog.publish(request.id, request.name, _seconds(request.keep)):
                    return Answer(protocol.Declined())
                # Before the answer: its creator may drop the value as soon as it has one.
                self._waiters.wake(request.name)
                return _DONE
            case protocol.Find():
                if request.wait and self._catalog.live(request.name) is None:
                    return Wait((request.name,))
                return self._held(self._catalog.require(request.name))
            case protocol.Open():
                return self._held(self._require(request.id))
            case protocol.Inspect():
                return Answer(protocol.Seen(), (self._segments.open_body(self._require(request.id)),))
            case protocol.Unlink():
                self._catalog.unlink(request.name, request.id)
                return _DONE
            case protocol.SetKeep():
                self._catalog.set_keep(request.name, _seconds(request.keep))
                return _DONE
            case protocol.Status():
                self._reaper.settle()
                self._pool.finish_freeing()
                count, nbytes = len(self._segments.sizes), self._segments.nbytes
                return Answer(protocol.Report(os.getpid(), count, nbytes, self._allocator.capacity))
            case protocol.Stop():
                self.leave("asked to stop")
                return _DONE

    def _require(self, segment: str) -> str:
        if not self._reaper.is_live(segment):
            raise NotFoundError(f"the value {segment} is gone")
        return segment

    def _held(self, segment: str) -> Answer:
        return Answer(protocol.Held(segment), (self._segments.hold(segment),))


def _seconds(keep: float | None) -> float:
    return math.inf if keep is None else keep
