"""Paths that pickles name. There is no code here: see `_pickling/frozen.py`."""

import sys

import shmarray
import shmarray._interop  # Whoever receives a reference can then send it on.

# The first release pickled its public calls under the modules that defined them.
for _module in ("constructors", "finding", "inspection", "moving", "neighbours", "sharing"):
    sys.modules[f"{__name__}.{_module}"] = shmarray
