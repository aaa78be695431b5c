"""A replay buffer that environment workers fill while a learner samples it. Killing a worker tears no row.

python examples/replay.py
"""

import multiprocessing

import numpy as np

import shmarray as sa

STEP = np.dtype([("state", "f4", 8), ("action", "i8"), ("next_state", "f4", 8)])


def advance(state, action):
    return np.float32(0.9) * state + np.float32(action)[..., None]


def explore(buffer, started, seed):
    started[seed] = True
    random = np.random.default_rng(seed)
    state = random.random(8, np.float32)
    while True:
        action = random.choice([-1, 1])
        buffer.append((state, action, state := advance(state, action)))


if __name__ == "__main__":
    buffer, random, decay = sa.Vector(STEP), np.random.default_rng(0), 0.0
    started = sa.zeros(4, bool)
    workers = [multiprocessing.Process(target=explore, args=(buffer, started, seed), daemon=True) for seed in range(4)]
    for worker in workers:
        worker.start()
    for seed, worker in enumerate(workers):
        # A spawned worker may still be importing when the others have done its share.
        while len(buffer) < 2000 * (seed + 1) or not started[seed]:
            if len(steps := buffer.array()):
                batch = random.choice(steps, 64)
                error = batch["next_state"] - batch["action"][:, None] - decay * batch["state"]
                decay += 0.05 * np.mean(error * batch["state"])
        worker.kill()
        worker.join()
    steps = buffer.array()
    torn = np.count_nonzero(
        (advance(steps["state"], steps["action"]) != steps["next_state"]).any(1) | ~steps["action"].astype(bool)
    )
    print(f"{len(steps)} steps from 4 killed workers, {torn} torn; learnt a decay of {decay:.2f}")
