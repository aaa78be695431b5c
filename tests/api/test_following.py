import gc
import pickle

import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB, frozen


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


def cyclic(number):
    model = {"weights": np.full(MIB, number, "u1")}
    model["self"] = model
    return model


@pytest.fixture
def no_collector():
    """As in a server, whose model has outlived the young generations."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("is_held", [False, True])
def test_replaced_models_go_although_they_have_cycles(peer, no_collector, is_held):
    peer("def put(n): m = {'w': np.full(9, n)}; m['self'] = m; sa.share(m, name='m', replace=True, keep=True)")
    peer("import gc; put(0)")
    follower, held = sa.follow("m"), []
    for number in range(1, 5):
        peer(f"put({number}); gc.collect()")
        held[:] = [follower.get()][:is_held]
        if is_held:
            assert follower.get()["w"][0] == number
        assert sa.stats().segments == 1
    sa.unlink("m")


def test_they_do_not_pile_up_in_a_process_that_shares_or_attaches_them(no_collector):
    for number in range(12):
        sa.share(cyclic(number), name="m", replace=True, keep=True)
        model = sa.attach("m", mode="r")
        assert model["weights"][0] == number and sa.stats().segments <= 3
    sa.unlink("m")


def test_one_that_was_dropped_takes_neither_its_name_nor_room_from_the_next(monkeypatch, no_collector):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "4MiB")
    for number in range(3):
        assert sa.share(cyclic(number), name="m")["weights"][0] == number
    for number in range(5):
        assert sa.share(cyclic(number))["weights"][0] == number
