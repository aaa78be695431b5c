"""Other libraries' picklers. If one is not where we look, that library copies arrays as it does without us."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from shmarray import _extras
from shmarray._interop import private

# By module: the classes that pickle only for another process.
_SENDERS = {
    "billiard.reduction": "ForkingPickler",
    "joblib.pool": "CustomizablePickler",
    "multiprocess.reduction": "ForkingPickler",
}
_LOKYS = ("joblib.externals.loky.backend.reduction", "loky.backend.reduction")
# These also write files. But a wrapper, such as gymnasium's, may use one while a sender is pickling that wrapper.
_GENERAL = ("cloudpickle", "dill", "joblib.externals.cloudpickle")


def _teach(teach: Callable[..., None], module: str, name: str, *, is_sender: bool) -> None:
    if (pickler := private.find(sys.modules[module], name)) is not None:
        teach(pickler, is_sender=is_sender)


def _teach_loky(teach: Callable[..., None], name: str) -> None:
    module = sys.modules[name]
    dump, current_pickler = private.find(module, "dump"), private.find(module, "get_loky_pickler")
    if dump is None or current_pickler is None:
        return

    # At each dump, because `set_loky_pickler` makes a new class.
    @functools.wraps(dump)
    def taught_dump(*args: Any, **kwargs: Any) -> Any:
        teach(current_pickler())
        return dump(*args, **kwargs)

    module.dump = taught_dump  # type: ignore[attr-defined]


def hook(teach: Callable[..., None]) -> None:
    for module, name in _SENDERS.items():
        _extras.after_import(module, functools.partial(_teach, teach, module, name, is_sender=True))
    for module in _GENERAL:
        _extras.after_import(module, functools.partial(_teach, teach, module, "Pickler", is_sender=False))
    for module in _LOKYS:
        _extras.after_import(module, functools.partial(_teach_loky, teach, module))
