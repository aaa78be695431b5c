"""Loading, saving and mapping files, beside their own libraries and a plain read or write. The files are cached."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import shmarray as sa
from benchmarks import loaders
from benchmarks.harness import GIB, MIB, empty_pool, race, report, timed, wake_free_memory
from shmarray._os import limits


def afresh(work, nbytes=GIB):
    """With no warm pages in the store, and for everybody with memory that the machine has at hand."""

    def measure():
        empty_pool()
        wake_free_memory(2 * nbytes)
        start = time.perf_counter()
        result = work()  # noqa: F841  Freeing it is not timed.
        return time.perf_counter() - start

    return measure


def npy(folder):
    sa.save(path := folder / "x.npy", np.ones(GIB, np.uint8))
    contenders = {"np.load": afresh(lambda: np.load(path)), "sa.load": afresh(lambda: sa.load(path))}
    report("load a .npy file of 1 GiB", race(contenders, 5))


def attach_on_request(connection):
    while name := connection.recv():
        connection.send(int(sa.attach(name)[-1]))


def mapping(folder):
    for name, size in {"4 GiB": 4 * GIB, "4 KiB": 4096}.items():
        sa.empty(size, "u1", file=folder / name)[-1] = 7
    ours, theirs = multiprocessing.Pipe()
    (other := multiprocessing.get_context("spawn").Process(target=attach_on_request, args=[theirs])).start()

    def map_and_attach(name):
        held = sa.load(folder / name, mmap=True, name="mapped", replace=True)
        ours.send("mapped")
        assert ours.recv() == held[-1] == 7

    contenders = {name: timed(lambda name=name: map_and_attach(name), 20) for name in ("4 KiB", "4 GiB")}
    report("map a file, and attach it in another process", race(contenders))
    ours.send(None)
    other.join()


PEAK = """
import pathlib, sys, pyarrow.parquet as pq, shmarray as sa
def status(field): return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0])
sa.load(sys.argv[2]), pq.read_table(sys.argv[2])
before = status("VmRSS:")
table = {}(sys.argv[1])
# Pages of the store that were written through their file are not resident here, and are added.
print((status("VmHWM:") - before + sa.stats().nbytes - min(status("RssShmem:"), sa.stats().nbytes)) / table.nbytes)
"""


def parquet(folder, rows=12_000_000):
    random, words = np.random.default_rng(0), pa.array([f"word number {index}" for index in range(100_000)])
    columns = {f"x{index}": random.random(rows) for index in range(3)}
    table = pa.table({**columns, "id": np.arange(rows), "text": words.take(random.integers(len(words), size=rows))})
    pq.write_table(table, path := folder / "x.parquet"), pq.write_table(table[:9], small := folder / "small.parquet")
    title = (
        f"load Parquet of {table.nbytes // MIB} MiB in memory, in {pq.read_metadata(path).num_row_groups} row groups"
    )
    del table, columns

    def load(function):
        pa.default_memory_pool().release_unused()
        return afresh(lambda: function(path))()

    report(title, race({"pq.read_table": lambda: load(pq.read_table), "sa.load": lambda: load(sa.load)}, 5))
    for function in ("pq.read_table", "sa.load"):
        peak = subprocess.run(
            [sys.executable, "-c", PEAK.format(function), path, small], capture_output=True, check=True
        )
        print(f"  {function}: a peak of {float(peak.stdout):.2f} times the table")


def objects(folder):
    data = np.ones(GIB, np.uint8)
    parts = np.array_split(data.view("f4"), 128)
    obj = {"frame": pd.DataFrame(dict(enumerate(parts[:64])), copy=False), "layers": parts[64:], "note": "text"}

    def write():
        with open(folder / "plain", "xb") as file:
            file.write(data)
            os.fsync(file.fileno())

    def anew(name, work):
        return lambda: ((folder / name).unlink(missing_ok=True), afresh(work)())[1]

    path = folder / "x.shmarray"
    contenders = {"write and fsync": anew("plain", write), "sa.save": anew(path.name, lambda: sa.save(path, obj))}
    report("save an object of 1 GiB in 128 arrays", race(contenders, 5))
    contenders = {"read": lambda: np.fromfile(path, np.uint8), "sa.load": lambda: sa.load(path, allow_pickle=True)}
    report("load it", race({label: afresh(work) for label, work in contenders.items()}, 5))


def caches(folder, count=24, size=64):
    images = loaders.Samples(np.ones((64, 224, 224, 3), np.uint8), count * size)
    options = {"batch_size": size, "shuffle": True}
    contenders = {}
    for label, directory in {"in memory": None, "in a directory": folder}.items():
        dataset = sa.data.cached(images, label, directory=directory)
        contenders[label] = loaders.loader_contenders(dataset, count, ["shmarray.torch"], **options)["shmarray.torch"]

    def first_epoch():
        dataset = sa.data.cached(images, "in a directory", directory=folder)
        return loaders.per_batch(sa.torch.DataLoader(dataset, num_workers=2, **options).__iter__, count)()

    contenders["in a directory, a new job's first epoch"] = first_epoch
    report(f"a batch of {size} uint8 images from a warm cache", race(contenders))


ROWS = """
import sys, time, warnings, numpy as np, torch, shmarray as sa
warnings.simplefilter("ignore")
path, is_ours = sys.argv[1], sys.argv[2] == "ours"
rows, kind = (sa.load(path, mmap=True), sa.torch) if is_ours else (np.load(path, "r"), torch.utils.data)
loader = kind.DataLoader(rows, 256, sampler=np.random.randint(len(rows), size=256 * 24).tolist(), num_workers=2)
start = time.perf_counter()
assert sum(batch.sum().item() for batch in loader) == 256 * 24 * rows.shape[1]
print((time.perf_counter() - start) / 24)
"""
TAKE = """
import sys, time, numpy as np, shmarray as sa
path, is_ours = sys.argv[1], sys.argv[2] == "ours"
rows, take = (sa.load(path, mmap=True), sa.take) if is_ours else (np.load(path, "r"), np.ndarray.__getitem__)
batches, start = np.random.randint(len(rows), size=(24, 256)), time.perf_counter()
assert sum(int(take(rows, batch).sum()) for batch in batches) == 256 * 24 * rows.shape[1]
print((time.perf_counter() - start) / 24)
"""


@contextlib.contextmanager
def cgroup(limit):
    """A command that runs its arguments there, or None if this machine does not allow one."""
    folders = [(Path(folder), files[0][0]) for folder, files in limits._cgroup_folders("/proc")]
    try:
        parent, limit_file = [(folder, file) for folder, file in folders if (folder / file).exists()][-1]
        (folder := parent / f"shmarray-benchmark-{os.getpid()}").mkdir()
    except (IndexError, OSError):
        yield None
        return
    try:
        (folder / limit_file).write_text(str(limit))
        yield "sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"
    finally:
        folder.rmdir()


def larger_than_memory(folder):
    sa.flush(sa.ones((GIB // 256, 256), "f4", file=(path := folder / "rows.npy")))
    # So that the daemon is outside the cgroup.
    held = sa.zeros(1)  # noqa: F841

    def epoch(wrapper, program, which):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return float(
            subprocess.run(
                [*wrapper, sys.executable, "-c", program, path, which], stdout=subprocess.PIPE, check=True
            ).stdout
        )

    with cgroup(GIB) as wrapper:
        if wrapper is None:
            print("\nThis machine gives no memory cgroup, so rows of a file larger than memory are left out")
            return
        contenders = {
            "take": lambda: epoch(wrapper, TAKE, "ours"),
            "np.memmap": lambda: epoch(wrapper, TAKE, "numpy"),
            "sa.torch": lambda: epoch(wrapper, ROWS, "ours"),
            "torch over np.memmap": lambda: epoch(wrapper, ROWS, "torch"),
        }
        report("256 random rows of 1 KiB from a file of 4 GiB, not cached, in a cgroup of 1 GiB", race(contenders, 3))


def run():
    for part in (npy, mapping, parquet, objects, caches, larger_than_memory):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            part(Path(folder))
