"""Random programs give the same batches, types and errors with torch's loader and with ours."""

import collections
import contextlib
import dataclasses
import decimal
import functools
import multiprocessing
import os
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils import data

import shmarray as sa
from tests.data.comparing import assert_identical, outcomes
from tests.data.datasets import Foreign, Pair
from tests.data.tensor_classes import Image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")

# Set it higher after changing how batches travel.
PROGRAMS = int(os.environ.get("SHMARRAY_TEST_PROGRAMS", "30"))


@dataclasses.dataclass(eq=False)
class Box:
    content: object


class Registered:
    """Only multiprocessing's pickler can send it."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        raise TypeError("it needs multiprocessing's pickler")


ForkingPickler.register(Registered, lambda obj: (Registered, (obj.number,)))


def numbers(index, size, dtype="f4"):
    return ((np.arange(size) + index) % 100).astype(dtype)


def tensor(index, size, dtype=torch.float32):
    return torch.tensor(numbers(index, size)).to(dtype)


def read_only(array):
    array.flags.writeable = False
    return array


ARRAY_TYPES = ["?", "u1", "i2", "u2", "u4", "i8", "u8", "q", "f2", "f4", "f8", "g", "c8", "M8[s]", "U3", "O"]
TENSOR_TYPES = [torch.bool, torch.uint16, torch.int32, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
# Each makes a field from a sample's index and a size, which is below or above that which gets a slot.
FIELDS = {
    **{f"array of {t}": functools.partial(numbers, dtype=t) for t in ARRAY_TYPES},
    **{f"tensor of {t}": functools.partial(tensor, dtype=t) for t in TENSOR_TYPES},
    "array of varying type": lambda i, n: numbers(i, n, "f8" if i % 2 else "i2"),
    "ragged array": lambda i, n: numbers(i, n + i % 2),
    "array of varying axes": lambda i, n: numbers(i, n).reshape(n, *[1] * (i % 2)),
    "fortran array": lambda i, n: numbers(i, n).reshape(2, -1).T,
    "strided array": lambda i, n: numbers(i, n)[::2],
    "broadcast array": lambda i, n: np.broadcast_to(numbers(i, n), (2, n)),
    "read-only array": lambda i, n: read_only(numbers(i, n)),
    "empty array": lambda i, n: np.empty((0, n)),
    "array of no axis": lambda i, n: np.array(i),
    "structured array": lambda i, n: np.zeros(n, "i1,f8"),
    "record array": lambda i, n: np.zeros(n, "i1,f8").view(np.recarray),
    "masked array": lambda i, n: np.ma.masked_greater(numbers(i, n), 2),
    "matrix": lambda i, n: np.matrix(numbers(i, n)),
    "memmap": lambda i, n: numbers(i, n).view(np.memmap),
    "foreign array": lambda i, n: Foreign(numbers(i, n)),
    "array or tensor": lambda i, n: numbers(i, n) if i % 2 else tensor(i, n),
    "tensor of varying type": lambda i, n: tensor(i, n, torch.float64 if i % 2 else torch.int16),
    "ragged tensor": lambda i, n: tensor(i, n + i % 2),
    "transposed tensor": lambda i, n: tensor(i, n).reshape(2, -1).T,
    "channels last": lambda i, n: tensor(i, 4 * n).reshape(2, 2, -1, 2).contiguous(memory_format=torch.channels_last),
    "image": lambda i, n: tensor(i, 2 * n).reshape(-1, 2, 2).permute(2, 0, 1),
    "slice of a tensor": lambda i, n: tensor(i, 4 * n)[n : 2 * n : 2],
    "expanded tensor": lambda i, n: torch.tensor(i).expand(n),
    "empty tensor": lambda i, n: torch.empty(0, n),
    "tensor of no axis": lambda i, n: torch.tensor(i / 2),
    "random tensor": lambda i, n: torch.rand(n),
    "with a gradient": lambda i, n: tensor(i, n).requires_grad_(),
    "parameter": lambda i, n: torch.nn.Parameter(tensor(i, n), requires_grad=bool(n % 4)),
    "subclass": lambda i, n: tensor(i, n).as_subclass(Image),
    "sparse": lambda i, n: tensor(i, n).to_sparse(),
    "sparse rows": lambda i, n: tensor(i, n).reshape(2, -1).to_sparse_csr(),
    "nested": lambda i, n: torch.nested.nested_tensor([tensor(i, n), tensor(i, 2)]),
    "jagged": lambda i, n: torch.nested.nested_tensor([tensor(i, n), tensor(i, 2)], layout=torch.jagged),
    "meta": lambda i, n: torch.empty(n, device="meta"),
    "storage": lambda i, n: tensor(i, n).untyped_storage(),
    "torch's own values": lambda i, n: (torch.Size([i]), torch.float16, torch.device("cpu")),
    "integer": lambda i, n: i,
    "huge integer": lambda i, n: 2**63 + i,
    "integer or float": lambda i, n: i if i % 2 else i / 2,
    "integer or bool": lambda i, n: i if i % 2 else True,
    "random numbers": lambda i, n: (random.random(), np.random.rand()),
    "scalars": lambda i, n: (np.float16(i), np.uint8(i), np.bool_(i), float("nan")),
    "complex": lambda i, n: i * 1j,
    "text": lambda i, n: ("\udc80é" * n, b"\0" * n, np.str_("a")),
    "bytearray": lambda i, n: bytearray([i, i]),
    "none": lambda i, n: None,
    "other objects": lambda i, n: (decimal.Decimal(i), {i}, len, int),
    "registered": lambda i, n: Registered(i),
    "raising": lambda i, n: [i, i][i % 3],
}
CONTAINERS = {
    "bare": lambda fields: fields[0],
    "tuple": tuple,
    "list": list,
    "dict": lambda fields: dict(enumerate(fields)),
    "ordered": lambda fields: collections.OrderedDict(enumerate(fields)),
    "default": lambda fields: collections.defaultdict(list, enumerate(fields)),
    "user dict": lambda fields: collections.UserDict(enumerate(fields)),
    "deque": collections.deque,
    "named": lambda fields: Pair(fields[0], {"rest": fields[1:]}),
}


class Samples(data.Dataset):
    def __init__(self, fields, container, size):
        self.fields, self.container, self.size = fields, container, size

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return CONTAINERS[self.container]([FIELDS[name](index, self.size) for name in self.fields])


class Batched(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Streamed(Samples, data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(2 + 3 * data.get_worker_info().id))


def boxed(samples):
    return Box(samples)


def twice(samples):
    batch = data.default_collate(samples)
    return {"one": batch, "other": batch}


def first(samples):
    return samples[0]


@contextlib.contextmanager
def setting(get, change, value):
    before = get()
    change(value)
    try:
        yield
    finally:
        change(before)


SETTINGS = {
    "none": contextlib.nullcontext,
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "no gradients": torch.no_grad,
    "inference": torch.inference_mode,
    "deterministic": lambda: setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "default device": lambda: torch.device("cpu"),
    "NumPy raises": lambda: np.errstate(all="raise"),
    "autocast": lambda: torch.autocast("cpu"),
}


def compare(dataset, options, name_of_setting="none", epochs=1):
    def run(kind):
        torch.manual_seed(0)
        # With a timeout, since stock torch hangs if a batch cannot be pickled.
        loader = kind(dataset, **{"num_workers": 1, "multiprocessing_context": "fork", "timeout": 20, **options})
        with SETTINGS[name_of_setting]():
            return [outcomes(loader) for _ in range(epochs)]

    ours = run(sa.torch.DataLoader)
    assert ours[0]
    assert_identical(ours, run(data.DataLoader))


def kinds_of_collation(samples):
    """Several in one batch, since starting a loader takes most of the time."""
    found = [samples]
    for collate in (data.default_collate, data.default_convert):
        try:
            found.append(collate(samples))
        except Exception as error:
            found.append(type(error))
    return found


@pytest.mark.parametrize("field", FIELDS)
def test_every_kind_of_field(field):
    dataset = data.ConcatDataset([Samples([field], "bare", size) for size in (6, 40_000)])
    compare(dataset, {"batch_sampler": [[0, 1], [1, 2], [5, 6], [6, 7], [9]], "collate_fn": kinds_of_collation})


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed):
    chance = random.Random(seed)
    kind = chance.choice([Samples, Samples, Batched, Streamed])
    fields = chance.sample(sorted(FIELDS), chance.randint(1, 3))
    dataset = kind(fields, chance.choice(sorted(CONTAINERS)), chance.choice([6, 6, 5002, 40_002]))
    orders = [
        {"batch_size": chance.randint(1, 2), "drop_last": chance.random() < 0.5},
        {"batch_size": None},
        {"batch_size": 3, "shuffle": True},
        {"batch_size": 2, "sampler": data.WeightedRandomSampler([1, 2, 3, 4, 5], 6)},
        {"batch_size": 2, "sampler": data.DistributedSampler(range(5), 2, 1)},
        {"batch_sampler": [[4], (0, 0, 1), np.array([2, 3])]},
    ]
    options = chance.choice(orders[:2] if kind is Streamed else orders)
    options["collate_fn"] = chance.choice([None, None, boxed, *([twice, first] * (options is not orders[1]))])
    options |= {"num_workers": chance.randint(1, 2), "prefetch_factor": chance.randint(1, 3)}
    options["persistent_workers"] = chance.random() < 0.5
    # The others take seconds to start.
    if seed % 30 < 2:
        options |= {"multiprocessing_context": ["spawn", "forkserver"][seed % 30], "num_workers": 1}
        options["persistent_workers"] = True
    compare(dataset, options, chance.choice(sorted(SETTINGS)), epochs=2)


def test_it_keeps_what_stock_torch_loses():
    (found,) = sa.torch.DataLoader([[torch.tensor([1j]).conj(), np.ones(2, ">f4")]], num_workers=1, collate_fn=first)
    assert (found[0].item(), found[1].dtype) == (-1j, ">f4")


def send_a_pipe(_):
    reader, writer = multiprocessing.Pipe()
    writer.send("through the pipe")
    return reader


@pytest.mark.parametrize("kind", [data.DataLoader, sa.torch.DataLoader, sa.data.DataLoader])
def test_a_batch_may_have_a_connection(kind):
    batches = iter(kind([0], num_workers=1, collate_fn=send_a_pipe))
    with next(batches) as reader:
        assert reader.recv() == "through the pipe"
