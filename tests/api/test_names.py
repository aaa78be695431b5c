import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB, PeerError, entries, frozen, python, store_path, wait_until_freed


def test_another_process_attaches_the_same_memory(peer):
    array = sa.zeros(3, int, name="x")
    peer("a = sa.attach('x'); a[1] = 7")
    assert array.tolist() == [0, 7, 0]
    assert sa.info("x").holders == tuple(sorted((os.getpid(), peer.pid)))
    assert sa.use_count(array) == 2


def test_a_process_maps_a_segment_once_whatever_its_threads_do():
    sa.zeros(3, name="x", keep=True)
    with ThreadPoolExecutor(8) as pool:
        arrays = list(pool.map(sa.attach, ["x"] * 64))
    assert len({array.ctypes.data for array in arrays}) == 1
    sa.unlink("x")


def test_read_only_sees_writes_and_makes_none():
    array = sa.zeros(3, name="x")
    reader = sa.attach("x", mode="r")
    assert reader[0] == 0
    array[0] = 1
    assert reader[0] == 1
    with pytest.raises(ValueError, match="read-only"):
        reader[1:][0] = 2


def test_copy_on_write_is_private_to_each_attach():
    array = sa.zeros(MIB, name="x")
    one, other = sa.attach("x", mode="c"), sa.attach("x", mode="c")
    assert one.sum() == 0
    assert sa.is_shared(one)
    one[0], array[-1] = 5, 6
    assert (array[0], other[0], one[0], one[-1]) == (0, 0, 5, 6)
    assert not sa.is_shared(one)
    assert sa.is_shared(one[MIB // 2 :])
    assert sa.share(one)[0] == 5


NAMES = ["a/b", "/", ".", "..", "../x", " a ", "-r", "[bold]*?", "=", "データ", "é" * 100, "a\u200db", "A", "a"]


def test_any_text_is_a_name():
    arrays = [sa.full(1, index, name=name) for index, name in enumerate(NAMES)]
    assert sa.names() == sorted(NAMES)
    assert [sa.attach(name)[0] for name in NAMES] == [array[0] for array in arrays]
    assert sa.names("a*") == ["a", "a/b", "a\u200db"]
    in_c_locale = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert python("print(ascii(sa.names()))", env=in_c_locale) == ascii(sorted(NAMES))


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("", ValueError, "empty"),
        ("é" * 101, ValueError, "202 UTF-8 bytes; the limit is 200"),
        *((f"a{control}", ValueError, "control") for control in "\0\1\n\x1b\x7f\x9b"),
        ("\udc80", ValueError, "Unicode"),
        (b"x", TypeError, "str"),
    ],
)
def test_a_bad_name_is_refused_by_every_call(name, error, message):
    for call in (sa.attach, sa.exists, sa.unlink, lambda n: sa.set_keep(n, True), lambda n: sa.empty(1, name=n)):
        with pytest.raises(error, match=message):
            call(name)


def test_looking_at_a_store_that_does_not_exist_makes_nothing():
    assert (sa.names(), sa.exists("x")) == ([], False)
    stats = sa.stats()
    assert (stats.segments, stats.nbytes, stats.daemon_pid) == (0, 0, None)
    assert stats.capacity > 0
    for call in (sa.attach, sa.info, sa.use_count, sa.unlink, lambda name: sa.set_keep(name, True)):
        with pytest.raises(sa.NotFoundError, match="'x'"):
            call("x")
    assert not store_path().exists()


def test_stores_do_not_see_each_other(monkeypatch):
    first = sa.full(1, 1, name="x")
    monkeypatch.setenv("SHMARRAY_STORE", "other")
    assert not sa.exists("x")
    second = sa.share(first, name="x")
    assert not np.shares_memory(first, second)
    monkeypatch.setenv("SHMARRAY_STORE", "../up")
    with pytest.raises(ValueError, match="SHMARRAY_STORE"):
        sa.names()


def test_a_long_store_path_still_has_a_socket(monkeypatch):
    monkeypatch.setenv("SHMARRAY_STORE", "s" * 200)
    assert sa.full(1, 3)[0] == 3


def test_a_live_name_is_refused_and_a_dead_one_is_free_at_once():
    for value in range(200):
        array = sa.full(1, value, name="x")
        with pytest.raises(sa.ExistsError):
            sa.share(np.ones(1), name="x")
        assert sa.attach("x")[0] == value
        del array


def test_unlink_removes_the_name_and_leaves_the_views():
    array = sa.full(2, 3, name="x", keep=True)
    sa.unlink("x")
    assert not sa.exists("x")
    assert (sa.info(array).name, sa.info(array).keep) == (None, False)
    successor = sa.full(1, 4, name="x")
    assert array.tolist() == [3, 3]
    del array
    assert (sa.stats().segments, sa.attach("x")[0]) == (1, successor[0])


def test_attach_waits_for_a_name_even_if_its_creator_drops_it_at_once(peer):
    peer.begin_waiting("sa.attach('x', timeout=None).tolist()")
    with frozen(peer.pid):
        sa.full(2, 7, name="x")
    assert peer.result() == [7, 7]


def test_a_wait_ends_at_its_timeout():
    start = time.monotonic()
    with pytest.raises(sa.WaitTimeoutError, match=r"'x'.*0\.2 s"):
        sa.attach("x", timeout=0.2)
    assert time.monotonic() - start >= 0.2
    sa.zeros(1, name="x")
    assert not sa.exists("x")


def test_ctrl_c_ends_a_wait(peer):
    peer.begin_waiting("sa.attach('x', timeout=None)")
    os.kill(peer.pid, signal.SIGINT)
    with pytest.raises(PeerError, match="KeyboardInterrupt"):
        peer.result()
    assert peer("sa.full(1, 2, name='x').tolist()") == [2]
    wait_until_freed()


def test_keep_outlives_its_creator_until_it_is_changed():
    python("sa.full(1, 5, name='x', keep=True)")
    assert (sa.use_count("x"), sa.info("x").keep, sa.attach("x")[0]) == (0, True, 5)
    sa.set_keep("x", timedelta(days=1))
    assert sa.info("x").keep == timedelta(days=1)
    sa.set_keep("x", timedelta.max)
    assert sa.info("x").keep == timedelta.max
    sa.set_keep("x", False)
    assert not sa.exists("x")


def test_a_timed_keep_runs_from_the_last_view():
    array = sa.zeros(1, name="x", keep=timedelta(hours=1))
    del array
    sa.stats()
    array = sa.attach("x")
    sa.set_keep("x", timedelta(seconds=0.4))
    sa.zeros(1, name="clock", keep=timedelta(seconds=0.5))
    while sa.exists("clock"):
        assert sa.exists("x")
    dropped = time.monotonic()
    del array
    wait_until_freed()
    assert time.monotonic() - dropped >= 0.4


def test_sharing_a_whole_shared_array_only_names_it():
    array = sa.zeros((2, 2), dims=("a", "b"))
    assert sa.share(array) is array
    twin = sa.share(array, name="x")
    assert (sa.stats().segments, sa.info(array).name, sa.info("x").dims) == (1, "x", ("a", "b"))
    assert np.shares_memory(twin, array)
    assert not np.shares_memory(sa.share(array, copy=True), array)
    with pytest.raises(sa.ExistsError):
        sa.share(array, name="x")


def test_a_view_or_a_second_name_is_published_without_a_copy(peer):
    array = sa.share(np.arange(MIB), name="all")
    tail = sa.share(array[:-4:-1], name="tail", dims="i", version="1")
    sa.share(array, name="again")
    assert sa.stats().nbytes < array.nbytes + 16384
    assert (sa.info(tail).name, sa.info(tail).shape, sa.info(array).name) == ("tail", (3,), "all")
    peer("t = sa.attach('tail'); t[0] = -1")
    assert array[-1] == -1
    assert sa.names() == ["again", "all", "tail"]
    del array, tail
    assert sa.names() == ["all", "tail"]
    assert peer("t.tolist()") == [-1, MIB - 2, MIB - 3]
    peer.kill()
    assert sa.names() == []
    assert entries("holds") == []


def test_names_over_a_long_lived_array_go_when_they_are_unlinked(peer):
    array = sa.zeros(100)
    for step in range(60):
        sa.share(array[:10], name=f"here {step}")
        sa.unlink(f"here {step}")
    assert sa.stats().segments == 1
    for step in range(60):
        sa.share(array[:10], name=f"there {step}")
        peer(f"sa.unlink('there {step}')")
    assert sa.stats().segments <= 12


def test_publishing_a_read_only_view_gives_a_read_only_twin():
    assert not sa.share(np.broadcast_to(sa.zeros(4), (3, 4)), name="x").flags.writeable
