"""A write to a shared frame reaches the store or raises, and a write to what was made from it never does."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings, strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal

import shmarray as sa


def mixed():
    frame = pd.DataFrame({"a": [1.0, np.nan, 3], "b": [4.0, 5, 6], "n": [7, 8, 9], "text": ["x", "y", "z"]})
    frame["late"] = [1.0, 2, np.nan]
    frame["maybe"], frame["kind"] = pd.array([1, None, 3]), pd.Categorical(["u", "v", "u"])
    frame["day"] = pd.date_range("2020-01-01", periods=3, tz="UTC")
    return frame


def floats():
    return mixed()[["a", "b"]].copy()


EITHER = [
    "df.loc[0, 'a'] = 10",
    "df.loc[df['b'] > 4, 'b'] = df['a']",
    "df.loc[:, 'b'] = 0.5",
    "df.loc[1:, ['a', 'b']] += 1",
    "df.iloc[2, 1] = 11",
    "df.iloc[::2, :2] = 12",
    "df.at[1, 'b'] = 13",
    "df.iat[0, 0] = 14",
    "df['b'] *= 2",
    "df.fillna({'a': 15}, inplace=True)",
    "df.replace(4.0, 16.0, inplace=True)",
    "df.replace([5.0, 6.0], [17.0, 18.0], inplace=True)",
    "df.replace({'b': {5.0: 19.0}}, inplace=True)",
    "df.ffill(inplace=True)",
    "df.update(pd.DataFrame({'a': [20.0]}))",
]
WRITES = {
    mixed: [
        *EITHER,
        "df.loc[1, 'maybe'] = 5",
        "df.loc[0, 'maybe'] = None",
        "df.loc[2, 'kind'] = 'v'",
        "df.loc[0, 'day'] = df.loc[2, 'day']",
        "df['n'] += 1",
    ],
    floats: [
        *EITHER,
        "df += 1",
        "df[df > 4] = 0",
        "df[1:] = 2",
        "df.fillna(3, inplace=True)",
        "df.clip(2, 5, inplace=True)",
        "df.interpolate(inplace=True)",
        "df.mask(df > 3, inplace=True)",
    ],
}
VIEWS = ["df['a']", "df[1:]", "df.reset_index()", "df.set_index('b')", "df[['b', 'a']]", "df.copy(deep=False)"]


@pytest.mark.parametrize("make", WRITES)
@settings(max_examples=15, phases=[Phase.generate])
@given(st.data())
def test_writes_reach_the_store_and_no_view_as_in_a_private_frame(make, data):
    shared, plain, views = sa.share(make(), name="frame", replace=True), make(), []
    for write in data.draw(st.permutations(WRITES[make]))[:8]:
        view = data.draw(st.sampled_from([*VIEWS, "None"]))
        views.append([eval(view, {"df": df}) for df in (shared, plain)])
        for df in (shared, plain):
            exec(write, {"df": df, "pd": pd})
        assert_frame_equal(sa.attach("frame"), plain)
    assert_frame_equal(shared, plain)
    assert all(repr(ours) == repr(theirs) for ours, theirs in views)


@pytest.mark.parametrize("write", ["s[0] = 5", "s.iloc[1:] = 5", "s[s > 1] = 5", "s += 1", "s.fillna(5, inplace=True)"])
def test_so_do_those_to_a_series_that_was_sent(write):
    shared, plain = sa.share(floats()["a"]), floats()["a"]
    sent = pickle.loads(ForkingPickler.dumps(shared))
    view = sent[:]
    for s in (sent, plain):
        exec(write, {"s": s})
    assert_series_equal(shared, plain)
    assert_series_equal(view, floats()["a"])


@pytest.mark.parametrize("view", VIEWS)
def test_a_frame_that_outlives_its_source_does_not_write_to_the_store(view):
    held = sa.share(floats(), name="frame")
    derived = eval(view, {"df": sa.attach("frame")})
    derived.iloc[0] = 99
    assert_frame_equal(held, floats())


def test_a_frame_goes_on_sharing_writes_after_its_columns_have_changed():
    held, df = sa.share(mixed(), name="frame"), sa.attach("frame")
    df["copy"], df["late"] = df["a"], df["b"]
    del df["text"]
    df.pop("kind")
    df.loc[0, ["copy", "late"]] = 99
    df.loc[0, "n"] = 0
    assert_frame_equal(held, mixed().assign(n=[0, 8, 9]))


@pytest.mark.parametrize(("mode", "column", "value"), [("r+", "text", "new"), ("r", "a", 0.0), ("r", "maybe", 0)])
def test_a_write_that_cannot_be_shared_raises(mode, column, value):
    held, df = sa.share(mixed(), name="frame"), sa.attach("frame", mode=mode)
    with pytest.raises(ValueError, match=f"column '{column}' is in shared memory.*mode='c'"):
        df.loc[0, column] = value
    for private in (df.copy(), sa.attach("frame", mode="c")):
        private.loc[0, column] = value
        assert private.loc[0, column] == value
    assert_frame_equal(df, mixed()), assert_frame_equal(held, mixed())
    assert sa.is_shared(df[column])


@pytest.mark.parametrize("columns", [["a", "b"], ["late", "a", "b"], ["n", "maybe", "b"]])
def test_an_augmented_assignment_to_several_columns_is_shared(columns):
    held, df, plain = sa.share(mixed().copy(), name="frame"), sa.attach("frame"), mixed()
    for each in (df, plain):
        each[columns] *= 2
    assert_frame_equal(held, plain)
    # This replaces them.
    taken = df[["b", "a", "late"]]
    taken += 1
    df[["a", "late", "b"]] = taken
    assert_frame_equal(held, plain)


def test_an_augmented_assignment_that_would_change_the_dtype_raises():
    df = sa.share(mixed())
    with pytest.raises(ValueError, match="column 'n' is in shared memory"):
        df["n"] /= 2
    assert_frame_equal(df, mixed())
    df["own"] = df["n"]
    df[["a", "own"]] /= 2
    assert df["own"].tolist() == [3.5, 4, 4.5]


def test_pandas_still_warns_of_chained_assignment():
    for df in (sa.share(floats()), floats()):
        with pytest.warns(pd.errors.ChainedAssignmentError):
            df["a"][0] = 5
