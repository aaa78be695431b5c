"""The names. Only this module adds or moves one, and each step leaves the directory valid."""

import os

from shmarray._errors import ExistsError, FormatError, NotFoundError
from shmarray._store.directory import name_path
from shmarrayd.reaper import Reaper
from shmarrayd.segments import Segments


class Catalog:
    def __init__(self, segments: Segments, reaper: Reaper) -> None:
        self._directory = segments.directory
        self._segments = segments
        self._reaper = reaper

    def live(self, name: str) -> str | None:
        """The live segment under `name`."""
        segment = self._directory.resolve(name)
        if segment is None or self._reaper.is_live(segment):
            return segment
        self._directory.remove(name_path(name))
        return None

    def require(self, name: str) -> str:
        segment = self.live(name)
        if segment is None:
            raise NotFoundError(f"nothing is named {name!r}")
        return segment

    def require_free(self, name: str) -> None:
        if self.live(name) is not None:
            raise ExistsError(f"the name {name!r} is in use; attach it, unlink it, or choose another")

    def publish(self, segment: str, name: str, keep: float) -> bool:
        """False if the segment has had another name: its footer has room for one."""
        if segment not in self._segments.sizes:
            raise NotFoundError(f"cannot name {name!r}: its memory has left the store. Share a copy instead")
        if self._directory.resolve(name) == segment:
            return True
        self.require_free(name)
        footer = self._segments.footer(segment)
        if footer is None:
            raise FormatError(f"cannot name {name!r}: the segment has no trailer")
        if footer.name not in (None, name):
            return False
        self._segments.write_name(segment, name, keep)
        os.symlink(segment, name_path(name), dir_fd=self._directory.fd)
        return True

    def unlink(self, name: str, segment: str) -> None:
        if self._directory.resolve(name) == segment:
            self._directory.remove(name_path(name))
            self._reaper.is_live(segment)

    def set_keep(self, name: str, keep: float) -> None:
        segment = self.require(name)
        self._segments.write_name(segment, name, keep)
        self._reaper.is_live(segment)

    def drop_dangling(self) -> None:
        for name in self._directory.names():
            if self._directory.resolve(name) not in self._segments.sizes:
                self._directory.remove(name_path(name))
