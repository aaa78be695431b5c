"""`Queue`, `Topic` and `follow`, beside other queues. Every contender blocks, and none spins for long."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import tempfile
import time
from queue import Empty

import dejaq
import faster_fifo
import iceoryx2
import numpy as np
import torch
import torch.multiprocessing
import zmq

import shmarray as sa
from benchmarks.harness import GIB, MIB, race, report, timed

CONTEXT = multiprocessing.get_context("fork")
IN_FLIGHT = 2
# Messages at the start of a stream that are not timed, since the other contenders' turns have left it idle.
SETTLING = 6
SMALL = {"step": 1, "reward": 0.5, "done": False}
# For small messages, which nobody sends two at a time.
MANY_IN_FLIGHT = 64
FRAME = 32 * 3 * 224 * 224 * 4


def touch(array):
    if not isinstance(array, dict):
        np.asarray(array)[::4096].sum()


class Channel:
    """One way, between two processes. `receive` passes each message to a function."""

    def open_sender(self):
        pass

    def open_receiver(self):
        pass

    def close(self):
        """In each process."""


class Queue(Channel):
    def __init__(self, queue, convert=lambda obj: obj):
        self.queue, self.convert = queue, convert

    def send(self, source):
        self.queue.put(self.convert(source))

    def receive(self, use):
        use(self.queue.get())


def to_torch(obj):
    return torch.from_numpy(obj).share_memory_() if isinstance(obj, np.ndarray) else obj


class FasterFifo(Queue):
    def __init__(self, nbytes, in_flight):
        super().__init__(faster_fifo.Queue((in_flight + 1) * (nbytes + 512), in_flight))

    def receive(self, use):
        # Among several readers it gives up before its timeout.
        while True:
            try:
                return use(self.queue.get())
            except Empty:
                pass


class Dejaq(Channel):
    def __init__(self, nbytes, in_flight=IN_FLIGHT):
        self.queue = dejaq.DejaQueue((in_flight + 1) * (nbytes + 4096))

    def send(self, source):
        self.queue.put(source)

    def receive(self, use):
        # With a callback it does not copy the array out.
        self.queue.get(callback=use)


class Iceoryx(Channel):
    """It carries bytes, and has no blocking receive of its own, so semaphores wake each side."""

    count = 0

    def __init__(self, nbytes, is_array, in_flight=IN_FLIGHT):
        self.in_flight = in_flight
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        Iceoryx.count += 1
        self.name, self.nbytes, self.is_array = f"shmarray-benchmark-{os.getpid()}-{Iceoryx.count}", nbytes, is_array
        self.room, self.ready = CONTEXT.Semaphore(in_flight), CONTEXT.Semaphore(0)

    def service(self):
        self.node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
        builder = self.node.service_builder(iceoryx2.ServiceName.new(self.name))
        builder = builder.publish_subscribe(iceoryx2.Slice[ctypes.c_uint8]).history_size(self.in_flight)
        return builder.subscriber_max_buffer_size(self.in_flight + 1).max_subscribers(1).open_or_create()

    def open_sender(self):
        self.publisher = self.service().publisher_builder().initial_max_slice_len(self.nbytes).create()

    def open_receiver(self):
        self.subscriber = self.service().subscriber_builder().create()

    def send(self, source):
        data = source if self.is_array else np.frombuffer(pickle.dumps(source), np.uint8)
        self.room.acquire()
        sample = self.publisher.loan_slice_uninit(data.nbytes)
        ctypes.memmove(sample.payload_ptr, data.ctypes.data, data.nbytes)
        sample.assume_init().send()
        self.ready.release()

    def receive(self, use):
        self.ready.acquire()
        sample = self.subscriber.receive()
        data = sample.payload().as_memory_view()
        use(np.asarray(data) if self.is_array else pickle.loads(data))
        sample.delete()
        self.room.release()

    def close(self):
        vars(self).clear()


class Zmq(Channel):
    def __init__(self, is_array, in_flight):
        self.folder, self.is_array, self.in_flight = tempfile.TemporaryDirectory(), is_array, in_flight

    def open(self, kind):
        self.context = zmq.Context()
        self.socket = self.context.socket(kind)
        self.socket.hwm = self.in_flight
        return self.socket

    def open_sender(self):
        self.open(zmq.PUSH).connect(f"ipc://{self.folder.name}/socket")

    def open_receiver(self):
        self.open(zmq.PULL).bind(f"ipc://{self.folder.name}/socket")

    def send(self, source):
        self.socket.send(source, copy=False) if self.is_array else self.socket.send_pyobj(source)

    def receive(self, use):
        use(np.frombuffer(self.socket.recv(copy=False), np.uint8) if self.is_array else self.socket.recv_pyobj())

    def close(self):
        self.context.destroy(0)


def channels(payload, in_flight=IN_FLIGHT):
    is_array = isinstance(payload, np.ndarray)
    nbytes = payload.nbytes if is_array else 1024
    return {
        "shmarray": Queue(sa.Queue(in_flight)),
        "multiprocessing": Queue(CONTEXT.Queue(in_flight)),
        "torch": Queue(CONTEXT.Queue(in_flight), to_torch),
        "faster-fifo": FasterFifo(nbytes, in_flight),
        "dejaq": Dejaq(nbytes, in_flight),
        "iceoryx2": Iceoryx(nbytes, is_array, in_flight),
        "pyzmq": Zmq(is_array, in_flight),
    }


@contextlib.contextmanager
def child(work, begin=int, finish=int):
    """Gives a function that has the child run `work` once more."""
    ours, theirs = CONTEXT.Pipe()

    def serve():
        torch.set_num_threads(1)
        begin()
        theirs.send(True)
        while theirs.recv():
            work()
        finish()

    process = CONTEXT.Process(target=serve, daemon=True)
    process.start()
    ours.recv()
    yield lambda: ours.send(True)
    ours.send(False)
    process.join()


def repeat(count, step):
    def work():
        for _ in range(count):
            step()

    return work


def after(start, count, step, untimed=0):
    """A contender that reports the seconds for one step."""

    def measure():
        start()
        repeat(untimed, step)()
        return timed(step, count)()

    return measure


def stream(source, count, every=None, in_flight=IN_FLIGHT):
    contenders, every = {}, every or channels(source, in_flight)
    with contextlib.ExitStack() as stack:
        for label, channel in every.items():
            stack.callback(channel.close)
            produce = repeat(SETTLING + count, lambda channel=channel: channel.send(source))
            start = stack.enter_context(child(produce, channel.open_sender, channel.close))
            contenders[label] = after(start, count, lambda channel=channel: channel.receive(touch), SETTLING)
        for channel in every.values():
            channel.open_receiver()
        if isinstance(source, np.ndarray):
            warm = source.copy()
            contenders["limit"] = timed(lambda: np.copyto(warm, source), count)
        return race(contenders, 7)


def crowd(source, count, each_side=4):
    """Time for each message. Of the others, these can have many readers."""

    def contender(channel):
        done = CONTEXT.Semaphore(0)
        write = repeat(count, lambda: channel.send(source))
        read = lambda: (repeat(count, lambda: channel.receive(touch))(), done.release())  # noqa: E731
        starts = [stack.enter_context(child(work)) for work in (write, read) * each_side]
        whole = timed(lambda: ([start() for start in starts], repeat(each_side, done.acquire)()))
        return lambda: whole() / (count * each_side)

    every = channels(source, MANY_IN_FLIGHT if len(source) < MIB else 2 * each_side)
    with contextlib.ExitStack() as stack:
        return race({label: contender(every[label]) for label in ("shmarray", "multiprocessing", "faster-fifo")}, 5)


def dropping_queues():
    """Until the daemon has freed them."""

    def contender(count):
        def measure():
            queues = [sa.Queue() for _ in range(count)]
            for queue in queues:
                queue.put(message)
            return timed(lambda: (queues.clear(), sa.stats()))()

        message = sa.zeros(1)
        return measure

    return race({f"{count:,} queues": contender(count) for count in (300, 1000, 3000)}, 3)


def short_lived_queues():
    def measure():
        return timed(lambda: [sa.Queue().put(message) for _ in range(100)] and sa.stats())()

    def beside_a_backlog():
        for _ in range(30_000):
            backlog.put(message)
        seconds = measure()
        repeat(30_000, backlog.get)()
        return seconds

    message, backlog = sa.zeros(1), sa.Queue()
    return race({"alone": measure, "beside a backlog of 30,000": beside_a_backlog}, 5)


def round_trip(payload, count=500):
    def contender(there, back):
        def echo():
            there.receive(back.send)

        def trip():
            there.send(payload)
            back.receive(id)

        def close():
            there.close(), back.close()

        stack.callback(close)
        begin = lambda: (there.open_receiver(), back.open_sender())  # noqa: E731
        return after(stack.enter_context(child(repeat(count, echo), begin, close)), count, trip)

    outward, homeward = channels(payload), channels(payload)
    with contextlib.ExitStack() as stack:
        contenders = {label: contender(outward[label], homeward[label]) for label in outward}
        for label in outward:
            outward[label].open_sender(), homeward[label].open_receiver()
        return race(contenders, 7)


def loans(count=500):
    def contender(make, answer):
        there, back = sa.Queue(IN_FLIGHT), sa.Queue(IN_FLIGHT)
        start = stack.enter_context(child(repeat(count, lambda: back.put(answer(back, there.get())))))
        return after(start, count, lambda: (there.put(make(there)), back.get()))

    small = np.ones(4096, np.uint8)
    with contextlib.ExitStack() as stack:
        contenders = {"a 4 KiB array, copied": contender(lambda _: small, lambda _, got: got)}
        for label, size in (("4 KiB", 4096), ("19 MB", FRAME), ("1 GiB", GIB)):
            loan = lambda queue, _=None, size=size: queue.loan(size, np.uint8)  # noqa: E731
            contenders[f"a loan of {label} each way"] = contender(loan, loan)
        return race(contenders, 5)


def fan_out(count=100):
    """The publisher's own time, at the pace of a camera that is quicker than any real one."""
    frame = np.ones(1080 * 1920 * 3, np.uint8)

    def contender(subscribers):
        topic = sa.Topic(8)

        def subscribe():
            for each in topic.subscribe():
                each[0]

        processes = [CONTEXT.Process(target=subscribe, daemon=True) for _ in range(subscribers)]
        for process in processes:
            process.start()
            stack.callback(process.join)
        stack.callback(topic.shutdown)
        while topic.subscribers < subscribers:
            time.sleep(0.01)

        def publish():
            time.sleep(0.003)
            return timed(lambda: topic.publish(frame))()

        return lambda: sum(publish() for _ in range(count)) / count

    with contextlib.ExitStack() as stack:
        return race({"1 subscriber": contender(1), "8 subscribers": contender(8)}, 7)


def following():
    held = {size: sa.share([np.ones(1) for _ in range(size)], name=f"follow/{size}") for size in (1, 10_000)}
    return race({f"{size:,} arrays": timed(sa.follow(f"follow/{size}").get, 2000) for size in held})


def run():
    report("round trip of a small object", round_trip(SMALL))
    report("round trip of a 4 KiB array", round_trip(np.ones(4096, np.uint8)))
    for label, source in {"small objects": SMALL, "4 KiB arrays": np.ones(4096, np.uint8)}.items():
        report(f"stream of {label}, each", stream(source, 3000, in_flight=MANY_IN_FLIGHT))
        report(f"the same, {IN_FLIGHT} at a time: {label}", stream(source, 1000))
        report(f"4 writers and 4 readers, {label}, each", crowd(source, 1000))
    report("stream of 1 MiB arrays, each", stream(np.ones(MIB, np.uint8), 300))
    report("4 writers and 4 readers, 1 MiB arrays, each", crowd(np.ones(MIB, np.uint8), 50))
    report("stream of 19 MB arrays, each", stream(np.ones(FRAME, np.uint8), 30))
    report("dropping queues with a message each", dropping_queues())
    report("100 short-lived queues", short_lived_queues())
    report("round trip of a loan", loans())
    report("publishing a 6 MB frame", fan_out())
    report("Follower.get() when nothing has changed", following())
