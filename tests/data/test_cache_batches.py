"""`cached` over data sets that read a batch in one call, and over Hugging Face's."""

import numpy as np
import pytest
import torch
from torch.utils import data

import shmarray as sa
from shmarray.data import _array_identity, _identity
from tests.data.datasets import Counted, Rows

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def numbers(path=None, start=0):
    made = datasets.Dataset.from_dict({"n": range(start, start + 40), "text": ["a"] * 40})
    if path is None:
        return made
    made.save_to_disk(path)
    return datasets.load_from_disk(path)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("kind", "workers"), [(data, 0), (data, 1), (sa.torch, 1), (sa.data, 0), (sa.data, 1)])
def test_the_misses_of_a_batch_are_read_in_one_call(tmp_path, kind, workers, on_disk):
    calls = sa.Vector(int)

    def doubled(batch):
        calls.append(len(batch["n"]))
        return {"n": [2 * n for n in batch["n"]]}

    cache = sa.data.cached(numbers().with_transform(doubled), "c", directory=tmp_path if on_disk else None)
    assert cache[3] == {"n": 6}
    loader = kind.DataLoader(cache, 10, num_workers=workers, multiprocessing_context="fork" if workers else None)
    for _ in range(2):
        assert [n for batch in loader for n in batch["n"].tolist()] == list(range(0, 80, 2))
    assert list(calls) == [1, 9, 10, 10, 10]


def test_workers_whose_batches_overlap_compute_each_sample_once():
    cache = sa.data.cached(data.Subset(source := Counted(), range(40)), "c")
    batches = [[*range(start, start + 8)[::step], start] for start in range(0, 40, 8) for step in (1, -1)]
    loader = sa.data.DataLoader(cache, batch_sampler=batches, num_workers=2)
    assert ([batch["label"].tolist() for batch in loader], source.calls.tolist()) == (batches, [1] * 40)


@pytest.mark.parametrize("max_bytes", [None, 0])
def test_each_sample_of_a_batch_is_a_private_copy(max_bytes):
    cache = sa.data.cached(data.Subset(rows := np.zeros((4, 3)), range(4)), "c", max_bytes=max_bytes)
    first, again, last = cache.__getitems__([1, 1, -1])
    first += 1
    assert not (again.any() or last.any() or rows.any() or cache[1].any())
    with pytest.raises(IndexError):
        cache.__getitems__([4])


class Collating(Rows):
    def __getitem__(self, index):
        return torch.full((2,), index), index

    def __getitems__(self, indices):
        return data.default_collate([self[index] for index in indices])


class Parent(Rows):
    def __getitems__(self, indices):
        return [None] * len(indices)


class Overriding(Parent):
    def __getitem__(self, index):
        return torch.full((2,), index), index


@pytest.mark.parametrize("kind", [Collating, Overriding])
def test_a_collated_batch_or_a_parents_is_not_taken_for_samples(kind):
    cache = sa.data.cached(kind(), "c")
    (batch,) = data.DataLoader(cache, batch_sampler=[[5, 6]])
    assert (batch[1].tolist(), cache[5][0].tolist(), cache[6][1]) == ([5, 6], [5, 5], 6)


@pytest.mark.parametrize("version", [None, "1"])
def test_set_transform_through_the_cache_gives_no_mix(version):
    cache = sa.data.cached(numbers(), "c", version=version)
    assert cache[0]["n"] == 0
    cache.set_transform(lambda batch: {"n": [n + 100 for n in batch["n"]]})
    assert [sample["n"] for sample in cache] == list(range(100, 140))
    cache.reset_format()
    assert cache[1] == {"n": 1, "text": "a"}


def test_mapped_tables_are_told_apart_without_reading_them(tmp_path, monkeypatch):
    def variants(source):
        yield from (source, source.select(range(20)), source.select(range(20, 40)), source.select_columns("n"))
        yield from (source.with_format("numpy"), source.rename_column("n", "m"))
        yield from (source.with_transform(lambda batch, n=n: {"n": [n]}) for n in (1, 2))
        yield datasets.concatenate_datasets([source, source])

    def identities(source):
        return [_identity.identify(each).digest for each in variants(source)]

    in_memory = identities(numbers())
    assert identities(numbers()) == in_memory
    shuffled = [_identity.identify(numbers().shuffle(seed=seed)).digest for seed in (0, 1)]
    monkeypatch.setattr(_array_identity, "_digest", None)
    mapped = identities(numbers(tmp_path))
    assert identities(datasets.load_from_disk(tmp_path)) == mapped
    found = [*in_memory, *shuffled, *mapped, *identities(numbers(tmp_path, start=1))]
    assert len(set(found)) == len(found)
