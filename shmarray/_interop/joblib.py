"""joblib has picklers of its own. If they are not where we look, joblib copies arrays as it does without us."""

import functools
import sys
from typing import Any

from shmarray import _extras
from shmarray._interop import private
from shmarray._pickling import transit


def _teach_loky(name: str) -> None:
    module = sys.modules[name]
    dump, current_pickler = private.find(module, "dump"), private.find(module, "get_loky_pickler")
    if dump is None or current_pickler is None:
        return

    # At each dump, because `set_loky_pickler` makes a new class.
    @functools.wraps(dump)
    def taught_dump(*args: Any, **kwargs: Any) -> Any:
        transit.teach(current_pickler())
        return dump(*args, **kwargs)

    module.dump = taught_dump  # type: ignore[attr-defined]


_LOKY = "joblib.externals.loky.backend.reduction"
_extras.after_import(_LOKY, lambda: _teach_loky(_LOKY))
_extras.after_import(
    "joblib.pool", lambda: transit.teach(private.find(sys.modules["joblib.pool"], "CustomizablePickler"))
)
