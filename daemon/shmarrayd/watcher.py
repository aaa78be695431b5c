"""Tells the rest of the daemon what happened in the directory: by inotify, or without it by polling."""

import logging
import os
from collections.abc import Callable, Mapping

from shmarray._os import inotify
from shmarray._store.directory import HOLDS, NAMES, Directory
from shmarrayd.loop import Callback, Loop

# The kernel reports a close just before it drops the lock, so "still locked" is looked at again.
SECOND_LOOKS = (0.004, 0.016, 0.064, 0.256, 1.0)

_POLL = 0.5
_REARM_DELAY = 0.25
# Waking the daemon costs a client more than its attach and drop, so events are taken in batches.
_BATCH_SECONDS = 0.02
# After a batch in which many segments were made, so that the daemon keeps up with their maker.
_SHORT_BATCH_SECONDS, _MANY = 0.002, 4

log = logging.getLogger(__name__)


class Watcher:
    def __init__(
        self,
        loop: Loop,
        directory: Directory,
        *,
        closed: Mapping[str, Callable[[str], object]],
        arrived: Callable[[str], object],
        named: Callable[[bytes], object],
        hold_added: Callback,
        entry_removed: Callback,
        missed_events: Callback,
        urgent: Callable[[], bool],
        urgent_poll: Callback,
    ) -> None:
        """`closed` has a callback for each folder whose files' last writable closes matter."""
        self._loop = loop
        self._directory = directory
        self._arrived, self._named, self._hold_added = arrived, named, hold_added
        self._entry_removed = entry_removed
        self._missed_events = missed_events
        self._urgent = urgent
        self._urgent_poll = urgent_poll
        self._inotify: inotify.Inotify | None = None
        self._listening, self._arrivals = False, 0
        self._names: int | None = None
        self._holds: int | None = None
        self._touched: dict[int, Callback] = {}
        try:
            self._inotify = events = inotify.Inotify()
            self._listen(True)
            mask = inotify.CLOSE_WRITE | inotify.MOVED_TO | inotify.EXCL_UNLINK
            self._closed = {events.watch(directory.short_path(f), mask): call for f, call in closed.items()}
            mask = inotify.DELETE | inotify.MOVED_FROM | inotify.MOVE_SELF
            self._root = events.watch(directory.short_path("."), mask)
        except OSError as error:
            self._fall_back(error)
        self._arm_holds()

    @property
    def has_events(self) -> bool:
        return self._inotify is not None

    def watch_file(self, path: str, closed: Callback, touched: Callback | None = None) -> None:
        """Report the last writable closes of one file, and reads of it or changes to its times."""
        if self._inotify is not None:
            try:
                watch = self._inotify.watch(path, inotify.CLOSE_WRITE | inotify.TOUCHED * bool(touched))
                self._closed[watch], self._touched[watch] = lambda _: closed(), touched or closed
            except OSError as error:
                self._fall_back(error)

    def watch_names(self, is_wanted: bool) -> None:
        if self._inotify is not None and is_wanted and self._names is None:
            try:
                self._names = self._inotify.watch(self._directory.short_path(NAMES), inotify.CREATE | inotify.MOVED_TO)
            except OSError as error:
                self._fall_back(error)
        elif self._inotify is not None and not is_wanted and self._names is not None:
            self._inotify.unwatch(self._names)
            self._names = None

    def expect_arrivals(self) -> None:
        self._arrivals += _MANY
        self._loop.cancel("listen")
        self._listen(True)

    def hurry(self) -> None:
        """Somebody has begun to wait for a close."""
        if self._inotify is None:
            self._loop.call_within("hurried poll", _BATCH_SECONDS, self._poll_urgently)
        self._listen(True)

    def catch_up(self) -> bool:
        """Deliver everything that has happened until now. False if there is no inotify to ask."""
        if self._inotify is None:
            return False
        events = dict.fromkeys(self._inotify.read())
        for watch, mask, name in events:
            if mask & inotify.IGNORED:
                self._closed.pop(watch, None)
                self._touched.pop(watch, None)
            elif watch == self._names:
                self._named(name)
            elif mask & inotify.MOVED_TO and watch in self._closed:
                self._arrivals += 1
                # Its close would make the daemon count it too, if it is still alive then.
                if (watch, inotify.CLOSE_WRITE, name) not in events:
                    self._arrived(os.fsdecode(name))
            elif mask & inotify.TOUCHED:
                self._touched.get(watch, int)()
            elif watch in self._closed:
                self._closed[watch](os.fsdecode(name))
            elif watch == self._root:
                self._entry_removed()
            elif mask & inotify.CREATE and watch == self._holds:
                # Not by IN_ONESHOT, which on an overlay file system deadlocks all of gVisor.
                self._inotify.unwatch(watch)
                self._loop.call_within("arm holds", _REARM_DELAY, self._arm_holds)
            elif mask & inotify.OVERFLOW:
                log.warning("the inotify queue overflowed; looking at everything")
                self._arm_holds()
                self._missed_events()
        return True

    def _wake(self) -> None:
        self.catch_up()
        if not self._urgent():
            self._listen(False)
            pause, self._arrivals = _SHORT_BATCH_SECONDS if self._arrivals >= _MANY else _BATCH_SECONDS, 0
            self._loop.call_within("listen", pause, lambda: self._listen(True))

    def _listen(self, enabled: bool) -> None:
        if self._inotify is not None and enabled != self._listening:
            self._listening = enabled
            if enabled:
                self._loop.add_reader(self._inotify.fd, self._wake)
            else:
                self._loop.remove_reader(self._inotify.fd)

    def _arm_holds(self) -> None:
        # It is removed again at its first event: a busy queue would otherwise wake the daemon for every ticket.
        if self._inotify is not None:
            try:
                self._holds = self._inotify.watch(self._directory.short_path(HOLDS), inotify.CREATE)
            except OSError as error:
                self._fall_back(error)
            self._hold_added()

    def _fall_back(self, error: OSError) -> None:
        log.warning("no inotify (%s); polling instead. See fs.inotify.max_user_instances", error.strerror)
        if self._inotify is not None:
            self._listen(False)
            self._inotify.close()
            self._inotify = None
        self._loop.call_within("poll", _POLL, self._poll)
        self.hurry()

    def _poll(self) -> None:
        self._missed_events()
        self._loop.call_within("poll", _POLL, self._poll)

    def _poll_urgently(self) -> None:
        self._urgent_poll()
        if self._urgent():
            self.hurry()
