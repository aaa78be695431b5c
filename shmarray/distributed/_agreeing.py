"""`distributed.get_or_create`: who builds, who receives, and who attaches."""

import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from shmarray._api import NO_KEEP, Keep, arguments, finding
from shmarray._arrays import places
from shmarray._client import Mapping, Mode, Store, attachment, catalog, creation, store as stores
from shmarray._errors import MismatchError
from shmarray._interop import torch_distributed
from shmarray._os import procfs
from shmarray._pickling import values
from shmarray._store.descriptor import Descriptor
from shmarray.distributed import _replicas
from shmarray.distributed._ranks import RankError, Ranks

T = TypeVar("T")


def get_or_create(
    name: str,
    factory: Callable[[], T],
    *,
    group: Any = None,
    version: str | None = None,
    keep: Keep = NO_KEEP,
    mode: Mode = "r+",
) -> T:
    """As `shmarray.get_or_create`, for the ranks of a job on any number of hosts. Every rank must call it.

    One rank runs `factory()`, unless some host has the value already. Each other host gets one copy.

    Args:
        name, factory, version, keep, mode: As for `shmarray.get_or_create`, and the same on every rank.
        group: A process group. None is the default one. If there is none, this is the local call.

    Raises:
        RuntimeError: Another rank died. An exception on any rank is raised on all.
        MismatchError: The hosts have different versions, and none was asked for.

    Example:
        >>> sa.distributed.get_or_create("features", lambda: np.ones(2), version="1").tolist()
        [1.0, 1.0]
    """
    if not torch_distributed.has_group():
        return finding.get_or_create(name, factory, version=version, keep=keep, mode=mode)
    ranks, rank = Ranks(group), _Rank(name, version, keep, mode)
    try:
        _agree(ranks, rank, name, factory)
        result: T = rank.result
        return result
    finally:
        # A traceback keeps this frame, which must not keep the memory.
        rank.segments.clear()
        vars(rank).clear()


def _agree(ranks: Ranks, rank: "_Rank", name: str, factory: Callable[[], object]) -> None:
    reports = ranks.each(rank.look)
    if len(asked := {report.asked for report in reports}) > 1:
        raise ValueError(f"the ranks asked for different names or versions: {sorted(asked, key=str)}")
    if len(versions := {report.version for report in reports if report.found}) > 1:
        raise MismatchError(f"the hosts have {name!r} in the versions {sorted(versions, key=str)}; pass `version`")
    source = next((number for number, report in enumerate(reports) if report.found), 0)
    if not reports[source].found:
        reports = ranks.each(lambda: rank.build(factory) if ranks.own == source else rank.report())
    served = {report.store for report in reports if report.found}
    receivers = {report.store: number for number, report in enumerate(reports) if report.store not in served}
    if receivers:
        chain = [source, *receivers.values()]
        originals = ranks.each(lambda: rank.offer() if ranks.own == source else [])[source]
        ranks.each(lambda: rank.allocate(originals) if ranks.own in chain[1:] else None)
        # Not inside `each`: a rank that failed early would wait there for one that still waits for its chunks.
        lost = ranks.relay(_replicas.chunks(rank.segments), chain) if ranks.own in chain else None
        if reason := next(filter(None, ranks.each(lambda: lost)), None):
            raise RankError(reason)
        # Names appear only now, because a rank that lost its source has still passed on chunks of wrong data.
        reports = ranks.each(lambda: rank.publish() if ranks.own in chain[1:] else rank.report())
    here = reports[ranks.own].store
    segment = next(report.found for report in reports if report.store == here and report.found)
    # Nobody leaves, and so perhaps drops the value, before all have it.
    ranks.each(lambda: rank.attach(segment))


class _Report(NamedTuple):
    asked: tuple[str, str | None]
    store: tuple[object, ...]
    # The id and the version of the value, if this rank holds it.
    found: str | None = None
    version: str | None = None


class _Rank:
    """This rank's steps, and what it holds between them."""

    def __init__(self, name: str, version: str | None, keep: Keep, mode: Mode) -> None:
        self._name, self._version, self._keep, self._mode = name, version, keep, mode
        self._value: Mapping | None = None
        self.segments: list[Mapping] = []
        self.result: Any = None

    def report(self) -> _Report:
        found = () if self._value is None else (self._value.id, self._value.descriptor.version)
        return _Report((self._name, self._version), _identity(stores.current()), *found)

    def look(self) -> _Report:
        self._naming = arguments.naming(self._name, self._keep, replace=True)
        arguments.check_version(self._version)
        arguments.check_mode(self._mode)
        found = values.attacher.by_name(stores.current(), self._name, "r+")
        if found is not None and self._version in (None, found.descriptor.version):
            self._value = found
            catalog.lengthen_keep(found, self._name, arguments.keep_seconds(self._keep))
        return self.report()

    def build(self, factory: Callable[[], object]) -> _Report:
        def checked() -> object:
            found = map(places.locate, values.arrays_in(obj := factory()))
            _replicas.require_copyable(place.memory for place in found if place is not None)
            return obj

        self.result = finding.get_or_create(self._name, checked, version=self._version, keep=self._keep)
        if (report := self.look()).found is None:
            raise attachment.not_found(stores.current(), self._name)
        return report

    def offer(self) -> list[Descriptor]:
        assert self._value is not None
        self.segments = _replicas.segments_of(self._value)
        return [msgspec.structs.replace(each.descriptor, arrays=each.entries(), unread=None) for each in self.segments]

    def allocate(self, originals: list[Descriptor]) -> None:
        _replicas.allocate(stores.current(), originals, self.segments)

    def publish(self) -> _Report:
        self._value = self.segments[-1]
        creation.publish(self._value, self._naming)
        return self.report()

    def attach(self, segment: str) -> None:
        self.result = values.rebuild(values.attacher.by_id(stores.current(), segment, self._mode, through_hold=False))


def _identity(store: Store) -> tuple[object, ...]:
    """The same for two ranks only if they share the store. Containers on one host differ in their file system."""
    folder = os.path.dirname(store.path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return procfs.boot_id(), socket.gethostname(), os.stat(folder).st_dev, store.path
