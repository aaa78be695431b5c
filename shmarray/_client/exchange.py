"""One request to the daemon, as a state machine that does no I/O and reads no clock.

Its driver looks at `step`, does that, and reports what happened with the matching method. `connection.ask` is the
driver that blocks. The usual way through is:

    CONNECT -> SEND -> RECEIVE -> DONE

If no daemon runs, CONNECT leads to LAUNCH, and if one runs but does not accept, to PAUSE. Both lead back to CONNECT. So
does a lost connection, because every request may be sent twice. A request that has to wait, such as one for a taken
lock, gets `Queued` and stays in RECEIVE for a second answer.
"""

import os

from shmarray._errors import DaemonError
from shmarray._store import protocol
from shmarray._store.directory import LOG

# For an answer, or for word that the request is queued.
DEADLINE_SECONDS = 10.0
_LONGEST_PAUSE = 0.05

# AWAIT_CLOSE follows the answer to `Stop`: the connection closes when the daemon has left.
CONNECT, LAUNCH, PAUSE, SEND, RECEIVE, AWAIT_CLOSE, DONE = range(7)


class NoDaemon(Exception):
    """No daemon runs, and the caller did not want one started."""


class Exchange:
    # The last answer. At DONE it is `Queued` if the wait ran out.
    reply: protocol.Reply
    # Whether the connection may carry another request afterwards.
    is_reusable = False
    # How long to sleep in PAUSE.
    pause = 0.0005
    _is_queued = False
    _launch_error = ""

    def __init__(self, path: str, request: protocol.Request, now: float, until: float, *, start: bool) -> None:
        self.step = CONNECT
        self.packet = protocol.encode(request)
        # When to give up the present step.
        self.deadline = now + DEADLINE_SECONDS
        self._path, self._request, self._until, self._start = path, request, until, start

    def connected(self) -> None:
        self.step = SEND

    def not_connected(self, now: float, *, daemon_runs: bool) -> None:
        if not daemon_runs and not self._start:
            raise NoDaemon
        if not daemon_runs and self._launch_error:
            raise DaemonError(f"cannot start the daemon of the store {self._path!r}: {self._launch_error}")
        if now > self.deadline:
            raise self._no_answer()
        self.step, self.pause = PAUSE if daemon_runs else LAUNCH, min(2 * self.pause, _LONGEST_PAUSE)

    def paused(self) -> None:
        self.step = CONNECT

    def launched(self, error: str) -> None:
        """`error` is the output of a daemon that exited. It is raised only if no other daemon has started."""
        self.step, self._launch_error = CONNECT, error

    def sent(self) -> None:
        self.step = RECEIVE
        # The waiter has its place already, so its own timeout holds even if the daemon is stopped.
        if type(self._request) is protocol.AwaitTurn and self._until < self.deadline:
            self.reply, self.deadline, self._is_queued = protocol.Queued(), self._until, True

    def received(self, packet: bytes) -> None:
        self.reply = reply = protocol.decode_reply(packet)
        if type(reply) is protocol.Queued:
            self.deadline, self._is_queued = self._until, True
        elif type(self._request) is protocol.Stop and type(reply) is protocol.Done:
            self.step = AWAIT_CLOSE
        else:
            self.step, self.is_reusable = DONE, True

    def disconnected(self, now: float) -> None:
        if self.step == AWAIT_CLOSE:
            self.step = DONE
            return
        if self._is_queued:
            self.deadline, self._is_queued = now + DEADLINE_SECONDS, False
        elif now > self.deadline:
            raise self._no_answer()
        self.step = CONNECT

    def timed_out(self) -> None:
        if not self._is_queued and self.step != AWAIT_CLOSE:
            raise self._no_answer()
        self.step = DONE

    def result(self) -> protocol.Reply:
        if type(self.reply) is protocol.Failure:
            raise protocol.error_of(self.reply)
        return self.reply

    def _no_answer(self) -> DaemonError:
        return DaemonError(
            f"the daemon of the store {self._path!r} did not answer within {DEADLINE_SECONDS:g} s. If it is stopped, "
            f"continue or kill it (`pgrep -af shmarrayd`); its log is {os.path.join(self._path, LOG)!r}"
        )
