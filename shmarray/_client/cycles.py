"""Values that only garbage still holds.

An object with a reference cycle is freed by Python's collector, which counts objects and not their bytes. So it may
leave many replaced models in memory. A full collection is slow, and we ask for one only where it is likely to help.
"""

import gc
import weakref

from shmarray._client import Mapping, Store
from shmarray._client.mapping import all_references
from shmarray._os import fork, weak

# By store and name: the object that this process got last.
_latest: dict[tuple[Store, str], weakref.ref[Mapping]] = {}
_prune_at = 64
_replaced: list[weakref.ref[Mapping]] = []
# A program usually still has the last object while it gets the next, and it may keep more on purpose.
_tolerated = 1


def note(name: str, value: Mapping) -> Mapping:
    """This process has got the value under `name`. If those that it replaced are piling up, collect them."""
    global _prune_at, _tolerated
    if value.descriptor.pickle is None:
        return value
    with fork.guard:
        if len(_latest) > _prune_at:
            weak.prune_dict(_latest)
            _prune_at = 2 * len(_latest) + 64
        last, _latest[value.store, name] = _latest.get((value.store, name)), weakref.ref(value)
        if last is None or getattr(last(), "id", value.id) == value.id:
            return value
        _replaced.append(last)
        weak.prune_list(_replaced)
    if len(_replaced) > _tolerated:
        gc.collect()
        with fork.guard:
            weak.prune_list(_replaced)
        _tolerated = max(2 * len(_replaced) - 1, 1)
    return value


def collect(store: Store, name: str | None = None) -> bool:
    """Before a call is refused for that name, or with None for lack of room. Whether it freed any object."""
    candidates = all_references() if name is None else [_latest.get((store, name))]
    if suspects := [each for each in candidates if each and _is_object(each())]:
        gc.collect()
    return any(reference() is None for reference in suspects)


def _is_object(value: Mapping | None) -> bool:
    return value is not None and value.descriptor.pickle is not None
