"""Mapped files whose arrays have been sent. A receiver gets the file from here if its path now leads to another."""

import os

from shmarray._core import core
from shmarray._os.files import Open
from shmarray._store import holds, refcount
from shmarray._store.protocol import FILE_SUFFIX
from shmarrayd import overflow_memory
from shmarrayd.keeping import Keeping, Kept
from shmarrayd.loop import Loop
from shmarrayd.segments import Segments

_REVIEW_DELAY = 1.0


class SentFiles:
    def __init__(self, loop: Loop, keeping: Keeping, segments: Segments) -> None:
        self._loop, self._keeping, self._segments = loop, keeping, segments
        self.ids = {key.removesuffix(FILE_SUFFIX) for key in keeping.kept if key.endswith(FILE_SUFFIX)}

    def keep(self, segment: str, file: Open) -> None:
        self.ids.add(segment)
        self._keeping.keep(segment + FILE_SUFFIX, Kept(core.Handle(os.dup(file.fileno()))))

    def open(self, segment: str) -> list[Open]:
        kept = self._keeping.kept.get(segment + FILE_SUFFIX)
        return [] if kept is None else [overflow_memory.reopen(kept.memory, os.O_RDONLY)]

    def forget(self, segment: str) -> None:
        if segment in self.ids:
            self.ids.remove(segment)
            self._keeping.forget(segment + FILE_SUFFIX)

    def review_soon(self) -> None:
        if self.ids:
            self._loop.call_within(self, _REVIEW_DELAY, self._close_unused)

    def _close_unused(self) -> None:
        """A name that is only kept must not pin a deleted file's blocks, or a disk that is to be unmounted."""
        # Before the holds are listed, since only a holder adds one.
        unused = {segment for segment in self.ids if not self._has_holder(segment)}
        links = [link[1:] for link in holds.listed(self._segments.directory)] if unused else []
        sent = {segment for segment, hold in links if getattr(hold, "nonce", "")}
        sent |= {segment for segment, hold in links if isinstance(hold, holds.PartOf) and hold.whole in sent}
        for segment in unused - sent:
            self.forget(segment)

    def _has_holder(self, segment: str) -> bool:
        try:
            with self._segments.open(segment) as file:
                return refcount.has_holder(file.fileno())
        except FileNotFoundError:
            return False
