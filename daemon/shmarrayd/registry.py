"""The daemon's parts put together, and what each request does."""

import contextlib
import functools
import logging
import math
import os
import resource
from collections.abc import Iterator, Sequence
from typing import NoReturn

from shmarray._core import core
from shmarray._errors import DaemonError, NotFoundError
from shmarray._os.files import File, Open
from shmarray._store import names, protocol, refcount
from shmarray._store.directory import DRAFT_LINK, POOL, SEGMENTS, name_path
from shmarrayd import catalog, locks, overflow_memory
from shmarrayd.allocator import Allocator
from shmarrayd.claim import Claim
from shmarrayd.expiry import HoldExpiry
from shmarrayd.gpus import Gpus
from shmarrayd.keeping import Keeping, Kept
from shmarrayd.loop import Loop
from shmarrayd.pool import Pool
from shmarrayd.reaper import Reaper
from shmarrayd.segments import Segments
from shmarrayd.sent_files import SentFiles
from shmarrayd.server import Answer, Server, Wait
from shmarrayd.waiters import Waiters
from shmarrayd.watcher import Watcher

_DONE = Answer(protocol.Done())
_DECLINED = Answer(protocol.Declined())
# Descriptors for the daemon's own work, and for clients however many overflow arrays there are.
_OWN_DESCRIPTORS = 30
_FEWEST_CLIENTS = 8

log = logging.getLogger(__name__)


class Registry:
    def __init__(self, loop: Loop, claim: Claim, idle_seconds: float) -> None:
        self._loop = loop
        self._claim = claim
        self._idle_seconds = idle_seconds
        self._leaving: str | None = None
        self._waiters = Waiters()
        self._pool = Pool(loop, claim.directory)
        # One that runs in the foreground has somebody else to start it again.
        self._keeping = Keeping(loop, claim.directory, is_restarted=idle_seconds < math.inf)
        self._gpus = Gpus(loop, self._keeping, answered=self._waiters.wake, lost=self._unname)
        self._segments = Segments(
            claim.directory, self._pool, self._let_go, self._keeping.memories(), self._end_takeovers
        )
        self._files = SentFiles(loop, self._keeping, self._segments)
        expiry = HoldExpiry(self._segments, claim.lock.fileno(), {})
        self._reaper = Reaper(loop, self._segments, expiry, self._catch_up, unheld=self._files.review_soon)
        self._catalog = catalog.Catalog(self._segments, self._reaper)
        self._watcher = Watcher(
            loop,
            claim.directory,
            closed={SEGMENTS: self._reaper.closed, POOL: self._pool.closed},
            arrived=self._segments.adopt,
            named=self._named,
            hold_added=self._reaper.review_holds,
            entry_removed=self._check_directory,
            missed_events=self._look_at_everything,
            urgent_poll=lambda: self._locks.sweep(),
            urgent=lambda: self._locks.contended,
        )
        self._locks: locks.Locks = locks.Locks(loop, claim.directory, self._waiters, self._keeping, self._watcher)
        for segment in self._segments.memfds:
            self._watch(segment)
        self._sweep_segments()
        catalog.drop_dangling(self._segments)
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS
        self._allocator = Allocator(self._segments, self._pool, self._reaper, self._can_overflow, self._end_direct_work)
        self._server = Server(
            loop, claim.directory, self._waiters, self._serve, self._most_clients, self._watcher.catch_up
        )

    def run(self) -> None:
        log.info(
            "serving %r: %d segments, %d of %d bytes",
            self._claim.directory.path,
            len(self._segments.sizes),
            self._segments.nbytes,
            self._allocator.capacity,
        )
        while self._leaving is None:
            self._claim.permit(core.DIRECT_BYTE, not self._allocator.is_revoking())
            self._watcher.watch_names(is_awaited := any(self._waiters.topics(_topic(""))))
            self._claim.permit(core.NAMING_BYTE, self._watcher.has_events and not is_awaited)
            if self._is_idle():
                leave = functools.partial(self._leave_if_idle, self._locks.activity())
                self._loop.call_within("idle", self._idle_seconds, leave)
            else:
                self._loop.cancel("idle")
            self._loop.run_once()
        log.info("leaving: %s", self._leaving)
        self._end_direct_work()
        if self._claim.is_intact():
            self._allocator.make_room()
            self._end_takeovers()
            has_no_locks = self._locks.close_if_unused()
            self._keeping.leave()
            overflow_memory.forget(self._claim.directory, self._keeping.kept)
            self._claim.clear_away(may_be_empty=has_no_locks)
        else:
            self._locks.close()

    def leave(self, reason: str) -> None:
        self._leaving = self._leaving or reason

    def _is_idle(self) -> bool:
        return not (self._segments.sizes or self._waiters) and self._idle_seconds < math.inf

    def _end_direct_work(self) -> None:
        """Until the loop's next turn. What a client makes from now on, it takes back."""
        self._claim.permit(core.DIRECT_BYTE, False)
        self._claim.permit(core.NAMING_BYTE, False)

    def _end_takeovers(self) -> None:
        """Until the loop's next turn, no client changes a name that exists."""
        self._claim.permit(core.NAMING_BYTE, False)
        for entry in self._claim.directory.entries(POOL):
            if entry.startswith(DRAFT_LINK):
                self._claim.directory.remove(f"pool/{entry}")

    @contextlib.contextmanager
    def _changing(self, name: str, segment: str) -> Iterator[None]:
        """Those who remember what the name or the segment's name is must look again."""
        self._end_takeovers()
        if (board := self._locks.board) is not None:
            board.begin_change(name_path(name))
            board.begin_change(segment.encode())
        try:
            yield
        finally:
            if board is not None:
                board.end_changes()

    def _named(self, entry: bytes) -> None:
        """For one who began to wait just as a client linked the name, if that client was then killed."""
        if (name := names.decode(entry)) is not None:
            self._waiters.wake(_topic(name))

    def _leave_if_idle(self, activity: list[int]) -> None:
        self._end_direct_work()
        self._catch_up()
        if self._is_idle() and self._locks.activity() == activity and self._locks.close_if_unused():
            self.leave("the store is empty and idle")

    def _check_directory(self) -> None:
        if not self._claim.is_intact():
            self.leave("the store's directory was deleted or moved")

    def _look_at_everything(self) -> None:
        self._check_directory()
        self._sweep_segments()
        self._locks.sweep()
        for topic in list(self._waiters.topics(_topic(""))):
            self._waiters.wake(topic)

    def _sweep_segments(self) -> None:
        # With those that clients have made while no event could reach us.
        for segment in self._claim.directory.entries(SEGMENTS):
            self._segments.adopt(segment)
        self._reaper.sweep()

    def _most_clients(self) -> int:
        used = len(self._segments.memfds) + self._pool.descriptors + self._gpus.descriptors
        return self._descriptors - used - len(self._files.ids)

    def _can_overflow(self) -> bool:
        return self._most_clients() > len(self._waiters) + _FEWEST_CLIENTS

    def _catch_up(self) -> bool:
        return self._watcher.catch_up()

    def _serve(self, request: protocol.Request, files: Sequence[Open]) -> Answer | Wait:
        try:
            return self._dispatch(request, files)
        except OSError:
            self._check_directory()
            if self._leaving is None:
                raise
            # The connection is about to close, and the client then asks the next daemon.
            return Wait(())

    def _dispatch(self, request: protocol.Request, files: Sequence[Open]) -> Answer | Wait:
        match request:
            case protocol.Create():
                return self._create(request)
            case protocol.Allow():
                if self._watcher.has_events and self._allocator.allow(request.maker):
                    self._claim.permit(core.DIRECT_BYTE, True)
                    self._watcher.expect_arrivals()
                    return Answer(protocol.Allowed(self._pool.offer(request.maker)))
                return _DECLINED
            case protocol.Grow():
                self._require(request.id)
                self._allocator.grow(request)
                return self._held(request.id)
            case protocol.Allocate():
                # What has died may be the very memory that is needed.
                self._reaper.settle()
                self._require(request.id)
                return self._held(request.id) if self._gpus.allocate(request) else Wait((request.id,))
            case protocol.Publish():
                with self._changing(request.name, request.id):
                    if not request.is_linked and not self._catalog.publish(request, _seconds(request.keep)):
                        return _DECLINED
                # Before the answer: its creator may drop the value as soon as it has one.
                self._waiters.wake(_topic(request.name))
                return _DONE
            case protocol.Find():
                return self._find(request)
            case protocol.OpenBoard():
                return Answer(protocol.Done(), self._locks.files())
            case protocol.AwaitTurn():
                return _DONE if (topic := self._locks.topic_for(request.ahead)) is None else Wait((topic,))
            case protocol.Open():
                reply, held = self._held(self._require(request.id))
                return Answer(reply, (*held, *(self._files.open(request.id) if request.with_file else ())))
            case protocol.KeepFile():
                if self._require(request.id) not in self._files.ids and files and self._can_overflow():
                    self._files.keep(request.id, files[0])
                return _DONE if request.id in self._files.ids else _DECLINED
            case protocol.Inspect():
                return Answer(protocol.Seen(), (self._segments.open(self._require(request.id)),))
            case protocol.Unlink():
                with self._changing(request.name, request.id):
                    self._catalog.unlink(request.name, request.id)
                return _DONE
            case protocol.SetKeep():
                self._end_takeovers()
                self._catalog.set_keep(request.name, _seconds(request.keep), request.lengthen)
                return _DONE
            case protocol.Status():
                self._reaper.settle()
                self._locks.sweep()
                if request.make_room:
                    self._pool.give_up()
                self._pool.finish_freeing()
                count, nbytes = len(self._segments.sizes), self._segments.nbytes
                return Answer(protocol.Report(os.getpid(), count, nbytes, self._allocator.capacity))
            case protocol.Stop():
                self._refuse_to_lose_kept_arrays()
                self.leave("asked to stop")
                return _DONE
        # Never reached. mypy reports here any kind of request that has no case above.
        _unanswered: NoReturn = request

    def _create(self, request: protocol.Create) -> Answer:
        if request.name is not None:
            self._catalog.require_free(request.name)
        segment, file, warm = self._allocator.allocate(request)
        if segment in self._segments.memfds:
            self._watch(segment)
            self._keeping.keep(segment, Kept(self._segments.memfds[segment]))
        return Answer(protocol.Held(segment, warm), (file,))

    def _watch(self, segment: str) -> None:
        path = overflow_memory.path_of(self._segments.memfds[segment])
        self._watcher.watch_file(path, functools.partial(self._reaper.closed, segment))

    def _let_go(self, segment: str) -> None:
        self._keeping.forget(segment)
        self._files.forget(segment)
        self._gpus.release(segment)

    def _find(self, request: protocol.Find) -> Answer | Wait:
        if request.wait:
            # Before the look, so that a client which links the name after it has to tell us.
            self._watcher.watch_names(True)
            self._claim.permit(core.NAMING_BYTE, False)
        while (segment := self._catalog.live(request.name)) is not None and segment != request.other_than:
            # It may have died since, and a client have taken its name.
            with contextlib.suppress(NotFoundError):
                answer = self._held(segment)
                if self._claim.directory.resolve(request.name) == segment:
                    return answer
            self._end_takeovers()
        if request.ahead is None:
            return Wait((_topic(request.name),)) if request.wait else _DECLINED
        topic = self._locks.topic_for(request.ahead)
        return _DECLINED if topic is None else Wait((topic, _topic(request.name)))

    def _refuse_to_lose_kept_arrays(self) -> None:
        self._reaper.settle()
        if any(allocation.held.classic_handle for allocation in self._gpus.allocations.values()):
            raise DaemonError(
                "GPU arrays behind classic handles are in use, and would lose their names with the daemon, though "
                f"their views would stay valid. Drop them first, or to lose the names: kill {os.getpid()}"
            )
        for segment in self._keeping.unsafe():
            footer = self._segments.footer(segment)
            if refcount.survey(self._claim.directory, segment, footer) is not refcount.Verdict.DEAD:
                what = repr(footer.name) if footer and footer.name else "part of a value, or a reference's array,"
                raise DaemonError(
                    f"{what} is kept in overflow or GPU memory, which would go with the daemon, since its keeper has "
                    f"not got it; see the daemon's log. Remove it first, or to lose it: kill {os.getpid()}"
                )

    def _require(self, segment: str) -> str:
        if not self._reaper.is_live(segment):
            raise NotFoundError(f"the value {segment} is gone")
        return segment

    def _held(self, segment: str) -> Answer:
        file = self._segments.hold(segment)
        if (allocation := self._gpus.allocations.get(segment)) is None:
            return Answer(protocol.Held(segment), (file,))
        memory = [File(os.dup(allocation.owner.fileno()))] if isinstance(allocation.owner, File) else []
        return Answer(allocation.held, (file, *memory))

    def _unname(self, segment: str) -> None:
        if segment in self._segments.sizes and (footer := self._segments.footer(segment)) and footer.name:
            with self._changing(footer.name, segment):
                self._catalog.unlink(footer.name, segment)


def _topic(name: str) -> str:
    return f"={name}"


def _seconds(keep: float | None) -> float:
    return math.inf if keep is None else keep
