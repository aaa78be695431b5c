"""pandas. Its columns are NumPy's or Arrow's arrays, which pickle finds by itself, with one exception."""

from typing import Any

import numpy as np
import pandas

from shmarray._arrays import places
from shmarray._interop import private
from shmarray._pickling import Adapter, Options, adapters


class _ArrowColumn(Adapter):
    """Its own pickling joins the chunks into a new buffer first."""

    def take_apart(self, obj: Any, options: Options) -> Any:
        # What pandas has cached about a column must not be stored with it.
        return object.__new__, (type(obj),), vars(obj) | ({"_cache": {}} if "_cache" in vars(obj) else {})

    def send(self, obj: Any) -> Any:
        buffers = (buffer for chunk in obj.__arrow_array__().chunks for buffer in chunk.buffers() if buffer)
        is_shared = any(places.locate(np.frombuffer(buffer, np.uint8)) for buffer in buffers)
        return self.take_apart(obj, Options()) if is_shared else NotImplemented


if (_column := private.find(pandas, "arrays.ArrowExtensionArray")) is not None:
    adapters.register(_column, _ArrowColumn())
