"""The daemon killed, its directory deleted, and its idle exit raced."""

import pickle
import shutil
import time
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from tests.support import (
    MIB,
    UNDER_A_SHELL,
    entries,
    frozen,
    has_exited,
    kill_daemon,
    python,
    start_daemon,
    stop_daemon,
    store_path,
    wait_until,
    wait_until_freed,
)


def test_the_next_daemon_finds_every_name_keep_and_ticket_and_frees_the_dead():
    held, doomed = sa.full(1, 1, name="held"), sa.zeros(MIB, name="doomed")
    sa.full(1, 2, name="kept", keep=True)
    sa.full(1, 3, name="timed", keep=timedelta(hours=1))
    sa.share(sa.full(2, 4)[1:], name="part", keep=True)
    message = ForkingPickler.dumps(sa.full(1, 5))
    old = kill_daemon()
    del doomed
    assert sa.attach("held")[0] == held[0]
    assert (entries("names"), len(entries("segments"))) == (["=held", "=kept", "=part", "=timed"], 6)
    assert sa.stats().daemon_pid not in (old, None)
    assert [sa.attach(name)[0] for name in ("kept", "timed", "part")] == [2, 3, 4]
    assert (sa.info("kept").keep, sa.info("timed").keep, pickle.loads(message)[0]) == (True, timedelta(hours=1), 5)
    for name in ("kept", "timed", "part"):
        sa.unlink(name)


@pytest.mark.parametrize("call", [sa.names, sa.stats, lambda: sa.exists("other"), lambda: sa.attach("kept")])
def test_any_call_frees_what_died_without_a_daemon(call):
    sa.zeros(1, name="kept", keep=True)
    doomed = sa.zeros(1, name="doomed")
    kill_daemon()
    del doomed
    call()
    assert (entries("names"), len(entries("segments"))) == (["=kept"], 1)
    sa.unlink("kept")


def test_the_next_daemon_frees_the_warm_memory_of_the_last():
    held = sa.zeros(1)

    def killed_with_warm_memory():
        sa.zeros(MIB)
        kill_daemon()
        return entries("pool")

    # More than once only if this process is held up for the pool's whole second.
    wait_until(killed_with_warm_memory)
    assert sa.stats().segments == len(held)
    wait_until(lambda: not entries("pool"), "the pool to be empty")


def test_a_timed_keep_runs_on_while_there_is_no_daemon():
    sa.zeros(1, name="x", keep=timedelta(seconds=1))
    kill_daemon()
    runs_out = time.monotonic() + 1
    wait_until(lambda: time.monotonic() > runs_out)
    assert not sa.exists("x")


def test_a_daemon_frees_this_users_abandoned_stores(monkeypatch, new_peer):
    monkeypatch.setenv("SHMARRAY_STORE", "all dead")
    all_dead, victim = store_path(), new_peer()
    victim("a = sa.zeros(1 << 20, name='x'); held = sa.lock('l'); held.__enter__()")
    kill_daemon()
    victim.kill()
    monkeypatch.setenv("SHMARRAY_STORE", "some live")
    some_live, held = store_path(), sa.full(1, 1, name="held")
    python(
        "from multiprocessing.reduction import ForkingPickler as P; P.dumps(sa.zeros(1, name='lost'))",
        wrapper=UNDER_A_SHELL,
    )
    assert not all_dead.exists()
    kill_daemon()
    monkeypatch.setenv("SHMARRAY_STORE", "new")
    keeps_it_running = sa.zeros(1)
    wait_until(lambda: [path.name for path in (some_live / "names").iterdir()] == ["=held"], "the ticket to lapse")
    assert held[0] + keeps_it_running[0] == 1


def test_closes_are_not_lost_when_the_event_queue_overflows():
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        room = int(file.read())
    if room > 100_000:
        pytest.skip("the inotify queue is too long to fill")
    arrays = [sa.zeros(1, name=name) for name in "abc"]
    paths = [store_path() / "segments" / sa.info(name).id for name in "ab"]
    with frozen(sa.stats().daemon_pid):
        # In turns, or the kernel would merge the events.
        for event in range(room + 1):
            open(paths[event % 2], "r+b").close()
        del arrays[2]
    wait_until(lambda: len(entries("segments")) == 2)
    assert "overflowed" in (store_path() / "daemon.log").read_text()


@pytest.mark.parametrize("entry", ["", "daemon.lock", "daemon.sock", "names", "segments"])
def test_the_directory_is_deleted_in_use(peer, entry):
    old = sa.full(MIB, 1, name="old")
    daemon = sa.stats().daemon_pid
    peer.begin_waiting("sa.attach('new', timeout=None).item()")
    with frozen(daemon):
        target = store_path() / entry
        shutil.rmtree(target) if target.is_dir() else target.unlink()
    wait_until(lambda: has_exited(daemon))
    new = sa.full(1, 2, name="new")
    assert peer.result() == new[0]
    assert old.all()
    assert sa.exists("old") == entry.startswith("daemon")
    assert sa.attach(sa.info(again := sa.share(old, name="again")).name).sum() == again.size


def test_a_new_store_is_found_while_the_deleted_ones_daemon_is_stopped(peer):
    held = sa.zeros(1)
    daemon = sa.stats().daemon_pid
    with frozen(daemon):
        shutil.rmtree(store_path())
        peer("a = sa.full(1, 2, name='x')")
        assert sa.attach("x")[0] == 2 + held[0]
    wait_until(lambda: has_exited(daemon))


def test_an_idle_exit_racing_a_start_fails_no_call(peer):
    random, pids = np.random.default_rng(0), set()
    peer("sa.zeros and None")
    for _ in range(15):
        start_daemon("--idle=0.01")
        # Not a wait: it moves the calls across the moment of the exit.
        time.sleep(random.uniform(0, 0.012))
        peer.begin("sa.full(1, 1, name='theirs').item()")
        assert sa.full(1, 2, name="ours")[0] + peer.result() == 3
        wait_until_freed()
        if (pid := sa.stats().daemon_pid) is not None and not has_exited(pid):
            pids.add(pid)
            stop_daemon()
    assert pids, "the exit never won the race, so it was not tested"
