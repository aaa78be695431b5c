"""Other libraries' pools and wrappers. Each worker writes to an array of its parent, and returns a view of it."""

import functools
import multiprocessing
import pickle
import sys

import numpy as np

import shmarray as sa


def mark(row):
    row[:] = 1
    return row


def with_multiprocess(rows):
    import multiprocess

    with multiprocess.get_context("spawn").Pool(1) as pool:
        return [pool.apply(mark, (rows[0],)), pool.apply(lambda: mark(rows[1]))]


def with_pathos(rows):
    import pathos.pools

    pool = pathos.pools.ProcessPool(1)
    try:
        return pool.map(mark, list(rows))
    finally:
        pool.clear()


def with_billiard(rows):
    import billiard

    pool = billiard.Pool(1)
    try:
        return [pool.apply(mark, (row,)) for row in rows]
    finally:
        pool.close()
        pool.join()


def with_loky(rows):
    import loky

    with loky.ProcessPoolExecutor(1) as pool:
        return [pool.submit(mark, rows[0]).result(), pool.submit(lambda: mark(rows[1])).result()]


def with_gymnasium(rows):
    import gymnasium

    def make(row):
        mark(row)
        return gymnasium.make("CartPole-v1")

    makers = [functools.partial(make, row) for row in rows]
    # It calls the first in this process too, to learn the spaces.
    envs = gymnasium.vector.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1"), *makers], context="spawn")
    envs.reset()
    envs.close()
    return list(rows)


class Wrapped:
    """As Stable-Baselines3's and Tianshou's wrappers."""

    def __init__(self, function):
        self.function = function

    def __getstate__(self):
        import cloudpickle

        return cloudpickle.dumps(self.function)

    def __setstate__(self, state):
        self.function = pickle.loads(state)

    def __call__(self):
        return self.function()


def with_a_wrapper(rows):
    import cloudpickle

    assert not sa.is_shared(pickle.loads(cloudpickle.dumps(rows))), "on its own, it may be writing a file"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [pool.apply(Wrapped(lambda row=row: mark(row))) for row in rows]


if __name__ == "__main__":
    rows = sa.zeros((2, 3))
    views = globals()[f"with_{sys.argv[1]}"](rows)
    print(rows.sum(), [np.shares_memory(view, rows) for view in views])
