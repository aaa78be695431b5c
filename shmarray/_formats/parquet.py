"""Parquet files, and folders of them."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shmarray import _extras as extras
from shmarray._client import parallel, store as stores
from shmarray._formats import parts, tables, targets
from shmarray._formats.folders import Folder
from shmarray._formats.sources import Contents, Request, Source
from shmarray._pickling import sharing

MAGIC = parts.MAGIC
# Each thread decodes its share of a table in about so many pieces, and puts each in the store before it reads the next.
_PIECES = 24
_SMALLEST_PIECE = 8 << 20
_MOST_THREADS = 8
_READ_BUFFER = 1 << 20


def read(source: Source) -> Contents:
    _check(source.request)
    return Contents({}, lambda _: _read_file(source))


def read_folder(path: str, request: Request) -> Contents:
    _check(request)
    return Contents({}, lambda _: _read_folder(os.path.abspath(path), request))


def _check(request: Request) -> None:
    request.refuse_mapping("Parquet is encoded and compressed; load it, and save it as .feather, which can be")
    tables.prepare(request)


def _read_file(source: Source) -> Any:
    pyarrow, parquet, request = extras.require("pyarrow"), extras.require("pyarrow.parquet"), source.request
    is_plain = source.fd is not None and not source.start
    # By a path, since the libraries' threads would call back into Python for a file object.
    path = f"/proc/self/fd/{source.fd}"
    with tables.reading(), pyarrow.OSFile(path) if is_plain else pyarrow.BufferReader(source.whole().data) as stream:
        if request.framework == "polars":
            # It writes types that pyarrow does not know.
            polars, data = extras.require("polars"), path if is_plain else stream.read()
            if request.keys is None:
                return polars.read_parquet(data)
            names = list(polars.read_parquet_schema(data))
            return polars.read_parquet(data, columns=tables.positions(request.chosen(names), names))
        file = parquet.ParquetFile(stream, buffer_size=_READ_BUFFER, pre_buffer=False)
        columns = tables.columns(request, file.schema_arrow)
        if request.framework == "pandas" and tables.mended_labels(file.schema_arrow) is None:
            return extras.require("pandas").read_parquet(stream, columns=columns)

        def chosen(table: Any) -> Any:
            # For the name "a.b", the reader also gives the field b of a struct a.
            return tables.select(table, columns)

        if request.framework == "pandas":
            return tables.for_framework(chosen(file.read(columns)), request)
        groups, rows = range(file.num_row_groups), file.metadata.num_rows
        if sum(file.metadata.row_group(group).total_byte_size for group in groups) + rows < _SMALLEST_PIECE:
            # As `read_table` and `iter_batches` give it.
            return chosen(file.read(columns)).replace_schema_metadata(file.schema_arrow.metadata)

        def read_group(group: int, step: int) -> Iterator[Any]:
            # A reader is for one thread.
            own = parquet.ParquetFile(stream, metadata=file.metadata, buffer_size=_READ_BUFFER, pre_buffer=False)
            # Each of Arrow's own threads would keep memory that it has freed, so they only fill in for ours.
            batches = own.iter_batches(step, [group], columns, len(groups) < pyarrow.cpu_count())
            return (chosen(pyarrow.Table.from_batches([batch])) for batch in batches)

        counts = [file.metadata.row_group(group).num_rows for group in groups]
        pieces = _into_store(counts, read_group, request)
        return pyarrow.concat_tables(pieces) if pieces else chosen(file.read(columns))


def _read_folder(path: str, request: Request) -> Any:
    pyarrow = extras.require("pyarrow")
    with tables.reading():
        whole = Folder(parts.find(path, for_polars=request.framework == "polars"), request)
        if request.framework == "polars" and whole.is_uniform:
            return whole.read_with_polars()
        groups = [(part, group) for part in whole.parts for group in range(part.footer.num_row_groups)]
        counts = [part.footer.row_group(group).num_rows for part, group in groups]
        use_threads = len(groups) < pyarrow.cpu_count()
        pieces = _into_store(counts, lambda index, _: [whole.read(*groups[index], use_threads)], request)
        return whole.finish(pyarrow.concat_tables(pieces) if pieces else whole.schema.empty_table())


def _into_store(counts: list[int], read: Callable[[int, int], Iterable[Any]], request: Request) -> list[Any]:
    """The table in pieces, of which only small ones are still private.

    `counts` has the rows of each row group, and `read(group, step)` gives a group as tables of about `step` rows.
    """
    pyarrow, store = extras.require("pyarrow"), stores.current()
    threads = max(min(len(counts), pyarrow.cpu_count(), _MOST_THREADS), 1)
    step, rows = max(sum(counts) // (_PIECES * threads), 1), 0
    # Small groups that follow one another are one thread's work.
    runs: dict[int, list[int]] = {}
    for group, count in enumerate(counts):
        runs.setdefault(rows // step, []).append(group)
        rows += count
    pieces: dict[int, list[Any]] = {run: [] for run in runs}
    done: list[tuple[int, int]] = []

    def put(waiting: list[Any]) -> Any:
        piece = pyarrow.concat_tables(waiting)
        # A frame is made of copies, so its pieces would only take the store's room.
        return piece if request.framework in tables.FRAMEWORKS else sharing.put(store, piece)[1]

    def read_run(run: int) -> None:
        waiting, size = [], 0
        for part in itertools.chain.from_iterable(read(group, step) for group in runs[run]):
            waiting.append(part)
            size += part.get_total_buffer_size()
            del part
            if size >= _SMALLEST_PIECE:
                pieces[run].append(piece := put(waiting))
                done.append((size, len(piece)))
                waiting, size = [], 0
                so_far, rows_so_far = map(sum, zip(*done, strict=True))
                request.progress(so_far, so_far * rows // max(rows_so_far, 1))
        if size >= _SMALLEST_PIECE // 8:
            waiting = [put(waiting)]
        pieces[run] += waiting

    parallel.for_each(read_run, list(runs), threads)
    return list(itertools.chain.from_iterable(pieces.values()))


def write(target: targets.Target, obj: Any) -> None:
    pyarrow, parquet, library = extras.require("pyarrow"), extras.require("pyarrow.parquet"), tables.library_of(obj)
    with tables.library_errors("a Parquet file cannot hold this"):
        if library == "pandas":
            obj.to_parquet(pyarrow.PythonFile(target, "w"))
        elif library == "polars":
            obj.write_parquet(target)
        else:
            parquet.write_table(tables.as_table(obj, "a Parquet file"), pyarrow.PythonFile(target, "w"))
