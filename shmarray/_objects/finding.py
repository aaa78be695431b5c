"""`attach` and `get_or_create`."""

import math
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shmarray._client import attachment, catalog, locks
from shmarray._client import store as stores
from shmarray._client.creation import Naming
from shmarray._client.mapping import Mapping, Mode
from shmarray._client.store import Store
from shmarray._errors import ExistsError, NotFoundError, WaitTimeoutError
from shmarray._objects import arguments, values
from shmarray._objects.arguments import Keep
from shmarray._objects.sharing import put
from shmarray._store import names, protocol

T = TypeVar("T")


def attach(name: str, *, mode: Mode = "r+", timeout: float | None = 0, newer_than: object = None) -> Any:
    """The value under `name`, with no copy.

    `mode` is "r+" (writes are shared), "r" (read-only) or "c" (copy-on-write). `timeout` is how many seconds to
    wait for the name: 0 raises `NotFoundError` at once, and None waits for ever. With `newer_than`, a held object
    or an `Info.id`, only a value that has replaced that one will do.
    """
    if mode != "r+":
        arguments.check_mode(mode)
    seconds, store = 0.0 if timeout == 0 else arguments.timeout_seconds(timeout), stores.current()
    if newer_than is None and (mapping := attachment.if_plainly_live(store, name, mode)) is not None:
        return values.rebuild(mapping)
    names.encode(name)
    old = None if newer_than is None else _id_of(newer_than)
    found = attachment.by_name(store, protocol.Find(name, seconds > 0, old), mode, time.monotonic() + seconds)
    if isinstance(found, Mapping):
        return values.rebuild(found)
    what = f"no {'newer ' * bool(old)}value"
    if seconds:
        raise WaitTimeoutError(f"{what} was named {name!r} in the store {store.label} within {seconds:g} s")
    if old:
        raise NotFoundError(f"{what} is named {name!r} in the store {store.label}; pass a `timeout` to wait for one")
    raise attachment.not_found(store, name)


def _id_of(held: object) -> str:
    if isinstance(held, str):
        if not re.fullmatch("[0-9a-f]{32}", held):
            raise ValueError(f"newer_than must be a held object or an Info.id, not {held[:80]!r}")
        return held
    return values.value_of(held).id


def get_or_create(
    name: str,
    factory: Callable[[], T],
    *,
    version: str | None = None,
    keep: Keep = False,
    mode: Mode = "r+",
    timeout: float | None = None,
) -> T:
    """Attach `name`, or have exactly one of the concurrent callers run `factory()` and share its result.

    The others wait, for `timeout` seconds at most, and one of them takes over if the builder dies or raises.
    If `version` is given, a stored value of any other version is rebuilt and replaced.
    """
    naming = arguments.naming(name, keep)
    names.encode(name)
    arguments.check_version(version)
    arguments.check_mode(mode)
    if not callable(factory):
        raise TypeError(f"factory must be a function that makes the value, not {type(factory).__name__}")
    seconds, store = arguments.timeout_seconds(timeout), stores.current()
    lock, complaint = (store, "build", name), f"the factory of {name!r} asked for {name!r}"
    locks.refuse_if_claimed(lock, complaint)
    until, held = time.monotonic() + seconds, locks.Held()
    request = protocol.Find(name, wait=seconds > 0, build=True)
    try:
        while isinstance(found := attachment.by_name(store, request, mode, until, held.files), Mapping):
            if version in (None, found.descriptor.version):
                return values.rebuild(found)  # type: ignore[no-any-return]
            request.other_than = found.id
            # The old value must be free to go while the new one is built.
            del found
            held.files.clear()
        if found is None:
            if seconds:
                raise WaitTimeoutError(f"another caller was still building {name!r} after {seconds:g} s")
            raise NotFoundError(f"another caller is building {name!r}; pass a `timeout` to wait for it")
        locks.claim(lock, held, complaint)
        return _publish(store, factory(), naming._replace(replace=request.other_than is not None), version, mode)
    finally:
        held.release()


def _publish(store: Store, obj: T, naming: Naming, version: str | None, mode: Mode) -> T:
    twin: T
    try:
        value, twin = put(store, obj, naming, version=version)
    except ExistsError:
        # Somebody used plain `share` meanwhile. Theirs stands if it will do.
        found = attachment.by_name(store, protocol.Find(naming.name or ""), mode, math.inf)
        if isinstance(found, Mapping) and version in (None, found.descriptor.version):
            if naming.keep:
                catalog.set_keep(store, naming.name or "", naming.keep)
            twin = values.rebuild(found)
            return twin
        value, twin = put(store, obj, naming._replace(replace=True), version=version)
    if mode != "r+" or value.mode != "r+" or value.descriptor.refers:
        twin = values.rebuild(attachment.by_id(store, value.id, mode, through_hold=False))
    return twin
