"""What a client does without asking the daemon, and the races of that with what the daemon does."""

import itertools
import os
import pickle
import select
import signal
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest

import shmarray as sa
from shmarray._store import protocol
from tests.support import (
    PeerError,
    entries,
    frozen,
    has_exited,
    kill_daemon,
    start_daemon,
    store_path,
    turns,
    wait_until,
    with_fault_points,
)


@pytest.fixture
def pid(monkeypatch):
    """Of a daemon that has given this process an allowance, which a busy machine cannot let run out."""
    monkeypatch.setattr(protocol, "ALLOWANCE_SECONDS", 1000)
    sa.zeros(1)
    return sa.stats().daemon_pid


def stopped_at_each_step(creator, code):
    """Gives a function that lets `creator` finish `code`."""
    with_fault_points(creator)("from shmarray._store import protocol; protocol.ALLOWANCE_SECONDS = 1000")
    for moment in itertools.count():
        creator("sa.zeros(1, name='first').size")
        creator.begin(f"points.arm({moment}, signal.SIGSTOP); {code}; points.disarm()")
        process, output = psutil.Process(creator.pid), [creator.process.stdout]
        wait_until(lambda p=process, o=output: p.status() == psutil.STATUS_STOPPED or select.select(o, [], [], 0)[0])
        if process.status() != psutil.STATUS_STOPPED:
            assert creator.result() is None and moment > 4
            return
        yield lambda p=process: p.resume() or creator.result()


def test_a_run_of_small_arrays_needs_few_requests_and_is_still_counted_and_freed(pid, peer):
    with frozen(pid):
        arrays = [sa.full(512, number, name=str(number)) for number in range(64)]
        assert peer("sa.attach('63')[0].item()") == 63
    assert (sa.stats().segments, sa.stats().nbytes) == (64, 64 * 8192)
    arrays.append(sa.zeros(1))
    with pytest.raises(sa.ExistsError):
        sa.zeros(1, name="7")
    assert peer("sa.attach('7')[0].item()") == 7
    arrays.clear()
    wait_until(lambda: not entries("segments") and not entries("pool") and not entries("names"))


def test_a_segment_that_is_made_as_the_daemon_changes_is_counted_once_and_freed(peer):
    for finish in stopped_at_each_step(peer, "array = sa.full(1, 7)"):
        kill_daemon()
        sa.zeros(1)
        finish()
        assert (peer("array.item()"), sa.stats().segments) == (7, 1)
        peer("del array")
        assert sa.stats().segments == 0


def test_a_name_is_gone_and_free_as_soon_as_it_is_dropped(pid):
    for number in range(200):
        array = sa.full(1, number, name="x")
        assert sa.attach("x")[0] == number
        del array
        sa.full(1, number, name=str(number))
        assert not sa.exists(str(number))


def test_of_many_who_take_one_name_at_once_one_gets_it(new_peer):
    peers = [new_peer() for _ in range(3)]
    for peer in peers:
        peer("""
            def take(name):
                try: return sa.full(1, os.getpid(), name=name)
                except sa.ExistsError: return None
        """)
    for peer in peers:
        peer.begin("won = [take(str(number)) for number in range(500)]")
    for peer in peers:
        peer.result()
    owners = [(n, peer.pid) for peer in peers for n in peer("[n for n, a in enumerate(won) if a is not None]")]
    assert sorted(owners) == [(number, sa.attach(str(number))[0]) for number in range(500)]


def test_one_who_begins_to_wait_as_the_name_is_linked_gets_a_value_that_is_dropped_at_once(new_peer):
    waiter = new_peer()
    for finish in stopped_at_each_step(new_peer(), "sa.full(1, 7, name='x')"):
        waiter("announce_when_queued()")
        found = waiter("sa.attach('x', timeout=30).item()")
        finish()
        assert (waiter.result() if found == "queued" else found) == 7


def test_that_waiter_gets_a_value_whose_creator_is_killed_at_the_link(peer):
    array, link = sa.full(1, 7, name="x"), store_path() / "names" / "=x"
    link.unlink()
    peer.begin_waiting("sa.attach('x', timeout=30).item()")
    link.symlink_to(sa.info(array).id)
    assert peer.result() == 7


def test_a_name_that_is_unlinked_before_its_creator_returns_stays_away(new_peer):
    waiter, seen = new_peer(), set()
    for finish in stopped_at_each_step(new_peer(), "sa.full(1, 7, name='x', keep=True)"):
        waiter.begin_waiting("sa.attach('other', timeout=None).size")
        seen.add(was_linked := sa.exists("x"))
        sa.unlink("x", missing_ok=True)
        finish()
        assert sa.exists("x") != was_linked
        sa.unlink("x", missing_ok=True)
        sa.zeros(1, name="other")
        waiter.result()
    sa.unlink("x")
    assert seen == {False, True}


def test_allowances_do_not_let_the_store_pass_its_capacity(new_peer, monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "32MiB")
    peers = [new_peer() for _ in range(2)]
    for peer in peers:
        peer("""
            def fill(arrays=[]):
                try:
                    while True: arrays.append(sa.zeros(19_000, "u1"))
                except sa.StoreFullError: return len(arrays)
        """)
        peer("sa.zeros(1).size")
    large = sa.zeros(31 << 20, "u1")
    for peer in peers:
        peer.begin("fill()")
    assert sum(peer.result() for peer in peers) == ((32 << 20) - large.nbytes - 4096) // 20480


def test_a_small_array_in_a_reused_file_has_nothing_of_the_last_one(pid):
    def make(size):
        array = sa.zeros(size, "i8")
        assert not array.any() and sa.info(array).shape == (size,)
        array[:] = -1
        return (store_path() / "segments" / sa.info(array).id).stat().st_ino

    sizes = itertools.cycle(range(1, 2000, 300))
    wait_until(lambda: len({make(next(sizes)) for _ in range(1000)}) < 1000, "a file to be used again")
    wait_until(lambda: not entries("spares"))


def test_a_name_that_was_just_dropped_needs_no_request(pid, peer):
    with frozen(pid):
        for number in range(30):
            assert sa.full(1, number, name="x")[0] == number
        array = sa.full(1, 30, name="x")
        assert peer("sa.attach('x').item()") == 30
    assert (sa.stats().segments, sa.info("x").id, entries("pool")) == (1, sa.info(array).id, [])


@pytest.mark.parametrize("keeper", ["a view", "a keep", "a ticket", "another value"])
def test_a_name_that_anything_keeps_is_not_taken_over(pid, keeper):
    keep = {
        "a view": lambda array: array,
        "a ticket": ForkingPickler.dumps,
        "another value": lambda array: len(sa.share([array], name="y", keep=True)),
    }
    kept = keep.get(keeper, len)(sa.full(1, 1, name="x", keep=keeper == "a keep"))
    with pytest.raises(sa.ExistsError):
        sa.full(1, 2, name="x")
    assert sa.attach("x")[0] == 1
    if keeper == "a ticket":
        pickle.loads(kept)
    for name in sa.names():
        sa.unlink(name, missing_ok=True)


def test_a_new_lock_needs_no_daemon_and_excludes_others(pid, peer):
    with frozen(pid):
        (held := sa.lock("x", timeout=0)).__enter__()
    with pytest.raises(PeerError, match="is taken"):
        peer("sa.lock('x', timeout=0).__enter__()")
    held.__exit__()
    wait_until(lambda: not turns())


def test_the_daemon_stays_for_a_lock_that_it_never_gave_out(peer):
    sa.full(1, 7, name="kept", keep=True)
    os.kill(first := sa.stats().daemon_pid, signal.SIGKILL)
    wait_until(lambda: has_exited(first))
    pid = start_daemon("--idle=0.05")
    assert peer("sa.attach('kept').item()") == 7
    peer("held = sa.lock('x'); held.__enter__()")
    sa.unlink("kept")
    # Long enough for it to have left, and without a request, which would make it look at the locks.
    with pytest.raises(AssertionError, match="timed out"):
        wait_until(lambda: has_exited(pid), seconds=0.5)
    peer.kill()
    wait_until(lambda: has_exited(pid))
    assert not store_path().exists()
