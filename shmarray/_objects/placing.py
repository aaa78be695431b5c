"""Bringing an object's arrays onto GPUs, in one allocation for each."""

from shmarray._arrays import copying, places
from shmarray._arrays.layout import Array
from shmarray._client import creation
from shmarray._client.mapping import Mapping
from shmarray._client.store import Store
from shmarray._objects import values
from shmarray._objects.table import Table


def onto_gpus(store: Store, leaves: list[Array], found: list[places.Place | None], targets: list[int | None]) -> None:
    """Replace each of `leaves` that has a GPU as its target, and no place there yet, by a shared copy."""
    for device in set(targets) - {None}:
        indices = [index for index, target in enumerate(targets) if target == device and found[index] is None]
        if indices:
            for index, copy in zip(indices, _copies(store, [leaves[i] for i in indices], device), strict=True):
                leaves[index], found[index] = copy, places.locate(copy)


def _copies(store: Store, arrays: list[Array], device: int | None) -> list[Array]:
    table = Table(on_gpu=True)
    for array in arrays:
        table.add(array)

    def finish(memory: Mapping) -> list[Array]:
        copies = [places.array_at(memory, memory, entry) for entry in table.entries]
        for index, source in table.strided.items():
            copying.copy(copies[index], source)
        return copies

    return creation.create(store, values.describe_bytes(table.size, device), creation.Naming(), (), finish)[1]
