"""Data loading with NumPy batches, a cache of samples, and a replay buffer. None needs torch."""

from shmarray.data._cache import cached
from shmarray.data._loader import DataLoader
from shmarray.data._replay import ReplayBuffer
from shmarray.data._worker import get_worker_info

__all__ = ["DataLoader", "ReplayBuffer", "cached", "get_worker_info"]
