"""The request loop, driven by hand with no socket and no clock."""

import pytest

import shmarray as sa
from shmarray._client import exchange
from shmarray._client.exchange import DEADLINE_SECONDS, Exchange
from shmarray._store import protocol


def sent(request, until=1000.0):
    made = Exchange("/store", request, 0.0, until, start=True)
    made.connected(), made.sent()
    return made


def test_an_answer_ends_it_and_a_failure_is_raised():
    made = sent(protocol.Find("x"))
    made.received(protocol.encode(protocol.Failure("not_found", "why")))
    assert (made.step, made.is_reusable) == (exchange.DONE, True)
    with pytest.raises(sa.NotFoundError, match="why"):
        made.result()


def test_a_queued_request_waits_for_the_callers_time_and_then_spoils_its_connection():
    made = sent(protocol.Find("x", wait=True))
    made.received(protocol.encode(protocol.Queued()))
    assert (made.step, made.deadline) == (exchange.RECEIVE, 1000)
    made.timed_out()
    assert (made.step, made.result(), made.is_reusable) == (exchange.DONE, protocol.Queued(), False)


def test_the_next_daemon_gets_its_full_time_only_if_the_request_was_queued():
    made = sent(protocol.Find("x", wait=True))
    made.received(protocol.encode(protocol.Queued()))
    made.disconnected(500.0)
    assert (made.step, made.deadline) == (exchange.CONNECT, 500 + DEADLINE_SECONDS)
    made.connected(), made.sent()
    with pytest.raises(sa.DaemonError, match="did not answer"):
        made.disconnected(501 + DEADLINE_SECONDS)


def test_a_failed_launch_counts_only_if_no_other_daemon_has_started():
    made = Exchange("/store", protocol.Status(), 0.0, 0.0, start=True)
    made.not_connected(0.0, daemon_runs=False)
    assert made.step == exchange.LAUNCH
    made.launched("no room")
    made.not_connected(1.0, daemon_runs=True)
    assert made.step == exchange.PAUSE
    with pytest.raises(sa.DaemonError, match="cannot start.*no room"):
        made.not_connected(2.0, daemon_runs=False)
