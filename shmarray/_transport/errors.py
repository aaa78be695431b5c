"""Apart from the other errors, which the daemon imports, because this one needs the `queue` module."""

import queue

from shmarray._errors import Error

# Python has it since 3.13.
_STANDARD = [queue.ShutDown] if hasattr(queue, "ShutDown") else []


class ShutDownError(Error, EOFError, *_STANDARD):  # type: ignore[misc]
    """`shutdown` has ended the stream. A reader gets this only after the last message."""

    __module__ = "shmarray"
