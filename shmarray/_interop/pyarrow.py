"""pyarrow. Its objects hand their buffers to pickle by themselves, but a slice hands over all of its parent's."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow

from shmarray._arrays import places
from shmarray._interop.adapter import OTHER, Adapter, Options

# For the types that point into any number of buffers. pyarrow has them since its version 16.
_WITHOUT_VIEWS = {"string_view": pyarrow.large_string(), "binary_view": pyarrow.large_binary()}
_LONGEST_INLINE_VIEW = 12


def has_shared_buffer(chunks: Iterable[Any]) -> bool:
    buffers = (buffer for chunk in chunks for buffer in chunk.buffers() if buffer and buffer.is_cpu)
    return any(places.locate(np.frombuffer(buffer, np.uint8)) for buffer in buffers)


class _Tabular(Adapter):
    is_tabular = True


class _Array(_Tabular):
    def take_apart(self, obj: Any, options: Options) -> Any:
        if isinstance(obj, pyarrow.DictionaryArray):
            # So that its two arrays are each seen.
            return _from_dictionary, (obj.indices, obj.dictionary, None, obj.type.ordered, False, False)
        buffers = [buffer for buffer in obj.buffers() if buffer]
        if (slices := options.slices) is None or not buffers or not all(buffer.is_cpu for buffer in buffers):
            return NotImplemented
        if options.may_refer and any(options.can_refer(np.frombuffer(each, np.uint8)) for each in buffers):
            return NotImplemented
        ranges = [(buffer.address, buffer.address + buffer.size) for buffer in buffers]
        # Not every release can measure and join every type.
        with contextlib.suppress(pyarrow.ArrowException):
            if not slices.is_decided:
                slices.add(obj, ranges, _visible_bytes(obj))
            elif slices.should_cut(ranges):
                return _cut(obj).__reduce__()
        return NotImplemented


_from_dictionary = pyarrow.DictionaryArray.from_arrays


def _visible_bytes(array: Any) -> int:
    """Without any dictionary inside it, which a cut would keep."""
    if str(array.type) in _WITHOUT_VIEWS:
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return 16 * len(array) + int(lengths[lengths > _LONGEST_INLINE_VIEW].sum())
    if isinstance(array, pyarrow.ExtensionArray):
        return _visible_bytes(array.storage)
    # `nbytes` crashes on a union that has no buffer, as an empty one from a file has.
    if _without_views(array.type) != array.type or _has(array.type, pyarrow.UnionType):
        return _own_bytes(_cut(array))
    return int(array.nbytes - max(array.get_total_buffer_size() - _own_bytes(array), 0))


def _has(kind: Any, cls: type) -> bool:
    """Whether a type of that class is anywhere in it."""
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _has(kind.storage_type, cls)
    if isinstance(kind, pyarrow.DictionaryType):
        return _has(kind.value_type, cls)
    return isinstance(kind, cls) or any(_has(kind.field(index).type, cls) for index in range(kind.num_fields))


def _own_bytes(array: Any) -> int:
    return sum({buffer.address: buffer.size for buffer in array.buffers() if buffer}.values())


def _cut(array: Any) -> Any:
    if isinstance(array, pyarrow.ExtensionArray):
        return array.type.wrap_array(_cut(array.storage))
    # Joining would keep all of a dense union's children.
    is_dense = _has(array.type, pyarrow.DenseUnionType)
    array = array.take(np.arange(len(array))) if is_dense else pyarrow.concat_arrays([array])
    return array if (plain := _without_views(array.type)) == array.type else array.cast(plain).cast(array.type)


def _without_views(kind: Any) -> Any:
    fields = [kind.field(index) for index in range(kind.num_fields)]
    fields = [field.with_type(_without_views(field.type)) for field in fields]
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(fields)
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(*fields[0].type, kind.keys_sorted)
    if pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(*fields)
    if pyarrow.types.is_list(kind) or pyarrow.types.is_fixed_size_list(kind):
        return pyarrow.list_(*fields, getattr(kind, "list_size", -1))
    return _WITHOUT_VIEWS.get(str(kind), kind)


class _Buffer(Adapter):
    def send(self, obj: Any) -> Any:
        if obj.is_cpu and places.locate(array := np.frombuffer(obj, np.uint8)) is not None:
            return pyarrow.py_buffer, (array,)
        return NotImplemented


class _Table(_Tabular):
    def keys(self, obj: Any) -> Iterable[object]:
        return obj.schema.names  # type: ignore[no-any-return]


ADAPTERS = {
    pyarrow.Array: _Array(),
    pyarrow.ChunkedArray: _Tabular(),
    pyarrow.Buffer: _Buffer(),
    pyarrow.Table: _Table(),
    pyarrow.RecordBatch: _Table(),
    # It speaks DLPack, and would otherwise come back as a NumPy array.
    pyarrow.Tensor: OTHER,
}
