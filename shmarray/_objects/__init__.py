"""Stored values: making, sharing, attaching and describing them, and sending them by reference."""

from shmarray._objects import hooks

# Every way to come by a shared array imports this package, the receipt of a reference included.
hooks.install()
