"""Data loading with NumPy batches, and a cache of samples. Neither needs torch."""

from shmarray.data._cache import cached
from shmarray.data._loader import DataLoader
from shmarray.data._worker import get_worker_info

__all__ = ["DataLoader", "cached", "get_worker_info"]
