import sys

import numpy as np

if sys.argv[1] == "joblib":
    import joblib

import shmarray as sa

rows = sa.zeros((4, 200_000))

import joblib  # noqa: E402
from sklearn.base import BaseEstimator  # noqa: E402
from sklearn.multioutput import MultiOutputRegressor  # noqa: E402


def fill(row, value):
    row += value
    return row[:2], sa.full(1, value)


class Witness(BaseEstimator):
    def fit(self, features, _):
        self.saw_shared_memory_ = sa.is_shared(features)
        return self

    def predict(self, features):
        return features[:, 0]


if __name__ == "__main__":
    for backend in ("loky", "multiprocessing"):
        rows[:] = 0
        results = joblib.Parallel(2, backend=backend)(joblib.delayed(fill)(row, i) for i, row in enumerate(rows))
        assert rows[:, -1].tolist() == [0, 1, 2, 3]
        assert all(np.shares_memory(view, rows) and sa.is_shared(made) for view, made in results)
    fitted = MultiOutputRegressor(Witness(), n_jobs=2).fit(rows, np.eye(4))
    assert all(estimator.saw_shared_memory_ for estimator in fitted.estimators_)
    print("by reference")
