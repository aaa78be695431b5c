"""Having exactly one of many callers build a value."""

import time
from collections.abc import Callable
from typing import Any

from shmarray._client import Mapping, Mode, Store, attachment, catalog, locks
from shmarray._client.creation import Naming
from shmarray._errors import ExistsError, NotFoundError, WaitTimeoutError
from shmarray._pickling import sharing, values


def get_or_build(
    store: Store,
    name: str,
    keep: float | None,
    factory: Callable[[], object],
    version: str | None,
    mode: Mode,
    seconds: float,
) -> Any:
    """`keep` is None if the user gave none."""
    # Before claiming anything, so that a signal handler can get a value that is there already.
    if (found := attachment.by_name(store, name, mode)) is not None and version in (None, found.descriptor.version):
        return _use(found, name, keep)
    del found
    until, held, outdated = seconds and time.monotonic() + seconds, locks.Held(), None
    try:
        locks.claim((store, "build", name), held, f"the factory of {name!r}, or a signal handler, asked for {name!r}")
        while (found := attachment.by_name(store, name, mode, until, outdated, held.files)) is not None:
            if version in (None, found.descriptor.version):
                return _use(found, name, keep)
            outdated = found.id
            # The old value must be free to go while the new one is built.
            del found
        if not held.files and seconds:
            raise WaitTimeoutError(f"another caller was still building {name!r} after {seconds:g} s")
        if not held.files:
            raise NotFoundError(f"another caller is building {name!r}; pass a `timeout` to wait for it")
        obj = factory()
        if outdated is not None and keep is None:
            catalog.warn_if_kept(store, name, depth=2)
        return _publish(store, obj, Naming(name, keep or 0.0, outdated is not None), version, mode)
    finally:
        held.release()


def _use(found: Mapping, name: str, keep: float | None) -> Any:
    if keep:
        catalog.lengthen_keep(found, name, keep)
    return values.rebuild(found)


def _publish(store: Store, obj: object, naming: Naming, version: str | None, mode: Mode) -> Any:
    try:
        value, shared = sharing.put(store, obj, naming, version=version, depth=3)
    except ExistsError:
        # Somebody used plain `share` meanwhile. We keep their value if it has the right version.
        found = attachment.by_name(store, naming.name or "", mode)
        if found is not None and version in (None, found.descriptor.version):
            return _use(found, naming.name or "", naming.keep)
        value, shared = sharing.put(store, obj, naming._replace(replace=True), version=version, depth=3)
    if mode != "r+" or value.mode != "r+" or value.descriptor.refers:
        return values.rebuild(attachment.by_id(store, value.id, mode, through_hold=False))
    return shared
