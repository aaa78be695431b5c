"""`distributed.get_or_create` between two stores of two ranks, beside a bare broadcast. All is on loopback."""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist

import shmarray as sa
from benchmarks.harness import GIB, empty_pool, race, report, stop_daemon, timed, wake_free_memory


def measure(rank, meeting, results):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SHMARRAY_STORE=f"{os.environ['SHMARRAY_STORE']}-{rank // 2}")
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=4)
    pair = dist.new_group([0, 2])
    source = sa.share(np.ones(GIB, np.uint8), name="data") if rank == 0 else None
    warm = torch.ones(GIB, dtype=torch.uint8) if rank in (0, 2) else None

    def broadcast(make):
        if warm is not None:
            dist.broadcast(make() if rank else warm, 0, pair)

    def fetch():
        sa.distributed.get_or_create("data", list)

    def into_new():
        broadcast(lambda: torch.empty_like(warm))

    def together(work, *, woken=False, pooled=False):
        def contender():
            dist.barrier()
            if rank == 2:
                sa.zeros(1)
                empty_pool()
                if woken:
                    wake_free_memory(2 * GIB)
                if pooled:
                    sa.empty(GIB, np.uint8)
            dist.barrier()
            return timed(lambda: (work(), dist.barrier()))()

        return contender

    medians = race(
        {
            "get_or_create, into fresh pages": together(fetch),
            "broadcast, into a new tensor": together(into_new),
            "get_or_create, into fresh pages, woken": together(fetch, woken=True),
            "broadcast, into a new tensor, woken": together(into_new, woken=True),
            "get_or_create, into the warm pool": together(fetch, pooled=True),
            "broadcast, into a warm tensor": together(lambda: broadcast(lambda: warm)),
        }
    )
    del source
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        results.put(medians)
    if rank % 2 == 0:
        stop_daemon()


def run():
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/meeting", results), 4)
    report("1 GiB to a second store", results.get())
