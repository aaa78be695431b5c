"""Overflow, a crowded store, starting, and the idle daemon."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import psutil

import shmarray as sa
from benchmarks.harness import GIB, MIB, race, report, stop_daemon, timed


def overflow():
    """A store that is not on a tmpfs puts every array in a memfd, as one in a small /dev/shm does with large ones."""
    source = np.ones(GIB, np.uint8)

    def share_and_read(base):
        with mock.patch.dict(os.environ, SHMARRAY_DIR=base):
            held = sa.share(source, name="x")
            sa.attach("x", mode="r")[::4096].sum()
            del held

    def steadily(base):
        share_and_read(base)
        return timed(lambda: share_and_read(base))()

    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        contenders = {"in /dev/shm": lambda: steadily("/dev/shm"), "overflowed": lambda: steadily(disk)}
        report("share 1 GiB by name, attach, touch each page and drop", race(contenders))
        with mock.patch.dict(os.environ, SHMARRAY_DIR=disk):
            stop_daemon()


def many_arrays():
    """Each crowd has a process and a store to itself, and they take turns."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        contenders = {}
        for count in (20, 20_000):
            crowd = stack.enter_context(ProcessPoolExecutor(1, context, gather_crowd, (count,)))
            stack.callback(lambda crowd=crowd: crowd.submit(disperse_crowd).result())
            contenders[f"among {count} live arrays"] = lambda crowd=crowd: crowd.submit(time_in_crowd).result()
        report("create, attach and drop 4 KiB", race(contenders))


CROWD = []


def gather_crowd(count):
    os.environ["SHMARRAY_STORE"] += f"-{count}"
    CROWD.extend(sa.zeros(512, name=str(index)) for index in range(count))


def time_in_crowd():
    return timed(lambda: (sa.zeros(512, name="new"), sa.attach("new", mode="r")), 300)()


def disperse_crowd():
    CROWD.clear()
    stop_daemon()


def start():
    def interpreter(code):
        def measure():
            stop_daemon()
            return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))()

        return measure

    contenders = {
        "import numpy": interpreter("import numpy"),
        "first array, daemon start included": interpreter("import shmarray; shmarray.zeros(1)"),
    }
    report("from a fresh interpreter", race(contenders))


def idle_daemon(seconds=10):
    held = sa.zeros(1)
    daemon = psutil.Process(sa.stats().daemon_pid)
    time.sleep(2)
    before = sum(daemon.num_ctx_switches())
    time.sleep(seconds)
    wakeups = sum(daemon.num_ctx_switches()) - before
    print(f"\nthe idle daemon: {daemon.memory_info().rss / MIB:.1f} MiB resident, {wakeups} wake-ups in {seconds} s")
    del held


def run():
    overflow()
    many_arrays()
    start()
    idle_daemon()
