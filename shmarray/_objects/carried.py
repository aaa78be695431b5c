"""An exception on its way to another process."""

import pickle
import traceback
from collections.abc import Callable


class Carried:
    """It always unpickles, even if the exception does not."""

    def __init__(self, error: BaseException) -> None:
        self._text = "".join(traceback.format_exception(error))
        try:
            # An exit or a Ctrl-C is meant for its own process.
            self._pickled = pickle.dumps(error) if isinstance(error, Exception) else b""
        except Exception:
            self._pickled = b""

    def rebuild(self, kind: Callable[[str], Exception], where: str) -> Exception:
        """The exception, caused by a `kind` that has its traceback; or failing that, the cause alone."""
        cause = kind(f"{where}:\n{self._text}")
        try:
            error: Exception = pickle.loads(self._pickled)
        except Exception:
            return cause
        error.__cause__ = cause
        return error
