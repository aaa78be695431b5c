"""Having exactly one of many callers build a value."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmarray._client import Mapping, Mode, Store, attachment, catalog, locks
from shmarray._client.backings.user_file import FileGoneError
from shmarray._client.connection import ask
from shmarray._client.creation import Naming
from shmarray._core import core
from shmarray._errors import Error, ExistsError, NotFoundError, WaitTimeoutError
from shmarray._pickling import sharing, values
from shmarray._store import protocol

_MOST_RIVALS = 100


class Request(NamedTuple):
    store: Store
    name: str
    # None if the user gave none.
    keep: float | None
    version: str | None
    mode: Mode
    seconds: float
    # The keep of the value that is built again. A timed one may run out while the factory runs.
    inherited: float = 0.0

    def inheriting(self) -> "Request":
        return self._replace(inherited=catalog.keep_of(self.store, self.name))

    def accepts(self, found: Mapping) -> bool:
        return self.version in (None, found.descriptor.version)

    def new_turn(self) -> core.Turn:
        return core.Turn(locks.key_of(self.name, b"build"))

    def require_turn(self, turn: core.Turn) -> None:
        if not turn.has_come:
            raise self.still_being_built()

    def claim(self, held: core.Turn, task: object = None) -> None:
        complaint = f"the factory of {self.name!r}, or a signal handler, asked for {self.name!r}"
        locks.claim((self.store, "build", self.name), held, complaint, task)

    def still_being_built(self) -> Error:
        if self.seconds:
            return WaitTimeoutError(f"another caller was still building {self.name!r} after {self.seconds:g} s")
        return NotFoundError(f"another caller is building {self.name!r}; pass a `timeout` to wait for it")


def get_or_build(request: Request, factory: Callable[[], object]) -> Any:
    """A value whose mapped file has gone is built again."""
    segment = attachment.resolve(request.store, request.store.opened(), request.name)
    try:
        return _get_or_build(request, factory)
    except FileGoneError:
        if segment is None:
            raise
    request = request.inheriting()
    ask(request.store, protocol.Unlink(request.name, segment))
    return _get_or_build(request, factory)


async def await_or_build(request: Request, factory: Callable[[], object]) -> Any:
    """As `get_or_build`, for asyncio."""
    from shmarray._client import async_connection

    segment = attachment.resolve(request.store, request.store.opened(), request.name)
    try:
        return await _await_or_build(request, factory)
    except FileGoneError:
        if segment is None:
            raise
    request = await async_connection.in_thread(request.inheriting)
    await async_connection.ask(request.store, protocol.Unlink(request.name, segment))
    return await _await_or_build(request, factory)


def _get_or_build(request: Request, factory: Callable[[], object]) -> Any:
    store, name, _, _, mode, seconds, _ = request
    # Before claiming anything, so that a signal handler can get a value that is there already.
    if (found := values.attacher.by_name(store, name, mode)) is not None and request.accepts(found):
        return _use(request, found)
    del found
    until, held, outdated = seconds and time.monotonic() + seconds, request.new_turn(), None
    try:
        request.claim(held)
        while (found := values.attacher.by_name(store, name, mode, until, outdated, held)) is not None:
            if request.accepts(found):
                return _use(request, found)
            outdated, request = found.id, request.inheriting()
            # The old value must be free to go while the new one is built.
            del found
        request.require_turn(held)
        return _publish(request, factory(), replace=outdated is not None)
    finally:
        held.close()


async def _await_or_build(request: Request, factory: Callable[[], object]) -> Any:
    """A thread publishes what it has begun, even if the task is cancelled."""
    import asyncio
    import inspect

    from shmarray._client.async_connection import in_thread

    store, name, _, _, mode, seconds, _ = request
    until, held, outdated = seconds and time.monotonic() + seconds, request.new_turn(), None
    # Whoever takes it out of this list has to release it.
    owned = [held]

    def build(make: Callable[[], object]) -> tuple[bool, Any]:
        """Whether it was published, and the result. A plain function may turn out to return a coroutine."""
        is_awaitable = False
        try:
            request.claim(held)
            if is_awaitable := inspect.isawaitable(obj := make()):
                return False, obj
            return True, _publish(request, obj, replace=outdated is not None)
        finally:
            if not is_awaitable:
                held.close()

    async def in_a_thread(make: Callable[[], object]) -> tuple[bool, Any]:
        thread = in_thread(build, make)
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            thread.add_done_callback(abandon)
            raise
        finally:
            # An exception's traceback would otherwise be in a cycle with it.
            del thread

    def abandon(thread: "asyncio.Future[tuple[bool, Any]]") -> None:
        held.close()
        if thread.exception() is None and inspect.iscoroutine(result := thread.result()[1]):
            result.close()

    try:
        request.claim(held, asyncio.current_task())
        while (found := await values.attacher.await_name(store, name, mode, until, outdated, held)) is not None:
            if request.accepts(found):
                return await rebuilt(found) if not request.keep else await in_thread(_use, request, found)
            outdated, request = found.id, await in_thread(request.inheriting)
            del found
        request.require_turn(held)
        is_published, result = False, factory() if inspect.iscoroutinefunction(factory) else None
        if result is None:
            owned.clear()
            is_published, result = await in_a_thread(factory)
        if not is_published:
            owned[:] = [held]
            # A blocking call for this name would stop the coroutine.
            locks.claim((store, "build", name), held, None)
            made = [await result]
            owned.clear()
            result = (await in_a_thread(made.pop))[1]
        return result
    finally:
        if owned:
            held.close()


async def rebuilt(found: Mapping) -> Any:
    """In a thread, unless it is one array. Unpickling may take long, and attaching a part may ask the daemon."""
    from shmarray._client.async_connection import in_thread

    return values.rebuild(found) if values.is_one_array(found.descriptor) else await in_thread(values.rebuild, found)


def _use(request: Request, found: Mapping) -> Any:
    if request.keep:
        catalog.lengthen_keep(found, request.name, request.keep)
    return values.rebuild(found)


def _publish(request: Request, obj: object, *, replace: bool) -> Any:
    store, name, keep, version, mode, _, inherited = request
    naming = Naming(name, inherited if keep is None else keep, replace, inherits=keep is None)
    for attempt in itertools.count():
        try:
            value, shared = sharing.put(store, obj, naming, version=version, depth=4)
            break
        except ExistsError:
            # It may be about another name, which the object's own pickling takes.
            if naming.replace or attempt == _MOST_RIVALS:
                raise
            # Somebody used plain `share` meanwhile. We keep their value if it has the right version.
            if (found := values.attacher.by_name(store, name, mode)) is not None and request.accepts(found):
                return _use(request, found)
            naming = naming._replace(replace=found is not None)
            del found
    if mode != "r+" or value.mode != "r+" or value.descriptor.refers:
        return values.rebuild(values.attacher.by_id(store, value.id, mode, through_hold=False))
    return shared
