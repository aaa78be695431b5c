"""A table with no rows or only nulls has no array to keep its name, and is shared like any other."""

import gc
import pickle

import pytest

import shmarray as sa

pa, pd, pl = map(pytest.importorskip, ("pyarrow", "pandas", "polars"))

FULL = pa.table({"n": [1.0], "text": ["x"], "list": [[1]]})
TABLES = {
    "no rows": FULL[:0],
    "no chunks": pa.Table.from_batches([], FULL.schema),
    "no columns": pa.table({}),
    "nulls": pa.table({"a": pa.nulls(3)}),
    "typed nulls": pa.table({field.name: pa.nulls(3, field.type) for field in FULL.schema}),
}
CONVERT = {None: lambda table: table, "pandas": pa.Table.to_pandas, "polars": pl.from_arrow}


@pytest.mark.parametrize("framework", CONVERT)
@pytest.mark.parametrize("kind", TABLES)
def test_the_name_lives_as_long_as_the_table(tmp_path, kind, framework):
    table = CONVERT[framework](TABLES[kind])
    for extension in ("feather", "parquet"):
        sa.save(tmp_path / f"x.{extension}", TABLES[kind])
    for make in [
        lambda: sa.share(table, name="x"),
        lambda: sa.get_or_create("x", lambda: table),
        lambda: sa.get_or_create("x", lambda: table, mode="r"),
        lambda: sa.load(tmp_path / "x.parquet", name="x", framework=framework),
        lambda: sa.load(tmp_path / "x.feather", name="x", framework=framework),
        lambda: sa.load(tmp_path / "x.feather", name="x", framework=framework, mmap=True),
    ]:
        made = make()
        assert (type(made), made.shape, sa.info(made).name, sa.is_shared(made)) == (type(table), table.shape, "x", True)
        attached = sa.attach("x")
        del made
        assert (attached.shape, sa.info(attached).name) == (table.shape, "x")
        del attached
        assert not sa.exists("x")
    assert sa.info(sa.load(tmp_path / "x.feather", framework=framework)).name is None


@pytest.mark.parametrize("framework", CONVERT)
def test_another_process_holds_it_too(peer, framework):
    table = sa.share(CONVERT[framework](TABLES["no rows"]), name="x")
    assert pickle.loads(pickle.dumps(sa.ref(table))).get().shape == (0, 3)
    assert peer("(table := sa.attach('x')).shape") == (0, 3)
    del table
    assert sa.exists("x")
    peer("(table := None)")
    assert not sa.exists("x")


def test_a_column_or_a_frame_in_a_cycle_is_let_go():
    for empty in (pa.nulls(2), pa.chunked_array([], pa.int8()), pd.Series([None]), pl.Series([], dtype=pl.String)):
        cycle = [sa.share(empty, name="x")]
        cycle.append(cycle)
        assert sa.info(cycle[0]).name == "x"
        del cycle
        gc.collect()
        assert not sa.exists("x")


def test_a_frame_that_has_dropped_its_shared_columns_holds_nothing():
    frame = sa.share(pl.DataFrame({"a": [1, 2]}), name="x")
    frame.drop_in_place("a")
    assert not sa.exists("x")
