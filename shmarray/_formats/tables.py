"""What Parquet and Feather have in common."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shmarray import _extras as extras
from shmarray._errors import Error, FormatError
from shmarray._formats.sources import Request
from shmarray._interop import adapters

FRAMEWORKS = ("pandas", "polars")


@contextlib.contextmanager
def library_errors(problem: str) -> Iterator[None]:
    """The libraries report a damaged file, or a column that they cannot write, with errors of many classes."""
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except BaseException as error:
        # polars' panic is no `Exception`.
        is_failure = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not is_failure or (isinstance(error, OSError) and error.errno is not None):
            raise
        raise FormatError(f"{problem}: {str(error).strip()[:500]}") from None


def reading(what: str = "it") -> contextlib.AbstractContextManager[None]:
    return library_errors(f"{what} is cut short or damaged, or its reader refuses it")


def prepare(request: Request) -> None:
    if request.framework == "torch" or request.device is not None:
        raise FormatError("it holds a table, which loads only on the host and not as tensors")
    pyarrow = extras.require("pyarrow")
    if request.framework == "pandas":
        # This makes pandas register its types. Until then Arrow reads a period as a number.
        pyarrow.array(extras.require("pandas").array([], "period[D]"))


def columns(request: Request, schema: Any) -> list[str] | None:
    """Those to read, or None for all. A pandas frame keeps its index."""
    if request.keys is None:
        return None
    index = stored_index(schema) if request.framework == "pandas" else []
    return list(dict.fromkeys(request.chosen(schema.names) + index))


def stored_index(schema: Any) -> list[str]:
    """The columns that pandas has written for its index. A range has none."""
    return [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if name in schema.names]


def select(table: Any, names: list[str] | None) -> Any:
    """Several columns may have one name."""
    if names is None:
        return table
    return table.select([index for name in names for index in table.schema.get_all_field_indices(name)])


def positions(chosen: list[str], names: list[str]) -> list[int]:
    """For polars, which takes a name such as `*` for a pattern."""
    places = {name: index for index, name in enumerate(names)}
    return [places[name] for name in chosen]


def for_framework(table: Any, request: Request) -> Any:
    if request.framework == "polars":
        return extras.require("polars").from_arrow(table, rechunk=False)
    if request.framework != "pandas":
        return table
    if (metadata := mended_labels(table.schema)) is not None:
        table = table.replace_schema_metadata(metadata)
    if request.mode is None:
        return with_room_for_categories(table).to_pandas()
    # NumPy's columns would be copies. But an index of Arrow's is no DatetimeIndex or PeriodIndex.
    index = stored_index(table.schema)
    frame = table.drop_columns(index).to_pandas(types_mapper=_mapped_dtype)
    if index:
        frame.index = with_room_for_categories(table.select(index)).to_pandas().index
    return frame


def mended_labels(schema: Any) -> dict[bytes, bytes] | None:
    """pyarrow fails on its own notes for labels that are periods or durations, but can convert them from text."""
    notes = schema.pandas_metadata or {}
    odd = [level for level in notes.get("column_indexes", ()) if level.get("pandas_type") in ("period", "timedelta64")]
    for level in odd:
        level["pandas_type"] = "unicode"
    return schema.metadata | {b"pandas": json.dumps(notes).encode()} if odd else None


def _mapped_dtype(kind: Any) -> Any:
    """None for pandas' own types, such as periods, which would otherwise show as numbers."""
    is_own = getattr(kind, "extension_name", "").startswith("pandas.")
    return None if is_own else extras.require("pandas").ArrowDtype(kind)


def with_room_for_categories(table: Any) -> Any:
    """The chunks of a column may together have more categories than the type of its indices can count."""
    pyarrow = extras.require("pyarrow")
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if pyarrow.types.is_dictionary(kind := field.type) and kind.bit_width < 32 and column.num_chunks > 1:
            categories = pyarrow.chunked_array([chunk.dictionary for chunk in column.chunks])
            limit = np.iinfo(kind.index_type.to_pandas_dtype()).max
            if len(categories) > limit and len(categories.unique()) > limit:
                wide = pyarrow.dictionary(pyarrow.int32(), kind.value_type, kind.ordered)
                table = table.set_column(number, field.with_type(wide), column.cast(wide))
    return table


def library_of(obj: object) -> str | None:
    """If it is a table."""
    kinds = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")
    return next((name for name, kind in kinds if isinstance(obj, getattr(sys.modules.get(name), kind, ()))), None)


def as_table(obj: Any, holder: str) -> Any:
    pyarrow, library = extras.require("pyarrow"), library_of(obj)
    if library is None and not isinstance(obj, Mapping):
        raise FormatError(f"{holder} holds a table, a frame or a dict of columns, and this is a {type(obj).__name__}")
    if library is None:
        return pyarrow.table({key: np.asarray(c) if adapters.is_tensor(c) else c for key, c in obj.items()})
    return obj.to_arrow() if library == "polars" else pyarrow.table(obj)
