"""`distributed.get_or_create` between two stores of two ranks, beside a bare broadcast. All is on loopback."""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist

import shmarray as sa
from benchmarks.harness import GIB, empty_pool, race, report, stop_daemon, timed


def measure(rank, meeting, results):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SHMARRAY_STORE=f"{os.environ['SHMARRAY_STORE']}-{rank // 2}")
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=4)
    pair = dist.new_group([0, 2])
    source = sa.share(np.ones(GIB, np.uint8), name="data") if rank == 0 else None
    warm = torch.ones(GIB, dtype=torch.uint8) if rank in (0, 2) else None

    def broadcast(make):
        if warm is not None:
            dist.broadcast(make() if rank else warm, 0, pair)

    def together(work):
        def contender():
            dist.barrier()
            if rank == 2:
                sa.zeros(1)
                empty_pool()
            dist.barrier()
            return timed(lambda: (work(), dist.barrier()))()

        return contender

    medians = race(
        {
            "get_or_create, into fresh pages": together(lambda: sa.distributed.get_or_create("data", list)),
            "broadcast, into a new tensor": together(lambda: broadcast(lambda: torch.empty_like(warm))),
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
