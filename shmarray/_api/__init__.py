"""The public calls. Each checks its arguments and calls down."""

# Other libraries' adapters must be in place before any value is made or attached.
import shmarray._interop  # noqa: F401
from shmarray._api.arguments import NO_KEEP as NO_KEEP, Keep as Keep
