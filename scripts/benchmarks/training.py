"""`ReplayBuffer` beside cpprb and TorchRL, and `take` beside NumPy."""

import itertools
import os
import tempfile

import cpprb
import numpy as np
import torch
import torchrl.data
from tensordict import TensorDict

import shmarray as sa
from benchmarks.harness import GIB, race, report, timed

BATCH, ALPHA = 256, 0.6
RANDOM = np.random.default_rng(0)
FIELDS = {"obs": (17,), "act": (6,), "rew": (), "next_obs": (17,), "done": ()}


def steps(count, fields=FIELDS):
    return {key: RANDOM.random((count, *shape), np.float32) for key, shape in fields.items()}


def ours(capacity):
    buffer = sa.data.ReplayBuffer(capacity, alpha=ALPHA)
    buffer.extend(steps(capacity), RANDOM.random(capacity) + 0.1)
    return buffer.add, lambda: buffer.sample(BATCH).ids, buffer.update_priorities


def with_cpprb(capacity):
    buffer = cpprb.MPPrioritizedReplayBuffer(capacity, {k: {"shape": s or 1} for k, s in FIELDS.items()}, alpha=ALPHA)
    buffer.add(**steps(capacity), priorities=RANDOM.random(capacity) + 0.1)
    return lambda step: buffer.add(**step), lambda: buffer.sample(BATCH)["indexes"], buffer.update_priorities


def with_torchrl(capacity):
    """Without priorities, which need a compiled module that none of its wheels has for our torch."""
    buffer = torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(capacity), batch_size=BATCH)
    buffer.extend(TensorDict(steps(capacity), [capacity]))
    return lambda step: buffer.add(TensorDict(step, [])), buffer.sample, None


def replay(title, buffers):
    step = {key: column[0] if column.ndim > 1 else float(column[0]) for key, column in steps(1).items()}
    priorities = RANDOM.random(BATCH) + 0.1

    def updating(sample, update):
        batches = itertools.cycle([sample() for _ in range(200)])
        return timed(lambda: update(next(batches), priorities), 200)

    report(f"add, {title}", race({k: timed(lambda add=add: add(step), 1000) for k, (add, _, _) in buffers.items()}, 7))
    report(f"sample({BATCH}), {title}", race({k: timed(sample, 200) for k, (_, sample, _) in buffers.items()}, 7))
    report(
        f"update_priorities, {title}", race({k: updating(*calls[1:]) for k, calls in buffers.items() if calls[2]}, 7)
    )


def frames(capacity=20_000):
    data, buffer = (
        RANDOM.integers(255, size=(capacity, 84, 84, 4), dtype=np.uint8),
        sa.data.ReplayBuffer(capacity, alpha=ALPHA),
    )
    buffer.extend({"obs": data, "rew": np.zeros(capacity, np.float32)})
    return race(
        {
            "shmarray": timed(lambda: buffer.sample(BATCH), 30),
            "a bare gather": timed(lambda: data.take(RANDOM.integers(capacity, size=BATCH), 0), 30),
        }
    )


def from_memory(array, count):
    repeats = max(200_000 // (count + 50), 3)
    batches = itertools.cycle([RANDOM.integers(len(array), size=count) for _ in range(repeats)])
    plain = np.asarray(array)
    return race(
        {
            "take": timed(lambda: sa.take(array, next(batches)), repeats),
            "np.take": timed(lambda: np.take(plain, next(batches), 0), repeats),
        }
    )


def from_disk(path, is_sequential=False):
    """Each round begins with nothing of the file in memory."""

    def contender(load, take):
        def measure():
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            array = load(path)
            batches = np.arange(2000 * BATCH) if is_sequential else RANDOM.integers(len(array), size=3 * BATCH)
            return (
                timed(lambda: [take(array, rows)[0, 0] for rows in batches.reshape(-1, BATCH)])() * BATCH / len(batches)
            )

        return measure

    mapped, memmap = lambda path: sa.load(path, mmap=True), lambda path: np.load(path, mmap_mode="r")
    return race({"take": contender(mapped, sa.take), "np.memmap": contender(memmap, np.ndarray.__getitem__)}, 5)


def taking():
    for width in (1, 64, 256):
        array = sa.share(RANDOM.random((1_000_000, width), np.float32))
        for count in (8, BATCH, 100_000):
            report(f"{count:,} rows of {4 * width} bytes from memory", from_memory(array, count))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        sa.flush(sa.full((4 * GIB // 1024, 256), 1, np.float32, file=(path := f"{folder}/rows.npy")))
        report(f"{BATCH} random rows of 1 KiB from an uncached file of 4 GiB", from_disk(path))
        report(f"{BATCH} rows in order from that file", from_disk(path, True))
        (array := sa.load(path, mmap=True)).sum()
        for count in (BATCH, 100_000):
            report(f"{count:,} rows from that file once it is cached", from_memory(array, count))


def run():
    torch.set_num_threads(1)
    peers = {"shmarray": ours, "cpprb": with_cpprb, "TorchRL, uniform": with_torchrl}
    replay("100,000 steps of 42 float32", {label: make(100_000) for label, make in peers.items()})
    replay("by capacity", {f"{capacity:,}": ours(capacity) for capacity in (100_000, 1_000_000, 10_000_000)})
    report(f"sample({BATCH}) of 84 x 84 x 4 frames", frames())
    taking()
