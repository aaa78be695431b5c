"""polars and SciPy, as their users call them."""

import datetime
import decimal
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from polars.testing import assert_frame_equal, assert_series_equal

import shmarray as sa

COLUMNS = {
    "int": pl.Series([1, None, 3]),
    "float": pl.Series([1.5, float("nan"), None], dtype=pl.Float32),
    "bool": pl.Series([True, None, False]),
    "text": pl.Series(["short", None, "longer than the twelve bytes of a view"]),
    "bytes": pl.Series([b"a", b"", None]),
    "date": pl.Series([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
    "zoned": pl.Series([1, 2, 3]).cast(pl.Datetime("ms", "Asia/Tokyo")),
    "duration": pl.Series([1, 2, 3]).cast(pl.Duration("us")),
    "time": pl.Series([datetime.time(hour) for hour in (1, 2, 3)]),
    "decimal": pl.Series([decimal.Decimal("1.25")] * 3),
    "enum": pl.Series(["b", None, "a"], dtype=pl.Enum(["b", "a", "unused"])),
    "list": pl.Series([[1], [], None]),
    "array": pl.Series([[1, 2]] * 3, dtype=pl.Array(pl.Int8, 2)),
    "struct": pl.Series([{"n": 1, "word": "a"}] * 3),
}


def test_a_polars_frame_is_attached_and_sent_without_a_copy(peer):
    frame = pl.DataFrame(COLUMNS)
    shared = sa.share(frame, name="frame")
    for found in (shared, sa.attach("frame", mode="r"), pickle.loads(ForkingPickler.dumps(shared))):
        assert_frame_equal(found, frame)
        assert all(map(sa.is_shared, found.get_columns()))
    assert sa.info("frame").keys == tuple(COLUMNS)
    assert peer("sa.attach('frame')['text'].to_list()") == COLUMNS["text"].to_list()


def test_polars_reads_the_stored_bytes_and_never_writes_to_them():
    numbers = sa.share(np.arange(1000))
    shared = sa.share(pl.Series("n", numbers), name="series")
    assert sa.share(shared.sort(descending=True)).flags["SORTED_DESC"]
    assert np.shares_memory(sa.attach("series").to_numpy(), numbers)
    shared[0] = 5
    assert (shared + 1).sort(descending=True)[0] == 1000 and numbers.tolist() == list(range(1000))


@pytest.mark.parametrize(
    "column",
    [
        pl.Series("x", ["b", "a"], pl.Categorical),
        pl.Series("x", [["b"], ["a"]], pl.List(pl.Enum(["a", "b"]))),
        pl.Series("x", [1, 2], pl.Int128),
        pl.Series("x", [None, None]),
    ],
)
def test_other_polars_columns_arrive_equal(column):
    shared = sa.share(pl.DataFrame([column, pl.Series("n", [1, 2])]))
    assert_series_equal(shared["x"], column)


def unsorted(kind):
    """As `A[:, permutation]` and `A @ B` give, and with a duplicate."""
    return kind((np.array([1.0, 2, 3, 4, 5]), np.array([2, 0, 2, 1, 0]), np.array([0, 3, 5, 5])), shape=(3, 3))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_reading_an_unsorted_matrix_changes_no_memory(kind, mode):
    own, dense = unsorted(kind), unsorted(kind).toarray()
    held = sa.share({"matrix": own}, name="m")
    before = held["matrix"].indices.tolist(), held["matrix"].data.tolist()
    found = sa.attach("m", mode=mode)["matrix"]
    assert sa.is_shared(found) and type(found) is kind
    assert found.max() == dense.max() and np.array_equal(found[:2, 1:].toarray(), dense[:2, 1:])
    assert np.array_equal(found.power(2).toarray(), dense**2) and found.count_nonzero() == 4
    assert (held["matrix"].indices.tolist(), held["matrix"].data.tolist()) == before
    assert own.indices.tolist() == [2, 0, 2, 1, 0] and own.data.tolist() == [1, 2, 3, 4, 5]


def test_an_unsorted_matrix_is_sorted_on_every_way_in(tmp_path):
    own = unsorted(scipy.sparse.csr_array)
    scipy.sparse.save_npz(tmp_path / "m.npz", own)
    over_shared_arrays = scipy.sparse.csr_array(sa.share((own.data, own.indices, own.indptr)), shape=own.shape)
    for found in (
        sa.load(tmp_path / "m.npz"),
        sa.SharedList([own])[0],
        sa.sparse.Matrix(own).as_format("csr"),
        sa.get_or_create("m", lambda: own, mode="r"),
        sa.share(over_shared_arrays),
    ):
        assert found.indices.tolist() == [0, 2, 0, 1] and found.max() == 5
    assert own.indices.tolist() == over_shared_arrays.indices.tolist() == [2, 0, 2, 1, 0]


@pytest.mark.parametrize("format", ["coo", "bsr", "dia"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_the_other_sparse_formats_are_only_read_too(format, mode):
    own = scipy.sparse.coo_array(([1.0, 2, 3], ([1, 0, 1], [1, 2, 1])), shape=(2, 3))
    held = sa.share(own.asformat(format), name="m")
    before = held.data.tolist()
    found = sa.attach("m", mode=mode)
    assert found.sum() == 6 and found.count_nonzero() == 2 and found.tocsr().max() == 4
    assert held.data.tolist() == before
