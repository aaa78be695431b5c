"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._api.references import ref as ref
from shmarray._pickling.frozen import whole_value as _rebuild  # noqa: F401
