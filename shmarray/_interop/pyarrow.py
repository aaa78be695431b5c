"""pyarrow. Its objects hand their buffers to pickle by themselves."""

import contextlib
from typing import Any

import numpy as np
import pyarrow

from shmarray._arrays import places
from shmarray._pickling import Adapter, Options, adapters


class _Array(Adapter):
    def take_apart(self, obj: Any, options: Options) -> Any:
        # A slice has all the buffers of its parent. Not every release can measure and join every type.
        with contextlib.suppress(pyarrow.ArrowException):
            if options.elements_only and obj.nbytes < obj.get_total_buffer_size() // 2:
                return pyarrow.concat_arrays([obj]).__reduce__()
        return NotImplemented


class _Buffer(Adapter):
    def send(self, obj: Any) -> Any:
        if obj.is_cpu and places.locate(array := np.frombuffer(obj, np.uint8)) is not None:
            return pyarrow.py_buffer, (array,)
        return NotImplemented


adapters.register(pyarrow.Array, _Array())
adapters.register(pyarrow.Buffer, _Buffer())
# It speaks DLPack, and would otherwise come back as a NumPy array.
adapters.register(pyarrow.Tensor, adapters.OTHER)
