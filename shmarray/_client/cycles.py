"""Values that only garbage still holds.

An object with a reference cycle is freed by Python's collector, which counts objects and not their bytes. So it may
leave many replaced models in memory. A full collection is slow, and we ask for one only where it is likely to help.
"""

import gc
import weakref

from shmarray._client import Mapping, Store
from shmarray._client.mapping import Mappings
from shmarray._core import core
from shmarray._os import process


class NamedObjects(process.State):
    is_inherited = True

    def __init__(self) -> None:
        # By store and name: the object that this process got last.
        self.latest = core.WeakTable[tuple[Store, str], Mapping]()
        self.replaced = core.WeakTable[int, Mapping]()
        # A program usually still has the last object while it gets the next, and it may keep more on purpose.
        self.tolerated = 1


def note(name: str, value: Mapping) -> Mapping:
    """This process has got the value under `name`. If those that it replaced are piling up, collect them."""
    if value.descriptor.pickle is None:
        return value
    objects = process.current[NamedObjects]
    last, objects.latest[value.store, name] = objects.latest.get((value.store, name)), value
    if last is not None and last.id != value.id:
        objects.replaced[id(last)] = last
        del last
        if objects.replaced.count() > objects.tolerated:
            gc.collect()
            objects.tolerated = max(2 * objects.replaced.count() - 1, 1)
    return value


def collect(store: Store, name: str | None = None) -> bool:
    """Before a call is refused for that name, or with None for lack of room. Whether it freed any object."""
    if suspects := list(map(weakref.ref, _objects(store, name))):
        gc.collect()
    return any(reference() is None for reference in suspects)


def _objects(store: Store, name: str | None) -> list[Mapping]:
    found = (
        process.current[Mappings].all() if name is None else [process.current[NamedObjects].latest.get((store, name))]
    )
    return [value for value in found if value is not None and value.descriptor.pickle is not None]
