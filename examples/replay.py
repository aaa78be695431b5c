"""Actors play CartPole and fill a prioritised replay buffer, while a learner trains on it. One actor is killed.

python examples/replay.py
"""

import multiprocessing

import gymnasium
import numpy as np
import torch

import shmarray as sa

DISCOUNT, STEPS_AHEAD, SOLVED = 0.99, 5, 475
# Actors wait for the learner, so that the result does not depend on who has more cores.
STEPS_FOR_EACH_UPDATE = 2


def new_network():
    layers = torch.nn.Linear(4, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
    return torch.nn.Sequential(*layers)


def play(game, weights, random, exploration):
    """One episode: its states, with the last one too, its actions, and whether the pole fell."""
    *hidden, (last, last_bias) = zip(weights[::2], weights[1::2], strict=True)
    states, actions, has_fallen, is_over = [game.reset(seed=int(random.integers(2**31)))[0]], [], False, False
    while not (has_fallen or is_over):
        values = states[-1]
        for matrix, bias in hidden:
            values = np.maximum(matrix @ values + bias, 0)
        actions.append(random.integers(2) if random.random() < exploration else np.argmax(last @ values + last_bias))
        state, _, has_fallen, is_over, _ = game.step(actions[-1])
        states.append(state)
    return np.array(states), np.array(actions), has_fallen


def act(buffer, weights, played, seed):
    game, random = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    while True:
        states, actions, has_fallen = play(game, weights, random, 0.3 / (1 + seed) ** 2)
        later = np.minimum(np.arange(len(actions)) + STEPS_AHEAD, len(actions))
        discount = np.float32(DISCOUNT ** (later - np.arange(len(actions))))
        steps = {"state": states[:-1], "action": actions, "reward": 1 - discount, "later": states[later]}
        buffer.extend(steps | {"discount": discount * ~(has_fallen & (later == len(actions)))})
        played.put(len(actions))


def update(network, target, optimizer, buffer):
    steps, ids, importance = buffer.sample(128)
    steps = {key: torch.from_numpy(column) for key, column in steps.items()}
    with torch.no_grad():
        best = network(steps["later"]).argmax(1, keepdim=True)
        wanted = steps["reward"] + steps["discount"] * target(steps["later"]).gather(1, best)[:, 0]
    error = network(steps["state"]).gather(1, steps["action"][:, None])[:, 0] - wanted
    optimizer.zero_grad()
    (torch.from_numpy(importance) * error**2).mean().backward()
    optimizer.step()
    buffer.update_priorities(ids, error.abs() + 1e-3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    network, target = new_network(), new_network()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    own = [parameter.detach().numpy() for parameter in network.parameters()]
    buffer, weights, played = sa.data.ReplayBuffer(50_000, alpha=0.6), sa.share(own), sa.Queue(1)
    actors = [multiprocessing.Process(target=act, args=(buffer, weights, played, n), daemon=True) for n in range(3)]
    for actor in actors:
        actor.start()
    game, random, owed, score, updates = gymnasium.make("CartPole-v1"), np.random.default_rng(0), 0, 0.0, 0
    while score < SOLVED and updates < 100_000:
        while owed <= 0:
            owed += played.get()
        update(network, target, optimizer, buffer)
        owed, updates = owed - STEPS_FOR_EACH_UPDATE, updates + 1
        if updates % 50 == 0:
            target.load_state_dict(network.state_dict())
            for shared, new in zip(weights, own, strict=True):
                sa.copy_into(shared, new)
        if updates == 200:
            actors[1].kill()
        if updates % 250 == 0:
            score = np.mean([len(play(game, own, random, 0)[1]) for _ in range(5)])
    print(f"the pole stays up for {score:.0f} of 500 steps, after {updates} updates and the death of one actor")
