"""Getting a new segment from a backing. Only `Table.allocate` calls this."""

from collections.abc import Sequence

from shmarray._client import Store, cycles
from shmarray._client.attachment import wait_if_name_was_dropped
from shmarray._client.backings import Backing, Draft
from shmarray._client.creation import Naming, add_hold
from shmarray._client.pages import Piece
from shmarray._client.store import wait_for_late_frees
from shmarray._errors import ExistsError, StoreFullError
from shmarray._store import holds, protocol, trailer
from shmarray._store.descriptor import Descriptor


def allocate(
    store: Store,
    descriptor: Descriptor,
    backing: Backing,
    naming: Naming,
    pieces: Sequence[Piece],
    *,
    zeroed: bool,
) -> Draft:
    """A new segment with `pieces` copied in. It is refused at once if the name that it is meant for is taken.

    The caller must hold the segments that `descriptor` refers to. Only host memory can be `zeroed`.
    """
    backing.describe(descriptor)
    tail, size = trailer.build(descriptor, naming.name, naming.keep), descriptor.size
    wanted = size + len(tail), None if naming.replace else naming.name, 0 if zeroed else size
    try:
        draft = backing.allocate(store, protocol.Create(*wanted), descriptor, tail, pieces)
    except (ExistsError, StoreFullError) as error:
        if isinstance(error, ExistsError):
            may_work_now = wait_if_name_was_dropped(store, naming.name or "")
        else:
            may_work_now = cycles.collect(store) | wait_for_late_frees()
        if not may_work_now:
            raise
        draft = backing.allocate(store, protocol.Create(*wanted), descriptor, tail, pieces)
    # After the trailer is written, because the daemon reads there which holds to remove with the segment.
    for part in descriptor.refers:
        add_hold(store, part, holds.PartOf(draft.mapping.id))
    return draft
