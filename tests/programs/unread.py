"""Sends shared arrays that are never read, in every way at once, since each takes seconds to be noticed."""

import concurrent.futures
import multiprocessing
import time

import multiprocess
import torch

import shmarray as sa
from tests.support import kill_daemon, wait_until


def slow(array):
    time.sleep(0.05)
    return array


def rows(name):
    return list(sa.zeros((500, 2), name=name))


def leave_early(pool, name):
    with pool:
        for row in rows(name):
            pool.apply_async(slow, (row,))
        pool.apply_async(slow, (0,))
        wait_until(lambda: sa.info(name).holders[1:])
    return pool


def break_out_of_a_loader():
    for _ in torch.utils.data.DataLoader(sa.share(torch.zeros(50, 2), name="loader"), None, num_workers=2):
        break


def kill_an_executor():
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        killed = executor.submit(exec, "import os, time; time.sleep(0.2); os._exit(1)")
        executor.submit(slow, sa.zeros(1, name="executor"))
        assert killed.exception()


# Made before shmarray's first use, and still referred to at the end.
pools = [leave_early(multiprocessing.Pool(1), "pool"), leave_early(multiprocess.Pool(1), "multiprocess")]
break_out_of_a_loader()
kill_an_executor()

queues = {name: multiprocessing.Queue() for name in ("dropped queue", "waiting queue")}
for name, queue in queues.items():
    queue.put(sa.zeros(1, name=name))
    wait_until(lambda queue=queue: not queue.empty())
del queues["dropped queue"]
pipes = {(kind, duplex): multiprocessing.Pipe(duplex) for kind in ("closed", "waiting") for duplex in (False, True)}
for (kind, duplex), (reader, writer) in pipes.items():
    writer.send(sa.zeros(1, name=f"{kind} pipe {duplex}"))
    (reader if kind == "closed" else writer).close()
kill_daemon()

waiting = ["waiting pipe False", "waiting pipe True", "waiting queue"]
wait_until(lambda: set(sa.names()) <= set(waiting), "the unread arrays to go", seconds=30)
received = [pipes["waiting", False][0].recv(), pipes["waiting", True][0].recv(), queues["waiting queue"].get()]
assert [sa.info(array).name for array in received] == waiting
print("freed")
