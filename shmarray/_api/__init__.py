"""The public calls. Each checks its arguments and calls down."""

# First, because NumPy's import takes up to a fifth longer at the bottom of a long chain of ours.
import numpy  # noqa: F401

# Other libraries' adapters must be in place before any value is made or attached.
import shmarray._interop  # noqa: F401
from shmarray._api.arguments import NO_KEEP as NO_KEEP, Keep as Keep
