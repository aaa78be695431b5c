import datetime
import decimal
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import polars as pl
import pytest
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
