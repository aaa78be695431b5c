"""Sharing, attaching and starting, beside multiprocessing.shared_memory."""

import contextlib
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from unittest import mock

import numpy as np
import psutil

import shmarray as sa
from benchmarks.harness import GIB, MIB, empty_pool, no_huge_pages, race, report, stop_daemon, timed


def stdlib_share(source):
    segment = SharedMemory(create=True, size=source.nbytes)
    np.ndarray(source.shape, source.dtype, segment.buf)[:] = source
    return segment


def stdlib_free(segment):
    segment.close()
    segment.unlink()


def share_and_drop():
    source = np.ones(256 * MIB, np.uint8)
    warm = source.copy()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def ours():
        sa.share(source)
        # Waits until the daemon has dealt with the drop, so that its work is counted too.
        sa.stats()

    def on_fresh_pages(pages):
        def measure():
            empty_pool()
            with pages():
                seconds = timed(ours)()
            empty_pool()
            return seconds

        return measure

    def steadily():
        ours()
        return timed(ours)()

    ours()
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) * 1024 / source.nbytes
    contenders = {
        "shmarray, within a second of a drop": steadily,
        "shmarray, fresh pages": on_fresh_pages(contextlib.nullcontext),
        "shmarray, fresh pages, none huge": on_fresh_pages(no_huge_pages),
        "multiprocessing.shared_memory": timed(lambda: stdlib_free(stdlib_share(source))),
        "one thread's copy into warm memory": timed(lambda: np.copyto(warm, source)),
    }
    report("share 256 MiB and drop", race(contenders, rounds=15))
    print(f"  peak memory grew by {growth:.2f} times the data")


def attach():
    source = np.ones(GIB, np.uint8)
    sizes = {"4 KiB": 4096, "1 MiB": MIB, "1 GiB": GIB}
    for label, size in sizes.items():
        # Kept but not held, so that each attach makes a new mapping.
        sa.share(source[:size], name=label, keep=True)
    theirs = stdlib_share(source)

    def stdlib_attach(touch):
        segment = SharedMemory(theirs.name)
        if touch:
            np.frombuffer(segment.buf, np.uint8)[::4096].sum()
        segment.close()

    contenders = {
        "shmarray": timed(lambda: sa.attach("1 GiB")[::4096].sum()),
        "multiprocessing.shared_memory": timed(lambda: stdlib_attach(True)),
        "touching private memory, already mapped": timed(lambda: source[::4096].sum()),
    }
    report("attach 1 GiB, touch each page and drop", race(contenders))
    contenders = {f"shmarray, {label}": timed(lambda label=label: sa.attach(label), 500) for label in sizes}
    contenders["multiprocessing.shared_memory, 1 GiB"] = timed(lambda: stdlib_attach(False), 500)
    report("attach and drop", race(contenders))
    stdlib_free(theirs)
    for label in sizes:
        sa.unlink(label)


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
    share_and_drop()
    attach()
    overflow()
    many_arrays()
    start()
    idle_daemon()
