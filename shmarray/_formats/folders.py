"""The one table that a folder's Parquet parts make, though their columns may differ."""

import contextlib
import itertools
import json
from typing import Any

import numpy as np

from shmarray import _extras as extras
from shmarray._errors import FormatError
from shmarray._formats import partitions, tables
from shmarray._formats.pandas_notes import PandasNotes
from shmarray._formats.parts import Part
from shmarray._formats.sources import Request


class Folder:
    def __init__(self, parts: list[Part], request: Request) -> None:
        pyarrow = extras.require("pyarrow")
        self.parts, self._request = parts, request
        self._notes = notes = PandasNotes(parts)
        # Parts are many, and their schemas are few.
        homes: dict[str, list[Part]] = {}
        for schema, run in itertools.groupby(parts, lambda part: part.schema):
            same = list(run)
            for name in schema.names:
                homes.setdefault(name, []).extend(same)
        _require_one_table(parts)
        first = parts[0].schema.remove_metadata()
        self.is_uniform = all(first.equals(part.schema.remove_metadata(), check_metadata=True) for part in parts)
        if not self.is_uniform and (odd := next((part for part in parts if part.footer is None), None)):
            raise FormatError(f"its parts' columns differ, and {odd.name!r} has a type that pyarrow cannot unify")
        # A column that the files have too, as polars writes it, has its true type there.
        keys = [key for key in dict.fromkeys(key for part in parts for key in part.partitions) if key not in homes]
        outline = pyarrow.schema([(name, pyarrow.null()) for name in [*homes, *keys]], notes.metadata())
        chosen = tables.columns(request, outline)
        # For each partition's column: its values, and the place among them of each folder's text.
        self._partitions: dict[str, tuple[Any, dict[str | None, int]]] = {}
        fields = []
        for name in outline.names if chosen is None else chosen:
            if name not in homes:
                fields.append(self._add_partition(name))
            elif self.is_uniform:
                fields.append(first.field(name))
            else:
                fields.append(_unified(name, homes[name], is_everywhere=len(homes[name]) == len(parts)))
                notes.choose(fields[-1], homes[name])
        self.schema = pyarrow.schema(fields, notes.metadata())

    def _add_partition(self, name: str) -> Any:
        pyarrow, for_polars = extras.require("pyarrow"), self._request.framework == "polars"
        texts = [text for text in dict.fromkeys(part.partitions.get(name) for part in self.parts) if text is not None]
        values = partitions.values_of(texts, self._notes.columns.get(name), for_polars=for_polars)
        self._partitions[name] = values, {text: index for index, text in enumerate(texts)}
        # pandas' categories would lose a time zone.
        is_plain = for_polars or getattr(values.type, "tz", None)
        return pyarrow.field(name, values.type if is_plain else pyarrow.dictionary(pyarrow.int32(), values.type))

    def read(self, part: Part, group: int, use_threads: bool) -> Any:
        """One row group, with the schema of the whole."""
        present, rows = set(part.schema.names), part.footer.row_group(group).num_rows
        with part.reading(), part.open() as file:
            table = file.read_row_group(group, [name for name in self.schema.names if name in present], use_threads)
        columns = []
        for field in self.schema:
            if field.name not in present:
                columns.append(self._absent(field, part, group, rows))
            elif (column := table[field.name]).type == field.type:
                columns.append(column)
            else:
                problem = f"the column {field.name!r} of its part {part.name!r} does not fit the others' {field.type}"
                with tables.library_errors(problem):
                    columns.append(_cast(column, field.type))
        return extras.require("pyarrow").Table.from_arrays(columns, schema=self.schema)

    def _absent(self, field: Any, part: Part, group: int, rows: int) -> Any:
        """A column that the file does not have."""
        pyarrow, text = extras.require("pyarrow"), part.partitions.get(field.name)
        if field.name in self._partitions:
            values, places = self._partitions[field.name]
            indices = pyarrow.repeat(pyarrow.scalar(places.get(text), pyarrow.int32()), rows)
            return (
                values.take(indices)
                if field.type == values.type
                else pyarrow.DictionaryArray.from_arrays(indices, values)
            )
        if text is not None:
            return _cast(pyarrow.repeat(text, rows), field.type)
        if self._notes.index == [field.name] and (labels := self._notes.range_of(part)) is not None:
            labels = labels[sum(part.footer.row_group(each).num_rows for each in range(group)) :][:rows]
            return pyarrow.array(np.arange(labels.start, labels.stop, labels.step)).cast(field.type)
        return pyarrow.nulls(rows, field.type)

    def finish(self, table: Any) -> Any:
        """What the user gets for the table that `read` has given in pieces."""
        if self._request.framework != "pandas":
            return tables.for_framework(table, self._request)
        metadata = self._notes.metadata_for_frame(table, self._partitions)
        frame = tables.for_framework(table.replace_schema_metadata(metadata), self._request)
        frame.attrs = json.loads(metadata.get(b"PANDAS_ATTRS", "{}")) or frame.attrs
        return frame

    def read_with_polars(self) -> Any:
        """For uniform parts. polars writes types that pyarrow does not know."""
        pyarrow, polars = extras.require("pyarrow"), extras.require("polars")
        columns, paths = {}, [part.path for part in self.parts]
        if names := [name for name in self.schema.names if name not in self._partitions]:
            wanted = tables.positions(names, self.parts[0].schema.names)
            frame = polars.read_parquet(paths, columns=wanted, hive_partitioning=False, glob=False)
            columns = {column.name: column for column in frame.get_columns()}
        for name, (values, places) in self._partitions.items():
            indices = pyarrow.array([places.get(part.partitions.get(name)) for part in self.parts], pyarrow.int32())
            of_parts = polars.from_arrow(values.take(indices))
            runs = [of_parts.new_from_index(index, part.rows) for index, part in enumerate(self.parts)]
            columns[name] = polars.concat(runs, rechunk=False)
        return polars.DataFrame({name: columns[name] for name in self.schema.names})


def _require_one_table(parts: list[Part]) -> None:
    names = set(parts[0].schema.names)
    for part in parts:
        if len(set(part.schema.names)) < len(part.schema):
            raise FormatError(f"its part {part.name!r} has two columns of one name; give a file's path")
        if names and len(part.schema) and names.isdisjoint(part.schema.names):
            raise FormatError(
                f"{parts[0].name!r} and {part.name!r} have no column in common, so they are not parts of one table; "
                "give a file's path"
            )
        names.update(part.schema.names)


def _unified(name: str, parts: list[Part], *, is_everywhere: bool) -> Any:
    """A field that can hold the column of each of these parts."""
    fields = {part: part.schema.field(name) for part in parts}
    if (field := _merged(list(fields.values()))) is None:
        # A writer guesses the type of a column that has only nulls.
        fields = {part: field for part, field in fields.items() if _has_values(part, name)} or dict(
            [*fields.items()][:1]
        )
        field = _merged(list(fields.values()))
    if field is None:
        firsts: dict[Any, tuple[Part, Any]] = {}
        for part, each in fields.items():
            firsts.setdefault(each.type, (part, each))
        pairs = itertools.combinations(firsts.values(), 2)
        conflict = next((pair for pair in pairs if _merged([pair[0][1], pair[1][1]]) is None), firsts.values())
        types = " and ".join(f"{field.type} in {part.name!r}" for part, field in conflict)
        raise FormatError(f"its parts disagree: the column {name!r} is {types}")
    if any(each.metadata != field.metadata and each.type == field.type for each in fields.values()):
        # polars keeps the categories of an Enum there.
        field = field.remove_metadata()
    return field if is_everywhere and len(fields) == len(parts) else field.with_nullable(True)


def _merged(fields: list[Any]) -> Any:
    """None if their types conflict."""
    pyarrow = extras.require("pyarrow")
    plain = [field.with_type(_plain(field.type)) for field in fields]
    # Arrow would turn the text into bytes.
    if {"string", "binary"} <= {str(field.type).removeprefix("large_") for field in plain}:
        return None
    for alike in (fields, plain):
        with contextlib.suppress(pyarrow.ArrowException):
            schemas = [pyarrow.schema([field]) for field in alike]
            return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0)
    return None


def _plain(kind: Any) -> Any:
    """The same values, in a layout that Arrow can unify."""
    pyarrow = extras.require("pyarrow")
    kind = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
    return {"string_view": pyarrow.large_string(), "binary_view": pyarrow.large_binary()}.get(str(kind), kind)


def _has_values(part: Part, name: str) -> bool:
    with part.reading(), part.open() as file:
        return any(batch[name].null_count < len(batch) for batch in file.iter_batches(columns=[name]))


def _cast(column: Any, kind: Any) -> Any:
    """It raises rather than change a value."""
    return extras.require("pyarrow").nulls(len(column), kind) if column.null_count == len(column) else column.cast(kind)
