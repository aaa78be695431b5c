"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._pickling.frozen import (
    array_in as _array,  # noqa: F401
    attach_segments as _attach,  # noqa: F401
)
