"""The public calls. Each checks its arguments and calls down."""

# First, because NumPy loads up to a fifth slower from deep inside nested imports.
import numpy  # noqa: F401

# Its hooks must be in place before any value is made or attached.
import shmarray._pickling  # noqa: F401
from shmarray._api.arguments import NO_KEEP as NO_KEEP, Keep as Keep
