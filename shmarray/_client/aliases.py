"""Aliases: named values that this process published over memory that it already had.

The name of an alias lives as long as that memory does here, even if the caller drops what `share` returned. So the
memory's mapping keeps the alias's mapping, until the name is removed.
"""

import weakref

from shmarray._client import Mapping, Store
from shmarray._os import process


class Aliases(process.State):
    is_inherited = True

    def __init__(self) -> None:
        # By store and name: the value's id, and the mappings that own it.
        self.published: dict[tuple[Store, str], tuple[str, list[weakref.ref[Mapping]]]] = {}
        self.clean_at = 8


def add(name: str, value: Mapping, memories: list[Mapping]) -> None:
    aliases = process.current[Aliases]
    with process.guard():
        if len(aliases.published) >= aliases.clean_at:
            _release_lost_names(aliases)
        release(value.store, name)
        aliases.published[value.store, name] = value.id, list(map(weakref.ref, memories))
        for memory in memories:
            if memory.aliases is None:
                memory.aliases = {}
            memory.aliases[name] = value


def release(store: Store, name: str, unless: str | None = None) -> None:
    """Stop keeping this name's alias alive, unless its id is `unless`. For a name that is removed or replaced."""
    if (store, name) not in (published := process.current[Aliases].published):
        return
    with process.guard():
        segment, memories = published.get((store, name), (unless, ()))
        if segment != unless:
            for reference in memories:
                if (memory := reference()) is None or not memory.aliases:
                    continue
                memory.aliases.pop(name, None)
            published.pop((store, name), None)


def _release_lost_names(aliases: Aliases) -> None:
    """Other processes may have unlinked or replaced a name without telling this one."""
    for store, name in list(aliases.published):
        directory = store.opened()
        release(store, name, unless=directory.resolve(name) if directory else None)
    aliases.clean_at = 2 * len(aliases.published) + 8
