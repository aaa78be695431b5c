"""Hugging Face's `datasets`: what a cache must look at to tell one from another."""

from collections.abc import Callable
from typing import Any

import datasets

from shmarray._interop import private

_MAPPED = private.find(datasets, "table.MemoryMappedTable", ())
_JOINED = private.find(datasets, "table.ConcatenationTable", ())
_TABLE = private.find(datasets, "table.Table", ())


def parts_of(obj: Any, in_file: Callable[[int, int], object]) -> dict[str, Any] | None:
    """None if its pickle says as much. `in_file` identifies the file that a range of addresses is mapped from."""
    if isinstance(obj, datasets.Dataset):
        # The fingerprint misses a file that was written again, and is random where a function cannot be pickled.
        return {name: value for name, value in vars(obj).items() if name != "_fingerprint"}
    if not isinstance(obj, _TABLE):
        return None
    # The metadata has that fingerprint too.
    schema = obj.table.schema.remove_metadata()
    if isinstance(obj, _JOINED):
        return {"schema": schema, "blocks": obj.blocks}
    # Its file and what has been done to that since, because a large one has millions of buffers.
    if isinstance(obj, _MAPPED) and (replays := private.find(obj, "replays")) is not None:
        buffers = [buffer for column in obj.table.columns if column.num_chunks for buffer in column.chunk(0).buffers()]
        places = (in_file(buffer.address, buffer.address + buffer.size) for buffer in buffers if buffer)
        if (place := next(filter(None, places), None)) is not None:
            steps = [step for step in replays if step[0] != "replace_schema_metadata"]
            return {"schema": schema, "file": place, "steps": steps}
    return {"schema": schema, "columns": [column.chunks for column in obj.table.columns]}
