"""The names. Only this module moves one, and each step leaves the directory valid.

A client may take a name that points at nothing, or at a dead value. So one that was free need not be now.
"""

import os

from shmarray._errors import FormatError, NotFoundError
from shmarray._store import names, protocol
from shmarray._store.directory import name_path
from shmarrayd.reaper import Reaper
from shmarrayd.segments import Segments

# A replacement is made here and renamed over the name, which so is never missing.
_DRAFT = "names/draft"


class Catalog:
    def __init__(self, segments: Segments, reaper: Reaper) -> None:
        self._directory = segments.directory
        self._segments = segments
        self._reaper = reaper

    def live(self, name: str) -> str | None:
        """The live segment under `name`."""
        while (segment := self._directory.resolve(name)) is not None and not self._reaper.is_live(segment):
            if self._directory.resolve(name) == segment:
                self._directory.remove(name_path(name))
        return segment

    def require(self, name: str) -> str:
        segment = self.live(name)
        if segment is None:
            raise NotFoundError(f"nothing is named {name!r}")
        return segment

    def require_free(self, name: str) -> None:
        if self.live(name) is not None:
            raise names.in_use(name)

    def publish(self, request: protocol.Publish, keep: float) -> bool:
        """False if the segment has had another name: its footer has room for one."""
        segment, name, replace = request.id, request.name, request.replace
        if not self._segments.adopt(segment):
            raise NotFoundError(f"cannot name {name!r}: its memory has left the store. Share a copy instead")
        if self._directory.resolve(name) == segment:
            return True
        if not replace:
            self.require_free(name)
        footer = self._segments.footer(segment)
        if footer is None:
            raise FormatError(f"cannot name {name!r}: the segment has no trailer")
        if footer.name not in (None, name):
            return False
        if request.inherits and (old := self.live(name)) is not None and (replaced := self._segments.footer(old)):
            keep = replaced.keep
        # A creator writes these itself. A write from here is a close event, and so a round of second looks.
        if (footer.name, footer.keep) != (name, keep):
            self._segments.write_name(segment, name, keep)
        while not self._directory.link_name(name, segment):
            if not replace:
                self.require_free(name)
            elif (old := self._directory.resolve(name)) is not None:
                os.symlink(segment, _DRAFT, dir_fd=self._directory.fd)
                self._directory.move(_DRAFT, name_path(name))
                self._reaper.is_live(old)
                break
        return True

    def unlink(self, name: str, segment: str) -> None:
        if self._directory.resolve(name) == segment:
            self._directory.remove(name_path(name))
            self._reaper.is_live(segment)

    def set_keep(self, name: str, keep: float, lengthen: str | None) -> None:
        segment = self.require(name)
        if lengthen and (segment != lengthen or ((footer := self._segments.footer(segment)) and footer.keep >= keep)):
            return
        self._segments.write_name(segment, name, keep)
        self._reaper.is_live(segment)


def drop_dangling(segments: Segments) -> None:
    """Remove the names that a daemon's death left half made or pointing at nothing."""
    directory = segments.directory
    directory.remove(_DRAFT)
    for name in directory.names():
        if (segment := directory.resolve(name)) is not None and not segments.adopt(segment):
            directory.remove(name_path(name))
