"""From the text in the names of Hive's partitions back to the values that were written."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmarray import _extras as extras

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


def values_of(texts: list[str], described: dict[str, Any] | None, *, for_polars: bool) -> Any:
    """An Arrow array. `described` is what pandas has recorded about the column."""
    pyarrow = extras.require("pyarrow")
    array = pyarrow.array(texts, pyarrow.string())
    for kind in _recorded(described) or _guesses(texts, for_polars):
        with contextlib.suppress(pyarrow.ArrowException):
            # Two folders that differ must not become one value.
            if len((values := array.cast(kind)).unique()) == len(texts):
                return values
    return array


def _recorded(described: dict[str, Any] | None) -> list[Any]:
    if described is None:
        return []
    pyarrow, name, details = extras.require("pyarrow"), described["pandas_type"], described["metadata"] or {}
    if name == "unicode" or described["numpy_type"].startswith(("str", "large_string")):
        return [pyarrow.string()]
    if re.fullmatch(r"bool|u?int\d+|float\d+", name):
        return [pyarrow.from_numpy_dtype(np.dtype(name))]
    if name in ("datetime", "datetimetz"):
        unit = re.search(r"\[([mun]?s)", described["numpy_type"])
        return [pyarrow.timestamp(unit[1] if unit else "us", details.get("timezone"))]
    if name == "decimal":
        return [pyarrow.decimal128(min(details["precision"], 38), details["scale"])]
    return [pyarrow.date32()] if name == "date" else []


def _guesses(texts: list[str], for_polars: bool) -> Iterator[Any]:
    """The types that each library would try, but no number unless it is written as one: 01001 and 1.10 are text."""
    pyarrow = extras.require("pyarrow")
    if not texts:
        return
    if all(map(_INTEGER.fullmatch, texts)):
        yield from [pyarrow.int64()] if for_polars else [pyarrow.int32(), pyarrow.int64()]
    elif for_polars:
        if all(map(_is_float, texts)):
            yield pyarrow.float64()
        if all(text.lower() in ("true", "false") for text in texts):
            yield pyarrow.bool_()
        yield from (pyarrow.date32(), pyarrow.timestamp("us"), pyarrow.timestamp("us", "UTC"))


def _is_float(text: str) -> bool:
    try:
        return repr(float(text)) in (text, f"{text}.0")
    except ValueError:
        return False
