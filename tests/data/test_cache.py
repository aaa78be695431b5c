import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import shmarray as sa
from tests.data.datasets import WIDTH, Counted, Rows, Stream
from tests.support import ROOT, wait_until


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_sample_is_computed_once_for_all_workers_epochs_and_jobs(peer, method):
    source = Counted()
    dataset = sa.data.cached(source, "c")
    # Both workers want each sample at about the same moment.
    order = [index for start in range(0, 40, 4) for _ in range(2) for index in range(start, start + 4)]
    loader = sa.data.DataLoader(dataset, 4, sampler=order, num_workers=2, multiprocessing_context=method)
    for _ in range(2):
        assert [label for batch in loader for label in batch["x"][:, -1]] == order
    assert source.calls.tolist() == [1] * 40
    peer(f"sys.path.append({str(ROOT)!r}); from tests.data.datasets import *; other = Counted()")
    assert peer("sa.data.cached(other, 'c')[-1]['label'], other.calls.any().item()") == (39, False)


def test_a_sample_is_a_private_copy_even_the_first_time():
    source = np.zeros((2, 3))
    dataset = sa.data.cached(source, "c")
    for _ in range(2):
        dataset[0][:] += 1
    assert not (dataset[0].any() or source.any())
    with pytest.raises(IndexError):
        dataset[2]


@pytest.mark.parametrize("limit", ["max_bytes", "capacity"])
def test_past_its_limit_the_rest_are_computed_each_time(monkeypatch, limit):
    if limit == "capacity":
        monkeypatch.setenv("SHMARRAY_CAPACITY", "1800KB")
    source = Counted()
    dataset = sa.data.cached(source, "c", max_bytes=11 * 4 * WIDTH if limit == "max_bytes" else None)
    for _ in range(3):
        assert [sample["x"][-1] for sample in dataset] == list(range(40))
    assert (source.calls[:10].tolist(), source.calls[12:].tolist()) == ([1] * 10, [3] * 28)


def test_a_version_starts_afresh_and_a_mismatch_is_refused():
    old = sa.data.cached([1, 2], "c", version="1", keep=True)
    assert list(old) == list(sa.data.cached([3, 4], "c", version="1")) == [1, 2]
    with pytest.raises(sa.MismatchError, match="caches 2 samples, not 1"):
        sa.data.cached([1], "c", version="1")
    assert list(sa.data.cached([3, 4], "c", version="2", keep=False)) == [3, 4]
    held = sa.zeros(2, name="array")
    for version in (None, "1"):
        with pytest.raises(sa.MismatchError, match="no cache"):
            sa.data.cached(held, "array", version=version)
    with pytest.raises(TypeError, match="__len__"):
        sa.data.cached(Stream(), "c")


def test_a_pickle_of_it_outlives_the_cache():
    assert pickle.loads(pickle.dumps(sa.data.cached(Rows(), "c")))[3][0] == 3


def test_a_full_cache_still_gives_private_copies():
    rows = np.zeros((4, 3))
    cache = sa.data.cached(rows, "rows", max_bytes=0)
    for index in range(2):
        cache[index][:] = 1
    assert (rows.any(), cache.shape) == (False, (4, 3))


def test_a_slice_of_arrow_data_is_stored_without_its_parent():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    numbers = range(100_000)
    table = pa.table({"n": numbers, "s": [None if n % 2 else str(n) for n in numbers], "l": [[n] for n in numbers]})
    frame = table.select(["n", "s"]).to_pandas(types_mapper=pd.ArrowDtype)
    samples = [table[5:8], table["s"][5:8], table["l"].chunk(0)[5:8], table.to_batches()[0][5:8], frame.iloc[5:8]]
    for stored in (sa.data.cached(samples, "c"), sa.SharedList(samples)):
        assert all(found.equals(sample) for found, sample in zip(stored, samples, strict=True))
        assert sa.stats().nbytes < 100_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint16", "complex64"])
def test_a_tensor_with_attributes_or_a_class_is_stored_without_its_parent(dtype):
    torch = pytest.importorskip("torch")
    from tests.data.tensor_classes import Image

    parent = torch.arange(400_000).reshape(-1, 2, 4).remainder(251).to(getattr(torch, dtype))
    samples = [parent[5], parent[6].T.as_subclass(Image), parent[::20_000, 1].conj(), parent[7].expand(3, 2, 4)]
    samples.append(parent[8, :0])
    for sample in samples:
        sample.unit = "metre"
    for stored in (sa.data.cached(samples, "c"), sa.SharedList(samples)):
        for found, sample in zip(stored, samples, strict=True):
            assert (type(found), found.dtype, vars(found)) == (type(sample), sample.dtype, {"unit": "metre"})
            assert found.resolve_conj().tolist() == sample.resolve_conj().tolist()
        assert sa.stats().nbytes < 100_000


def test_an_expanded_slice_is_stored_once_without_its_parent():
    torch = pytest.importorskip("torch")
    sample = torch.arange(400_000)[8:12].expand(1_000_000, 4)
    sample.unit = "metre"
    stored = sa.SharedList([sample])
    assert (stored[0].equal(sample), stored[0].stride()) == (True, (0, 1))
    assert sa.stats().nbytes < 100_000


@pytest.mark.parametrize("dtype", ["uint4", "int4", "bits16", "float4_e2m1fn_x2", "complex128"])
def test_a_slice_of_any_dtype_keeps_its_bytes(dtype):
    torch = pytest.importorskip("torch")
    rows = torch.arange(400_000).remainder(251).to(torch.uint8).reshape(-1, 16)
    sample = rows.view(getattr(torch, dtype))[5]
    sample.unit = "metre"
    stored = sa.SharedList([sample])
    assert (stored[0].dtype, stored[0].view(torch.uint8).tolist()) == (sample.dtype, rows[5].tolist())
    assert sa.stats().nbytes < 100_000


def test_large_overlapping_views_in_one_sample_are_stored_once():
    torch = pytest.importorskip("torch")
    from tests.data.tensor_classes import Image

    parent = torch.arange(500_000).reshape(500, -1).as_subclass(Image)
    windows = [parent[start : start + 400] for start in range(20)]
    stored = sa.SharedList([windows])
    assert all(found.equal(window) for found, window in zip(stored[0], windows, strict=True))
    assert sa.stats().nbytes < 1.1 * parent.nbytes


def test_a_slice_that_has_no_memory_of_its_own_is_refused():
    torch = pytest.importorskip("torch")
    from tests.data.tensor_classes import Wrapper

    with pytest.raises(RuntimeError, match="invalid python storage"):
        sa.SharedList([Wrapper(torch.zeros(100, 4)[90])])


@pytest.mark.parametrize("lock", ["sample", "heap"])
def test_a_stopped_job_does_not_stop_another(peer, lock):
    cache = sa.data.cached(Rows(5), "c", version="1")
    peer("""
        class Stopping:
            def __len__(self): return 5
            def __getitem__(self, index): return os.kill(os.getpid(), signal.SIGSTOP) or np.full(1, 1.0)
        cache = sa.data.cached(Stopping(), "c", version="1")
    """)
    peer.begin("cache[1].size" if lock == "sample" else "held = cache._samples._heap.locked(); Stopping()[0]")
    wait_until(lambda: psutil.Process(peer.pid).status() == psutil.STATUS_STOPPED)
    assert [sample[0] for sample in cache] == list(range(5))


def test_a_slow_sample_is_still_computed_once():
    class Slow(Counted):
        def __getitem__(self, index):
            time.sleep(1.5)
            return super().__getitem__(index)

    cache = sa.data.cached(dataset := Slow(1), "c")
    with ThreadPoolExecutor(2) as pool:
        assert [sample["label"] for sample in pool.map(cache.__getitem__, [0, 0])] == [0, 0]
    assert dataset.calls[0] == 1
