"""The drop-in loader against stock torch."""

import collections
import inspect
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import shmarray as sa
from tests.data.comparing import assert_identical
from tests.data.datasets import WIDTH, Faulty, Pair, Rows
from tests.support import PROGRAMS, START_METHODS, WITH_TESTS, in_a_slot, program, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tagged(torch.Tensor):
    pass


class Mixed(Rows):
    """Every kind of field, with draws from each generator that torch seeds."""

    offset = 0

    def __getitem__(self, index):
        row, info = super().__getitem__(index) + np.float32(self.offset), data.get_worker_info()
        return collections.OrderedDict(
            array=row,
            tensor=torch.rand(2, WIDTH).T,
            half=torch.ones(WIDTH, dtype=torch.bfloat16) * index,
            flags=row > 3,
            pair=Pair(np.random.rand(), (index, np.int16(index), np.array(1.5))),
            mixed=np.ones(WIDTH, "f8" if index % 2 else "f4"),
            empty=np.empty((0, 2)),
            subclass=torch.ones(WIDTH).as_subclass(Tagged),
            text=f"n{index}",
            worker=(-1, 0) if info is None else (info.id, info.seed),
        )


class Batched(Rows):
    def __getitems__(self, indices):
        return [self[index] * 2 for index in indices]


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return (torch.rand(WIDTH) for _ in range(5 if info is None else 3 + 4 * info.id))


class Ragged(Rows):
    def __getitem__(self, index):
        return torch.arange(1 + index * 500)


class Nesting(Rows):
    def __getitem__(self, index):
        return next(iter(sa.torch.DataLoader(Rows(), 2)))[1] + index


def pad(samples):
    return pad_sequence(samples, batch_first=True), torch.tensor([len(sample) for sample in samples])


def odd_collate(samples):
    batch = data.default_collate(samples)
    images = batch.reshape(len(batch), 2, 100, 200).contiguous(memory_format=torch.channels_last)
    return {
        "same": batch,
        "again": batch,
        "view": batch.T,
        "images": images,
        "numpy": samples[0],
        "sparse": batch.to_sparse(),
    }


def set_offset(number):
    data.get_worker_info().dataset.offset = 100 * number


CASES = {
    "shuffled": (Mixed(11), {"shuffle": True}),
    "no workers": (Mixed(7), {"shuffle": True, "num_workers": 0}),
    "sampler": (Rows(9), {"sampler": data.WeightedRandomSampler(range(1, 10), 14), "drop_last": True}),
    "batch sampler": (Rows(9), {"batch_size": 1, "batch_sampler": [[8], [0, 1, 2, 3, 4], [5, 5]]}),
    "iterable": (Stream(), {"batch_size": 2}),
    "iterable, dropping": (Stream(), {"batch_size": 2, "drop_last": True, "persistent_workers": True}),
    "getitems": (Batched(9), {}),
    "unbatched": (data.TensorDataset(torch.arange(5.0 * WIDTH).reshape(5, -1), torch.arange(5)), {"batch_size": None}),
    "padding": (Ragged(9), {"collate_fn": pad, "shuffle": True}),
    "custom": (Rows(7), {"collate_fn": odd_collate}),
    "nested loader": (Nesting(4), {}),
    "init": (Mixed(7), {"worker_init_fn": set_offset, "prefetch_factor": 1, "timeout": 100}),
    "persistent": (Mixed(9), {"shuffle": True, "persistent_workers": True, "prefetch_factor": 5}),
    "unordered": (Rows(9), {"in_order": False, "num_workers": 1}),
    **{
        m: (Mixed(5), {"multiprocessing_context": m, "num_workers": 1, "persistent_workers": True})
        for m in START_METHODS
    },
}


@pytest.mark.parametrize("case", CASES)
def test_batches_are_identical_to_stock_torchs(case):
    dataset, options = CASES[case]

    def two_epochs(kind):
        torch.manual_seed(0)
        np.random.seed(0)
        loader = kind(dataset, **{"batch_size": 3, "num_workers": 2, **options})
        return [list(loader), list(loader)]

    ours = two_epochs(sa.torch.DataLoader)
    assert ours[0]
    assert_identical(ours, two_epochs(data.DataLoader))


def test_out_of_order_gives_every_batch_once():
    loader = sa.torch.DataLoader(Rows(), 2, num_workers=2, in_order=False)
    assert sorted(int(row[-1]) for batch in loader for row in batch) == list(range(40))


def test_errors_and_timeouts_are_torchs():
    with pytest.raises(KeyError, match="(?s)worker process 0.*missing"):
        list(sa.torch.DataLoader(Faulty("raise"), 2, num_workers=2))
    with pytest.raises(RuntimeError, match="equal size"):
        list(sa.torch.DataLoader([np.ones(WIDTH), np.ones(WIDTH + 1)], 2, num_workers=1))
    batches = iter(sa.torch.DataLoader(Faulty("hang"), 6, num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)


def test_its_signature_and_its_collate_fn_compare_as_torchs():
    *ours, device = inspect.signature(sa.torch.DataLoader).parameters.values()
    assert (ours, device.name) == (list(inspect.signature(data.DataLoader).parameters.values()), "device")
    collate_fn = sa.torch.DataLoader([0]).collate_fn
    assert collate_fn in {data.default_collate} and collate_fn != data.default_convert


def test_collate_fn_can_be_called_wrapped_and_replaced():
    loader = sa.torch.DataLoader(Rows(4), 2, num_workers=1)
    inner = loader.collate_fn
    assert inner([1, 2]).tolist() == [1, 2]
    loader.collate_fn = lambda samples: inner(samples) + 1
    assert [(batch[:, 0].tolist(), in_a_slot(batch)) for batch in loader] == [([1, 2], True), ([3, 4], True)]


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
@pytest.mark.slow
def test_it_still_uses_slots_after_a_framework_rebuilds_it(framework):
    assert program("rebuilt_loader.py", framework, wrapper=WITH_TESTS, check=False).endswith(
        "rebuilt, and 20 batches came in slots"
    )


@pytest.mark.parametrize("library", ["trainer", "pyg", "torchdata"])
@pytest.mark.slow
def test_other_libraries_loaders_run_over_it(library):
    done = run(*WITH_TESTS, "HF_HUB_OFFLINE=1", sys.executable, PROGRAMS / "loader_recipes.py", library, check=False)
    assert done.stdout.endswith("the same, through slots\n"), done.stderr


def test_messages_too_large_to_send_at_once_keep_their_order():
    sizes = [1, 2, 40_000, 3, 4, 50_000, 5, 6]
    batches = [list(range(size)) for size in sizes]
    loader = sa.torch.DataLoader(
        list(map(str, range(50_000))), batch_sampler=batches, num_workers=2, persistent_workers=True
    )
    for _ in range(2):
        assert [batch[-1] for batch in loader] == [str(size - 1) for size in sizes]


def test_tasks_beyond_a_sockets_buffer_keep_their_order():
    loader = sa.torch.DataLoader(range(3000), num_workers=1, prefetch_factor=3000)
    assert [batch.item() for batch in loader] == list(range(3000))


class Constant:
    value = 2

    def __call__(self, samples):
        return self.value


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_to_the_collator_reaches_it(workers):
    loader = sa.torch.DataLoader([0], collate_fn=Constant(), num_workers=workers)
    loader.collate_fn.value = 4
    assert (list(loader), isinstance(loader.collate_fn, Constant)) == ([4], True)


def test_containers_and_broadcast_tensors_arrive_as_their_values():
    vector = sa.Vector(int)
    vector.append(7)
    ((copy, wide),) = sa.torch.DataLoader([(vector, torch.arange(4).expand(3, 4))], None, num_workers=1)
    assert (list(copy), wide.stride(), wide[2].tolist()) == ([7], (0, 1), [0, 1, 2, 3])


def test_the_numpy_loader_serves_data_sets_that_were_written_for_torch():
    assert len(list(sa.data.DataLoader(Stream(), num_workers=2))) == 3 + 7
    (batch,) = sa.data.DataLoader(torch.ones(2, 3, dtype=torch.bfloat16), 2)
    assert (str(batch.dtype), batch.shape) == ("bfloat16", (2, 3))


def test_only_torchs_engine_gets_anything_but_a_batch_from_collate_fn():
    seen = sa.zeros(2, int)

    def in_worker(_):
        seen[0] = loader.collate_fn([1, 2]).sum()
        seen[1] = sum(batch.sum() for batch in sa.torch.DataLoader(data.get_worker_info().dataset, 2))

    def _worker_loop():
        return (lambda: loader.collate_fn([1, 2]))()

    loader = sa.torch.DataLoader(range(4), 2, num_workers=1, worker_init_fn=in_worker, multiprocessing_context="fork")
    assert ([batch.tolist() for batch in loader], seen.tolist()) == ([[0, 1], [2, 3]], [3, 6])
    assert _worker_loop().tolist() == [1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_is_finalised_once_when_it_is_dropped(workers):
    finalised = []

    class Closing(sa.torch.DataLoader):
        def __del__(self):
            finalised.append(id(self))

    loader = Closing(range(4), 2, num_workers=workers, multiprocessing_context="fork" if workers else None)
    assert ([len(list(loader)) for _ in range(3)], finalised) == ([2] * 3, [])
    del loader
    assert len(finalised) == 1
