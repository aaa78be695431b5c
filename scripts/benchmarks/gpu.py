"""Attaching, handing over, loading files and feeding a GPU, beside the peers and a copy from pinned memory.

Our own rows need only CuPy, so that the tests can run them over the stand-in. The peers need a CUDA build of torch.
"""

import importlib.util
import multiprocessing
import os
import pickle
import tempfile
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
import torch.multiprocessing

import shmarray as sa
from benchmarks.harness import MIB, race, report, timed
from shmarray._gpu import captures, driver, release

ROUNDS = 5


def verdict(target, is_met):
    print(f"  {target}: {'met' if is_met else 'MISSED'}")


def wait(stream=0):
    driver.wait_for_stream(stream, 0)


def last_byte(array):
    sa.copy_into(found := np.empty(1, "u1"), array[-1:])
    return found[0]


def receive(connection):
    """In another process. It answers at once, and then with the seconds that unpickling took."""
    while message := connection.recv_bytes():
        start = time.perf_counter()
        array = pickle.loads(message)
        seconds = time.perf_counter() - start
        connection.send(None)
        assert last_byte(array) == 1
        del array
        release.wait_for_dropped_memory()
        connection.send(seconds)


def handing_over(size):
    arrays = {"shmarray, CuPy": sa.ones(size, "u1", device="cuda")}
    if torch.cuda.is_available():
        theirs = torch.ones(size, dtype=torch.uint8, device="cuda")
        arrays |= {"shmarray, torch": sa.share(theirs), "torch.multiprocessing": theirs}
    context = multiprocessing.get_context("spawn")
    ours, other = context.Pipe()
    (receiver := context.Process(target=receive, args=(other,), daemon=True)).start()
    other.close()

    def send(array):
        start = time.perf_counter()
        ours.send_bytes(ForkingPickler.dumps(array))
        ours.recv()
        return time.perf_counter() - start, ours.recv()

    for part, title in enumerate(("hand {} MiB of a GPU to another process", "attach {} MiB of a GPU")):
        contenders = {label: lambda a=array, part=part: send(a)[part] for label, array in arrays.items()}
        report(title.format(size // MIB), race(contenders, 2 * ROUNDS))
    ours.send_bytes(b"")
    receiver.join()


def pinned_copy(size):
    source, target = sa.pin(sa.ones(size, "u1")), sa.empty(size, "u1", device="cuda")
    return timed(lambda: (sa.copy_into(target, source, stream=0), wait()))


def loading(size):
    arrays = {f"layer{number}": np.ones(size // 64, "u1") for number in range(64)}

    def contender(load):
        def measure():
            release.wait_for_dropped_memory()
            start = time.perf_counter()
            loaded = load()
            captures.wait_for_device(0)
            seconds = time.perf_counter() - start
            assert last_byte(loaded["layer63"]) == 1
            return seconds

        return measure

    with tempfile.TemporaryDirectory() as folder:
        sa.save(path := os.path.join(folder, "model.safetensors"), arrays)
        contenders = {
            "a copy from pinned memory": pinned_copy(size),
            "load": contender(lambda: sa.load(path, device="cuda")),
            "share": contender(lambda: sa.share(arrays, device="cuda")),
        }
        if torch.cuda.is_available() and importlib.util.find_spec("safetensors"):
            from safetensors.torch import load_file

            contenders["safetensors"] = contender(lambda: (torch.cuda.empty_cache(), load_file(path, "cuda"))[1])
        report(f"{size // MIB} MiB in 64 arrays to a GPU, from a cached file", medians := race(contenders, ROUNDS))
    verdict("load at 80% of a pinned copy's rate", medians["a copy from pinned memory"] / medians["load"] >= 0.8)
    if "safetensors" in medians:
        verdict("load ahead of safetensors", medians["load"] < medians["safetensors"])


class Images:
    def __init__(self, length):
        self.images, self.length = np.ones((256, 3, 224, 224), np.float32), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % len(self.images)]


def feeding(count, size, step_size):
    """The step fills memory on the default stream, for about three times as long as a batch's copy takes."""
    scratch, nbytes = sa.empty(step_size, "u1", device="cuda"), size * 3 * 224 * 224 * 4

    def fill(times):
        with driver.using(0):
            for _ in range(times):
                driver.call("cuMemsetD8Async", scratch.data.ptr, 1, step_size, 0)

    copy = pinned_copy(nbytes)
    times = race({"copy": copy, "fill": timed(lambda: (fill(1), wait()))}, ROUNDS)
    fills = max(round(3 * times["copy"] / times["fill"]), 1)

    def contender(batches, move=lambda batch: batch):
        def epoch():
            for batch in batches:
                move(batch)
                fill(fills)
            wait()

        return lambda: timed(epoch)() / count

    workers = min(12, max(multiprocessing.cpu_count() - 2, 1))
    dataset, options = Images(count * size), {"batch_size": size, "num_workers": workers, "persistent_workers": True}
    contenders = {
        "the step alone": contender(range(count)),
        "a copy from pinned memory alone": copy,
        "shmarray.data, with no copy": contender(sa.data.DataLoader(dataset, **options)),
        "shmarray.data, device=": contender(sa.data.DataLoader(dataset, device="cuda", **options)),
    }
    if torch.cuda.is_available():
        contenders["shmarray.torch, device="] = contender(sa.torch.DataLoader(dataset, device="cuda", **options))
        for label, kind in {"shmarray.torch": sa.torch.DataLoader, "torch": torch.utils.data.DataLoader}.items():
            loader = kind(dataset, pin_memory=True, **options)
            contenders[f"{label}, pin_memory"] = contender(loader, lambda batch: batch.cuda(non_blocking=True))
    report(f"a step on {size} float32 images, with {workers} workers", medians := race(contenders, 3))
    for label in [label for label in medians if "device=" in label]:
        verdict(f"{label} hides the copy", medians[label] <= 1.1 * medians["shmarray.data, with no copy"])


def run(size=2048 * MIB, batches=100, batch_size=64):
    if not sa.cuda.is_available():
        raise SystemExit("the GPU benchmark needs a GPU and CuPy")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "torch has no CUDA, so there are no peers")
    handing_over(size // 8)
    loading(size)
    feeding(batches, batch_size, size // 2)
