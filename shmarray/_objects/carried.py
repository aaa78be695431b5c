"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._pickling.exceptions import RemoteError as Carried  # noqa: F401
