"""Views in a batch arrive as they do from torch's workers, at every size, and without the rest of their storage."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

import shmarray as sa
from shmarray._pickling import packing
from shmarray.data import _blocks as blocks
from tests.data.tensor_classes import Image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOADERS = {
    "torch": lambda *args, **options: sa.torch.DataLoader(*args, num_workers=1, **options),
    "NumPy": lambda *args, **options: sa.data.DataLoader(*args, num_workers=1, **options),
    "NumPy, no workers": sa.data.DataLoader,
}


@pytest.mark.parametrize("loader", LOADERS)
def test_an_expanded_tensor_stays_expanded(loader):
    def collate(samples):
        return torch.arange(1000.0).expand(100_000, 1000)

    (batch,) = LOADERS[loader]([0], collate_fn=collate)
    assert (batch.shape, batch.stride(), batch.untyped_storage().nbytes()) == ((100_000, 1000), (0, 1), 4000)
    assert batch[-1].tolist() == list(range(1000))


def with_attribute(tensor):
    tensor.unit = "m"
    return tensor


def views(samples):
    x, own = data.default_collate(samples), torch.stack(samples)
    source = samples[0].numpy().copy()
    return [
        *(x[:, :-1], x[:, 1:], x[0, :2], x.numpy()[:, 1:], x.numpy()),
        *(own.T, own.unfold(1, 3, 2), own.view(torch.uint8)[1], own.as_subclass(Image), own[1].expand(3, -1)),
        *(own.as_subclass(Image)[0, :2], own.as_subclass(Image)[0, 1:3], with_attribute(own[0, :2])),
        *(torch.from_numpy(source[1:]), torch.from_numpy(source[:-1]), source[1:], source[:-1]),
    ]


def who_sees_a_write(batch):
    seen = []
    for written in batch:
        before = [each.tolist() for each in batch]
        written[(0,) * written.ndim] += 1
        seen.append([each.tolist() != old for each, old in zip(batch, before, strict=True)])
    return seen, [each.tolist() for each in batch]


@pytest.mark.parametrize("width", [6, 3000])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_write_reaches_the_views_that_it_does_with_torchs_loader(loader, width):
    def samples():
        return [torch.arange(width, dtype=torch.float32) + row for row in range(2)]

    (ours,) = LOADERS[loader](samples(), 2, collate_fn=views)
    (theirs,) = data.DataLoader(samples(), 2, collate_fn=views, num_workers=1)
    assert who_sees_a_write(ours) == who_sees_a_write(theirs)


def random_view(chance, base):
    view = base
    for _ in range(chance.randint(1, 4)):
        if not view.ndim:
            break
        length = view.shape[axis := chance.randrange(view.ndim)]
        start = chance.randrange(length)
        match chance.randrange(7):
            case 0:
                view = view.select(axis, start)
            case 1:
                view = view.transpose(0, axis)
            case 2:
                view = view.unfold(axis, 1 + start, chance.randint(1, 3))
            case 3:
                view = view.expand(2, *view.shape)
            case _:
                cut = slice(start, chance.randint(start + 1, length), chance.randint(1, 3))
                view = view[(slice(None),) * axis + (cut,)]
    return view


def test_random_views_keep_their_values_and_overlap_just_where_they_did():
    chance = random.Random(0)
    for _ in range(1000):
        base = torch.arange(4 * 5 * 6).reshape(4, 5, 6)
        bases = [base, base, base.view(-1), base.view(10, 12)]
        batch = [random_view(chance, chance.choice(bases)) for _ in range(chance.randint(1, 4))]
        copies = blocks.private_copy(batch)
        assert all(map(torch.equal, copies, batch))
        # Each element's value is its place in the storage.
        places = set()
        for copy in copies:
            steps = zip(np.indices(copy.shape), copy.stride(), strict=True)
            addresses = copy.data_ptr() + 8 * sum((index * step for index, step in steps), np.zeros(copy.shape, int))
            places |= set(zip(copy.flatten().tolist(), np.ravel(addresses).tolist(), strict=True))
        assert len(places) == len({value for value, _ in places}) == len({address for _, address in places})


def test_windows_of_a_long_series_do_not_bring_the_rest():
    series = torch.zeros(8, 100_000)
    batch = [series[:, 500:600], series[:, 501:601], series[1:, 450:550], series[:, 90_000:90_100], series[:, 7]]
    assert sum(block.size for block in blocks.of(packing.pack(batch, packing.BATCH))) < 4 * 8 * 300


def test_a_batch_that_cannot_be_pickled_is_no_view_of_the_data_set():
    rows = np.zeros((1, 3))
    ((row, _),) = sa.data.DataLoader(rows, collate_fn=lambda samples: (samples[0], lambda: None))
    row += 1
    assert not rows.any()
