"""Where shmarray reaches into other libraries. Each hook acts only on shared memory."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

from shmarray._objects import extras, transit


def install() -> None:
    transit.teach(ForkingPickler)
    extras.after_import("torch.storage", _guard_storages)
    extras.after_import("joblib.externals.loky.backend.reduction", _teach_loky)
    extras.after_import("joblib.pool", _teach_joblib_pool)


def _guard_storages(module: ModuleType) -> None:
    """`share_memory_` would move a storage into torch's own shared memory, and unmap ours under its views."""

    def unless_ours(name: str, answer: Callable[[Any], object]) -> None:
        original = getattr(module.UntypedStorage, name)

        @functools.wraps(original)
        def method(storage: Any, *args: Any, **kwargs: Any) -> object:
            from shmarray._objects import tensors

            return answer(storage) if tensors.is_ours(storage) else original(storage, *args, **kwargs)

        setattr(module.UntypedStorage, name, method)

    unless_ours("share_memory_", lambda storage: storage)
    unless_ours("is_shared", lambda _: True)


# joblib has picklers of its own. If they are not where they were, joblib is left to copy as it always did.


def _teach_loky(module: ModuleType) -> None:
    dump, current_pickler = getattr(module, "dump", None), getattr(module, "get_loky_pickler", None)
    if dump is None or current_pickler is None:
        return

    # At each dump, because `set_loky_pickler` makes a new class.
    @functools.wraps(dump)
    def taught_dump(*args: Any, **kwargs: Any) -> Any:
        transit.teach(current_pickler())
        return dump(*args, **kwargs)

    module.dump = taught_dump  # type: ignore[attr-defined]


def _teach_joblib_pool(module: ModuleType) -> None:
    transit.teach(getattr(module, "CustomizablePickler", None))
