"""`state_dict`: a job that is stopped anywhere goes on as one that was never stopped."""

import contextlib
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch

import shmarray as sa
from shmarray.data import DataLoader
from tests.data.datasets import Counted, Faulty, Rows


class Augmented:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        if sa.data.get_worker_info() is None:
            return index
        return np.array([index, random.gauss(0, 1), np.random.randn(), torch.rand(1).item()])


def share_of(count):
    info = sa.data.get_worker_info()
    return range(count) if info is None else range(100 * info.id, 100 * info.id + 2 + 3 * info.id)


class Stateless:
    def __iter__(self):
        order = list(share_of(7))
        if sa.data.get_worker_info() is not None:
            random.shuffle(order)
        return iter(order)


class Rewinding:
    """It goes back to its start at its end, and counts its epochs."""

    def __init__(self):
        self.position = self.epoch = 0
        self.reads = sa.zeros(1, int)

    def __iter__(self):
        for number in share_of(7)[self.position :]:
            self.position += 1
            self.reads += 1
            yield number + 1000 * self.epoch
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class StartingOnce:
    """It starts from what it has loaded, and afterwards from its beginning."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for number in share_of(6)[self.position :]:
            self.position += 1
            yield number

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.start = state


class OwnIterator:
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == len(share_of(7)):
            raise StopIteration
        self.position += 1
        return share_of(7)[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Shuffling(Rewinding):
    """In a worker it shuffles when it begins, and then draws for each sample."""

    def __iter__(self):
        in_worker = sa.data.get_worker_info() is not None
        order = np.random.permutation(1000) if in_worker else range(1000)
        for number in super().__iter__():
            yield order[number % 1000] + (random.random() if in_worker else 0)


class Steered(Rewinding):
    """In a worker, its random numbers decide its state."""

    def __iter__(self):
        for number in super().__iter__():
            self.epoch += random.randrange(100) if sa.data.get_worker_info() else 0
            yield number
        self.epoch = 0


def from_hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": range(10)}).to_iterable_dataset(num_shards=2)


def reseed(number):
    np.random.seed(number)
    random.seed(number)


WORKERS = {
    "none": {},
    "two": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {
        "num_workers": 2,
        "multiprocessing_context": "fork",
        "persistent_workers": True,
        "worker_init_fn": reseed,
    },
}
CASES = {
    "shuffled": (Augmented, {"shuffle": True}),
    "sampler": (Augmented, {"sampler": np.array([5, 1, 1, 6, 0]), "drop_last": True}),
    "stateless": (Stateless, {}),
    "rewinding": (Rewinding, {}),
    "starting once": (StartingOnce, {"drop_last": True}),
    "shuffling": (Shuffling, {}),
    "steered": (Steered, {}),
    "hugging face": (from_hugging_face, {"collate_fn": lambda rows: np.array([row["x"] for row in rows])}),
    "own iterator": (OwnIterator, {}),
}


def events(loader, ends):
    """Each batch, and None at the end of each epoch."""
    for _ in range(ends):
        yield from (batch.tolist() for batch in loader)
        yield None


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_job_that_is_stopped_at_every_step_gets_the_same_batches(case, workers):
    kind, options = CASES[case]

    def new_loader(seed):
        return DataLoader(kind(), 2, seed=seed, **options, **WORKERS[workers])

    whole = list(events(new_loader(0), 3))
    saved, found = json.dumps(new_loader(0).state_dict()), []
    for _ in whole:
        (loader := new_loader(1)).load_state_dict(json.loads(saved))
        assert json.dumps(loader.state_dict()) == saved
        found.append(next(events(loader, 1)))
        saved = json.dumps(loader.state_dict())
    assert found == whole


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
def test_a_state_from_the_middle_of_a_run_gives_the_rest_of_it(case, workers):
    kind, options = CASES[case]
    first, second = (DataLoader(kind(), 2, seed=0, **options, **WORKERS[workers]) for _ in range(2))
    whole, states = zip(*((event, first.state_dict()) for event in events(first, 3)), strict=True)
    stop = whole.index(None) + 1
    second.load_state_dict(states[stop])
    assert tuple(events(second, 2)) == whole[stop + 1 :]


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_fetches_nothing_that_it_skips(workers):
    first = DataLoader(Counted(), 4, shuffle=True, num_workers=workers)
    seen = [index for batch in itertools.islice(first, 3) for index in batch["label"].tolist()]
    second = DataLoader(Counted(), 4, shuffle=True, num_workers=2 - workers)
    second.load_state_dict(first.state_dict())
    rest = [index for batch in second for index in batch["label"].tolist()]
    assert sorted(seen + rest) == list(range(40))
    assert (second.dataset.calls[seen].sum(), second.dataset.calls.sum()) == (0, 28)

    first, second = (DataLoader(Rewinding(), num_workers=workers) for _ in range(2))
    seen = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert (len(list(second)), second.dataset.reads[0]) == (4, 4)


def test_the_state_is_small_and_torch_loads_it_as_weights(tmp_path):
    loader = DataLoader(range(1_000_000), 1000, shuffle=True, num_workers=2, seed=0)
    assert len(list(itertools.islice(loader, 50))) == 50
    state = loader.state_dict()
    assert len(pickle.dumps(state)) < 600
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == state


def test_out_of_order_the_batches_that_were_passed_over_still_come():
    first = DataLoader(Faulty("hang"), 2, num_workers=2, in_order=False)
    seen = [int(batch[0, 0]) for batch in itertools.islice(first, 12)]
    (second := DataLoader(Rows(), 2, num_workers=2, in_order=False)).load_state_dict(first.state_dict())
    assert sorted(seen + [int(batch[0, 0]) for batch in second]) == list(range(0, 40, 2))


def test_a_batch_that_raised_counts_as_delivered_and_one_whose_worker_died_does_not():
    for fault, following in (("raise", 6), ("kill", 4)):
        first, seen = DataLoader(Faulty(fault), 2, num_workers=1, prefetch_factor=1), []
        with contextlib.suppress(KeyError, RuntimeError):
            seen.extend(int(batch[0, 0]) for batch in first)
        (second := DataLoader(Rows(), 2)).load_state_dict(first.state_dict())
        assert seen + [int(batch[0, 0]) for batch in second] == [0, 2, *range(following, 40, 2)]


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_any_generator_is_saved(bits):
    first, second = (DataLoader(range(9), 9, True, generator=np.random.Generator(bits(seed))) for seed in (0, 1))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert list(events(first, 2)) == list(events(second, 2))


def test_a_state_that_does_not_fit_is_refused():
    next(iter(loader := DataLoader(range(10), 2)))
    for other, cause in [
        (DataLoader(range(10), 3), "batch_size 2, and this loader has 3"),
        (DataLoader(range(11), 2), "number of samples 10"),
        (DataLoader(range(10), 2, shuffle=True), "shuffle"),
    ]:
        with pytest.raises(sa.MismatchError, match=cause):
            other.load_state_dict(loader.state_dict())
    with pytest.raises(sa.FormatError, match="not what `state_dict`"):
        loader.load_state_dict({"weight": 1})
    with pytest.raises(sa.MismatchError, match="num_workers 2"):
        DataLoader(Stateless()).load_state_dict(DataLoader(Stateless(), num_workers=2).state_dict())


def test_a_sampler_that_does_not_repeat_itself_is_noticed():
    sampler = torch.utils.data.DistributedSampler(range(100), num_replicas=2, rank=0)
    sampler.set_epoch(3)
    batches = iter(loader := DataLoader(range(100), 10, sampler=sampler))
    next(batches)
    loader.load_state_dict(loader.state_dict())
    sampler.set_epoch(0)
    with pytest.raises(sa.MismatchError, match="set_epoch"):
        iter(loader)
    sampler.set_epoch(3)
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    "pair", [([range(2), range(2, 4)], [range(1, 3), range(2, 4)]), ([[0], [1], [2]], [[1], [0], [2]])]
)
def test_any_difference_in_the_skipped_indices_is_noticed(pair):
    first, second = (DataLoader(range(4), batch_sampler=sampler) for sampler in pair)
    assert len(list(itertools.islice(first, len(first)))) == len(pair[0])
    second.load_state_dict(first.state_dict())
    with pytest.raises(sa.MismatchError):
        iter(second)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_loader_goes_back_to_its_own_start(workers):
    loader = DataLoader(Rewinding(), 2, **WORKERS[workers])
    state, batches = loader.state_dict(), iter(loader)
    next(batches), next(batches)
    loader.load_state_dict(state)
    batches = iter(loader)
    assert [*(batch.tolist() for batch in batches), None] == list(
        events(DataLoader(Rewinding(), 2, **WORKERS[workers]), 1)
    )


def test_the_state_is_that_of_the_iterator_that_delivered_last():
    batches = iter(loader := DataLoader(range(8), 2))
    next(batches), next(iter(loader)), next(batches)
    loader.load_state_dict(loader.state_dict())
    assert list(events(loader, 1)) == [[4, 5], [6, 7], None]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_set_whose_state_cannot_be_saved_still_loads(workers):
    dataset = StartingOnce()
    dataset.state_dict = lambda: 1 / 0
    loader = DataLoader(dataset, num_workers=workers, multiprocessing_context="fork")
    assert next(iter(loader)).tolist() == [0]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        loader.state_dict()


def test_without_workers_a_shuffle_by_the_global_generator_is_repeated():
    class Shuffling:
        def __iter__(self):
            return iter(np.random.permutation(50))

    def take_one(loader):
        batches = iter(loader)
        return next(batches).tolist(), batches, loader.state_dict()

    seen, batches, state = take_one(sa.data.DataLoader(Shuffling(), 5, seed=0))
    expected = seen + [number for batch in batches for number in batch]
    for _ in range(9):
        (loader := sa.data.DataLoader(Shuffling(), 5, seed=0)).load_state_dict(state)
        before = np.random.get_state()[1:3]
        batch, _, state = take_one(loader)
        seen += batch
        np.testing.assert_equal(np.random.get_state()[1:3], before)
    assert seen == expected
