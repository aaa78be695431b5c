"""From an object to a table of arrays and a pickle, and back. Stored values and references are both made so."""

from shmarray._pickling import hooks

# No shared array can come into a process without this package, not even by being unpickled.
hooks.install()
