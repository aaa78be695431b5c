"""Asking the daemon from an asyncio task: the other driver of an `Exchange`."""

import asyncio
import concurrent.futures
import contextvars
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shmarray._client import Store, connection
from shmarray._client.exchange import CONNECT, DONE, LAUNCH, PAUSE, SEND, Exchange
from shmarray._client.turns import finish, turn
from shmarray._core import core
from shmarray._store import protocol

T = TypeVar("T")


async def ask(store: Store, request: protocol.Request, *, until: float = math.inf) -> connection.Answer:
    """As `connection.ask`. Cancelling it closes the connection, which withdraws the request."""
    exchange = Exchange(store.path, request, time.monotonic(), until, start=True)
    files, socket = list[core.Handle](), None
    try:
        while (step := exchange.step) != DONE:
            if step == CONNECT:
                if socket is not None:
                    socket.close()
                socket = connection.connect(store, exchange)
            elif step == LAUNCH:
                if not await unless_daemon_runs(store, connection.launch_daemon, store, exchange):
                    exchange.launched("")
            elif step == PAUSE:
                await asyncio.sleep(exchange.pause)
                exchange.paused()
            else:
                assert socket is not None
                if step == SEND:
                    connection.send(socket, exchange)
                elif await _is_readable(socket.fileno(), exchange.deadline):
                    connection.receive(socket, exchange, files)
                else:
                    exchange.timed_out()
    finally:
        connection.put_away(store, socket, exchange)
    return exchange.result(), files


async def unless_daemon_runs(store: Store, start: Callable[..., object], *arguments: Any) -> bool:
    """Call `start` in a thread. False if another task has started the daemon meanwhile."""
    async with turn(store):
        if store.daemon_runs():
            return False
        await in_thread(start, *arguments)
        return True


async def _is_readable(fd: int, until: float) -> bool:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()

    loop.add_reader(fd, finish, ready, True)
    timer = loop.call_later(until - time.monotonic(), finish, ready, False) if until < math.inf else None
    try:
        return await ready
    finally:
        loop.remove_reader(fd)
        if timer is not None:
            timer.cancel()


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Run it to its end, even if the task is cancelled. Not in the loop's executor, which may be full."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run(jobs: list[Any]) -> None:
        # Popped, so that this thread keeps nothing alive while it ends.
        result = jobs.pop()
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(RuntimeError("raised StopIteration") if type(error) is StopIteration else error)
            del result

    threading.Thread(target=contextvars.copy_context().run, args=(run, [future]), name="shmarray", daemon=True).start()
    return asyncio.wrap_future(future)
