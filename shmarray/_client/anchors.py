"""Values that this process published over memory that it already had.

Such a name lives as long as that memory does here, even if the caller drops what `share` returned. So the
memory's mapping owns the value's, until the name goes.
"""

import weakref

from shmarray._client.mapping import Mapping
from shmarray._client.store import Store
from shmarray._os import fork

# By store and name: the value's id, and the mappings that own it.
_anchored: dict[tuple[Store, str], tuple[str, list[weakref.ref[Mapping]]]] = {}
_clean_at = 8


def add(name: str, value: Mapping, memories: list[Mapping]) -> None:
    with fork.guard:
        if len(_anchored) >= _clean_at:
            _release_lost_names()
        release(value.store, name)
        _anchored[value.store, name] = value.id, list(map(weakref.ref, memories))
        for memory in memories:
            if memory.anchors is None:
                memory.anchors = {}
            memory.anchors[name] = value


def release(store: Store, name: str, unless: str | None = None) -> None:
    """Call it when the name is removed, or given to the value whose id is `unless`."""
    with fork.guard:
        segment, memories = _anchored.get((store, name), (unless, ()))
        if segment != unless:
            for reference in memories:
                if (memory := reference()) is not None and memory.anchors:
                    memory.anchors.pop(name, None)
            _anchored.pop((store, name), None)


def _release_lost_names() -> None:
    """Other processes unlink and replace too, and say nothing."""
    global _clean_at
    for store, name in list(_anchored):
        directory = store.opened()
        release(store, name, unless=directory.resolve(name) if directory else None)
    _clean_at = 2 * len(_anchored) + 8
