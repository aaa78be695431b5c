"""Slices, chunks and broadcasts: what is stored is what the object shows, or its parents once."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings, strategies as st

import shmarray as sa
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import store as stores
from tests.support import MIB, entries, python, wait_until

ROWS = 6000
NUMBERS = np.arange(ROWS, dtype=np.int64)
WORDS = [f"a word that is long, {index:06}" for index in range(ROWS)]
WORD_BYTES = len(WORDS[0])


def stored(obj):
    """Its shared copy, and the bytes that the store took for it."""
    before = sa.stats().nbytes
    shared = sa.share(obj)
    return shared, sa.stats().nbytes - before


def same(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return one.dtype == other.dtype and np.array_equal(one, other)
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else one.equals(other)


def arrow_table():
    return pa.table({"n": NUMBERS.copy(), "w": pa.array(WORDS, pa.large_string())})


# For each library: a new parent, the bytes of one of its rows, how to slice it, and how to join slices with no copy.
KINDS = {
    "numpy": (lambda: np.stack([NUMBERS] * 4, axis=1), 32, lambda p, i, j: p[i:j], None),
    "torch": (lambda: torch.tensor(NUMBERS), 8, lambda p, i, j: p[i:j], None),
    "arrow": (arrow_table, 16 + WORD_BYTES, lambda p, i, j: p[i:j], pa.concat_tables),
    "pandas": (
        lambda: pd.DataFrame({"n": NUMBERS.copy(), "x": NUMBERS / 2, "w": pd.array(WORDS, "string[pyarrow]")}),
        24 + WORD_BYTES,
        lambda p, i, j: p.iloc[i:j],
        None,
    ),
    "pandas blocks": (
        lambda: pd.DataFrame(np.stack([NUMBERS] * 4, axis=1), index=NUMBERS.astype("M8[s]")),
        40,
        lambda p, i, j: p.iloc[i:j],
        None,
    ),
    "polars": (
        lambda: pl.DataFrame({"n": NUMBERS.copy(), "w": WORDS}),
        24 + WORD_BYTES,
        lambda p, i, j: p[i:j],
        lambda parts: pl.concat(parts, rechunk=False),
    ),
}
SPANS = st.lists(st.tuples(st.integers(0, ROWS - 1), st.integers(1, ROWS)), min_size=1, max_size=12)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(families=st.lists(st.tuples(SPANS, st.booleans(), st.sampled_from([1, 2, -1])), min_size=1, max_size=2))
def test_the_bytes_stored_exceed_neither_those_visible_nor_those_of_the_parents(kind, families):
    make, row, cut, join = KINDS[kind]
    parts, allowed, pieces = [], 0, 0
    for spans, is_joined, step in families:
        parent = make()
        family = [cut(parent, start, start + length) for start, length in spans]
        if kind == "numpy":
            family = [part[::step] for part in family]
            family = [np.broadcast_to(part, (3, *part.shape)) if is_joined else part for part in family]
        elif kind == "torch" and is_joined:
            family = [part.expand(3, -1) for part in family]
        visible = sum(part.nbytes if kind == "numpy" else len(part) * row for part in family)
        # A tensor inside an object comes with its storage.
        allowed += ROWS * row if kind == "torch" else min(visible, ROWS * row)
        parts += [join(family)] if is_joined and join else family
        pieces += len(family)
    shared = sa.share(parts)
    assert all(map(same, shared, parts)) and sa.is_shared(shared)
    # A slice has up to four buffers, each aligned. NumPy's views stay apart unless they save a page.
    assert sa.info(shared).nbytes <= allowed + 4096 + pieces * 4 * 64


def test_a_parquet_table_and_its_frames_take_their_own_size(tmp_path):
    count = 400_000
    words = pa.array(np.arange(count) * 7919).cast(pa.string())
    table = pa.table({"x": np.random.default_rng(0).random(count), "word": words, "n": np.arange(count)})
    pq.write_table(table, file := tmp_path / "table.parquet")
    read = pq.read_table(file)
    assert read["x"].num_chunks > 1
    frame = pd.read_parquet(file)
    pieces = [frame.iloc[start : start + 25_000] for start in range(0, count, 25_000)]
    polars = pl.read_parquet(file)
    for obj, size in (
        ([read], read.nbytes),
        ([frame], frame.memory_usage(deep=True).sum()),
        (pieces, frame.memory_usage(deep=True).sum()),
        (read.to_batches(10_000), read.nbytes),
        ([polars], 32 * count),
    ):
        shared, nbytes = stored(obj)
        assert all(map(same, shared, obj)) and nbytes <= 1.05 * size
        del shared


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.array(WORDS),
        lambda: pa.array(WORDS, pa.string_view()),
        lambda: pa.array([None if n % 3 else n for n in range(ROWS)]),
        lambda: pa.array([n % 3 == 0 for n in range(10 * ROWS)]),
        lambda: pa.array([[n, n + 1] for n in range(ROWS)]),
        lambda: pa.array([{"n": n, "words": [word]} for n, word in enumerate(WORDS)]),
        lambda: pa.array([[("k", n)] for n in range(ROWS)], pa.map_(pa.string(), pa.int64())),
        lambda: pa.array(["a", "b"] * ROWS).dictionary_encode(),
        lambda: pa.array([[(1, word)] for word in WORDS], pa.map_(pa.int8(), pa.string_view())),
        lambda: pa.array(WORDS, pa.string_view()).cast(pa.json_(pa.string_view())),
        lambda: pa.UnionArray.from_dense(pa.array(NUMBERS % 2, "i1"), pa.array(NUMBERS, "i4"), [pa.array(NUMBERS)] * 2),
        lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROWS, 2, 2))),
    ],
)
def test_a_small_slice_of_any_arrow_type_comes_without_its_parent(make):
    parent = make()
    shared = sa.share(parent[1001:1011])
    shared.validate(full=True)
    assert shared.equals(parent[1001:1011]) and sa.info(shared).nbytes < 1000
    assert sa.SharedList([parent[1001:1011]])[0].equals(shared)


def test_overlapping_views_still_overlap_unless_they_are_copied_apart():
    signal = np.arange(10_000.0)
    windows = [signal[start : start + 5000] for start in range(0, 5000, 500)]
    shared = sa.share([*windows, np.broadcast_to(signal[:10], (2, 10))], name="windows")
    assert sa.info(shared).nbytes == 9500 * 8 and not sa.attach("windows")[-1].flags.writeable
    sa.attach("windows")[0][500] = -1
    assert (shared[1][0], signal[500]) == (-1, 500)
    apart = sa.share(windows, copy=True)
    apart[0][:] = -1
    assert np.array_equal(apart[1], windows[1])


def test_a_write_to_a_frame_never_shows_in_another():
    frame = pd.DataFrame({"x": np.zeros(5000), "y": np.zeros(5000)})
    shared = sa.share({"frame": frame, "y": frame["y"]})
    with pytest.raises(ValueError, match="read-only"):
        shared["frame"].loc[0, "y"] = 1
    shared = sa.get_or_create("x", lambda: sa.share({"frame": frame, "y": frame["y"]}, copy=True))
    shared["frame"].loc[0, "y"] = 1
    assert (sa.attach("x")["frame"]["y"].sum(), shared["y"].sum()) == (1, 0)


def test_rows_of_a_shared_frame_stay_where_they_are():
    rows = sa.share(pd.DataFrame(np.zeros((1000, 4)))).iloc[:100]
    assert sa.is_shared(rows) and np.shares_memory(sa.share(rows).values, rows.values)
    assert (
        python("""
        import joblib, pandas
        rows = sa.share(pandas.DataFrame(np.zeros((1000, 4)))).iloc[:100]
        print(*joblib.Parallel(2)([joblib.delayed(sa.is_shared)(rows)]))
    """)
        == "True"
    )


def test_views_that_do_not_overlap_and_bare_broadcasts_stay_writable():
    parent = np.zeros((1000, 100))
    assert all(part.flags.writeable for part in sa.share([parent[:500], parent[500:]]))
    assert all(part.flags.writeable for part in sa.share([parent[:, :50], parent[:, 50:]]))
    filled = sa.share(np.broadcast_to(1.0, (1000, 100)))
    filled[0, 0] = 2
    assert filled.sum() == 100_001


def test_two_columns_of_a_frame_that_share_memory_can_each_be_written():
    frame = pd.DataFrame({"a": np.zeros(10_000)})
    frame["b"] = frame["a"]
    shared = sa.share(frame)
    shared.loc[0, "b"] = 1
    assert shared.sum().tolist() == [0, 1]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, pa.array, pd.Series, pl.Series])
def test_a_sliding_window_holds_only_the_arrays_in_it(wrap):
    window = sa.share([wrap(np.full(MIB // 8, n)) for n in range(2)], name="window")
    for step in range(2, 40):
        window = sa.share([*window[1:], wrap(np.full(MIB // 8, step))], name="window", replace=True)
    assert [np.asarray(part)[0] for part in sa.attach("window")] == [38, 39]
    wait_until(lambda: sa.stats().nbytes < 2.1 * MIB)


def test_a_long_chain_of_values_is_freed():
    last = first = sa.share([np.zeros(1)])
    for _ in range(3000):
        last = sa.share([last[-1], np.zeros(1)])
    del first, last
    wait_until(lambda: sa.stats().segments == 0)


def test_the_daemon_frees_a_chain_of_segments_of_any_length():
    """`share` makes none, but a store may have one."""
    store, last = stores.current(), None
    for _ in range(3000):
        (descriptor := describe_bytes(1)).refers = () if last is None else (last.id,)
        last = Table().allocate(store, descriptor).mapping
    assert sa.stats().segments == 3000
    del last
    wait_until(lambda: not entries("segments"), seconds=20)
