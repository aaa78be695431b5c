"""Arrow's IPC files, which are Feather's version 2; its IPC streams; and Feather's version 1."""

import contextlib
import functools
import io
import itertools
from typing import Any

import numpy as np

from shmarray import _extras as extras
from shmarray._arrays import Array, layout
from shmarray._errors import FormatError
from shmarray._formats import tables, targets
from shmarray._formats.sources import Contents, Request, Source

MAGICS = (b"ARROW1", b"FEA1")
_COMPRESSED = "it is compressed or must be converted; save it uncompressed, as `save` does, or load it without `mmap`"


def read(source: Source) -> Contents:
    tables.prepare(request := source.request)
    if request.mode == "r+":
        request.refuse_mapping("a table cannot be changed in place, so writes would not reach it; use mode 'r'")
    if request.mode is None and request.framework == "polars" and source.read(0, 6) == MAGICS[0]:
        return Contents({}, lambda _: _load_with_polars(source))
    if request.mode is None:
        return Contents({}, lambda _: _load(source.whole(), request))
    return Contents({"": source.array(0, (source.size,), np.dtype(np.uint8))}, functools.partial(_map, request))


def _open(data: Array) -> tuple[Any, Any]:
    """A reader of the whole, and the record batches one at a time."""
    pyarrow, start = extras.require("pyarrow"), data[:6].tobytes()
    if start.startswith(MAGICS[1]):
        reader = extras.require("pyarrow.feather").read_table(pyarrow.BufferReader(data.data)).to_reader()
    elif start == MAGICS[0]:
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(data))
        return reader, map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(data))
    return reader, reader


def _load(data: Array, request: Request) -> Any:
    pyarrow = extras.require("pyarrow")
    with tables.reading():
        reader, _ = _open(data)
        columns = tables.columns(request, reader.schema)
        if columns and data[:6].tobytes() == MAGICS[0]:
            # So that the others are not decompressed.
            wanted = [index for index, name in enumerate(reader.schema.names) if name in columns]
            options = pyarrow.ipc.IpcReadOptions(included_fields=wanted)
            reader = pyarrow.ipc.open_file(pyarrow.py_buffer(data), options=options)
        (table := reader.read_all()).validate()
        return tables.for_framework(tables.select(table, columns), request)


def _load_with_polars(source: Source) -> Any:
    """It writes types that pyarrow does not know."""
    polars, file = extras.require("polars"), io.BytesIO(source.whole().data)
    with tables.reading():
        if source.request.keys is None:
            return polars.read_ipc(file)
        keys = source.request.chosen(names := list(polars.read_ipc_schema(file)))
        file.seek(0)
        frame = polars.read_ipc(file, columns=tables.positions(keys, names) or None)
        return polars.DataFrame([frame.get_column(key) for key in keys])


def _map(request: Request, arrays: dict[str, Array]) -> Any:
    (data,), found = arrays.values(), []
    low, high = layout.byte_range(data)
    with tables.reading():
        reader, batches = _open(data)
        columns = tables.columns(request, reader.schema)
        for batch in batches:
            batch.validate()
            buffers = itertools.chain.from_iterable(map(_buffers, batch.columns))
            # A buffer of a few bytes may be one that Arrow has made up for an empty column.
            if any(each and each.size > 8 and not low <= each.address < high for each in buffers):
                request.refuse_mapping(_COMPRESSED)
            found.append(batch)
        table = extras.require("pyarrow").Table.from_batches(found, reader.schema)
        return tables.for_framework(tables.select(table, columns), request)


def _buffers(column: Any) -> list[Any]:
    return [*column.buffers(), *(column.dictionary.buffers() if hasattr(column, "dictionary") else ())]


def write(target: targets.Target, obj: Any) -> None:
    pyarrow = extras.require("pyarrow")
    unreadable = pyarrow.BaseExtensionType, pyarrow.DictionaryType
    with tables.library_errors("a Feather file cannot hold this"):
        table = tables.with_room_for_categories(tables.as_table(obj, "a Feather file"))
        # A file has one dictionary for each column. Arrow cannot join every kind, but its chunks may have the same.
        for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
            if pyarrow.types.is_dictionary(field.type) and isinstance(field.type.value_type, unreadable):
                raise FormatError(f"Arrow cannot read back the categories of {field.name!r}; save it as .shmarray")
            with contextlib.suppress(pyarrow.ArrowNotImplementedError, pyarrow.ArrowInvalid):
                table = table.set_column(number, field, column.unify_dictionaries())
        with pyarrow.ipc.new_file(pyarrow.PythonFile(target, "w"), table.schema) as writer:
            writer.write_table(table)
