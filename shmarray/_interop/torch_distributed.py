"""Sending arrays between the ranks of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist

from shmarray._arrays import Array

# So that our messages are never taken for the user's own.
_TAG = 0x5A4D


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Group:
    """`send` and `receive` raise `RuntimeError` if the other rank has died."""

    def __init__(self, group: Any) -> None:
        self._group: Any = group or dist.group.WORLD
        self.own, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.own < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in that group")
        self._device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"

    def send(self, array: Array, rank: int) -> None:
        dist.send(torch.from_numpy(array).to(self._device), dist.get_global_rank(self._group, rank), self._group, _TAG)

    def receive(self, array: Array, rank: int) -> None:
        target = torch.from_numpy(array)
        landing = target if self._device == "cpu" else torch.empty_like(target, device=self._device)
        dist.recv(landing, dist.get_global_rank(self._group, rank), self._group, _TAG)
        if landing is not target:
            target.copy_(landing)
