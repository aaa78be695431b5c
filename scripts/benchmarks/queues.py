"""Arrays from one process to another."""

import contextlib
import ctypes
import multiprocessing
import os
import time

import dejaq
import iceoryx2
import numpy as np
import torch
import torch.multiprocessing

import shmarray as sa
from benchmarks.harness import race, timed

CONTEXT = multiprocessing.get_context("fork")
IN_FLIGHT = 2


def touch(array):
    np.asarray(array)[::4096].sum()


class Channel:
    """`send` runs in the producer, and `receive` here."""

    def open_sender(self):
        pass

    def close(self):
        """In each process."""


class Queue(Channel):
    def __init__(self, to_shared):
        self.queue, self.to_shared = CONTEXT.Queue(IN_FLIGHT), to_shared

    def send(self, source):
        self.queue.put(self.to_shared(source))

    def receive(self):
        touch(self.queue.get())


class Dejaq(Channel):
    def __init__(self, nbytes):
        self.queue = dejaq.DejaQueue((IN_FLIGHT + 1) * (nbytes + 4096))

    def send(self, source):
        self.queue.put(source)

    def receive(self):
        # With a callback it does not copy the array out.
        self.queue.get(callback=touch)


class Iceoryx(Channel):
    def __init__(self, nbytes):
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        self.name, self.nbytes = f"shmarray-benchmark-{os.getpid()}", nbytes
        self.room, self.ready = CONTEXT.Semaphore(IN_FLIGHT), CONTEXT.Semaphore(0)
        self.subscriber = None

    def service(self):
        self.node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
        builder = self.node.service_builder(iceoryx2.ServiceName.new(self.name))
        builder = builder.publish_subscribe(iceoryx2.Slice[ctypes.c_uint8]).history_size(IN_FLIGHT)
        return builder.subscriber_max_buffer_size(IN_FLIGHT + 1).max_subscribers(1).open_or_create()

    def open_sender(self):
        self.publisher = self.service().publisher_builder().initial_max_slice_len(self.nbytes).create()

    def send(self, source):
        self.room.acquire()
        sample = self.publisher.loan_slice_uninit(self.nbytes)
        ctypes.memmove(sample.payload_ptr, source.ctypes.data, self.nbytes)
        sample.assume_init().send()
        self.ready.release()

    def close(self):
        vars(self).clear()

    def open_receiver(self):
        self.subscriber = self.service().subscriber_builder().create()

    def receive(self):
        self.ready.acquire()
        sample = self.subscriber.receive()
        touch(sample.payload().as_memory_view())
        sample.delete()
        self.room.release()


@contextlib.contextmanager
def child(work, finish=int):
    """Gives a function that has the child run `work` once more."""
    ours, theirs = CONTEXT.Pipe()

    def serve():
        torch.set_num_threads(1)
        while theirs.recv():
            work()
        finish()

    process = CONTEXT.Process(target=serve, daemon=True)
    process.start()
    yield lambda: ours.send(True)
    ours.send(False)
    process.join()


def stream(count=100):
    source = np.ones(32 * 3 * 224 * 224 * 4, np.uint8)
    warm = source.copy()
    channels = {
        "shmarray": Queue(sa.share),
        "torch": Queue(lambda array: torch.from_numpy(array).share_memory_()),
        "dejaq": Dejaq(source.nbytes),
        "iceoryx2": Iceoryx(source.nbytes),
    }

    def contender(channel):
        def produce():
            if not opened:
                opened.append(channel.open_sender())
            for _ in range(count):
                channel.send(source)

        def consume():
            start()
            for _ in range(count):
                channel.receive()

        opened = []
        stack.callback(channel.close)
        start = stack.enter_context(child(produce, channel.close))
        return lambda: timed(consume)() / count

    with contextlib.ExitStack() as stack:
        contenders = {label: contender(channel) for label, channel in channels.items()}
        channels["iceoryx2"].open_receiver()
        return race({**contenders, "limit": timed(lambda: np.copyto(warm, source), count)}, 7)


def round_trip(count=300):
    def contender(payload):
        there, back = CONTEXT.Queue(), CONTEXT.Queue()

        def echo():
            for _ in range(count):
                back.put(there.get())

        def measure():
            start()
            began = time.perf_counter()
            for _ in range(count):
                there.put(payload())
                back.get()
            return (time.perf_counter() - began) / count

        start = stack.enter_context(child(echo))
        return measure

    with contextlib.ExitStack() as stack:
        # Made after the forks, or the other side would have them mapped from the start.
        arrays = {}
        makers = {
            "shmarray": lambda: sa.zeros(4),
            "torch": lambda: torch.zeros(4).share_memory_(),
            "limit": lambda: None,
        }
        contenders = {label: contender(lambda label=label: arrays[label]) for label in makers}
        arrays.update({label: make() for label, make in makers.items()})
        return race(contenders)
