"""Loaders that are sent to a joblib task, run inside one, and start their workers with loky."""

import joblib
import loky.backend
import numpy as np

import shmarray as sa

ROWS = [np.full(5000, index) for index in range(3)]


def firsts(loader):
    return [int(batch[0][0]) for batch in loader]


if __name__ == "__main__":
    for kind in (sa.torch.DataLoader, sa.data.DataLoader):
        print(firsts(kind(ROWS, num_workers=1, multiprocessing_context=loky.backend.get_context("loky"))))
    loaders = sa.torch.DataLoader(ROWS, collate_fn=lambda rows: rows), sa.data.DataLoader(ROWS, num_workers=1)
    print(*joblib.Parallel(2)(map(joblib.delayed(firsts), loaders)), sep="\n")
