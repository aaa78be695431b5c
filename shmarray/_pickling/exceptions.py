"""An exception on its way to another process."""

import pickle
import traceback
from collections.abc import Callable


class RemoteError:
    """This can always be unpickled, even if the exception inside cannot."""

    def __init__(self, error: BaseException) -> None:
        self._text = "".join(traceback.format_exception(error))
        try:
            # An exit or a Ctrl-C is meant for its own process.
            self._pickled = pickle.dumps(error) if isinstance(error, Exception) else b""
        except Exception:
            self._pickled = b""

    def rebuild(self, kind: Callable[[str], Exception], where: str) -> Exception:
        """The exception, with a `kind` that has its traceback as the cause. If it cannot be unpickled, the cause."""
        cause = kind(f"{where}:\n{self._text}")
        try:
            error: Exception = pickle.loads(self._pickled)
        except Exception:
            return cause
        # With tblib they would be unpickled too, with frames that keep the caller's in a cycle.
        error.__traceback__ = error.__context__ = None
        error.__cause__ = cause
        return error
