"""Every Arrow type, whole, empty or sliced, by every way into the store."""

import io
import random

import pytest

import shmarray as sa

pa = pytest.importorskip("pyarrow")
columns = pytest.importorskip("tests.formats.arrow_columns")

ROWS = 40
# Arrow itself cannot write these to a file and read them back.
NOT_IN_ARROW = {("dictionary", "dictionary"), ("dictionary", "extension"), ("runs", "runs"), ("extension", "extension")}


def as_stream(table, **options):
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in table.to_batches() if isinstance(table, pa.Table) else [table]:
            writer.write_batch(batch)
    return sink.getvalue()


def cases(rng, kinds):
    """An empty array that was read from a file lacks buffers that any other has."""
    whole, empty = (pa.record_batch({"x": columns.column(rng, count, kinds)}) for count in (ROWS, 0))
    yield pa.ipc.open_stream(as_stream(empty)).read_next_batch()
    yield whole.slice(rng.randrange(ROWS + 1), 0)
    yield whole.slice(rng.randrange(ROWS), rng.randrange(1, 6))
    yield pa.Table.from_batches([whole.slice(rng.randrange(ROWS)), whole.slice(0, 3)])


def through_a_queue(table, queue):
    queue.put(table)
    return queue.get()


def through_a_file(table, format):
    sa.save(file := io.BytesIO(), table, format=format)
    return sa.load(io.BytesIO(file.getvalue()), name="x", replace=True, allow_pickle=True)


@pytest.mark.parametrize("outer", [None, *columns.NESTED])
def test_a_column_comes_back_equal(outer):
    rng, queue = random.Random(str(outer)), sa.Queue()
    if outer is None:
        all_kinds = [(kind,) for kind in columns.FLAT]
    else:
        inners = [(), *((inner,) for inner in columns.NESTED if (outer, inner) not in NOT_IN_ARROW)]
        all_kinds = [(outer, *inner, rng.choice(columns.PLAIN)) for inner in inners]
    for kinds in all_kinds:
        for table in cases(rng, kinds):
            for way, found in {
                "share": sa.share(table),
                "queue": through_a_queue(table, queue),
                "feather": through_a_file(table, "feather"),
                "shmarray": through_a_file(table, "shmarray"),
                "stream": sa.load(io.BytesIO(as_stream(table))),
            }.items():
                found.validate(full=True)
                assert (found.schema, found.to_pylist()) == (table.schema, table.to_pylist()), (way, kinds)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_stream_from_before_arrow_0_15_loads(tmp_path, rows):
    table = pa.table({"a": [1, 2, 3], "b": ["x", None, "z"]})[:rows]
    (path := tmp_path / "x").write_bytes(
        as_stream(table, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4)
    )
    assert not path.read_bytes().startswith(b"\xff")
    assert sa.load(path) == sa.load(path, mmap=True) == table


def test_columns_of_one_name_are_all_chosen(tmp_path):
    sa.save(path := tmp_path / "x.feather", table := pa.table([[1], [2], ["c"]], ["a", "b", "a"]))
    assert sa.load(path, keys=["a"]) == table.select([0, 2])
