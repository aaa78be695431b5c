"""Objects of the real libraries. Each case is how to make one, and how to get at arrays that must be shared."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp


@dataclasses.dataclass(frozen=True)
class Graph:
    edges: np.ndarray
    meta: dict


Pair = collections.namedtuple("Pair", "left right")


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()

    def __reduce__(self):
        raise TypeError("cannot be pickled")


def matrix():
    return sp.random_array((60, 50), density=0.2, rng=0)


def frame():
    columns = {"f": np.arange(5.0), "i": np.arange(5), "t": pd.date_range("2020", periods=5, tz="UTC")}
    columns |= {"c": pd.Categorical(list("ababc")), "n": pd.array([1, None, 3, 4, 5], "Int64")}
    return pd.DataFrame({**columns, "s": pd.array(list("vwxyz"), "string[pyarrow]")}, index=[9, 7, 5, 3, 2])


def arrow_bytes(column):
    return np.frombuffer(column.chunk(0).buffers()[-1], np.uint8)


def frame_arrays(df):
    extension = [df["t"].array._ndarray, df["c"].array.codes, df["n"].array._data]
    return [df["f"].to_numpy(), df["i"].to_numpy(), *extension, arrow_bytes(df["s"].array.__arrow_array__())]


CASES = {
    "nested": (
        lambda: {"a": [np.arange(3), (Pair(np.ones((2, 3)).T, "text"),)], 1: {None}, "e": np.empty((0, 2))},
        lambda d: [d["a"][0], d["a"][1][0].left],
    ),
    "dataclass": (lambda: Graph(np.arange(20)[::-3], {"n": 3}), lambda g: [g.edges]),
    "odd dtypes": (
        lambda: [np.arange(3).astype("M8[s]"), np.ones(2, ">f4"), np.array(["é"]), np.array(5)],
        lambda arrays: arrays,
    ),
    "object array": (lambda: [np.array([np.arange(2), np.arange(3)], object)], lambda o: list(o[0])),
    "masked": (
        lambda: np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=7, hard_mask=True),
        lambda m: [m.data, m.mask],
    ),
    "masked, nothing hidden": (lambda: np.ma.array([1.5], mask=[0]), lambda m: [m.data]),
    "record": (lambda: np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"), lambda r: [r.a, r.b]),
    "coo": (matrix, lambda m: [m.data, *m.coords, m.T.data]),
    "csr": (lambda: matrix().tocsr(), lambda m: [m.data, m.indices, m.indptr, m.T.data, m.T.indices]),
    "csc matrix": (lambda: sp.csc_matrix(matrix()), lambda m: [m.data, m.indices, m.indptr, m.T.indptr]),
    "frame": (frame, frame_arrays),
    "series": (lambda: pd.Series([1.0, 2.0], index=[3, 5]), lambda s: [s.to_numpy()]),
    "arrow table": (
        lambda: pa.table({"n": [1, None, 3], "s": ["a", "bc", None], "l": [[1.0], [], [2.0, 3.0]]}),
        lambda table: [arrow_bytes(column) for column in table.columns],
    ),
    "arrow array": (lambda: pa.array([1, 2]), lambda a: [a.to_numpy()]),
}


def describe(obj):
    """Comparable across processes."""
    if sp.issparse(obj):
        return repr((type(obj), obj.toarray().tolist()))
    return repr(
        (
            type(obj),
            obj.to_pylist() if isinstance(obj, pa.Array) else obj,
            getattr(obj, "dtypes", None),
            getattr(obj, "hardmask", None),
        )
    )
