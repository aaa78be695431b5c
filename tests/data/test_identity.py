"""A cache with no `version` is that of one data set, in every process that builds it."""

import dataclasses
import functools
import gc
import os
import pathlib
import pickle
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import shmarray as sa
from shmarray.data import _array_identity, _identity
from tests.data.datasets import Counted, Pair, Rows
from tests.support import run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Holding:
    def __init__(self, thing):
        self.thing = thing

    def __len__(self):
        return 4


class Mapped:
    def __init__(self, transform=abs, items=range(4)):
        self.transform, self.items = transform, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index])

    def set_transform(self, transform):
        self.transform = transform


class Slotted:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


@dataclasses.dataclass
class Record:
    number: int


class Dropping(Holding):
    def __getstate__(self):
        return {}


def identity(thing):
    return _identity.identify(Holding(thing)).digest


def defined(source, name="f"):
    exec(textwrap.dedent(source), scope := {"__name__": "scratch", "types": types, "functools": functools})
    return scope[name]


def with_one(array, n):
    array[(array.shape[0] // 2 + 1,) * array.ndim] = n
    return array


def cycle(n):
    first, second = [1], [2]
    first.append([first]), second.append([second])
    return [first, second, (first, second)[n - 1][1]]


def linear(n):
    torch.nn.init.constant_((layer := torch.nn.Linear(2, 2, bias=False)).weight, n)
    return layer


def module_with(n):
    (module := types.ModuleType("settings")).SIZE = n
    return module


# Each makes different things from 1 and from 2.
THINGS = {
    "one element of many": lambda n: with_one(np.zeros(3_000_000, "u1"), n),
    "strided": lambda n: with_one(np.zeros((600, 600))[::2, ::3], n),
    "shared": lambda n: with_one(sa.zeros(100_000), n),
    "order": lambda n: np.arange(4).reshape(2, 2, order="CF"[n - 1]),
    "dtype": lambda n: np.zeros(2, ["i4", "f4"][n - 1]),
    "dates": lambda n: np.full(2, n, "M8[s]"),
    "objects": lambda n: np.array([n, "a"], object),
    "mask": lambda n: np.ma.masked_equal([1, 2], n),
    "tensor": lambda n: with_one(torch.zeros(100, dtype=torch.bfloat16), n),
    "sparse": lambda n: (torch.eye(2) * n).to_sparse(),
    "model": linear,
    "subset": lambda n: data.Subset(Rows(), [0, n]),
    "long list": lambda n: [(f"{i}.jpg", {"y": n * (i == 3000)}) for i in range(5000)],
    "named tuples": lambda n: [Pair(0, 0), Pair(0, n)],
    "data classes": lambda n: [Record(0), Record(n)],
    "paths": lambda n: [pathlib.Path("a"), pathlib.Path(str(n))],
    "equal numbers": lambda n: [1, 1.0][n - 1],
    "set": lambda n: {"a", (n,)},
    "cycle": cycle,
    "slots": Slotted,
    "left out of its pickle": lambda n: Dropping(lambda: n),
    "generator": np.random.default_rng,
    "SharedList": lambda n: sa.SharedList(["a", np.full(2, n)]),
    "cache": lambda n: sa.data.cached(Rows(width=n), f"inner {n}"),
    "closure": lambda n: lambda x: x * n,
    "default": lambda n: lambda x, n=n: x * n,
    "partial": lambda n: functools.partial(pow, n),
    "method": lambda n: Mapped(items=[n]).__getitem__,
    "builtin method": lambda n: {0: n}.get,
    "library function": lambda n: [np.sin, np.cos][n - 1],
    "library decorator": lambda n: torch.no_grad()(lambda: n),
    "vectorized": lambda n: np.vectorize(lambda x: x * n),
    "module": module_with,
    "body": lambda n: defined(f"f = lambda x: x * {n}"),
    "constant": lambda n: defined(f"N = {n}\ndef g(): return [N for _ in 'a']\ndef f(): return g()"),
    "setting": lambda n: defined(f"args = types.SimpleNamespace(n={n})\ndef f(): return args.n"),
    "remembered": lambda n: defined(f"@functools.cache\ndef f(): return {n}"),
    "base class": lambda n: defined(f"class A:\n @property\n def p(self): return {n}\nclass B(A): pass\nf = B()"),
    "class attribute": lambda n: defined(f"class A: n = {n}\nf = A()"),
    "constructor": lambda n: defined(f"N = {n}\nclass A:\n def __init__(self): self.n = N\nf = [lambda: A().n]"),
    "frame": lambda n: pytest.importorskip("pandas").DataFrame({"a": [0, n], "b": ["x", "y"]}),
    "table": lambda n: pytest.importorskip("pyarrow").table({"a": [[0], [1], [2]]})[n : n + 1],
    "polars": lambda n: pytest.importorskip("polars").DataFrame({"a": [n]}),
}


@pytest.mark.parametrize("thing", THINGS)
def test_what_differs_is_told_apart_and_what_is_built_again_is_not(thing):
    one, other, again = (identity(THINGS[thing](n)) for n in (1, 2, 1))
    assert one == again != other


def test_an_environment_variable_and_an_import_inside_a_function_count(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "scratch_settings.py").write_text("SIZE = 1")
    function = defined("import os\ndef f():\n from scratch_settings import SIZE\n return SIZE, os.getenv('SIZE')")
    found = [identity(function), identity(function)]
    sys.modules["scratch_settings"].SIZE = 2
    found.append(identity(function))
    monkeypatch.setenv("SIZE", "3")
    assert len({*found, identity(function)}) == 3
    del sys.modules["scratch_settings"]


@pytest.mark.parametrize(
    "make", [lambda: (i for i in "a"), lambda: np.frompyfunc(abs, 1, 1), lambda: lambda: globals()]
)
def test_what_cannot_be_identified_needs_a_version(make):
    (dataset := Mapped()).odd = [make()]
    with pytest.raises(TypeError, match=r"'dataset\.odd'.*`version`"):
        sa.data.cached(dataset, "c")
    assert list(sa.data.cached(dataset, "c", version="1")) == [0, 1, 2, 3]


JOB = """
import argparse, dataclasses, enum, logging, multiprocessing, pathlib, re, sys, threading, typing
from random import shuffle
import numpy as np, shmarray as sa
from shmarray.data._identity import identify

args = argparse.Namespace(rank=sys.argv[1], size=3)
log, lock, SCALE = logging.getLogger(__name__), threading.Lock(), 1
Pair = typing.NamedTuple("Pair", [("x", int)])

class Split(enum.Enum):
    TRAIN = 1

@dataclasses.dataclass
class Settings:
    words: frozenset = frozenset("abcdefg")
    sizes: list[int] = dataclasses.field(default_factory=list)

def scaled(x):
    return x * SCALE * ("a" in {"a", "b", "c", "d"})

class Samples(typing.Generic[typing.AnyStr]):
    def __init__(self):
        super().__init__()
        log.debug(args.rank)
        self.state = Settings(), Split.TRAIN, pathlib.Path("a"), re.compile("a"), Pair(1), shuffle

    def __len__(self):
        return 2

    def __getitem__(self, index):
        log.debug((Settings(), lock))
        return np.full(args.size, scaled(index + 1))

def build(_):
    return identify(Samples()).digest

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(build(0), pool.apply(build, [0]), sep="\\n")
    if args.rank == "0":
        # A spawned worker has the old value, and its samples must not be taken for this process's.
        SCALE = 10
        cache = sa.data.cached(Samples(), "c")
        (batch,) = sa.data.DataLoader(cache, 2, num_workers=1, multiprocessing_context="spawn")
        assert (batch[:, 0].tolist(), [sample[0] for sample in cache]) == ([1, 2], [10, 20])
"""


def test_ranks_hash_seeds_and_start_methods_agree(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    printed = [run("env", f"PYTHONHASHSEED={rank}", sys.executable, script, rank).stdout for rank in "01"]
    assert len(lines := "".join(printed).splitlines()) == 4 and len(set(lines)) == 1


COMPILED = """
import numpy as np, pyarrow as pa
from shmarray.data._identity import identify
print(identify([np.random.default_rng(0), pa.table({"text": ["a", None]})]).digest)
"""


def test_jobs_agree_on_objects_that_cython_code_pickles():
    first, second = (run(sys.executable, "-c", COMPILED).stdout for _ in range(2))
    assert first.startswith("data set") and first == second


def test_the_padding_between_fields_does_not_count():
    arrays = [np.full(32, junk, "u1").view(np.dtype("i1,i8", align=True)) for junk in (0, 1, 1)]
    for array, value in zip(arrays, (2, 2, 3), strict=True):
        array["f0"], array["f1"] = 1, value
    assert identity(arrays[0]) == identity(arrays[1]) != identity(arrays[2])


@pytest.fixture(params=["disk", "tmpfs"])
def folder(request, tmp_path, base):
    return tmp_path if request.param == "disk" else base


@pytest.mark.parametrize("load", [functools.partial(np.load, mmap_mode="r"), functools.partial(sa.load, mmap=True)])
def test_100_gb_of_mapped_arrays_are_not_read(folder, monkeypatch, load):
    monkeypatch.setattr(_array_identity, "_digest", None)
    writer = np.lib.format.open_memmap(path := folder / "large.npy", "w+", "u1", (100, 10**9))
    try:
        found = []
        # The second write is to a page that is dirty already, which by itself leaves the file's times alone.
        for value in (1, 2):
            writer[50, 7] = value
            found += [identity(load(path)), identity(load(path)), identity(load(path)[1:])]
        assert found[0] == found[1] and len(set(found)) == 4
    finally:
        path.unlink()


def test_a_mapping_that_differs_from_its_file_is_read(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros(5000))
    private, old = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    found = [identity(private), identity(with_one(private, 1)), identity(with_one(private, 2))]
    np.save(tmp_path / "b.npy", np.ones(5000))
    os.replace(tmp_path / "b.npy", path)
    assert len({*found, identity(old), identity(np.load(path, mmap_mode="r"))}) == 5


@pytest.fixture(params=["memory", "directory"])
def where(request, tmp_path):
    return {"directory": tmp_path} if request.param == "directory" else {}


@pytest.mark.parametrize("version", [None, "1"])
def test_two_live_data_sets_under_one_name_each_get_their_own(where, version):
    first = sa.data.cached(Mapped(float), "c", version=version, **where)
    assert first[1] == 1
    second = sa.data.cached(Mapped(str), "c", **where)
    assert (second[2], list(first), list(second)) == ("2", [0, 1, 2, 3], list("0123"))
    assert list(pickle.loads(pickle.dumps(first))) == [0, 1, 2, 3]
    assert list(sa.data.cached(Mapped(str), "c", **where)) == list("0123")


SUFFIX = ""


def suffixed(number):
    return f"{number}{SUFFIX}" if SUFFIX else number


CHANGES = {
    "a method of the cache": lambda cache, dataset: cache.dataset.set_transform("{}!".format),
    "an attribute through the cache": lambda cache, dataset: setattr(cache.dataset, "transform", "{}!".format),
    "an attribute": lambda cache, dataset: setattr(dataset.dataset, "transform", "{}!".format),
    "a list": lambda cache, dataset: dataset.dataset.items.__setitem__(slice(None), ["0!", "1!", "2!", "3!"]),
    "a global": lambda cache, dataset: globals().update(SUFFIX="!"),
}


@pytest.mark.parametrize(("change", "version"), [*((c, None) for c in CHANGES), *((c, "1") for c in [*CHANGES][:2])])
@pytest.mark.parametrize("read", ["here", "forked", "pickled"])
def test_a_change_afterwards_gives_no_mix_and_harms_no_other_job(where, change, version, read, monkeypatch):
    def make():
        return data.Subset(Mapped(suffixed, [0, 1, 2, 3]), range(4))

    monkeypatch.setitem(globals(), "SUFFIX", "")
    dataset = make()
    cache, other = (sa.data.cached(each, "c", version=version, **where) for each in (dataset, make()))
    assert cache[0] == 0
    CHANGES[change](cache, dataset)
    if read == "forked":
        (found,) = sa.data.DataLoader(cache, 4, num_workers=1, multiprocessing_context="fork")
    else:
        found = list(cache if read == "here" else pickle.loads(pickle.dumps(cache)))
    assert found == ["0!", "1!", "2!", "3!"]
    globals().update(SUFFIX="")
    assert list(other) == [0, 1, 2, 3]


def test_a_changed_pickle_that_outlives_its_cache_does_not_take_the_version(where):
    cache = sa.data.cached(Mapped(), "c", version="1", **where)
    cache.set_transform(str)
    pickled = pickle.dumps(cache)
    del cache
    gc.collect()
    assert list(restored := pickle.loads(pickled)) == list("0123")
    assert (list(sa.data.cached(Mapped(), "c", version="1", **where)), restored[0]) == ([0, 1, 2, 3], "0")


@pytest.mark.parametrize("name", ["indices", "transform", "_transform"])
def test_no_attribute_can_be_set_on_it(name):
    with pytest.raises(AttributeError, match=f"'{name}' would not change the samples"):
        setattr(sa.data.cached(data.Subset(Mapped(), [0]), "c"), name, None)


class Lazy(Counted):
    handle, count = None, 0

    def __getitem__(self, index):
        self.handle, self.count = self.handle or threading.local(), self.count + 1
        return super().__getitem__(index)


def test_what_a_data_set_does_to_itself_while_it_is_read_is_no_change():
    source = Lazy(4)
    caches = [sa.data.cached(data.Subset(source, part), str(part)) for part in ([0, 1], [2, 3])]
    for _ in range(2):
        assert [cache[index]["label"] for index in range(2) for cache in caches] == [0, 2, 1, 3]
    assert (source.count, len(sa.names())) == (4, 2)
