"""A path that pickles name. See `_pickling/frozen.py`."""

from shmarray._api.views import view as view
