"""Random operations from many processes, under random SIGKILLs. It ends by itself, and fails on any fault."""

import argparse
import contextlib
import importlib
import math
import mmap
import os
import pickle
import queue
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zlib
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil

sys.path.append(str(Path(__file__).parents[1]))
from tests import core_builds

POINTS = core_builds.FaultPoints(core_builds.with_fault_points())

import shmarray as sa  # noqa: E402
from shmarray._client import store  # noqa: E402

NAMES = [f"name/{index}" for index in range(24)]
GPU_NAMES = [f"gpu/{index}" for index in range(4)]
LARGEST_LETTER = 4096
SIZES = [16, 16, 600, 4000, 9000, 20_000] * 4 + [300_000]
HANG_SECONDS = 30
# One kill in this many is that of the daemon, its keeper or its GPU worker.
DAEMON_SHARE = 10
# One worker in this many kills itself inside the compiled core, at one of its first steps there.
SELF_KILLING_SHARE, MOST_STEPS = 3, 3000
PERMITS, OWN_KEYS = 2, 50
# The store's /dev/shm is this small. For half of the time a file takes most of it, so that much overflows. Otherwise
# there is room for the small segments that clients make by themselves.
SHM_SIZE, BALLAST = "76m", 64 << 20
# The daemon is spared after this share of the kills, so that one process's memory can be followed.
DAEMON_SPARED_FROM = 0.5
# For each worker, and for those that replace it. IN_GET is 1 while it may have a message that it has not counted.
DONE, CORRUPT, ERRORS, SENT, IN_GET = COUNTERS = range(5)
# For each message of the queue: whether its `put` has returned, and how often it was received.
RETURNED, RECEIVED = range(2)


def make(rng):
    array = np.arange(rng.choice(SIZES), dtype=np.int64) * rng.getrandbits(32)
    array[0] = zlib.crc32(array[1:])
    return array


class Worker:
    def __init__(self, index, seed, counters, mailbox, lock_owner, streams, shared):
        self.vector, self.cache, self.dict, self.written, self.buffer, self.total, *self.signals = shared
        self.rng, self.counters, self.mailbox, self.lock_owner = random.Random(seed), counters, mailbox, lock_owner
        self.index, self.held, self.last_seen, self.subscribers = index, [], {}, {}
        self.queue, self.topics, self.ledger = streams

    def message(self, stream):
        self.counters[SENT] += 1
        array, how = make(self.rng), self.rng.random()
        if how < 0.2 and self.held:
            array = self.rng.choice(self.held)
        elif how < 0.4:
            source, array = array, stream.loan(array.shape, array.dtype)
            array[:] = source
        return self.index, int(self.counters[SENT]), array

    def accept(self, stream, message):
        sender, number, array = message
        self.counters[CORRUPT] += number <= self.last_seen.get((stream, sender), 0)
        self.last_seen[stream, sender] = number
        # Holding one that lies in a slot must keep that from being used again.
        self.hold(array)

    def put(self, _):
        with contextlib.suppress(queue.Full):
            self.queue.put(message := self.message(self.queue), timeout=0.002)
            self.ledger[(*message[:2], RETURNED)] = 1

    def get(self, _):
        self.counters[IN_GET] = 1
        with contextlib.suppress(queue.Empty):
            message = self.queue.get_nowait()
            self.ledger[(*message[:2], RECEIVED)] += 1
            self.counters[IN_GET] = 0
            self.accept(self.queue, message)
        self.counters[IN_GET] = 0

    def publish(self, _):
        with contextlib.suppress(queue.Full):
            (topic := self.rng.choice(self.topics)).publish(self.message(topic), timeout=0.002)

    def listen(self, _):
        if (topic := self.rng.choice(self.topics)) not in self.subscribers or self.rng.random() < 0.02:
            self.subscribers[topic] = topic.subscribe()
        for _ in range(self.subscribers[topic].qsize()):
            self.accept(topic, self.subscribers[topic].get_nowait())
        self.counters[CORRUPT] += topic is self.topics[1] and self.subscribers[topic].dropped

    def verify(self, array):
        self.counters[CORRUPT] += array[0] != zlib.crc32(array[1:])
        return array

    def hold(self, array):
        self.held.append(self.verify(array))
        if len(self.held) > 4:
            self.drop(None)

    def keep(self):
        return self.rng.choice([False, False, False, True, timedelta(milliseconds=50)])

    def share(self, name):
        self.hold(sa.share(make(self.rng), name=name, keep=self.keep(), replace=self.rng.random() < 0.5))

    def rename(self, name):
        if self.held:
            self.hold(sa.share(self.rng.choice(self.held), name=name, replace=True, keep=False))

    def attach(self, name):
        self.hold(sa.attach(name, mode=self.rng.choice(["r+", "r", "c"]), timeout=self.rng.choice([0, 0, 0.002])))

    def get_or_create(self, name):
        version = self.rng.choice([None, "1", "2"])
        self.hold(sa.get_or_create(name, lambda: make(self.rng), version=version, keep=self.keep()))

    def drop(self, _):
        if self.held:
            self.verify(self.held.pop(self.rng.randrange(len(self.held))))

    def zeros(self, _):
        self.counters[CORRUPT] += sa.zeros(self.rng.choice(SIZES)).any()

    def send(self, _):
        if self.held:
            message = ForkingPickler.dumps(self.rng.choice(self.held))
            if len(message) > LARGEST_LETTER:
                # An array from a stream is private, and so went by value.
                return self.hold(pickle.loads(message))
            try:
                self.mailbox[0].send(message, socket.MSG_DONTWAIT)
            except BlockingIOError:
                self.hold(pickle.loads(message))

    def receive(self, _):
        with contextlib.suppress(BlockingIOError):
            self.hold(pickle.loads(self.mailbox[1].recv(LARGEST_LETTER, socket.MSG_DONTWAIT)))

    def lock(self, _):
        target, timeout = self.rng.choice(["the lock", self.lock_owner]), self.rng.choice([None, None, 0, 0.001])
        with contextlib.suppress(*[sa.WaitTimeoutError] * (timeout is not None)), sa.lock(target, timeout=timeout):
            self.lock_owner[0] = os.getpid()
            os.sched_yield()
            self.counters[CORRUPT] += self.lock_owner[0] != os.getpid()

    def contest(self, _):
        """Nobody replaces this name, so it stays with whoever has got it, until that one drops it."""
        for _ in range(3):
            with contextlib.suppress(sa.ExistsError):
                ours = sa.full(self.rng.randrange(1, 2000), mark := self.rng.getrandbits(60), name="contested")
                os.sched_yield()
                self.counters[CORRUPT] += not ((sa.attach("contested", mode="c") == mark).all() and ours[0] == mark)
                del ours

    def share_object(self, name):
        parts = {"new": make(self.rng), "list": sa.SharedList([make(self.rng)[:16] * 0, "text"]), "held": self.held[:2]}
        sa.share(parts, name=f"object/{name}", keep=self.keep(), replace=True)

    def attach_object(self, name):
        found = sa.attach(f"object/{name}", mode=self.rng.choice(["r+", "r"]))
        self.counters[CORRUPT] += found["list"][1] != "text" or found["list"][0].any()
        for array in (found["new"], *found["held"]):
            self.hold(array)

    def append(self, _):
        """Each element has its own check in its low half."""
        number = self.rng.getrandbits(31)
        self.vector.append(number << 32 | number)
        element = int(self.vector[self.rng.randrange(len(self.vector))])
        self.counters[CORRUPT] += element >> 32 != element & 0xFFFFFFFF

    def use_cache(self, _):
        key, how = self.rng.randrange(300), self.rng.random()
        if how < 0.3:
            self.cache[key] = self.rng.choice([array := make(self.rng), [array]])
        elif how < 0.4:
            self.cache.pop(key, None)
        elif how < 0.41:
            self.counters[CORRUPT] += self.cache.nbytes > self.cache.max_bytes
            for value in self.cache.values():
                self.verify(np.ravel(value))
        else:
            self.hold(np.ravel(self.cache.get_or_create(key, lambda: make(self.rng))))

    def use_dict(self, _):
        """No write that has returned is lost. Its last one may have been made although the worker was killed."""
        key, written = f"{self.index} {(number := self.rng.randrange(OWN_KEYS))}", self.written[self.index]
        count, _ = self.dict.get(key, (0, b""))
        self.counters[CORRUPT] += count - written[number] not in (0, 1)
        written[number] = count
        self.dict[key] = count + 1, bytes(self.rng.choice([0, 100, 3000]))
        written[number] = count + 1
        # So that its index grows and shrinks.
        if (how := self.rng.random()) < 0.004:
            self.dict.update(dict.fromkeys(range(1500))) if how < 0.001 else [self.dict.pop(n, 0) for n in range(1500)]

    def replay(self, _):
        self.buffer.add(np.full(50, self.rng.getrandbits(60)), self.rng.uniform(1, 2))
        rows, ids, weights = self.buffer.sample(16, beta=1)
        self.counters[CORRUPT] += (rows != rows[:, :1]).any() or not (0 < weights.min() <= weights.max() <= 1)
        self.buffer.update_priorities(ids, self.rng.uniform(1, 2))

    def signal(self, _):
        event, barrier, semaphore = self.signals
        with semaphore:
            self.counters[CORRUPT] += semaphore.get_value() >= PERMITS
            # Both halves in one step.
            self.counters[CORRUPT] += (before := sa.atomic.add(self.total, 0, 1 << 32 | 1)) >> 32 != before % (1 << 32)
        self.rng.choice([event.set, event.clear, lambda: event.wait(0.001)])()
        try:
            self.counters[CORRUPT] += barrier.wait(0.002) not in (0, 1)
        except threading.BrokenBarrierError:
            barrier.reset()

    def save(self, _):
        sa.save(os.path.join(os.environ["SOAK_FILES"], f"{self.rng.randrange(4)}.npy"), make(self.rng))

    def map_file(self, name):
        """Its file may be replaced at any time, and the others must then be told so. It is not passed on."""
        with contextlib.suppress(FileNotFoundError, sa.FormatError), warnings.catch_warnings():
            warnings.simplefilter("ignore", sa.PrivateCopyWarning)
            path = os.path.join(os.environ["SOAK_FILES"], f"{self.rng.randrange(4)}.npy")
            self.verify(sa.load(path, mmap=True, name=f"file/{name}", keep=self.keep(), replace=True))

    def attach_file(self, name):
        self.verify(sa.attach(f"file/{name}"))

    def on_gpu(self, _):
        name = self.rng.choice(GPU_NAMES)
        try:
            if self.rng.random() < 0.2:
                array = sa.share(make(self.rng), name=name, device="cuda", keep=self.keep(), replace=True)
            else:
                array = sa.attach(name)
        except sa.CudaError as error:
            # An allocation that is under way fails with its worker, and says to try again.
            if "try again" not in str(error):
                raise
            return
        sa.copy_into(found := np.empty(array.shape, array.dtype), array)
        self.verify(found)

    def unlink(self, name):
        sa.unlink(name)

    def set_keep(self, name):
        sa.set_keep(name, self.keep())

    def look(self, name):
        if sa.exists(name) and self.rng.random() < 0.1:
            self.counters[CORRUPT] += sa.info(name).shape[0] not in SIZES

    def run(self, uses_gpu):
        # Losing a race for a name is part of the game. A lost reference in transit is not.
        racing = (self.share, self.attach, self.unlink, self.set_keep, self.look, self.attach_object, self.attach_file)
        racing += (self.on_gpu,) * uses_gpu
        others = (self.rename, self.get_or_create, self.drop, self.zeros, self.send, self.receive, self.lock)
        others += self.share_object, self.append, self.map_file, self.contest
        others += self.put, self.get, self.publish, self.listen
        others += self.use_cache, self.use_dict, self.replay, self.signal
        while True:
            operation = self.rng.choice((*racing, *others, self.share, self.attach, self.drop))
            # It waits for the disk.
            operation = self.save if self.rng.random() < 0.002 else operation
            expected = (sa.NotFoundError, sa.ExistsError, sa.WaitTimeoutError) if operation in racing else ()
            try:
                with contextlib.suppress(*expected):
                    operation(self.rng.choice(NAMES))
            except Exception:
                traceback.print_exc()
                self.counters[ERRORS] += 1
            self.counters[DONE] += 1


def kill_daemon_or_helper(daemon, rng):
    """The daemon and its keeper never die at once: each is spared until the other has all that it has."""
    path = store.current().path
    commands = {process: " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])}
    keepers = [process for process, command in commands.items() if "shmarrayd.keeper" in command and path in command]
    workers = [child for child in psutil.Process(daemon).children() if "gpu_worker" in commands.get(child, "")]
    victim = rng.choice([psutil.Process(daemon)] * 2 + keepers + workers)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.kill()
        while victim.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.001)
    # The second is answered only after the daemon has seen that its keeper has gone, and has told the next.
    sa.stats(), sa.stats()


def toggle_ballast():
    with open(os.environ["SOAK_BALLAST"], "ab") as ballast:
        if ballast.tell():
            ballast.truncate(0)
        else:
            # Not its last MiBs: the vector cannot move to overflow memory.
            size = min(BALLAST, shutil.disk_usage("/dev/shm").free - (8 << 20))
            with contextlib.suppress(OSError):
                os.posix_fallocate(ballast.fileno(), 0, size)


def supervise(options, counters, results):
    """Runs in a process of its own: as the workers' parent, it guards their tickets until it exits."""
    rng, mailbox = random.Random(options.seed), socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    lock_owner = sa.zeros(1, int, name="the lock")
    shape = options.processes, max(options.operations, 1000 * options.kills, 100_000), 2
    ledger = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)
    streams = sa.Queue(16), (sa.Topic(4), sa.Topic(4, when_full="wait")), ledger
    # Made while /dev/shm is empty. It can grow only there.
    vector = sa.Vector(int, capacity=max(options.operations, 1000 * options.kills) // 10)
    written = np.frombuffer(mmap.mmap(-1, 8 * options.processes * OWN_KEYS), np.int64).reshape(-1, OWN_KEYS)
    shared = vector, sa.Dict(max_bytes=6 << 20), sa.Dict(), written, sa.data.ReplayBuffer(9000, alpha=0.6)
    shared += sa.zeros(1, np.uint64), sa.Event(), sa.Barrier(2), sa.Semaphore(PERMITS)

    def start(index):
        seed = rng.getrandbits(64)
        if not (pid := os.fork()):
            try:
                if seed % SELF_KILLING_SHARE == 0:
                    POINTS.arm(seed // SELF_KILLING_SHARE % MOST_STEPS, signal.SIGKILL)
                Worker(index, seed, counters[index], mailbox, lock_owner, streams, shared).run(
                    options.gpu and index < 2
                )
            finally:
                os._exit(1)
        return pid

    def end(index):
        os.kill(workers[index], signal.SIGKILL)
        results["errors"] += os.waitpid(workers[index], 0)[1] != signal.SIGKILL
        results["killed_in_get"] += counters[index, IN_GET]
        counters[index, IN_GET] = 0

    workers = [start(index) for index in range(options.processes)]
    progress = [(0, time.monotonic())] * options.processes
    memory = []
    try:
        while results["kills"] < options.kills or counters[:, DONE].sum() < options.operations:
            time.sleep(rng.uniform(0, 0.02))
            for index, pid in enumerate(workers):
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    end(index)
                    workers[index] = start(index)
                    results["kills"] += 1
                    results["kills_in_core"] += 1
            for index, (done, since) in enumerate(progress):
                if counters[index, DONE] != done:
                    progress[index] = counters[index, DONE], time.monotonic()
                elif time.monotonic() - since > HANG_SECONDS:
                    results["hangs"] += 1
                    return
            if "SOAK_BALLAST" in os.environ and rng.random() < 0.02:
                toggle_ballast()
            share = results["kills"] / options.kills
            if share >= 1 or counters[:, DONE].sum() < share * options.operations:
                continue
            daemon = sa.stats().daemon_pid
            if share >= DAEMON_SPARED_FROM and daemon:
                memory.append(psutil.Process(daemon).memory_info().rss)
            if share < DAEMON_SPARED_FROM and daemon and rng.random() < 1 / (DAEMON_SHARE * DAEMON_SPARED_FROM):
                kill_daemon_or_helper(daemon, rng)
                results["daemon_kills"] += 1
            else:
                index = rng.randrange(options.processes)
                end(index)
                workers[index] = start(index)
            results["kills"] += 1
        results["early_memory"], results["late_memory"] = memory[len(memory) // 5], memory[-1]
    finally:
        for index in range(options.processes):
            end(index)
    results["errors"] += shared[-1].get_value() != PERMITS
    streams[0].shutdown()
    for sender, number, _ in streams[0]:
        ledger[sender, number, RECEIVED] += 1
    results["messages"] = ledger[..., RETURNED].sum()
    # A reader that is killed inside `get` may take one message with it.
    missing = (ledger[..., RETURNED] > ledger[..., RECEIVED]).sum()
    results["lost"] = max(missing - results["killed_in_get"], 0) + (ledger[..., RECEIVED] > 1).sum()


def bytes_left():
    """In the directory itself, once the last tickets have had time to lapse."""
    for name in sa.names():
        with contextlib.suppress(sa.NotFoundError):
            sa.unlink(name)
    folders = [os.path.join(store.current().path, part) for part in ("segments", "pool", "spares", "holds", "names")]
    deadline = time.monotonic() + HANG_SECONDS
    while True:
        with contextlib.suppress(FileNotFoundError):
            entries = [entry for folder in filter(os.path.isdir, folders) for entry in os.scandir(folder)]
            if not entries or time.monotonic() > deadline:
                return sum(max(1, entry.stat(follow_symlinks=False).st_size) for entry in entries)
        time.sleep(0.1)


def main(options):
    os.environ["SHMARRAY_STORE"] = f"soak-{os.getpid()}"
    # Once, rather than in each worker. None of them starts CUDA.
    for name in sa.__all__:
        getattr(sa, name)
    for module in (
        "subprocess",
        "shmarray.atomic",
        "shmarray.data",
        "shmarray._formats.safetensors",
        *["cupy", "cuda.bindings.driver"] * options.gpu,
    ):
        importlib.import_module(module)
    counters = np.frombuffer(mmap.mmap(-1, 8 * len(COUNTERS) * options.processes), np.int64).reshape(-1, len(COUNTERS))
    totals = "kills daemon_kills kills_in_core hangs errors early_memory late_memory messages killed_in_get lost"
    fields = np.dtype([(field, "i8") for field in totals.split()])
    results = np.frombuffer(mmap.mmap(-1, fields.itemsize), fields)[0]
    started = time.monotonic()
    if not (supervisor := os.fork()):
        try:
            supervise(options, counters, results)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitpid(supervisor, 0)[1]
    results["errors"] += status != 0
    seconds, left = time.monotonic() - started, bytes_left()
    results["errors"] += options.gpu and os.path.exists(os.path.join(os.environ["STANDIN_DIR"], "violations"))
    subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], stdout=subprocess.DEVNULL, check=True)
    done, corrupt, errors = counters.sum(axis=0)[:SENT]
    errors += results["errors"]
    early, late = results["early_memory"] / 2**20, results["late_memory"] / 2**20
    print(
        f"{options.processes} processes, {done} operations, {results['kills']} kills "
        f"({results['daemon_kills']} of the daemon or its helpers, {results['kills_in_core']} inside the core), "
        f"{seconds:.0f} s\n"
        f"{corrupt} corrupt reads, {errors} errors, {results['hangs']} hangs, {left} bytes left\n"
        f"{results['messages']} messages in the queue, {results['lost']} lost or repeated\n"
        f"the daemon's memory over the last two fifths: {early:.1f} MiB, then {late:.1f} MiB"
    )
    return bool(corrupt or errors or results["hangs"] or results["lost"] or left or late > early + 1)


def prepare(options):
    """Run this again with a folder for files, a small /dev/shm of its own if that is allowed, and the stand-in."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        environment = {**os.environ, "SOAK_FILES": folder}
        if options.gpu:
            from tests import cuda_standin

            os.mkdir(state := os.path.join(folder, "gpu"))
            environment |= {"STANDIN_DIR": state, "LD_LIBRARY_PATH": str(cuda_standin.build(Path(folder)))}
        wrapper = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={SHM_SIZE} shm /dev/shm && exec "$@"', "sh"]
        if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], stderr=subprocess.DEVNULL).returncode:
            print("This machine allows no mount namespace, so nothing will overflow")
            wrapper = []
        else:
            environment["SOAK_BALLAST"] = "/dev/shm/ballast"
        return subprocess.run([*wrapper, sys.executable, *sys.argv], env=environment).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    for flag, default in {"processes": 8, "operations": 100_000, "kills": 1000, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, metavar="N", help=f"default: {default}")
    parser.add_argument("--no-gpu", dest="gpu", action="store_false", help="leave out the stand-in's GPU memory")
    sys.exit(main(parser.parse_args()) if "SOAK_FILES" in os.environ else prepare(parser.parse_args()))
