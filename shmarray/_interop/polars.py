"""polars, whose own pickling copies everything into bytes. Its columns go as the Arrow arrays that they are."""

import functools
import importlib.util
import operator
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import polars

from shmarray._errors import PrivateCopyWarning
from shmarray._interop.adapter import OTHER, Adapter, Options


def _as_table(series: Any) -> Any:
    """None if polars would not read it back as it is, without a copy."""
    import pyarrow

    if series.dtype == polars.Object:
        return None
    try:
        # One at a time, or polars would join the chunks. A table keeps the metadata that polars puts in a field.
        table = pyarrow.concat_tables(pyarrow.table(chunk.to_frame("values")) for chunk in series.get_chunks())
    except pyarrow.ArrowException:
        return None
    # A category's number means something only in this process.
    return None if "dictionary<" in str(table.schema.types[0]) else table


class _Call:
    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class _Series(Adapter):
    is_tabular = True

    def for_class(self, cls: type) -> Adapter:
        return self if cls is polars.Series else OTHER

    def take_apart(self, obj: Any, options: Options) -> Any:
        if "pyarrow" not in sys.modules and importlib.util.find_spec("pyarrow") is None:
            if options.is_stored:
                message = (
                    "each process gets its own copy of polars data; install shmarray's `polars` extra, for pyarrow"
                )
                warnings.warn(message, PrivateCopyWarning, stacklevel=1)
            return NotImplemented
        if obj.dtype == polars.Enum:
            # As a list, since its own pickle has a Series, which would count as data.
            dtype = _Call(polars.Enum, obj.dtype.categories.to_list())
            # polars 2 has moved this from `cast`.
            if hasattr(obj.cat, "to"):
                return operator.methodcaller("to", dtype), (_Call(getattr, obj.to_physical(), "cat"),)
            return polars.Series.cast, (obj.to_physical(), dtype)
        if (table := _as_table(obj)) is None:
            return NotImplemented
        frame = _Call(functools.partial(polars.from_arrow, rechunk=False), table)
        series = _Call(polars.DataFrame.to_series, frame)
        if obj.flags["SORTED_ASC"] or obj.flags["SORTED_DESC"]:
            series = _Call(operator.methodcaller("set_sorted", descending=obj.flags["SORTED_DESC"]), series)
        return polars.Series.alias, (series, obj.name)

    def send(self, obj: Any) -> Any:
        return self.take_apart(obj, Options()) if _is_shared(obj) else NotImplemented


def _is_shared(series: Any) -> bool:
    if "pyarrow" not in sys.modules:
        return False
    table = _as_table(series.to_physical() if series.dtype == polars.Enum else series)
    if table is None:
        return False
    from shmarray._interop.pyarrow import has_shared_buffer

    return has_shared_buffer(table.column(0).chunks)


class _Frame(Adapter):
    is_tabular = True

    def for_class(self, cls: type) -> Adapter:
        return self if cls is polars.DataFrame else OTHER

    def keys(self, obj: Any) -> Iterable[object]:
        return obj.columns  # type: ignore[no-any-return]

    def take_apart(self, obj: Any, options: Options) -> Any:
        return (polars.DataFrame, (obj.to_dict(),)) if obj.width else NotImplemented

    def send(self, obj: Any) -> Any:
        return self.take_apart(obj, Options()) if any(map(_is_shared, obj.get_columns())) else NotImplemented


ADAPTERS = {polars.Series: _Series(), polars.DataFrame: _Frame()}
