"""One role, one fault, at every moment of the role's protocol. Prints how many moments there were.

The moments come from `sys.setprofile`, so the product needs no hooks. A signal strikes after each system
call. KeyboardInterrupt strikes wherever Python could raise it: on entering a function, and after a C call. So does a
signal handler that makes calls of its own.
"""

import contextlib
import gc
import io
import itertools
import mmap
import os
import pickle
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np

import shmarray as sa
from tests.support import entries, store_path, turns, wait_until

SYSTEM_MODULES = ("posix", "fcntl", "_socket", "_io", "select", "shmarray._core.core")
NO_EFFECT = ("fileno", "getpid", "geteuid", "is_ours", "is_usable", "address_of", "fence", "read", "stamp")
STREAM_ROLES = {"Publisher", "Subscriber"}
DATA = np.arange(20_000)


def is_system_call(function):
    owner = getattr(function, "__objclass__", type(function.__self__))
    modules = {function.__module__, *(kind.__module__ for kind in owner.__mro__)}
    return not modules.isdisjoint(SYSTEM_MODULES) and function.__name__ not in NO_EFFECT


def strike_at(moment, fault, package="shmarray", only=is_system_call):
    """Arm the fault. The returned list is empty until it strikes."""
    moments, struck = itertools.count(), []

    def profile(frame, event, function):
        if not frame.f_globals.get("__name__", "").startswith(package):
            return
        if fault in ("KeyboardInterrupt", "Handler"):
            # A generator is also entered when it is being freed, and an exception there goes nowhere.
            counts = event == "c_return" or (event == "call" and not frame.f_code.co_flags & 0x20)
        else:
            counts = event == "c_return" and only(function)
        if counts and next(moments) == moment:
            sys.setprofile(None)
            struck.append(True)
            if fault == "KeyboardInterrupt":
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGUSR1 if fault == "Handler" else getattr(signal, fault))

    sys.setprofile(profile)
    return struck


def disarm():
    sys.setprofile(None)


class Role:
    """`act` runs in the victim. `bystand` must pass while it is stopped or dead, `check` once it is out of the way."""

    others_turns = 0

    def prepare(self):
        pass

    def bystand(self):
        with contextlib.suppress(sa.NotFoundError):
            assert np.array_equal(sa.attach("x"), DATA)
        assert sa.full(1, 1, name="bystander")[0] == 1

    def check(self):
        assert sa.names() == []
        assert sa.stats().segments == 0


class Creator(Role):
    def act(self):
        first = sa.share(DATA, name="x")
        sa.share(first[:], name="alias", version="1")
        sa.share(DATA, name="x", replace=True)


class SmallCreator(Role):
    """Its first array brings the allowance under which it makes the second by itself."""

    def act(self):
        sa.zeros(1)
        sa.share(DATA[:9], name="small")

    def bystand(self):
        super().bystand()
        with contextlib.suppress(sa.NotFoundError):
            assert np.array_equal(sa.attach("small"), DATA[:9])

    def check(self):
        super().check()
        wait_until(lambda: not any(entry.startswith("new-") for entry in entries("pool")))


class NameHeir(SmallCreator):
    """It takes over the name that it has just dropped."""

    def act(self):
        sa.zeros(1)
        for _ in range(2):
            with contextlib.suppress(sa.ExistsError):
                sa.share(DATA[:9], name="small")

    def bystand(self):
        super().bystand()
        ours = sa.share(DATA[:9], name="small", replace=True)
        self.kept = ours, sa.info(ours).id

    def check(self):
        # A victim that was stopped must not have taken the name from a value that lives.
        if kept := vars(self).pop("kept", None):
            assert sa.info("small").id == kept[1]
        del kept
        super().check()
        wait_until(lambda: not any(entry.startswith("link-") for entry in entries("pool")))


class Attacher(Role):
    def prepare(self):
        sa.share(DATA, name="x", keep=timedelta(hours=1))

    def act(self):
        assert np.array_equal(sa.attach("x"), DATA)
        sa.info("x")

    def check(self):
        assert np.array_equal(sa.attach("x"), DATA)
        sa.set_keep("x", False)
        super().check()


class Sender(Role):
    def prepare(self):
        sa.share(DATA, name="x", keep=True)

    def act(self):
        ForkingPickler.dumps(sa.attach("x"))

    def check(self):
        # A ticket that was made stands for as long as this process, the sender's parent.
        assert sa.use_count("x") == 0
        sa.unlink("x")
        assert sa.stats().segments == len(entries("holds"))


class Receiver(Role):
    def prepare(self):
        self.message = ForkingPickler.dumps(sa.share(DATA, name="x"))

    def act(self):
        assert np.array_equal(pickle.loads(self.message), DATA)

    def check(self):
        if entries("holds"):
            assert np.array_equal(pickle.loads(self.message), DATA)
        super().check()


class Builder(Role):
    def act(self):
        sa.get_or_create("x", DATA.copy)

    def bystand(self):
        super().bystand()
        with contextlib.suppress(sa.WaitTimeoutError):
            assert np.array_equal(sa.get_or_create("x", DATA.copy, timeout=0.01), DATA)

    def check(self):
        assert sa.get_or_create("x", lambda: np.full(1, -1), timeout=60)[0] == -1
        super().check()


class LockOwner(Role):
    def prepare(self):
        sa.share(DATA, name="x", keep=True)

    def act(self):
        with sa.lock("x"):
            pass

    def check(self):
        with sa.lock("x", timeout=60):
            sa.unlink("x")
        super().check()


class LockWaiter(LockOwner):
    """It waits behind an owner and gives up."""

    # One for the name, and one for the memory.
    others_turns = 2

    def prepare(self):
        super().prepare()
        self.held = sa.lock("x")
        self.holder = ThreadPoolExecutor(1)
        self.holder.submit(self.held.__enter__).result()

    def act(self):
        with contextlib.suppress(sa.WaitTimeoutError), sa.lock("x", timeout=0.002):
            raise AssertionError("the lock has two owners")

    def bystand(self):
        with sa.lock("another", timeout=0):
            super().bystand()

    def check(self):
        self.held.__exit__()
        self.holder.shutdown()
        super().check()


class Packer(Role):
    def act(self):
        part = sa.share(DATA, name="x")
        sa.share({"part": part, "own": DATA}, name="whole")

    def bystand(self):
        super().bystand()
        with contextlib.suppress(sa.NotFoundError):
            assert all(np.array_equal(array, DATA) for array in sa.attach("whole").values())


class Appender(Role):
    def prepare(self):
        sa.share([sa.Vector((DATA.dtype, DATA.shape)), sa.Vector(str)], name="vectors", keep=True)

    def act(self):
        rows, strings = sa.attach("vectors")
        rows.extend([DATA, DATA])
        strings.append("whole")

    def bystand(self):
        rows, strings = sa.attach("vectors")
        assert len(rows) % 2 == 0 and (rows.array() == DATA).all() and set(strings) <= {"whole"}

    def check(self):
        self.act()
        self.bystand()
        sa.unlink("vectors")
        super().check()


class RowAppender(Role):
    def prepare(self):
        self.rows = sa.Vector((DATA.dtype, (9,)))

    def act(self):
        for _ in range(2):
            self.rows.append(DATA[:9])

    def bystand(self):
        assert len(self.rows) <= 4 and (self.rows.array() == DATA[:9]).all()

    def check(self):
        self.act()
        self.bystand()
        del self.rows
        super().check()


class StringMover(Role):
    """It overwrites and cuts off strings, so that the others move and memory is given back."""

    STRINGS = tuple(letter * length for letter, length in zip("abcdef", (9, 300, 1, 200, 0, 500), strict=True))
    LONG = "x" * 1_100_000

    def prepare(self):
        self.strings = sa.Vector(str)
        self.strings.extend(["first", *self.STRINGS, self.LONG])

    def act(self):
        self.strings[0] = "second"
        self.strings.resize(1 + len(self.STRINGS))

    def bystand(self):
        first, *others = self.strings
        assert first in ("first", "second") and others in ([*self.STRINGS], [*self.STRINGS, self.LONG])

    def check(self):
        self.act()
        assert list(self.strings) == ["second", *self.STRINGS]
        del self.strings
        super().check()


class CacheWriter(Role):
    def prepare(self):
        sa.data.cached([DATA, DATA], "cache", keep=True)

    def act(self):
        assert np.array_equal(sa.data.cached([DATA, DATA], "cache")[0], DATA)

    def bystand(self):
        assert sa.exists("cache")

    def check(self):
        assert all(np.array_equal(sample, DATA) for sample in sa.data.cached([DATA, DATA], "cache"))
        sa.unlink("cache")
        super().check()


class FileLoader(Role):
    def prepare(self):
        np.savez(file := io.BytesIO(), a=DATA, b=DATA)
        self.archive = file.getvalue()

    def act(self):
        sa.load(io.BytesIO(self.archive), name="loaded")

    def bystand(self):
        super().bystand()
        with contextlib.suppress(sa.NotFoundError):
            assert [np.array_equal(array, DATA) for array in sa.attach("loaded").values()] == [True, True]


class OnDisk(Role):
    """Beside the store, so that it goes with the test's folder."""

    def prepare(self):
        self.folder = Path(os.environ["SHMARRAY_DIR"], "files")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.path = self.folder / "x.npy"

    def check(self):
        wait_until(lambda: set(self.folder.iterdir()) <= {self.path}, "the draft to go")
        super().check()


class Saver(OnDisk):
    def prepare(self):
        super().prepare()
        np.save(self.path, -DATA)

    def act(self):
        sa.save(self.path, DATA)

    def bystand(self):
        assert np.array_equal(abs(np.load(self.path)), DATA)


class FileMapper(OnDisk):
    def act(self):
        sa.full(DATA.shape, DATA, file=self.path)
        sa.load(self.path, mmap=True, name="x")

    def bystand(self):
        super().bystand()
        assert not self.path.exists() or np.array_equal(np.load(self.path), DATA)


class DiskCacheWriter(OnDisk):
    def cache(self):
        # `CacheWriter` is struck while it identifies its data set.
        return sa.data.cached([DATA, DATA], "cache", directory=self.folder, version="1")

    def act(self):
        assert np.array_equal(self.cache()[0], DATA)

    def bystand(self):
        pass

    def check(self):
        assert all(np.array_equal(each, DATA) for each in self.cache())
        (self.path,) = self.folder.glob("cache-*")
        super().check()


class PosixNamer(Role):
    def prepare(self):
        self.link = f"/dev/shm/shmarray.{sa.info(sa.share(DATA, name='x', keep=True)).id}"

    def act(self):
        name = sa.posix_name(sa.attach("x"))
        assert f"/dev/shm/{name}" == self.link
        assert np.array_equal(sa.attach_posix(name, DATA.shape, DATA.dtype), DATA)

    def check(self):
        sa.unlink("x")
        super().check()
        assert not os.path.exists(self.link)


class StreamRole(Role):
    """The victim sends or receives one message of each kind, and `done` counts its calls that have returned."""

    done = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def messages(self, stream):
        loan = stream.loan(DATA.shape, DATA.dtype)
        loan[:] = DATA
        return [(0, None), (1, DATA[:10]), (2, DATA), (3, loan), (4, sa.share(DATA))]

    def numbers(self, messages):
        messages = list(messages)
        assert all(array is None or np.array_equal(array, DATA[: len(array)]) for _, array in messages)
        return [number for number, _ in messages]

    def check(self):
        # Only the holds on its ring and on its chunks are left.
        assert not list(store_path().glob("holds/*.leaves/*"))
        sa.unlink("stream")
        wait_until(lambda: sa.stats().segments == 0)


class Putter(StreamRole):
    def prepare(self):
        self.done[0] = 0
        sa.Queue(name="stream", keep=True)

    def act(self):
        for message in self.messages(q := sa.attach("stream")):
            q.put(message)
            self.done[0] += 1

    def bystand(self):
        assert sa.attach("stream").qsize() - self.done[0] in (0, 1)

    def check(self):
        (q := sa.attach("stream")).put(("last", DATA), timeout=60)
        q.shutdown()
        *found, last = self.numbers(q)
        assert last == "last" and found in (list(range(self.done[0])), list(range(self.done[0] + 1)))
        del q
        super().check()


class Overtaken(StreamRole):
    """Its messages outgrow the first chunk, and another writer goes on while it is stopped or dead."""

    SENT = (0, DATA[:1200]), (1, DATA[:1200]), (2, DATA)

    def prepare(self):
        self.done[0] = 0
        sa.Queue(name="stream", keep=True)

    def act(self):
        q = sa.attach("stream")
        for message in self.SENT:
            q.put(message)
            self.done[0] += 1

    def bystand(self):
        sa.attach("stream").put_nowait(("other", DATA))

    def check(self):
        (q := sa.attach("stream")).shutdown()
        (found := self.numbers(q)).remove("other")
        assert found in (list(range(self.done[0])), list(range(self.done[0] + 1)))
        del q
        sa.unlink("stream")
        wait_until(lambda: sa.stats().segments == 0)


class Getter(StreamRole):
    def prepare(self):
        self.done[0] = 0
        for message in self.messages(q := sa.Queue(9, name="stream", keep=True)):
            q.put(message)

    def act(self):
        q = sa.attach("stream")
        for number in range(5):
            assert self.numbers([q.get()]) == [number]
            self.done[0] += 1

    def bystand(self):
        sa.attach("stream").put_nowait((5, DATA))

    def check(self):
        q = sa.attach("stream")
        found = [number for number in self.numbers(q.get() for _ in range(q.qsize())) if number < 5]
        assert found in (list(range(self.done[0], 5)), list(range(self.done[0] + 1, 5)))
        q.put(None)
        del q
        super().check()


class Relay(StreamRole):
    def prepare(self):
        self.queues = sa.share([sa.Queue(), sa.Queue()], name="stream", keep=True)
        self.queues[0].put((0, DATA))

    def act(self):
        self.queues[1].put(self.queues[0].get())

    def check(self):
        first, second = self.queues
        del self.queues
        found = [q.get() for q in (first, second) for _ in range(q.qsize())]
        for _ in range(3):
            first.put(-DATA), second.put(first.get()), second.get()
        assert self.numbers(found) in ([], [0])
        del first, second, found
        sa.unlink("stream")
        wait_until(lambda: sa.stats().segments == 0)


class Publisher(StreamRole):
    def prepare(self):
        self.done[0] = 0
        self.subscriber = sa.Topic(2, name="stream", keep=True).subscribe()

    def act(self):
        for message in self.messages(topic := sa.attach("stream")):
            topic.publish(message)
            self.done[0] += 1

    def bystand(self):
        assert self.subscriber.qsize() <= 3

    def check(self):
        sa.attach("stream").publish(("last", DATA))
        sa.attach("stream").shutdown()
        *found, last = self.numbers(self.subscriber)
        assert last == "last" and found in ([], [self.done[0] - 1], [self.done[0]])
        assert len(found) + self.subscriber.dropped - self.done[0] in (0, 1)
        del self.subscriber
        super().check()


class Subscriber(StreamRole):
    def prepare(self):
        sa.Topic(2, name="stream", keep=True)

    def act(self):
        subscriber = sa.attach("stream").subscribe()
        sa.attach("stream").publish((0, DATA))
        self.numbers([subscriber.get()])

    def bystand(self):
        topic = sa.attach("stream")
        for number in range(5):
            topic.publish((number, DATA), timeout=0)

    def check(self):
        assert sa.attach("stream").subscribers == 0
        self.bystand()
        super().check()


class DictWriter(Role):
    """Its writes fill the index and a chunk, so that both are replaced, and make the hand move and evict entries."""

    done = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    WRITES = ("new", 1), ("a", DATA[:400]), ("large", DATA), ("large", -DATA), ("a", None), ("large", None)

    def prepare(self):
        self.done[0] = 0
        self.before = {"a": DATA[:300], **dict.fromkeys(range(335), 0)}
        self.dict = sa.Dict(self.before)

    def act(self):
        for key, value in self.WRITES:
            self.dict.pop(key) if value is None else self.dict.update({key: value})
            self.done[0] += 1

    def after(self, count):
        return {key: value for key, value in {**self.before, **dict(self.WRITES[:count])}.items() if value is not None}

    def bystand(self):
        found = dict(self.dict)
        expected = map(self.after, (self.done[0], self.done[0] + 1))
        assert len(found) == len(self.dict)
        assert any(
            each.keys() == found.keys() and all(np.array_equal(found[k], each[k]) for k in each) for each in expected
        )

    def check(self):
        self.bystand()
        self.dict["last"] = DATA[:400]
        self.dict.clear()
        assert (self.dict.nbytes, list(store_path().glob("holds/*.leaves/*"))) == (0, [])
        # Its value, its head, its index, and at most two chunks in the log and two spare ones.
        assert sa.stats().segments <= 7
        del self.dict
        super().check()


class Evictor(DictWriter):
    def prepare(self):
        self.dict = sa.Dict(((key, np.full(400, key)) for key in range(23)), max_bytes=20_000)
        self.dict.get(17), self.dict.get(19)

    def act(self):
        for key in range(23, 26):
            self.dict[key] = np.full(400, key)

    def bystand(self):
        found = dict(self.dict)
        assert all(np.array_equal(value, np.full(400, key)) for key, value in found.items())
        assert len(found) == len(self.dict) in (5, 6) and self.dict.evicted + len(found) == max(found) + 1


class DictReader(Role):
    """While it is stopped, all that it was reading is replaced, and its memory used again."""

    def prepare(self):
        self.dict = sa.Dict({"small": DATA[:400], "large": DATA}, name="dict")

    def act(self):
        for key, value in sa.attach("dict").items():
            assert isinstance(key, int) or np.array_equal(value, DATA[: len(value)])
        assert {"small", "large"} <= set(self.dict)

    def bystand(self):
        self.dict.update({"small": DATA[:300], "large": DATA[:-1]})
        self.dict.update((key % 400, bytes(100)) for key in range(2000))

    def check(self):
        del self.dict
        super().check()


class EventSetter(Role):
    def prepare(self):
        self.event, self.pool = sa.Event(name="event"), ThreadPoolExecutor(1)
        self.waiting = self.pool.submit(self.event.wait)

    def act(self):
        (event := sa.attach("event")).wait(0.0001), event.set()

    def check(self):
        if not self.event.is_set():
            self.event.set()
        assert self.waiting.result(60)
        self.pool.shutdown()
        del self.event, self.waiting
        super().check()


class PermitOwner(Role):
    def prepare(self):
        self.semaphore = sa.Semaphore(2)

    def act(self):
        for _ in range(3):
            with self.semaphore:
                self.semaphore.get_value()

    def bystand(self):
        with self.semaphore:
            pass

    def check(self):
        assert self.semaphore.get_value() == 2
        del self.semaphore
        super().check()


class Party(Role):
    def prepare(self):
        self.barrier = sa.Barrier(1)

    def act(self):
        assert [self.barrier.wait(), self.barrier.reset(), self.barrier.wait()] == [0, None, 0]

    def check(self):
        self.barrier.reset()
        assert self.barrier.wait(60) == 0
        del self.barrier
        super().check()


class Actor(Role):
    """A record is its id, and its priority is that plus 1, or after the update 100."""

    def prepare(self):
        self.buffer = sa.data.ReplayBuffer(3, alpha=1)

    def act(self):
        self.buffer.extend(np.arange(3).repeat(99).reshape(3, -1), [1, 2, 3])
        self.buffer.add(np.full(99, 3), 4)
        self.buffer.update_priorities([0, 2], 100)
        self.bystand()

    def bystand(self):
        if len(self.buffer):
            data, ids, _ = self.buffer.sample(4, beta=1, rng=0)
            assert (data == ids[:, None]).all() and ids.max() - ids.min() < 3

    def check(self):
        if len(self.buffer):
            _, ids, weights = self.buffer.sample(3000, beta=1, rng=0)
            found, first, counts = np.unique(ids, return_index=True, return_counts=True)
            priorities = (found[0] + 1) / weights[first]
            assert len(found) == len(self.buffer) and np.allclose(counts / 3000, priorities / priorities.sum(), 0, 0.04)
            assert all(round(p) in ((3, 100) if i == 2 else (i + 1,)) for i, p in zip(found, priorities, strict=True))
        self.buffer.add(np.zeros(99, int))
        # Its value, its head, its schema and one chunk.
        assert sa.stats().segments == 4
        del self.buffer
        super().check()


def interrupt(role, moment):
    """The victim goes on living, so whatever it leaked would show."""
    struck = strike_at(moment, "KeyboardInterrupt")
    try:
        role.act()
        assert not struck, "the interrupt was swallowed"
    except KeyboardInterrupt:
        # With the traceback still kept, as a notebook keeps it.
        assert not exclusive_locks() and turns() <= role.others_turns
    disarm()
    role.bystand()
    return bool(struck)


def exclusive_locks():
    found = []
    for entry in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += map(int, re.findall(r"lock:.*WRITE.* (\d+) \S+\n", entry.read_text()))
    # Those of subscriptions last as long as anything refers to them.
    return [] if STREAM_ROLES & set(sys.argv) else found


def handle_signal(role, moment):
    def handler(*_):
        made = sa.share(DATA, name="handler's")
        handled.append(sa.is_shared(np.from_dlpack(sa.attach("handler's", mode="c"))) and np.array_equal(made, DATA))

    handled = []
    signal.signal(signal.SIGUSR1, handler)
    struck = strike_at(moment, "Handler")
    role.act()
    disarm()
    assert handled == [True] * bool(struck)
    role.bystand()
    return bool(struck)


def send_signal(role, moment, fault):
    if not (victim := os.fork()):
        try:
            strike_at(moment, fault)
            role.act()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    status = os.waitpid(victim, os.WUNTRACED)[1]
    struck = os.WIFSTOPPED(status) or os.WIFSIGNALED(status)
    try:
        role.bystand()
    finally:
        if os.WIFSTOPPED(status):
            os.kill(victim, signal.SIGCONT)
            status = os.waitpid(victim, 0)[1]
    assert status in (0, signal.SIGKILL), status
    return struck


def main(role, fault):
    # Without the collector, memory that only a cycle holds shows up as a leak.
    gc.disable()
    role.prepare(), role.act(), role.bystand(), role.check()
    for moment in itertools.count():
        role.prepare()
        try:
            in_process = {"KeyboardInterrupt": interrupt, "Handler": handle_signal}
            struck = in_process[fault](role, moment) if fault in in_process else send_signal(role, moment, fault)
            role.check()
        except BaseException:
            print(f"at moment {moment}", file=sys.stderr)
            raise
        if not struck:
            wait_until(lambda: not turns())
            return moment


if __name__ == "__main__":
    print(main(globals()[sys.argv[1]](), sys.argv[2]))
