"""Folders of Parquet parts, as pyarrow, pandas, polars and Dask write them."""

import datetime
import zoneinfo

import pytest

import shmarray as sa

pa, pq, pd, pl, dd = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet", "pandas", "polars", "dask.dataframe"))

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
WRITERS = {
    "pyarrow": lambda data, path, by: pq.write_to_dataset(pa.table(data), path, by),
    "pandas": lambda data, path, by: pd.DataFrame(data).convert_dtypes().to_parquet(path, partition_cols=by),
    "polars": lambda data, path, by: pl.DataFrame(data).write_parquet(path, partition_by=by),
    "dask": lambda data, path, by: dd.from_pandas(pd.DataFrame(data).convert_dtypes(), 2).to_parquet(
        path, partition_on=by, write_index=False, write_metadata_file=True
    ),
}


@pytest.fixture(params=[None, "pandas", "polars"])
def load(request):
    """It gives the columns as lists, with None for a null."""

    def load(path, **options):
        found = sa.load(path, framework=request.param, **options)
        if request.param == "pandas":
            return {
                name: [None if value is pd.NA or value != value else value for value in found[name].astype(object)]
                for name in found
            }
        return found.to_pydict() if request.param is None else found.to_dict(as_series=False)

    return load


def rows(columns):
    """In any order, and with their types, since 1 == 1.0 == True."""
    return sorted(repr(sorted(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))


def write(folder, *parts):
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), folder / f"part.{number}.parquet")


def test_parts_come_in_numeric_order(tmp_path, load):
    dd.from_pandas(pd.DataFrame({"n": range(24)}), 12).to_parquet(tmp_path / "dask")
    pq.write_to_dataset(pa.table({"n": range(12), "day": range(12)}), tmp_path / "days", ["day"])
    (tmp_path / "hex").mkdir()
    for n in range(18):
        pq.write_table(pa.table({"n": [n]}), tmp_path / "hex" / f"{n:08x}.parquet")
    for folder, count in {"dask": 24, "days": 12, "hex": 18}.items():
        assert load(tmp_path / folder)["n"] == list(range(count))


@pytest.mark.parametrize("writer", WRITERS)
def test_partitions_give_back_what_was_written(tmp_path, load, writer):
    data = {
        "n": [0, 1, 2, 3],
        "zip": ["01001", "12345", None, "01001"],
        "id": [2**40, -1, None, 7],
        "_text": ["a b", "é=1", "", "1.10" if writer == "dask" else "a/b%20"],
    }
    WRITERS[writer](data, folder := tmp_path / "run=7" / "[a]=1", ["zip", "id", "_text"])
    assert rows(load(folder)) == rows(data)
    assert rows(load(folder, keys=["zip"])) == rows({"zip": data["zip"]})
    assert list(load(folder, keys=["id", "n"])) == ["id", "n"]


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_a_partition_has_the_type_that_its_writer_recorded(tmp_path, load, writer):
    days = [datetime.date(2020, 1, 1), datetime.date(2021, 2, 3)]
    data = {"n": [0, 1], "text": ["1", "2"], "flag": [True, False], "rate": [1.0, 2.5], "day": days}
    times = [datetime.datetime(2020, month, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")) for month in (1, 7)]
    WRITERS[writer](data | {"time": times}, tmp_path, [*list(data)[1:], "time"])
    assert sorted((found := load(tmp_path)).pop("time")) == times
    assert rows(found) == rows(data)


def test_polars_still_guesses_the_types_that_nobody_recorded(tmp_path):
    data = {"n": [0, 1], "flag": [True, False], "rate": [1.0, 2.5], "day": [datetime.date(2020, 1, 1)] * 2}
    WRITERS["pyarrow"](data := data | {"version": ["1.10", "1.2"]}, tmp_path, list(data)[1:])
    assert rows(sa.load(tmp_path, framework="polars").to_dict(as_series=False)) == rows(data)


def test_schemas_are_unified(tmp_path, load):
    write(
        tmp_path,
        {"n": pa.array([1], pa.int8()), "none": [None], "guessed": pa.nulls(1, pa.float64()), "kind": ["u"]},
        {"late": [2**60 + 1], "n": [300], "none": ["x"], "guessed": ["y"], "kind": pa.array(["v"]).dictionary_encode()},
    )
    late = [None, 2**60 + 1]
    assert load(tmp_path) == {
        "n": [1, 300],
        "none": [None, "x"],
        "guessed": [None, "y"],
        "kind": ["u", "v"],
        "late": late,
    }
    assert load(tmp_path, keys=["late"]) == {"late": late}


def test_frames_that_were_written_one_by_one_are_unified(tmp_path, load):
    for number, dtype in enumerate(["Int8", "int64"]):
        kinds = pd.Categorical([f"{number}-{each}" for each in range(100)])
        frame = pd.DataFrame({"n": pd.array([1000 * number] * 100, dtype), "kind": kinds})
        frame.to_parquet(tmp_path / f"{number}.parquet")
    expected = {"n": [0] * 100 + [1000] * 100, "kind": [f"{n // 100}-{n % 100}" for n in range(200)]}
    assert load(tmp_path) == expected
    sa.save(tmp_path / "x.feather", sa.load(tmp_path))
    assert load(tmp_path / "x.feather") == expected


def test_the_enums_of_polars_are_kept_or_joined(tmp_path):
    (frame := pl.DataFrame({"e": pl.Series(["b"], dtype=pl.Enum(["a", "b"]))})).write_parquet(tmp_path / "0.parquet")
    frame.with_columns(n=1).write_parquet(tmp_path / "1.parquet")
    assert sa.load(tmp_path, framework="polars").schema["e"] == frame.schema["e"]
    pl.DataFrame({"e": pl.Series(["c"], dtype=pl.Enum(["c"]))}).write_parquet(tmp_path / "2.parquet")
    assert sa.load(tmp_path, framework="polars")["e"].to_list() == ["b", "b", "c"]


def test_a_conflict_names_the_files(tmp_path, load):
    write(tmp_path, {"a": [1], "b": [1]}, {"a": [2], "b": [None]}, {"a": [3], "b": ["x"]})
    with pytest.raises(sa.FormatError, match="'b' is int64 in 'part.0.parquet' and string in 'part.2.parquet'"):
        load(tmp_path)
    assert load(tmp_path, keys=["a"]) == {"a": [1, 2, 3]}
    write(tmp_path, {"a": [0.5]}, {"a": [2**60 + 1]}, {"a": [1]})
    with pytest.raises(sa.FormatError, match="'a' of its part 'part.1.parquet' does not fit"):
        load(tmp_path)
    write(tmp_path, {"a": ["x"]}, {"a": [b"x"]}, {"a": ["x"]})
    with pytest.raises(sa.FormatError, match="'a' is string in 'part.0.parquet' and binary in 'part.1.parquet'"):
        load(tmp_path)
    write(tmp_path, {"customer": [1]})
    with pytest.raises(sa.FormatError, match="'part.0.parquet' and 'part.1.parquet' have no column in common"):
        load(tmp_path)


def test_the_index_of_pandas_and_dask_is_kept(tmp_path):
    frame = pd.DataFrame({"a": range(6), "b": 1.5}, pd.RangeIndex(100, 106))
    dd.from_pandas(frame, 2).to_parquet(tmp_path / "dask")
    for folder, second in {"ranges": frame[3:], "mixed": frame.iloc[[5, 3, 4]]}.items():
        (tmp_path / folder).mkdir()
        frame[:3].to_parquet(tmp_path / folder / "0.parquet"), second.to_parquet(tmp_path / folder / "1.parquet")
    for folder in ("dask", "ranges", "mixed"):
        pd.testing.assert_frame_equal(
            sa.load(tmp_path / folder, framework="pandas", keys=["a"]).sort_index(), frame[["a"]]
        )


def test_clutter_is_passed_over_but_no_part_is(tmp_path, load):
    write(tmp_path, {"n": [0]}, {"n": [1]})
    for name in ["README.md", "LICENSE", "_SUCCESS", ".part.0.parquet.crc", *(f"{n}.json" for n in range(9))]:
        (tmp_path / name).write_text("text")
    (tmp_path / "logo.png").write_text(POINTER), (tmp_path / "again").symlink_to(tmp_path)
    (tmp_path / "_temporary").mkdir(), write(tmp_path / "_temporary", {"n": [9]})
    assert load(tmp_path) == {"n": [0, 1]}
    for text, cause in {POINTER: "is a Git LFS pointer; run `git lfs pull`", "": "is cut short"}.items():
        write(tmp_path, {"n": [0]})
        for name in ("part.1.parquet", "part.0.parquet"):
            (tmp_path / name).write_text(text)
            with pytest.raises(sa.FormatError, match=rf"its part 'part.\d.parquet' {cause}"):
                load(tmp_path)


def test_a_table_with_a_log_is_refused_since_its_old_files_remain(tmp_path):
    write(tmp_path, {"n": [0]}), (tmp_path / "_delta_log").mkdir()
    with pytest.raises(sa.FormatError, match="Delta Lake"):
        sa.load(tmp_path)


def test_a_folder_with_no_rows_has_its_columns(tmp_path, load):
    (tmp_path / "k=1").mkdir()
    pq.ParquetWriter(tmp_path / "k=1" / "0.parquet", pa.schema({"n": pa.int8()})).close()
    assert load(tmp_path, name="x") == {"n": [], "k": []}


def test_names_of_one_length_with_two_numbers_come_in_numeric_order(tmp_path):
    for n, name in enumerate(["1-10", "2-11", "10-1"]):
        pq.write_table(pa.table({"n": [n]}), tmp_path / f"part-{name}.parquet")
    assert sa.load(tmp_path)["n"].to_pylist() == [0, 1, 2]


def test_a_type_that_only_polars_knows(tmp_path):
    frame = pl.DataFrame({"n": pl.Series([1, 2, 2**100], dtype=pl.Int128), "k": [1, 1, 2]})
    for (k,), part in frame.partition_by("k", as_dict=True, include_key=False).items():
        part.write_parquet(tmp_path / f"k={k}" / "0.parquet", mkdir=True)
    assert sa.load(tmp_path, framework="polars").equals(frame)
    pl.DataFrame({"n": [3]}).write_parquet(tmp_path / "more.parquet")
    with pytest.raises(sa.FormatError, match="columns differ, and 'k=1/0.parquet' has a type"):
        sa.load(tmp_path, framework="polars")


@pytest.mark.parametrize("file", ["x.parquet", "x.feather", ""])
def test_a_column_name_is_no_pattern_and_no_path(tmp_path, load, file):
    data = {"a.b": [1], "*": [2], "^x.*$": [3], "a": [{"b": 4, "c": 5}]}
    sa.save(tmp_path / (file or "0.parquet"), pa.table(data))
    assert load(tmp_path / file) == data
    for keys in (["a.b"], ["^x.*$"], ["*", "a.b"]):
        assert list(load(tmp_path / file, keys=keys).items()) == [(key, data[key]) for key in keys]


def test_a_part_from_a_frame_with_no_columns(tmp_path, load):
    write(tmp_path, {}, {"n": [1]}), pd.DataFrame().to_parquet(tmp_path / "part.0.parquet")
    assert load(tmp_path) == {"n": [1]}
    pd.DataFrame({"n": [2]}).to_parquet(tmp_path / "part.1.parquet")
    assert load(tmp_path) == {"n": [2]}


def test_two_columns_of_one_name_are_the_cause(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "0.parquet")
    with pytest.raises(sa.FormatError, match="'0.parquet' has two columns of one name"):
        sa.load(tmp_path)


def test_weights_beside_the_parts_are_not_taken_for_the_folder(tmp_path):
    write(tmp_path, {"n": [0]}), sa.save(tmp_path / "adapter_model.safetensors", {"w": sa.ones(1)})
    with pytest.raises(sa.FormatError, match="Parquet files and 'adapter_model.safetensors'"):
        sa.load(tmp_path)
    assert sa.load(tmp_path, format="parquet").shape == sa.load(tmp_path, framework="pandas").shape == (1, 1)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert list(sa.load(tmp_path)) == ["w"]
