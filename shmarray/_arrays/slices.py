"""Choosing between storing a slice with its parent's buffers, as pickle would, and cutting it out of them.

For one slice, copying only its bytes takes less room. For many slices, storing their parent once takes less. Which
is so is known only when all have been seen, so an object that has slices to cut is pickled twice.
"""

import collections

from shmarray._arrays import overlap
from shmarray._arrays.overlap import Range

# A cut must save more than the padding of its buffers.
_ALIGNMENT = 64


class Slices:
    def __init__(self) -> None:
        self._seen: list[tuple[object, list[Range], int]] = []
        self._addresses_to_cut: set[int] | None = None

    @property
    def is_decided(self) -> bool:
        return self._addresses_to_cut is not None

    def add(self, owner: object, buffers: list[Range], visible: int) -> None:
        """In the first pass. `visible` is how many of those bytes it uses, and `owner` keeps them where they are."""
        self._seen.append((owner, buffers, visible))

    def should_cut(self, buffers: list[Range]) -> bool:
        return any(start in (self._addresses_to_cut or ()) for start, _ in buffers)

    def decide(self) -> bool:
        """Decide together for the slices that share a buffer. Returns whether any is to be cut."""
        if not self._seen:
            return False
        users = [index for index, (_, buffers, _) in enumerate(self._seen) for _ in buffers]
        families = list(range(len(self._seen)))

        def family_of(index: int) -> int:
            while families[index] != index:
                families[index] = families[families[index]]
                index = families[index]
            return index

        groups = list(overlap.groups([each for _, buffers, _ in self._seen for each in buffers]))
        for _, members in groups:
            for member in members:
                families[family_of(users[member])] = family_of(users[members[0]])
        saving: collections.Counter[int] = collections.Counter()
        for (start, stop), members in groups:
            saving[family_of(users[members[0]])] += stop - start - _ALIGNMENT
        for index, (_, _, visible) in enumerate(self._seen):
            saving[family_of(index)] -= visible
        self._addresses_to_cut = {
            start
            for index, (_, buffers, _) in enumerate(self._seen)
            for start, _ in buffers
            if saving[family_of(index)] > 0
        }
        return bool(self._addresses_to_cut)
