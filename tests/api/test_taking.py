import os
import resource
import tempfile

import numpy as np
import pytest

import shmarray as sa

INDICES = [
    [],
    3,
    [-1, 0, 0, 6],
    range(7),
    np.array([[1, -7], [2, 2]], "i1"),
    np.arange(6, dtype=">u8")[::-2],
    np.empty((2, 0), "u2"),
]


@pytest.mark.parametrize("indices", INDICES, ids=str)
@pytest.mark.parametrize(
    "shape_it",
    [
        lambda a: a,
        lambda a: a[:, 0, 0],
        lambda a: a[::-1, 1:],
        lambda a: a[:, :, ::2],
        lambda a: a[:, :0],
        np.asfortranarray,
        lambda a: np.broadcast_to(a[0], (7, 3, 4)),
        *(lambda a, dtype=dtype: a.astype(dtype) for dtype in ("u1", ">i2,U3", "M8[s]", object)),
    ],
)
def test_it_is_numpys_indexing(shape_it, indices):
    a = shape_it(sa.share(np.arange(84).reshape(7, 3, 4)))
    expected = a[np.asarray(indices, int), ...]
    outs = np.zeros(expected.shape, a.dtype), np.zeros(expected.shape[::-1], a.dtype).T
    for found in (sa.take(a, indices), *(sa.take(a, indices, out=out) for out in outs), *outs):
        assert (found.dtype, found.shape, found.tolist()) == (a.dtype, expected.shape, expected.tolist())
        assert not np.shares_memory(found, a)


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("index", [7, -8, np.uint64(1 << 63), 1 << 70])
def test_an_index_out_of_range_writes_nothing(count, index):
    out = np.zeros((count, 8))
    with pytest.raises(IndexError):
        sa.take(np.ones((7, 8)), [np.uint64(0) if isinstance(index, np.uint64) else 0] * (count - 1) + [index], out=out)
    assert not out.any()


@pytest.mark.parametrize("count", [5, 300_000])
def test_out_may_be_the_array_or_the_indices(count):
    order = np.random.default_rng(0).permutation(count)
    a = sa.share(np.arange(count).repeat(8).reshape(-1, 8), name="a")
    assert sa.take(sa.attach("a", mode="r"), order, out=a) is a and (order == a.T).all()
    assert np.array_equal(sa.take(np.arange(count)[::-1], indices := order.copy(), out=indices), count - 1 - order)


def test_what_would_give_a_wrong_result_is_refused():
    a = np.ones((3, 2))
    for indices in ([True, False, True], [0.0], np.empty(0)):
        with pytest.raises(TypeError, match="must be integers"):
            sa.take(a, indices)
    for out in (np.empty((1, 2), "f4"), np.empty(2)):
        with pytest.raises(sa.MismatchError, match=r"out must be float64 \(1, 2\)"):
            sa.take(a, [0], out=out)
    with pytest.raises(TypeError, match="plain"):
        sa.take(np.ma.masked_all(2), [0])
    with pytest.raises(IndexError, match="has 0 elements"):
        sa.take(a[:0], np.zeros(20, int))
    with pytest.raises(IndexError, match="no axes"):
        sa.take(np.array(1), [0])


def test_a_tensor_gives_a_tensor():
    torch = pytest.importorskip("torch")
    a, indices = torch.rand(5, 3).bfloat16(), torch.tensor([[4], [0]], dtype=torch.int32)
    for source in (a, sa.share(a), a.T.contiguous().T):
        assert torch.equal(sa.take(source, indices), a[indices])
        assert torch.equal(sa.take(source, indices, out=torch.empty(2, 1, 3).bfloat16()), a[indices])
    with pytest.raises(TypeError, match="no gradient"):
        sa.take(a.requires_grad_(), [0])


@pytest.mark.parametrize("read", [sa.take, lambda a, rows: next(iter(sa.data.DataLoader(a, batch_sampler=[rows])))])
def test_the_rows_of_a_file_do_not_each_wait_for_the_disk(read):
    def faults(take):
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        a, before = np.load(path, mmap_mode="r"), resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        assert take(a, rows)[:, 0].tolist() == rows
        return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - before

    rows = list(range(0, 1 << 17, 1 << 13))[::-1]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        sa.save(path := f"{folder}/rows.npy", np.arange(1 << 17).repeat(128).reshape(-1, 128))
        if faults(np.ndarray.__getitem__) < len(rows) // 2:
            pytest.skip("this file system reads nothing, or all, at the first fault")
        assert faults(read) <= 2
