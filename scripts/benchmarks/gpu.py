"""Attaching beside torch.multiprocessing, and a loader's batches beside a copy from pinned memory."""

import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
import torch.multiprocessing

import shmarray as sa
from benchmarks.harness import MIB, race, report, timed


def time_receipt(message):
    """In another process, which has not got that memory mapped."""
    start = time.perf_counter()
    tensor = pickle.loads(message)
    seconds = time.perf_counter() - start
    assert tensor[-1].item() == 1
    del tensor
    sa.stats()
    return seconds


def attach():
    theirs = torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
    tensors = {"shmarray": sa.share(theirs), "torch.multiprocessing": theirs}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:

        def contender(tensor):
            return lambda: other.submit(time_receipt, bytes(ForkingPickler.dumps(tensor))).result()

        medians = race({label: contender(tensor) for label, tensor in tensors.items()})
    report("attach 256 MiB of a GPU", medians)
    print(f"  no slower than torch's: {medians['shmarray'] <= medians['torch.multiprocessing']}")


class Images:
    def __init__(self, length):
        self.images, self.length = np.ones((256, 3, 224, 224), np.float32), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % len(self.images)]


def loading(count=200, size=64):
    target = torch.empty(size, 3, 224, 224, device="cuda")
    workers = min(12, max(multiprocessing.cpu_count() - 2, 1))
    options = {"batch_size": size, "num_workers": workers, "pin_memory": True, "persistent_workers": True}

    def contender(batches):
        def epoch():
            for batch in batches:
                target.copy_(batch, non_blocking=True)
            torch.cuda.synchronize()

        return lambda: timed(epoch)() / count

    contenders = {
        "a copy from pinned memory": contender([torch.ones(target.shape).pin_memory()] * count),
        "shmarray.torch": contender(sa.torch.DataLoader(Images(count * size), **options)),
        "torch": contender(torch.utils.data.DataLoader(Images(count * size), **options)),
    }
    report(f"a batch of {size} float32 images to the GPU, with {workers} workers", medians := race(contenders, 5))
    rate = medians["a copy from pinned memory"] / medians["shmarray.torch"]
    print(f"  at least 90% of a pinned copy's rate: {rate >= 0.9}")


def run():
    if not torch.cuda.is_available():
        raise SystemExit("the GPU benchmark needs a GPU and a CUDA build of torch")
    print(torch.cuda.get_device_name())
    attach()
    loading()
