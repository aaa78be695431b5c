"""Shared arrays through `multiprocessing`'s own queue. `streams` has ours."""

import contextlib
import time

import numpy as np
import torch

import shmarray as sa
from benchmarks import streams
from benchmarks.harness import race
from benchmarks.streams import CONTEXT, FRAME, IN_FLIGHT, Queue, child


def stream():
    every = {
        "shmarray": Queue(CONTEXT.Queue(IN_FLIGHT), sa.share),
        "torch": Queue(CONTEXT.Queue(IN_FLIGHT), streams.to_torch),
        "dejaq": streams.Dejaq(FRAME),
        "iceoryx2": streams.Iceoryx(FRAME, True),
    }
    return streams.stream(np.ones(FRAME, np.uint8), 100, every)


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
