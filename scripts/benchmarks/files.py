"""Loading a cached file, beside NumPy."""

import tempfile

import numpy as np

import shmarray as sa
from benchmarks.harness import GIB, empty_pool, race, report, timed


def run():
    with tempfile.NamedTemporaryFile(suffix=".npy", dir="/var/tmp") as file:
        sa.save(file.name, np.ones(GIB, np.uint8))

        def ours():
            empty_pool()
            return timed(lambda: sa.load(file.name))()

        contenders = {"sa.load, fresh pages": ours, "np.load": timed(lambda: np.load(file.name))}
        report("load a cached .npy file of 1 GiB, and drop", race(contenders))
