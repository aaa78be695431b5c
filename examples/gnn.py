"""Neighbour sampling: one graph and one feature matrix for every rank and all their workers.

torchrun --nproc-per-node 2 examples/gnn.py [FEATURES.npy]

The features stay in that file, which may be larger than memory. It is made if it is not there.
"""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist

import shmarray as sa

NODES, CLASSES, FEATURES, DEGREE = 20_000, 4, 32, 12


def features_of(labels, seed):
    return np.random.default_rng(seed).normal(np.eye(CLASSES, FEATURES)[labels], 1).astype("f4")


def features_on_disk(path, labels, step=5_000):
    if not os.path.exists(path):
        # Under another name until it is filled, so that a killed job leaves no file that looks whole.
        features = sa.empty((NODES, FEATURES), "f4", file=f"{path}.part", replace=True)
        for start in range(0, NODES, step):
            features[start : start + step] = features_of(labels[start : start + step], start)
        sa.flush(features)
        os.rename(f"{path}.part", path)
    return sa.load(path, mmap=True)


def build_graph():
    """Nodes link to others of their class. One node's features are mostly noise, and its neighbours' mean is not."""
    print("building the graph\n", end="")
    random, labels = np.random.default_rng(0), np.arange(NODES) % CLASSES
    features = features_on_disk(sys.argv[1] if sys.argv[1:] else "features.npy", labels)
    starts = np.concatenate([[0], random.integers(1, 2 * DEGREE, NODES).cumsum()])
    targets = random.integers(NODES // CLASSES, size=starts[-1]) * CLASSES + labels.repeat(np.diff(starts))
    return {"starts": starts, "targets": targets, "features": features, "labels": labels}


class Sampler:
    def __init__(self, graph):
        self.graph = graph

    def __call__(self, seeds):
        graph, seeds = self.graph, np.array(seeds)
        edges = np.random.randint(graph["starts"][seeds], graph["starts"][seeds + 1], (DEGREE, len(seeds)))
        features = sa.take(graph["features"], graph["targets"][edges])
        return torch.from_numpy(features), torch.from_numpy(graph["labels"][seeds])


def train():
    torch.manual_seed(dist.get_rank())
    graph = sa.distributed.get_or_create("examples/graph", build_graph, mode="r")
    own_nodes = range(dist.get_rank(), NODES, dist.get_world_size())
    loader = sa.torch.DataLoader(own_nodes, 250, shuffle=True, num_workers=2, collate_fn=Sampler(graph))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FEATURES, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for neighbours, labels in loader:
        logits = model(neighbours.mean(0))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    found = sa.info(graph)
    accuracy = (logits.argmax(1) == labels).float().mean()
    print(
        f"rank {dist.get_rank()}: accuracy {accuracy:.2f} on the graph {found.id}, in {found.file}\n",
        end="",
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
