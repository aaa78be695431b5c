"""What a segment holds. Written once by its creator, as JSON; fields are only ever added."""

from typing import Any

import msgspec

from shmarray._errors import FormatError


class ArrayEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """Where one array lies. `offset` is that of its first element; strides may be negative."""

    dtype: str | dict[str, Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    dims: tuple[str, ...] | None = None
    # An index into `Descriptor.refers`, or None for the segment's own data.
    segment: int | None = None
    readonly: bool = False


class Gpu(msgspec.Struct, omit_defaults=True, gc=False):
    uuid: str
    # What its creator called it, under that CUDA_VISIBLE_DEVICES.
    ordinal: int
    visible: str | None = None


class UserFile(msgspec.Struct, omit_defaults=True, gc=False):
    """Which file has a segment's data. All but the path must still be true of the file that is found there."""

    path: bytes
    device: int
    inode: int
    size: int
    incarnation: str
    # The length and the CRC-32 of its first bytes, which say what its arrays are.
    header: tuple[int, int]
    # Its `st_mtime_ns`. None if it was mapped for writing, and only then may any process write to it.
    modified: int | None = None


class Descriptor(msgspec.Struct, omit_defaults=True, gc=False):
    type: str
    # The length of the segment's own data.
    size: int
    # The bytes of all arrays, those in other segments too.
    nbytes: int
    arrays: list[ArrayEntry]
    created: float
    creator: int
    refers: tuple[str, ...] = ()
    version: str | None = None
    # The offset and length, in the data, of a pickle that points into `arrays`. None for a bare array.
    pickle: tuple[int, int] | None = None
    private_nbytes: int = 0
    # Only the start of its data is committed, and clients commit more.
    grows: bool = False
    # Those of `refers` that grow.
    growing: tuple[str, ...] = ()
    # Those of `refers` that are the heads of dicts or replay buffers.
    counted: tuple[str, ...] = ()
    # It may come to hold segments that `refers` does not list.
    adopts: bool = False
    # Where its own data is, if not here.
    gpu: Gpu | None = None
    # Where those of `refers` are that are on a GPU.
    gpus: tuple[Gpu, ...] = ()
    # The file that has its data, and the paths of those of `refers`. With a `file`, `size` is stored as 0.
    file: UserFile | None = None
    files: tuple[bytes, ...] = ()
    # Its bytes have a meaning only in the values that refer to it.
    bytes_only: bool = False
    # It carries messages or batches, whose arrays are their receiver's own.
    carrier: bool = False
    # The first keys or columns of the object.
    keys: tuple[str | int, ...] | None = None
    # Features that a reader must know to read the value rightly. Other new fields may be ignored.
    needs: tuple[str, ...] = ()
    # Never stored. If a long `arrays` has not been read yet, the offset and length of its text in the segment.
    unread: tuple[int, int] | None = None


class _Refers(msgspec.Struct):
    refers: tuple[str, ...] = ()


# The `type` of a value that is one array or one tensor, and so has no pickle.
ARRAY = "numpy.ndarray"
TENSOR = "torch.Tensor"

CUDA, FILE = "cuda", "file"
# Segments that every holder changes,: those of streams, dicts, replay buffers, and events and their like.
RING, TABLE, REPLAY, SIGNALS = LIVE = "ring", "table", "replay", "signals"
_KNOWN_FEATURES = frozenset({CUDA, FILE, *LIVE})

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Descriptor).decode
_decode_arrays = msgspec.json.Decoder(list[ArrayEntry]).decode
_decode_refers = msgspec.json.Decoder(_Refers).decode


def decode(text: bytes) -> Descriptor:
    try:
        descriptor = _decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"a stored value's descriptor is damaged: {error}") from None
    if descriptor.needs and not _KNOWN_FEATURES.issuperset(descriptor.needs):
        unknown = sorted(set(descriptor.needs) - _KNOWN_FEATURES)
        raise FormatError(f"a stored value needs {unknown}, which this release lacks; upgrade shmarray")
    return descriptor


def decode_arrays(text: bytes) -> list[ArrayEntry]:
    try:
        return _decode_arrays(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"a stored value's table of arrays is damaged: {error}") from None


def encode_around_arrays(value: Descriptor) -> tuple[bytes, bytes, bytes]:
    """Its text in three pieces, of which the second is the list of arrays."""
    before, key, after = encode(msgspec.structs.replace(value, arrays=[])).partition(b'"arrays":')
    return before + key, encode(value.arrays), after.removeprefix(b"[]")


def decode_refers(text: bytes) -> tuple[str, ...]:
    """The one field that the daemon reads, so that it serves the segments of any release."""
    try:
        return _decode_refers(text).refers
    except (ValueError, msgspec.DecodeError, RecursionError):
        return ()
