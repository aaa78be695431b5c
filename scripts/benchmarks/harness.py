"""Interleaved timing, so that a machine's moods fall on every contender alike."""

import contextlib
import ctypes
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from shmarray._client import connection, store
from shmarray._store import protocol

MIB = 1 << 20
GIB = 1 << 30
# By title: each contender's median seconds.
REPORTED = {}


def machine():
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in cpuinfo if line.startswith("model name")), platform.machine())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model}, Linux {platform.release()}, "
        f"Python {platform.python_version()}, NumPy {np.__version__}"
    )


def stop_daemon():
    subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], check=True, stdout=subprocess.DEVNULL)


def empty_pool():
    """A new daemon has no warm pages to offer."""
    connection.ask(store.current(), protocol.Stop())
    connection.ensure_daemon(store.current())


def free_pool():
    connection.ask(store.current(), protocol.Status(make_room=True))


@contextlib.contextmanager
def private_store():
    os.environ["SHMARRAY_STORE"] = f"benchmark-{os.getpid()}"
    try:
        yield
    finally:
        stop_daemon()


@contextlib.contextmanager
def no_huge_pages():
    """PR_SET_THP_DISABLE: the kernel then refuses this process, and its children, as an old one would."""
    prctl = ctypes.CDLL(None).prctl
    prctl(41, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        yield
    finally:
        prctl(41, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def wake_free_memory(nbytes):
    """A virtual machine gives its host the pages that stay free, and whoever touches one next waits for it."""
    np.ones(nbytes, np.uint8)


def timed(work, repeats=1):
    """A contender that reports the seconds for one call of `work`."""

    def measure():
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats

    return measure


def race(contenders, rounds=11):
    """The median of each contender's seconds, after one round to warm up."""
    samples = {label: [] for label in contenders}
    for _ in range(rounds + 1):
        for label, measure in contenders.items():
            samples[label].append(measure())
    return {label: statistics.median(seconds[1:]) for label, seconds in samples.items()}


def show_seconds(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def report(title, medians):
    """Each time, and its ratio to the first contender's."""
    REPORTED[title] = medians
    print(f"\n{title}")
    first = next(iter(medians.values()))
    for label, seconds in medians.items():
        print(f"  {label:44} {show_seconds(seconds):>9}  {seconds / first:7.2f}x", flush=True)
