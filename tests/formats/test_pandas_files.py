"""A pandas frame keeps its index and its own types, however it is loaded."""

import pytest

import shmarray as sa
from tests.support import python

pa, pd = map(pytest.importorskip, ("pyarrow", "pandas"))
pytestmark = pytest.mark.filterwarnings("ignore:.*[fF]eather.*")

PERIODS = pd.period_range("2020", periods=3, freq="M")
INDEXES = {
    "range": pd.RangeIndex(10, 16, 2, name="r"),
    "integers": pd.Index([5, 3, 9]),
    "text": pd.Index(["x", "y", "z"], name="b"),
    "periods": PERIODS,
    "times": pd.DatetimeIndex(["2020-01-01", "2020-03-01", "2021-01-01"], tz="Europe/Berlin", name="t"),
    "durations": pd.to_timedelta([1, 5, 6], "s"),
    "intervals": pd.interval_range(0, 3),
    "categories": pd.CategoricalIndex(["u", "v", "u"], ordered=True),
    "levels": pd.MultiIndex.from_arrays([PERIODS, [1, 2, 1]], names=["p", None]),
}


@pytest.mark.parametrize("index", INDEXES)
def test_the_index_is_kept(tmp_path, index):
    frame = pd.DataFrame({"a": [1.5, 2, 3], "b": [4, 5, 6]}, INDEXES[index])
    frame.to_feather(feather := tmp_path / "x.feather", compression="uncompressed", chunksize=2)
    (folder := tmp_path / "parts").mkdir()
    frame.to_parquet(parquet := folder / "x.parquet")
    for path, mmap in [(feather, False), (feather, True), (parquet, False), (folder, False)]:
        for keys in (None, ["b"]):
            found = sa.load(path, framework="pandas", keys=keys, mmap=mmap)
            pd.testing.assert_index_equal(found.index, frame.index, exact=True)
            assert found.to_dict("list") == frame[keys or ["a", "b"]].to_dict("list")
            assert sa.info(found).file == (str(feather) if mmap else None)


def test_periods_and_intervals_are_no_numbers_even_in_a_new_process(tmp_path):
    frame = pd.DataFrame({"p": PERIODS, "i": pd.interval_range(0, 3), "n": 1}, PERIODS)
    sa.save(tmp_path / "x.feather", frame), sa.save(tmp_path / "x.parquet", frame)
    code = f"""
        os.chdir({str(tmp_path)!r})
        for path, mmap in [("x.feather", True), ("x.feather", False), ("x.parquet", False)]:
            frame = sa.load(path, framework="pandas", mmap=mmap)
            print(frame.index[0], frame["p"].iloc[1], frame["i"].iloc[2])
    """
    assert python(code).splitlines() == ["2020-01 2020-02 (2, 3]"] * 3


def test_categories_that_arrow_could_not_read_back_are_not_saved(tmp_path):
    with pytest.raises(sa.FormatError, match="categories of 'bin'"):
        sa.save(tmp_path / "x.feather", pd.DataFrame({"bin": pd.cut([1, 7], [0, 5, 10])}))


@pytest.mark.parametrize("labels", ["periods", "durations", "levels"])
def test_labels_that_pandas_cannot_read_back(tmp_path, labels):
    frame = pd.DataFrame([[1, 2, 3]], [7], INDEXES[labels])
    sa.save(tmp_path / "x.feather", frame), sa.save(tmp_path / "x.parquet", frame)
    for file, mmap in [("x.feather", True), ("x.feather", False), ("x.parquet", False), ("", False)]:
        pd.testing.assert_frame_equal(sa.load(tmp_path / file, framework="pandas", mmap=mmap).astype("int64"), frame)
