import pickle

import numpy as np
import pytest

import shmarray as sa
from tests.support import frozen


def test_it_gives_one_object_until_the_name_is_replaced(peer):
    peer("assert sa.share({'w': np.zeros(1)}, name='model', keep=True)")
    follower = sa.follow("model")
    first = follower.get()
    with frozen(sa.stats().daemon_pid):
        assert follower.get() is first and not first["w"].flags.writeable
    peer("assert sa.share({'w': np.ones(1)}, name='model', keep=True, replace=True)")
    assert follower.get()["w"][0] == 1 and first["w"][0] == 0
    del first
    sa.unlink("model")
    assert follower.get()["w"][0] == 1 and sa.stats().segments == 1
    held = sa.full(1, 2, name="model")
    assert follower.get()[0] == held[0]


def test_it_waits_for_the_first_value_and_can_be_pickled(peer):
    with pytest.raises(sa.NotFoundError):
        sa.follow("model")
    with pytest.raises(sa.WaitTimeoutError):
        sa.follow("model", timeout=0.01)
    peer.begin_waiting("follower = sa.follow('model', mode='r+', timeout=None)")
    held = sa.zeros(1000, name="model")
    peer.result()
    message = peer("__import__('pickle').dumps(follower)")
    pickle.loads(message).get()[0] = 1
    assert len(message) < 300 and np.sum(held) == 1


class Replacing:
    """While a follower unpickles it, the name is replaced again and that follower is asked, as by another thread."""

    follower, newest = None, None

    def __init__(self):
        self.data = np.zeros(1)

    def __setstate__(self, state):
        vars(self).update(state)
        if follower := Replacing.follower:
            Replacing.follower, _held = None, sa.share([np.ones(1)], name="model", replace=True)
            Replacing.newest = follower.get()


def test_a_slow_get_never_puts_an_older_value_back():
    held = [sa.zeros(1, name="model")]
    follower = sa.follow("model")
    held.append(sa.share(Replacing(), name="model", replace=True))
    Replacing.follower = follower
    assert follower.get() is follower.get() is Replacing.newest
    Replacing.newest = None
