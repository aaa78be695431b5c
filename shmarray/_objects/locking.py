"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._api.finding import lock as lock
from shmarray._client.value_lock import BusyError as _BusyError  # noqa: F401
