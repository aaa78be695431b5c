"""What a client does without asking the daemon, and the races of that with what the daemon does."""

import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import pytest

import shmarray as sa
from shmarray._client import Store
from shmarray._store import protocol
from shmarray._store.directory import Directory
from tests.support import PeerError, entries, frozen, has_exited, kill, start_daemon, store_path, turns, wait_until


@pytest.fixture
def pid(monkeypatch):
    """Of a daemon that has given this process an allowance, which a busy machine cannot let run out."""
    monkeypatch.setattr(protocol, "ALLOWANCE_SECONDS", 1000)
    sa.zeros(1)
    return sa.stats().daemon_pid


def around_the_link(monkeypatch, before, after=int):
    def link_name(*arguments):
        before()
        assert original(*arguments)
        after()
        return True

    original = Directory.link_name
    monkeypatch.setattr(Directory, "link_name", link_name)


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


def test_a_segment_that_is_taken_back_as_a_daemon_starts_is_not_counted(pid, peer, monkeypatch):
    def permits(*_):
        monkeypatch.setattr(Store, "permits", original)
        kill(pid)
        assert peer("sa.zeros(1).size, sa.stats().segments") == (1, 1)
        return False

    original = Store.permits
    monkeypatch.setattr(Store, "permits", permits)
    assert sa.full(1, 7)[0] == 7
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


def test_one_who_begins_to_wait_as_the_name_is_linked_gets_a_value_that_is_dropped_at_once(pid, peer, monkeypatch):
    around_the_link(monkeypatch, lambda: peer.begin_waiting("sa.attach('x', timeout=30).item()"))
    sa.full(1, 7, name="x")
    assert peer.result() == 7


def test_that_waiter_gets_a_kept_value_whose_creator_is_killed_at_the_link(new_peer):
    creator, waiter = new_peer(), new_peer()
    creator("""
        from shmarray._store import protocol
        from shmarray._store.directory import Directory
        protocol.ALLOWANCE_SECONDS = 1000
        sa.zeros(1)
        original = Directory.link_name
        def link_and_die(*arguments):
            print((None, 'linking'), flush=True), input(), original(*arguments), os.kill(os.getpid(), signal.SIGKILL)
        Directory.link_name = link_and_die
    """)
    assert creator("sa.full(1, 7, name='x', keep=True)") == "linking"
    waiter.begin_waiting("sa.attach('x', timeout=30).item()")
    creator.begin("")
    assert waiter.result() == 7 and creator.process.wait() == -signal.SIGKILL
    sa.unlink("x")


def test_a_name_that_is_unlinked_before_its_creator_returns_stays_away(pid, new_peer, monkeypatch):
    waiter, taker = new_peer(), new_peer()
    around_the_link(
        monkeypatch, lambda: waiter.begin_waiting("sa.attach('other', timeout=None)"), lambda: taker("sa.unlink('x')")
    )
    array = sa.full(1, 7, name="x", keep=True)
    assert (array[0], sa.names()) == (7, [])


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
