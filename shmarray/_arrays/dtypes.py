"""The dtypes that callers may name, and how a dtype is written in a descriptor."""

import contextlib
import functools
import json
import re
from typing import Any

import numpy as np

from shmarray._errors import FormatError

DType = np.dtype[Any]
Spelling = str | dict[str, Any]

_LANES = re.compile(r"([a-z][a-z0-9_]*)x([1-9][0-9]*)")


def resolve(dtype: object) -> tuple[DType, tuple[int, ...]]:
    """The dtype of the elements, and the trailing axes that lanes or a subarray dtype add."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    lanes: tuple[int, ...] = ()
    if not isinstance(dtype, str):
        found: DType | None = np.dtype(dtype)  # type: ignore[call-overload]
    elif (found := _named(dtype)) is None and (match := _LANES.fullmatch(dtype)):
        found, lanes = _named(match[1]), (() if match[2] == "1" else (int(match[2]),))
    if found is None:
        raise TypeError(f"{dtype!r} is not a dtype of NumPy or ml_dtypes, nor lanes such as 'float32x4'")
    while found.shape:
        found, lanes = found.base, lanes + found.shape
    if found.kind in "SU" and not found.itemsize:
        found = np.empty(0, found).dtype
    require_shareable(found)
    return found, lanes


def require_shareable(dtype: DType) -> None:
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} cannot be shared: its elements are pointers into one process's private memory. "
            "Convert to a fixed-size dtype, such as 'U32' for strings"
        )


def _named(name: str) -> DType | None:
    try:
        return np.dtype(name)
    except (TypeError, SyntaxError, ValueError):
        import ml_dtypes

        scalar = getattr(ml_dtypes, name, None)
        return np.dtype(scalar) if isinstance(scalar, type) and issubclass(scalar, np.generic) else None


def is_extension(dtype: DType) -> bool:
    """bfloat16 and its kin, which NumPy itself spells as raw bytes."""
    return dtype.type.__module__.startswith("ml_dtypes")


def has_extension(dtype: DType) -> bool:
    return is_extension(dtype.base) or any(has_extension(dtype.base[name]) for name in dtype.base.names or ())


# Looked up, because NumPy makes `dtype.str` afresh each time.
_NUMBERS = {char: np.dtype(char).str for char in "?bBhHiIlLqQefdgFDG"}


def require_npy_can_record(dtype: DType) -> None:
    if has_extension(dtype):
        raise FormatError(f"NumPy's files cannot record the dtype {dtype}; use safetensors or shmarray, or convert it")
    try:
        dtype.descr  # noqa: B018
    except ValueError:
        raise FormatError("NumPy's files cannot record fields that overlap or are out of order; repack them") from None


def encode(dtype: DType) -> Spelling:
    if dtype.isbuiltin == 1 and (spelling := _NUMBERS.get(dtype.char)) is not None:
        return spelling
    if not dtype.metadata:
        return _encode(dtype)
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(metadata := dict(dtype.metadata), allow_nan=False)) == metadata:
            # As a subarray with no axes, which a reader that knows no metadata takes as the plain dtype.
            return {"base": _encode(dtype), "shape": [], "metadata": json.dumps(metadata)}
    raise TypeError(f"dtype {dtype} cannot be shared: JSON cannot hold its metadata, {dict(dtype.metadata)!r}")


def _encode(dtype: DType) -> Spelling:
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        titles = [field[2] if len(field) > 2 else None for field in fields]
        if not all(title is None or isinstance(title, str) for title in titles):
            raise TypeError(f"dtype {dtype} cannot be shared: its field titles must be strings")
        return {
            "names": list(dtype.names),
            "formats": [encode(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": titles,
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
            "record": dtype.type is np.record,
        }
    if dtype.subdtype is not None:
        return {"base": encode(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
    if is_extension(dtype):
        return dtype.type.__name__ if dtype.isnative else dtype.byteorder + dtype.type.__name__
    if dtype.hasobject or dtype.isbuiltin == 2 or dtype.kind not in "biufcmMSUV":
        require_shareable(dtype)
        raise TypeError(f"dtype {dtype} cannot be shared: another process could not tell what it is")
    return dtype.str


def decode(spelling: Spelling) -> DType:
    try:
        return _decode(spelling)
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise FormatError(f"a stored dtype, {str(spelling)[:200]!r}, cannot be read: {error}") from None


def _decode(spelling: Spelling) -> DType:
    if isinstance(spelling, str):
        return _decode_text(spelling)
    if "metadata" in spelling:
        return np.dtype(_decode(spelling["base"]), metadata=json.loads(spelling["metadata"]))
    if "base" in spelling:
        return np.dtype((_decode(spelling["base"]), tuple(spelling["shape"])))
    layout: Any = {key: spelling[key] for key in ("names", "offsets", "titles", "itemsize", "aligned")}
    layout["formats"] = [_decode(field) for field in spelling["formats"]]
    dtype: DType = np.dtype((np.record, np.dtype(layout))) if spelling["record"] else np.dtype(layout)
    return dtype


@functools.lru_cache(maxsize=256)
def _decode_text(text: str) -> DType:
    dtype = _named(text)
    if dtype is None and text.startswith(("<", ">")) and (native := _named(text[1:])) is not None:
        dtype = native.newbyteorder("<" if text[0] == "<" else ">")
    if dtype is None:
        raise TypeError("neither NumPy nor the installed ml_dtypes knows it")
    require_shareable(dtype)
    return dtype
