"""How the cost grows with size and with clients, and what arrays that are not shared pay."""

import multiprocessing
import subprocess
import sys
import time

import numpy as np

import shmarray as sa
from benchmarks.harness import GIB, MIB, empty_pool, race, report, stop_daemon, timed, wake_free_memory
from shmarray._os import limits

PICKLE = """
import sys, timeit, numpy as np
from multiprocessing.reduction import ForkingPickler
{}
arrays = {}
for _ in sys.stdin:
    print(min(timeit.repeat(lambda: ForkingPickler.dumps(arrays), number=5, repeat=20)) / 5 / len(arrays), flush=True)
"""


def sizes():
    fitting = [
        size for size in (MIB, 8 * MIB, 64 * MIB, 512 * MIB, 2 * GIB, 8 * GIB) if 2.5 * size < limits.available_memory()
    ]
    source = np.ones(fitting[-1], np.uint8)

    def first(size):
        def measure():
            empty_pool()
            wake_free_memory(size)
            return timed(lambda: sa.share(source[:size]))() * GIB / size

        return measure

    report("share on fresh pages, for each GiB", race({f"{size // MIB} MiB": first(size) for size in fitting}, 3))


def clients(operations=12_800):
    context, source = multiprocessing.get_context("fork"), np.ones(512)
    sa.share(source, name="common", keep=True)

    def crowd(count):
        def work(barrier):
            sa.share(source)
            barrier.wait()
            for _ in range(operations // count):
                sa.share(source)
                sa.attach("common")
            barrier.wait()

        def measure():
            barrier = context.Barrier(count + 1)
            processes = [context.Process(target=work, args=(barrier,)) for _ in range(count)]
            for process in processes:
                process.start()
            barrier.wait()
            start = time.perf_counter()
            barrier.wait()
            seconds = time.perf_counter() - start
            for process in processes:
                process.join()
            return seconds / operations

        return measure

    report("share, attach and drop 4 KiB, in all", race({f"{n} clients": crowd(n) for n in (1, 2, 4, 16, 64)}, 3))
    sa.unlink("common")


def pickling():
    kinds = {"arrays": "[np.ones(4) for _ in range(200)]", "views": "list(np.ones((200, 4)))"}
    for kind, arrays in kinds.items():
        setups = {"without shmarray": "", "with it": "import shmarray; shmarray.attach"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        children = {
            label: subprocess.Popen([sys.executable, "-c", PICKLE.format(setup, arrays)], **pipes)
            for label, setup in setups.items()
        }

        def ask(child):
            return lambda: child.stdin.write("\n") and float(child.stdout.readline())

        report(f"pickle private {kind} for multiprocessing, each", race({k: ask(c) for k, c in children.items()}))
        for child in children.values():
            child.communicate()


def large_objects(count=100_000):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (worker := context.Process(target=lock_each, args=(theirs,))).start()

    def send(array):
        return timed(lambda: ours.send(array) or ours.recv(), 20)

    objects = {size: sa.share([np.zeros(1) for _ in range(size)]) for size in (1, count)}
    contenders = {f"of an object with {size:,}": send(obj[-1]) for size, obj in objects.items()}
    report("send one array, and lock it there", race(contenders))
    contenders = {f"of an object with {n:,}": timed(lambda o=o: sa.info(o[-1]).id, 100) for n, o in objects.items()}
    report("info(array).id", race(contenders))
    ours.send(None)
    worker.join()


def lock_each(connection):
    while (array := connection.recv()) is not None:
        with sa.lock(array):
            del array
        connection.send(None)


def many_names(count=100_000):
    for index in range(count):
        sa.zeros(1, name=f"kept/{index}", keep=True)
    command = [sys.executable, "-m", "shmarray", "ls"]

    def exists(calls):
        def measure():
            stop_daemon()
            first = timed(lambda: sa.exists("kept/0"))()
            later = timed(lambda: sa.exists("kept/1"), 100)()
            sa.stats()
            return {"first": first, "later": later}[calls]

        return measure

    contenders = {
        "exists, the first after the daemon has gone": exists("first"),
        "exists, each later one": exists("later"),
        "shmarray ls": timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)),
    }
    report(f"a store with {count:,} kept names", race(contenders, 3))
    for name in sa.names():
        sa.unlink(name)


def run():
    sizes()
    clients()
    pickling()
    large_objects()
    many_names()
