"""Checkpoints that cost the trainer one copy in memory, and that it resumes from after it is killed in mid-copy.

python examples/checkpoint.py FOLDER

There are two kept copies of the state, which are reused. The trainer fills the older one, and then sets its step. So
one is always whole. Another process writes that one to the disk.
"""

import multiprocessing
import os
import signal
import sys

import numpy as np

import shmarray as sa

NAME, STEPS, EVERY = "examples/checkpoint", 50, 10


def new_state():
    return {"weights": np.zeros((1000, 1000), "f4"), "momentum": np.zeros((1000, 1000), "f4")}


def copies():
    """A step of -1 means that the copy is not whole."""
    return sa.get_or_create(NAME, lambda: {"steps": np.full(2, -1), "states": [new_state(), new_state()]}, keep=True)


def train(ready, killed_at=None):
    kept, state = copies(), new_state()
    if (done := max(kept["steps"].max(), 0)) > 0:
        for key, array in kept["states"][kept["steps"].argmax()].items():
            sa.copy_into(state[key], array)
        print(f"resumed from step {done}", flush=True)
    for step in range(done + 1, STEPS + 1):
        state["momentum"] += 1
        state["weights"] += state["momentum"]
        if step % EVERY == 0:
            older = int(kept["steps"].argmin())
            # It waits only if the disk has fallen two checkpoints behind.
            with sa.lock(f"{NAME}/{older}"):
                sa.atomic.store(kept["steps"], older, -1)
                for key, array in state.items():
                    sa.copy_into(kept["states"][older][key], array)
                    if step == killed_at:
                        os.kill(os.getpid(), signal.SIGKILL)
                sa.atomic.store(kept["steps"], older, step)
            ready.put(older)


def save(ready, folder):
    kept = copies()
    for which in ready:
        with sa.lock(f"{NAME}/{which}"):
            if (step := sa.atomic.load(kept["steps"], which)) > 0:
                sa.save(os.path.join(folder, f"step-{step}.safetensors"), kept["states"][which])


if __name__ == "__main__":
    ready = sa.Queue()
    (saver := multiprocessing.Process(target=save, args=(ready, sys.argv[1]))).start()
    for killed_at in (30, None):
        (trainer := multiprocessing.Process(target=train, args=(ready, killed_at))).start()
        trainer.join()
    ready.shutdown()
    saver.join()
    sa.unlink(NAME)
