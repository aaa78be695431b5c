import collections
import copy
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmarray as sa
from shmarray.data import ReplayBuffer
from tests.data.datasets import Pair, act_for_ever
from tests.support import MIB, START_METHODS, frozen, python, require_command, wait_until, with_fault_points

BOTH = pytest.mark.parametrize("alpha", [0, 0.6])


def step(number):
    return {"state": np.full((2, 3), number, "f4"), "pair": Pair(number, (number / 2, number % 2 == 0)), 5: np.uint8(1)}


@BOTH
@pytest.mark.parametrize("capacity", [1, 7, 8, 64, 1000])
def test_it_has_the_latest_records_in_the_types_that_were_added(alpha, capacity):
    buffer = ReplayBuffer(capacity, alpha=alpha)
    for number in range(2 * capacity + 3):
        buffer.add(step(number))
        assert len(buffer) == min(number + 1, buffer.capacity)
    data, ids, weights = buffer.sample(30 * capacity, rng=0)
    assert set(ids) == set(range(capacity + 3, 2 * capacity + 3)) and (weights == 1).all()
    assert list(data) == ["state", "pair", 5] and type(data["pair"]) is Pair and type(data["pair"].right) is tuple
    assert (data["state"] == ids[:, None, None]).all() and np.array_equal(data["pair"].left, ids)
    assert np.array_equal(data["pair"].right[0], ids / 2) and np.array_equal(data["pair"].right[1], ids % 2 == 0)
    assert [each.dtype for each in (data["state"], *data["pair"].right, data[5])] == ["f4", "f8", "?", "u1"]
    assert (
        data["state"].flags.writeable and not sa.is_shared(data) and buffer.sample(0).data["state"].shape == (0, 2, 3)
    )


def test_tensors_and_tensordicts():
    torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
    record = tensordict.TensorDict({"x": torch.rand(3, 2).bfloat16(), "next": {"done": torch.ones(3, dtype=bool)}}, [3])
    buffer, plain = ReplayBuffer(9, alpha=1), ReplayBuffer(9)
    (
        buffer.add(record, torch.tensor(2.0, requires_grad=True)),
        buffer.extend(torch.stack([record] * 2), torch.ones(2, 1)),
    )
    data, ids, _ = buffer.sample(4)
    buffer.update_priorities(torch.from_numpy(ids), torch.rand(4, requires_grad=True))
    assert type(data) is type(record) and data.batch_size == (4, 3) and (data == torch.stack([record] * 4)).all()
    (
        plain.add(collections.OrderedDict(x=torch.ones(2, requires_grad=True) * 2, y=np.ones(2))),
        plain.add({"y": torch.ones(2), "x": [2, 2]}),
    )
    data = plain.sample(9).data
    assert [type(each) for each in (data, *data.values())] == [collections.OrderedDict, torch.Tensor, np.ndarray]
    assert (data["x"] == 2).all()


FIRST = {"f": np.zeros(2, "f4"), "x": np.float32(0), "n": np.uint8(0), "wide": 0.0, "pair": (0, False)}
FIRST |= {"day": np.datetime64(0, "ns"), "named": Pair(0, 0)}


@pytest.mark.parametrize(
    "change",
    [
        {"f": [0.5, 1]},
        {"f": np.arange(4, dtype="i2")[::2]},
        {"x": 0.5},
        {"x": 3},
        {"x": float("inf")},
        {"n": 255},
        {"n": True},
        {"wide": np.int64(5)},
    ],
    ids=str,
)
def test_what_loses_nothing_fits(change):
    (buffer := ReplayBuffer(1)).add(FIRST), buffer.add(FIRST | change)
    assert all(np.array_equal(buffer.sample(1).data[key][0], value) for key, value in change.items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"f": np.zeros(2)}, r"record\['f'\] must fit float32 without loss.* is float64"),
        ({"f": np.zeros(3, "f4")}, r"shape \(2,\), not \(3,\)"),
        ({"f": np.float32(0)}, "shape"),
        ({"f": np.ma.zeros(2, "f4")}, "masked"),
        ({"f": {"a": 1}}, "must be an array"),
        ({"x": 1e300}, "1e"),
        ({"x": (1 << 24) + 1}, "16777217"),
        ({"n": 256}, "256"),
        ({"n": -1}, "-1"),
        ({"n": 1.0}, "uint8"),
        ({"n": None}, "NoneType"),
        ({"wide": np.int64((1 << 53) + 1)}, "float64"),
        ({"pair": (1 << 63, False)}, "int64"),
        ({"pair": (0, 1)}, "bool"),
        ({"pair": (0,)}, "tuple of 2"),
        ({"more": 1}, "must have the keys"),
        ({"f": [(1, 2), (3, 4)]}, "list of records"),
        ({"f": [(1 << 60) + 1, 0.5]}, "no one dtype"),
        ({"f": [np.zeros(1), np.zeros(2)]}, "ragged"),
        ({"x": "text"}, "not str"),
        ({"day": np.datetime64("3000-01-02")}, "datetime64"),
        ({"named": collections.namedtuple("Turned", "right left")(0, 0)}, "must have the fields"),
    ],
    ids=str,
)
def test_what_does_not_fit_is_refused(change, cause):
    (buffer := ReplayBuffer(4)).add(FIRST)
    with pytest.raises(sa.MismatchError, match=cause):
        buffer.add(FIRST | change)
    assert len(buffer) == 1


def test_bad_arguments_change_nothing():
    buffer = ReplayBuffer(4, alpha=1, name="buffer")
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    with pytest.raises(sa.MismatchError, match="shape"):
        buffer.extend((np.zeros(2), np.zeros(3)))
    for priority in (-1, np.nan, np.inf, 1e300):
        with pytest.raises(ValueError, match="priority"):
            buffer.add("never fixed", priority)
    buffer.extend(np.arange(2), [1, 0])
    for ids, priorities in [([0, 1], [0, -1.0]), ([0, 1], [0, np.nan]), ([0, 2], 0), ([0, -1], 0), ([0, 1], [0])]:
        with pytest.raises(ValueError, match="priorit|id"):
            buffer.update_priorities(ids, priorities)
    assert not buffer.sample(50).ids.any()
    with pytest.raises(ValueError, match="mode 'r\\+'"):
        sa.attach("buffer", mode="r").add(1)
    buffer.update_priorities(0, 0)
    with pytest.raises(ValueError, match="priority 0"):
        buffer.sample(1)


def assert_chances(buffer, priorities, alpha, beta=0.4, count=400_000):
    """Schaul et al.: P(i) = p_i ** alpha / sum, and w_i = (N * P(i)) ** -beta / max w. The priorities are by id."""
    ids, given = np.array(list(priorities)), np.array(list(priorities.values()))
    chances = given**alpha / (given**alpha).sum()
    _, drawn, weights = buffer.sample(count, beta=beta, rng=np.random.default_rng(1))
    positions = np.searchsorted(ids, drawn)
    counts, possible = np.bincount(positions, minlength=len(ids)), chances > 0
    chi_square = ((counts - count * chances)[possible] ** 2 / (count * chances[possible])).sum()
    assert np.array_equal(ids[positions], drawn) and not counts[~possible].any()
    assert abs(chi_square - possible.sum()) < 5 * (2 * possible.sum()) ** 0.5
    np.testing.assert_allclose(weights, (chances[positions] / chances[possible].min()) ** -beta, 1e-7)


@pytest.mark.parametrize(("capacity", "width"), [(50, 1), (5000, 1), (700, 5000)])
@pytest.mark.parametrize("alpha", [0, 0.6, 2])
def test_chances_and_weights_are_schauls(capacity, width, alpha):
    buffer, random, model = ReplayBuffer(capacity, alpha=alpha), np.random.default_rng(0), {}
    for count in (capacity // 3, capacity):
        given = random.uniform(0.5, 3, count) * (random.random(count) > 0.1)
        buffer.extend(np.zeros((count, width), "u1"), given)
        model |= enumerate(given, len(model))
        ids, given = random.integers(len(model), size=capacity), random.uniform(0.3, 4, capacity)
        buffer.update_priorities(ids, given)
        model |= zip(ids, given, strict=True)
        assert_chances(buffer, dict(list(model.items())[-capacity:]), alpha, count=400_000 if width == 1 else 30_000)


def test_it_agrees_with_cpprb():
    cpprb = pytest.importorskip("cpprb")
    ours, theirs = ReplayBuffer(20, alpha=0.6), cpprb.PrioritizedReplayBuffer(20, {"x": {}}, alpha=0.6, eps=0)
    for priority in [None, 3, 0.5, None, *np.linspace(0.1, 9, 20), None]:
        ours.add(0.0, priority), theirs.add(x=0.0, priorities=priority)
    ours.update_priorities([21, 7], [12, 0.05]), theirs.update_priorities([1, 7], [12, 0.05])
    (_, ids, weights), found = ours.sample(200_000, rng=0), theirs.sample(200_000, 0.4)
    assert dict(zip(ids % 20, weights, strict=True)) == pytest.approx(
        dict(zip(found["indexes"], found["weights"], strict=True)), 1e-4
    )
    assert np.bincount(ids % 20) / 200_000 == pytest.approx(
        np.bincount(found["indexes"].astype(int)) / 200_000, abs=0.006
    )


def test_the_default_priority_is_the_largest_so_far():
    buffer = ReplayBuffer(3, alpha=1)
    buffer.add(0, 0.25), buffer.add(0), buffer.add(0, 0.5), buffer.add(0)
    buffer.update_priorities([0, 2], [99, 2]), buffer.update_priorities([2], [1]), buffer.extend(np.zeros(1, int))
    assert_chances(buffer, {2: 1, 3: 0.5, 4: 2}, 1)


@pytest.mark.parametrize("rounds", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_sums_do_not_drift(rounds):
    buffer, random = ReplayBuffer(600, alpha=1), np.random.default_rng(0)
    buffer.extend(np.zeros(600))
    for _ in range(rounds):
        buffer.update_priorities(random.integers(600, size=100_000), 10 ** random.uniform(-30, 30, 100_000))
    buffer.update_priorities(range(600), given := random.uniform(1, 2, 600) * 1e-25)
    assert_chances(buffer, dict(enumerate(given)), 1)


@BOTH
@pytest.mark.parametrize("method", START_METHODS)
def test_no_sample_is_torn_while_writers_are_stopped_and_killed(alpha, method):
    buffer, context = ReplayBuffer(5, alpha=alpha), multiprocessing.get_context(method)

    def sample_for_a_while(_=None):
        for _ in range(100):
            (number, frame), ids, weights = buffer.sample(8)
            assert (frame == number[:, None]).all() and (weights <= 1).all()
            buffer.update_priorities(ids, number % 7 + 1)
        return ids.max()

    actors = [context.Process(target=act_for_ever, args=(buffer, seed)) for seed in range(2)]
    for actor in actors:
        actor.start()
    wait_until(lambda: len(buffer))
    for actor in actors:
        seen = sample_for_a_while()
        wait_until(lambda seen=seen: sample_for_a_while() > seen + 500)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(sample_for_a_while, range(2)))
        for _ in range(5):
            with frozen(actor.pid):
                sample_for_a_while()
        os.kill(actor.pid, signal.SIGKILL)
        actor.join()
    buffer.add((0, np.zeros(3000, int)))


def test_an_updater_that_is_killed_leaves_the_chances_right_although_others_update(new_peer):
    buffer = ReplayBuffer(5000, alpha=1, name="buffer")
    buffer.extend({"nothing": {}, "x": np.zeros(5000)}, [1] + [0] * 4999)
    victim = with_fault_points(new_peer())
    victim("buffer = sa.attach('buffer'); buffer.update_priorities([0], 1); points.arm(0, signal.SIGKILL)")
    victim.begin("buffer.update_priorities([4999], 999)")
    victim.process.wait()
    buffer.update_priorities([0], 1)
    assert_chances(buffer, {0: 1, 4999: 999}, 1)


def test_forked_samplers_draw_differently():
    printed = python("""
        (buffer := sa.data.ReplayBuffer(1000)).extend(np.arange(1000))
        buffer.sample(1)
        for _ in range(2):
            if not os.fork():
                print(buffer.sample(9).ids.tolist(), flush=True)
                os._exit(0)
            os.wait()
    """)
    assert len(set(printed.splitlines())) == 2


def test_memory_is_taken_as_it_fills_and_a_full_store_refuses_a_whole_batch(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "64MiB")
    buffer = ReplayBuffer(1_000_000, alpha=1)
    assert sa.stats().nbytes < MIB
    buffer.extend(np.ones((20_000, 1000), "u1"))
    assert (sa.info(buffer).length, sa.info(buffer).nbytes) == (20_000, 20_000 * 1008)
    assert 20_000_000 < sa.stats().nbytes < 26_000_000
    with pytest.raises(sa.StoreFullError):
        buffer.extend(np.zeros((60_000, 1000), "u1"))
    assert len(buffer) == 20_000 and buffer.sample(99).data.all()


@BOTH
def test_it_is_a_container_that_can_be_saved(alpha, peer, tmp_path):
    buffer = ReplayBuffer(4, alpha=alpha, name="buffer")
    empty = copy.deepcopy(buffer)
    peer("[sa.attach('buffer').add({'x': np.full(2, n)}, 9 if n == 0 else n) for n in range(6)]")
    sa.save(path := tmp_path / "buffer.shmarray", {"buffer": buffer, "step": np.ones(1)})
    copies = sa.load(path, allow_pickle=True)["buffer"], copy.deepcopy(buffer), sa.share(buffer, copy=True)
    buffer.update_priorities([5], [0])
    for each in copies:
        each.add({"x": [6, 6]})
        assert_chances(each, {3: 3, 4: 4, 5: 5, 6: 9}, alpha)
        found = each.sample(20)
        assert found.data["x"][:, 0].tolist() == found.ids.tolist()
    assert (len(empty), empty.capacity, buffer.sample(99).ids.max() < 6) == (0, 4, True)


def test_it_works_in_a_small_dev_shm_with_little_address_space():
    setup = "mount -t tmpfs -o size=64m shm /dev/shm && ulimit -v 4194304"
    require_command("unshare", "-Urm", "sh", "-c", setup)
    wrapper = ("env", "SHMARRAY_DIR=", "unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "sh")
    printed = python(
        """
        buffer = sa.data.ReplayBuffer(1_000_000, alpha=0.6)
        for number in range(5000):
            buffer.add(np.full((84, 84, 4), number % 256, "u1"))
        frames, ids, _ = buffer.sample(256)
        print((frames[:, -1, -1, -1] == ids % 256).all())
        """,
        wrapper=wrapper,
    )
    assert printed == "True"
