"""What pandas records in each Parquet part about its columns and its index, joined for the whole folder."""

import functools
import itertools
import json
from collections.abc import Container
from typing import Any

from shmarray import _extras as extras
from shmarray._formats.parts import Part

_KEY = b"pandas"
_NO_NAME_IN_DASK = "__null_dask_index__"


class PandasNotes:
    def __init__(self, parts: list[Part]) -> None:
        self._metadata, parse = parts[0].schema.metadata or {}, functools.cache(json.loads)
        self._of = {part: parse((part.schema.metadata or {}).get(_KEY, "{}")) for part in parts}
        distinct = list({id(notes): notes for notes in self._of.values() if notes}.values())
        # The labels of `DataFrame()` are a range, which the other parts' labels are not.
        empty = distinct[0] | {"column_indexes": []} if distinct else {}
        self._first = next((notes for notes in distinct if notes.get("columns")), empty)
        self.columns: dict[str, dict[str, Any]] = {}
        for notes in distinct:
            self.columns |= {name: each for name, each in _columns_in(notes).items() if name not in self.columns}
        indexes = [notes["index_columns"] for notes in distinct]
        stored = (index for index in indexes if index and isinstance(index[0], str))
        # The names of its columns, or the description of a range.
        self.index: list[Any] = next(stored, []) or self._joined_range() or next(iter(indexes), [])
        # The columns that may have nulls where pandas expects none.
        self._with_gaps = {key for part in parts for key in part.partitions}

    def range_of(self, part: Part) -> range | None:
        """Its index, if that is a range. pandas gives each partition the range of the whole frame, which is not."""
        match self._of[part].get("index_columns"):
            case [{"start": start, "stop": stop, "step": step}] if len(range(start, stop, step)) == part.rows:
                return range(start, stop, step)
        return None

    def _joined_range(self) -> list[Any]:
        """If each part's range goes on where the last one ended."""
        ranges = [each for part in self._of if (each := self.range_of(part)) is not None]
        if len(ranges) < len(self._of) or any(
            (a.stop, a.step) != (b.start, b.step) for a, b in itertools.pairwise(ranges)
        ):
            return []
        return [self._first["index_columns"][0] | {"stop": ranges[-1].stop}]

    def choose(self, field: Any, parts: list[Part]) -> None:
        """Describe a column as a part does that has it with this type. Another's dtype might not hold its values."""
        fitting = [part for part in parts if part.schema.field(field.name).type == field.type]
        if len(fitting) < len(self._of):
            self._with_gaps.add(field.name)
        if field.name in self.columns:
            found = filter(None, (_columns_in(self._of[part]).get(field.name) for part in fitting))
            self.columns[field.name] = next(found, {}) or self._as(field.name, "object")

    def _as(self, name: str, dtype: str) -> dict[str, Any]:
        described = self.columns.get(name, {"name": name, "field_name": name})
        return described | {"pandas_type": "object", "numpy_type": dtype, "metadata": None}

    def metadata(self) -> dict[bytes, bytes]:
        """For the schema of the whole."""
        return self._with(self.columns) if self._first else self._metadata

    def metadata_for_frame(self, table: Any, partitions: Container[str]) -> dict[bytes, bytes]:
        columns, is_integer = dict(self.columns), extras.require("pyarrow").types.is_integer
        for field in table.schema:
            if field.name in partitions:
                # It is categorical now, which pandas cannot convert to a dtype such as Int64.
                columns[field.name] = self._as(field.name, "object")
            elif field.name in self._with_gaps and is_integer(field.type) and table[field.name].null_count:
                # It would become floats, which round large integers.
                columns[field.name] = self._as(field.name, str(field.type).replace("u", "U").replace("i", "I"))
        if _NO_NAME_IN_DASK in columns:
            columns[_NO_NAME_IN_DASK] = columns[_NO_NAME_IN_DASK] | {"name": None}
        return self._with(columns)

    def _with(self, columns: dict[str, dict[str, Any]]) -> dict[bytes, bytes]:
        notes = self._first | {"index_columns": self.index, "columns": list(columns.values())}
        is_same = notes == next(iter(self._of.values()))
        return self._metadata if is_same else self._metadata | {_KEY: json.dumps(notes).encode()}


def _columns_in(notes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {each.get("field_name", each["name"]): each for each in notes.get("columns", ())}
