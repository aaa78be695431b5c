"""Data sets for the loaders' tests, importable by spawned workers."""

import collections
import itertools
import os
import random
import signal

import numpy as np

import shmarray as sa

Pair = collections.namedtuple("Pair", "left right")
# One row of float32 is worth a slot.
WIDTH = 40_000


class Rows:
    """Sample i is full of i."""

    def __init__(self, length=40, width=WIDTH):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.width, index, "f4")


class Nested(Rows):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {"x": row, "pair": Pair(index, (0.5, row[:3])), "name": f"n{index}", "ragged": row[: index * 9600]}


class Draws(Rows):
    def __getitem__(self, index):
        return index, random.random(), np.random.random(), sa.data.get_worker_info().seed


class Stream:
    """Its workers' shares are of unequal length."""

    def __iter__(self):
        info = sa.data.get_worker_info()
        numbers = range(10) if info is None else range(3) if info.id == 0 else range(3, 10)
        return (np.full(WIDTH, number) for number in numbers)


class Unpicklable(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} {two}")

    def __reduce__(self):
        return Unpicklable, self.args


class Faulty(Rows):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __getitem__(self, index):
        if index == 5:
            {
                "raise": lambda: {}["missing"],
                "odd error": lambda: exec("raise Unpicklable(1, 2)", globals()),
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "exit": lambda: os._exit(3),
                "hang": signal.pause,
            }[self.fault]()
        return super().__getitem__(index)


class Counted(Rows):
    def __init__(self, length=40):
        super().__init__(length)
        self.calls = sa.zeros(length, int)

    def __getitem__(self, index):
        self.calls[index] += 1
        return {"x": super().__getitem__(index), "label": index}


class Orphaning(Rows):
    """Its worker dies, and leaves a child that waits on a named pipe."""

    def __init__(self, fifo):
        super().__init__()
        self.fifo = fifo

    def __getitem__(self, index):
        os.system(f"cat '{self.fifo}' &")
        os.kill(os.getpid(), signal.SIGKILL)


class Foreign:
    """An array that speaks DLPack, as JAX's does."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def act_for_ever(buffer, seed):
    for number in itertools.count(seed, 2):
        buffer.add((number, np.full(3000, number)), number % 5 + 1)
