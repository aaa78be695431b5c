"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._pickling.frozen import cupy_array as for_user  # noqa: F401
