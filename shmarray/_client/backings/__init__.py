"""Backings: the places where a value's bytes can live.

To add one:

1. Give `Descriptor` a field that says where the bytes are, and a feature for its `needs`, so that earlier releases
   refuse such values.
2. Write a subclass of `Backing` in a file of its own.
3. Return it for such a descriptor from `attachment.host_backing`.
4. To make such a value, pass the backing to `Table`.

Names, holders and freeing need no change, because every value has an entry under segments/ wherever its bytes are.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from shmarray._client import Mapping, Mode, Store
from shmarray._client.connection import Answer
from shmarray._client.pages import Piece
from shmarray._core import core
from shmarray._store import protocol
from shmarray._store.descriptor import Descriptor


class Draft(NamedTuple):
    """A new segment that is held and committed, and has no name yet."""

    mapping: Mapping
    file: core.Handle
    # Whether the client made it by itself. If not, the daemon may not yet have closed its copy of `file`.
    is_direct: bool = False


class Backing(abc.ABC):
    # The GPU that has the bytes, or None if the host can read them.
    device: int | None = None
    # Each array begins at a multiple of this.
    alignment = 64

    def describe(self, descriptor: Descriptor) -> None:  # noqa: B027
        """Write in a new value's descriptor what `attach` will need."""

    @abc.abstractmethod
    def allocate(
        self, store: Store, request: protocol.Create, descriptor: Descriptor, trailer: bytes, pieces: Sequence[Piece]
    ) -> Draft:
        """Get the segment from the daemon, commit its memory, copy `pieces` in, and write the trailer."""

    @abc.abstractmethod
    def attach(
        self, store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int, answer: Answer | None
    ) -> Mapping:
        """Map a segment that is held through `fd`. `answer` is the daemon's, if the file came from it."""
