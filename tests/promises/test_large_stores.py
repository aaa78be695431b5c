"""A call about one thing does no work for each of the others. The benchmark has the times."""

import dataclasses
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from shmarray._os import procfs
from tests.support import entries, kill_daemon, stop_daemon, wait_until


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def steps_of(action):
    steps = []
    sys.setprofile(lambda *_: steps.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(steps)


def test_one_array_of_a_large_object_is_sent_and_locked_without_reading_the_rest(peer):
    peer("held = sa.share([np.full(1, n) for n in range(20_000)], name='many')")
    message = peer("__import__('multiprocessing.reduction').reduction.ForkingPickler.dumps(held[7]).tobytes()")
    sa.info(pickle.loads(ForkingPickler.dumps(warm := sa.zeros(1))))
    with sa.lock(warm):
        before = bytes_read()
    one = pickle.loads(message)
    with sa.lock(one):
        assert one[0] == 7 and sa.info(one).name == "many"
    assert bytes_read() - before < 20_000
    assert [int(each[0]) for each in sa.attach("many")] == list(range(20_000))


def test_with_many_names_and_no_daemon_a_look_is_short_and_still_frees_the_dead(peer):
    names = [sa.info(sa.zeros(1, name=f"n{index}", keep=True)).name for index in range(300)]
    stop_daemon()
    assert sa.exists("n0") and steps_of(lambda: sa.exists("n1")) < 300
    peer("held = sa.zeros(1)")
    kill_daemon()
    peer.kill()
    assert len(entries("segments")) == 301 and sa.exists("n0")
    wait_until(lambda: len(entries("segments")) == 300)
    for name in names:
        sa.unlink(name)


def test_info_looks_at_the_processes_only_for_holders(monkeypatch):
    held = sa.share({"a": np.zeros(1), 2: 3, ("x",): 4})
    with monkeypatch.context() as patch:
        patch.delattr(procfs, "mappers")
        found, unread = sa.info(held), sa.info(held)
    assert found.keys == ("a", 2, "('x',)") and dataclasses.asdict(found)["holders"] == (os.getpid(),)
    assert pickle.loads(pickle.dumps(sa.info(held))) == found == dataclasses.replace(sa.info(held))
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.holders = ()
    del held
    assert sa.stats().segments == 0
    successor = sa.share({"a": np.zeros(1)})
    assert unread.holders == () and sa.info(successor).holders == (os.getpid(),)


def test_keys_are_the_first_thousand():
    assert sa.info(sa.share({str(n): np.zeros(1) for n in range(1500)})).keys == tuple(map(str, range(1000)))
    assert sa.info(sa.zeros(1)).keys is sa.info(sa.share([np.zeros(1)])).keys is None
