"""Parquet and Feather, as their writers save them."""

import datetime
import decimal
import io

import numpy as np
import pytest

import shmarray as sa
from shmarray._formats import parquet
from tests.support import MIB, cli, python

pa, pq, feather, pd, pl = map(
    pytest.importorskip, ("pyarrow", "pyarrow.parquet", "pyarrow.feather", "pandas", "polars")
)
pytestmark = pytest.mark.filterwarnings("ignore:.*[fF]eather.*")

COUNT = 300
TABLE = pa.table(
    {
        "n": np.arange(COUNT),
        "text": [None if i % 7 == 0 else f"größe {i}" for i in range(COUNT)],
        "kind": pa.array([str(i % 3) for i in range(COUNT)]).dictionary_encode(),
        "nested": [{"a": [i] * (i % 3), "b": str(i)} for i in range(COUNT)],
        "with.dot": [decimal.Decimal(i) / 4 for i in range(COUNT)],
        "time": pa.array([datetime.datetime(2020, 1, 1)] * COUNT, pa.timestamp("us", "Europe/Berlin")),
        "nothing": pa.nulls(COUNT),
    },
    metadata={"made by": "a test"},
)
FRAME = pd.DataFrame(
    {"x": [1.5, None, 3], "s": ["a", None, "c"], "c": pd.Categorical(["u", "v", "u"]), "i": pd.array([1, None, 3])},
    index=pd.MultiIndex.from_arrays([[3, 1, 2], list("abc")], names=["one", "two"]),
)


def assert_same(found, expected):
    assert found.schema.equals(expected.schema, check_metadata=True) and found.to_pylist() == expected.to_pylist()
    assert sa.is_shared(found)


@pytest.fixture(params=["whole", "in pieces"])
def piece_size(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(parquet, "_SMALLEST_PIECE", 500)


@pytest.mark.usefixtures("piece_size")
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_loads_as_pyarrow_loads_it(tmp_path, compression):
    pq.write_table(TABLE, path := tmp_path / "no extension", row_group_size=70, compression=compression)
    assert_same(sa.load(path), pq.read_table(path))
    assert_same(sa.load(io.BytesIO(path.read_bytes())), pq.read_table(path))
    keys = ["nested", "with.dot", "n"]
    assert_same(sa.load(path, keys=keys), pq.read_table(path).select(keys))


@pytest.mark.usefixtures("piece_size")
@pytest.mark.parametrize("partitions", [None, ["kind"]])
def test_a_folder_of_parts_loads_as_pyarrow_loads_it(tmp_path, partitions):
    for start in (0, 150):
        pq.write_to_dataset(TABLE.slice(start, 150), tmp_path, partitions, row_group_size=40)
    (tmp_path / "_SUCCESS").touch(), (tmp_path / ".part.crc").write_text("x")
    assert_same(sa.load(tmp_path), pq.read_table(tmp_path))
    assert_same(sa.load(tmp_path, keys=["kind", "n"]), pq.read_table(tmp_path, columns=["kind", "n"]))
    pd.testing.assert_frame_equal(sa.load(tmp_path, framework="pandas"), pd.read_parquet(tmp_path))
    assert sa.load(tmp_path, framework="polars")["n"].sum() == sum(range(COUNT))


@pytest.mark.parametrize("extension", ["parquet", "feather"])
def test_frames_go_both_ways_with_their_own_libraries(tmp_path, peer, extension):
    path, frame = tmp_path / f"x.{extension}", pl.from_arrow(TABLE.drop_columns("nothing"))
    getattr(FRAME, f"to_{extension}")(path)
    pd.testing.assert_frame_equal(held := sa.load(path, framework="pandas", name="x"), FRAME)
    assert peer("sa.attach('x')['i'].sum().item()") == 4
    sa.save(path, held)
    pd.testing.assert_frame_equal(getattr(pd, f"read_{extension}")(path), FRAME)
    assert list(sa.load(path, framework="pandas", keys=["s", "x"])) == ["s", "x"]
    (frame.write_parquet if extension == "parquet" else frame.write_ipc)(path)
    found = sa.load(path, framework="polars")
    assert found.equals(frame) and found.schema == frame.schema
    sa.save(path, found)
    assert (pl.read_parquet if extension == "parquet" else pl.read_ipc)(path).equals(frame)
    sa.save(path, {"a": np.arange(3)})
    assert sa.load(path).to_pydict() == {"a": [0, 1, 2]}
    sa.save(path, TABLE.slice(0, 0))
    assert sa.load(path).column_names == TABLE.column_names


def write_stream(table, path, **options):
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 70)


WRITERS = {
    "plain": lambda table, path: feather.write_feather(table, path, "uncompressed", chunksize=70),
    "ours": lambda table, path: sa.save(path, table, format="feather"),
    "stream": write_stream,
    "lz4": lambda table, path: feather.write_feather(table, path, "lz4", chunksize=70),
    "zstd stream": lambda table, path: write_stream(table, path, compression="zstd"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_feather_loads_and_is_mapped_unless_it_is_compressed(tmp_path, peer, writer):
    WRITERS[writer](TABLE, path := str(tmp_path / "x.arrow"))
    assert_same(sa.load(path), TABLE)
    assert_same(sa.load(path, keys=["kind", "n"]), TABLE.select(["kind", "n"]))
    if writer in ("lz4", "zstd stream"):
        with pytest.raises(sa.FormatError, match="cannot be mapped, because it is compressed"):
            sa.load(path, mmap=True)
        return
    assert_same(mapped := sa.load(path, mmap=True, name="x"), TABLE)
    assert (sa.info(mapped).file, peer("sa.attach('x')['text'][1].as_py()")) == (path, "größe 1")
    for framework in ("pandas", "polars"):
        frame = sa.load(path, mmap=True, framework=framework, keys=["n"])
        assert (frame["n"].sum(), sa.info(frame).file) == (sum(range(COUNT)), path)


def test_a_table_is_not_mapped_for_writing(tmp_path):
    sa.save(path := tmp_path / "x.feather", {"a": np.zeros(5)})
    with pytest.raises(sa.FormatError, match="writes would not reach it"):
        sa.load(path, mmap=True, mode="r+", framework="pandas")


@pytest.mark.parametrize("write", [pl.DataFrame.write_ipc, pl.DataFrame.write_parquet])
def test_polars_reads_the_types_that_only_it_knows(tmp_path, write):
    write(frame := pl.DataFrame({"a": [1, 2], "wide": pl.Series([2**100, 0], dtype=pl.Int128)}), path := tmp_path / "x")
    assert sa.load(path, framework="polars").equals(frame)
    assert sa.load(io.BytesIO(path.read_bytes()), framework="polars", keys=["wide"]).equals(frame[["wide"]])


def test_feather_version_1_loads(tmp_path):
    feather.write_feather(TABLE.select(["n", "text"]), path := str(tmp_path / "x"), version=1)
    assert sa.load(path, keys=["text"]).to_pydict() == TABLE.select(["text"]).to_pydict()


@pytest.mark.parametrize("extension", ["parquet", "feather"])
def test_what_is_wrong_is_named(tmp_path, extension):
    sa.save(path := tmp_path / f"x.{extension}", TABLE)
    with pytest.raises(sa.MismatchError, match="no key or column 'absent'"):
        sa.load(path, keys=["n", "absent"])
    with pytest.raises(sa.FormatError, match="not as tensors"):
        sa.load(path, framework="torch")
    for obj, cause in [(np.ones(2), "holds a table"), ({"a": np.ones((2, 2))}, "cannot hold this")]:
        with pytest.raises(sa.FormatError, match=cause):
            sa.save(path, obj)
    data = path.read_bytes()
    for framework in (None, "pandas", "polars"):
        for size in (8, len(data) // 2, len(data) - 1):
            with pytest.raises(sa.FormatError, match="cut short or damaged"):
                sa.load(io.BytesIO(data[:size]), framework=framework, name="x")
    if extension == "parquet":
        with pytest.raises(sa.FormatError, match="cannot be mapped.*feather"):
            sa.load(path, mmap=True)


def test_the_command_line_converts_a_table(tmp_path):
    pq.write_table(TABLE, tmp_path / "x.parquet")
    cli("put", "x", tmp_path / "x.parquet"), cli("get", "x", tmp_path / "x.arrow"), cli("rm", "x")
    assert feather.read_table(tmp_path / "x.arrow").to_pylist() == TABLE.to_pylist()


def test_parquet_is_never_held_twice_even_as_one_row_group(tmp_path):
    rows = 4 * MIB
    pq.write_table(pa.table({name: np.arange(rows) for name in "abcd"}), tmp_path / "x", row_group_size=rows)
    code = f"""
        import pyarrow
        table = sa.load({str(tmp_path / "x")!r})
        print(pyarrow.default_memory_pool().max_memory() / table.nbytes, sa.stats().nbytes / table.nbytes)
    """
    private, stored = map(float, python(code).split())
    assert private + stored < 1.3
