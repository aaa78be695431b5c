"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._pickling.frozen import (
    torch_storage as storage_of,  # noqa: F401
    torch_typed_storage as typed_storage,  # noqa: F401
)
