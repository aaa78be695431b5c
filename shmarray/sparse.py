"""Sparse matrices whose other formats are built once, for all processes."""

from shmarray._containers.matrix import Matrix

__all__ = ["Matrix"]
