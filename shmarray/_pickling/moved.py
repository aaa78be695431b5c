"""Unpickling what was stored before some of our functions moved. If you move one that a pickle names, add a line."""

import io
import pickle
from typing import Any

# By the old path, below `shmarray`.
_MOVED = {
    "_arrays.cupy_arrays.for_user": "_interop.adapters.for_user",
    "_arrays.views.view": "view",
    "_objects.carried.Carried": "_pickling.exceptions.RemoteError",
    "_objects.locking._BusyError": "_client.value_lock.BusyError",
    "_objects.references._rebuild": "_pickling.receiving.whole_value",
    "_objects.tensors.storage_of": "_interop.torch.storage_of",
    "_objects.tensors.typed_storage": "_interop.torch.typed_storage",
    "_objects.transit._array": "_pickling.receiving.array_in",
    "_objects.transit._attach": "_pickling.receiving.attach_segments",
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("shmarray."):
            old = f"{module}.{name}".removeprefix("shmarray.")
            # The rest of `_objects` were public calls.
            if new := _MOVED.get(old, name if old.startswith("_objects.") else None):
                module, _, name = f"shmarray.{new}".rpartition(".")
        return super().find_class(module, name)


def loads(pickled: Any) -> Any:
    try:
        # For a small pickle this is several times as quick.
        return pickle.loads(pickled)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("shmarray."):
            raise
    return Unpickler(io.BytesIO(pickled)).load()
