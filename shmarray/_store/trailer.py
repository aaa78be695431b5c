"""The end of a segment: its descriptor, then a footer of fixed size. See docs/format.md."""

import functools
import math
import os
import struct
from typing import NamedTuple

from shmarray._core import core
from shmarray._errors import FormatError
from shmarray._os.files import read_all
from shmarray._os.memory import PAGE, round_up
from shmarray._store import descriptor, names

FORMAT_VERSION = 1
FOREVER = math.inf

_MAGIC = b"SHMARRAY"
_FOOTER = struct.Struct(f"<{names.MAX_BYTES}sddQI4xQII8s")
SMALLEST = _FOOTER.size
_NAME_AND_KEEP = struct.Struct(f"<{names.MAX_BYTES}sd")
_SECONDS = struct.Struct("<d")
# How a growing segment begins: its owner's count, and the bytes that are committed.
GROWING_HEADER = struct.Struct("=QQ")
_REFERS_TO_OTHERS, _GROWS, _ADOPTS = 1, 2, 4
# Enough for the footer and a bare array's descriptor in one read.
_FIRST_READ = 1024
# A longer list is read only when the whole object is wanted, so that one array of it is quick to send or lock.
_SHORT_TABLE = 32


class Footer(NamedTuple):
    # The name it was published under. It counts only while that name still points here.
    name: str | None
    # Seconds that the name outlives the last holder.
    keep: float
    # The monotonic time at which the daemon found no holder; 0 once it is attached again.
    idle_since: float
    descriptor_size: int
    refers_to_others: bool
    grows: bool
    adopts: bool
    format_version: int
    # Where a long list of arrays is in the descriptor. The size is 0 if there is no such list.
    table_start: int
    table_size: int


def build(value: descriptor.Descriptor, name: str | None = None, keep: float = 0.0, size: int = 0) -> bytes:
    """The trailer of a new segment, to be written at `value.size`. `size` is that of one built before."""
    if len(value.arrays) > _SHORT_TABLE:
        before, table, after = descriptor.encode_around_arrays(value)
        text, table_at = before + table + after, (len(table), len(before))
    else:
        text, table_at = descriptor.encode(value), (0, 0)
    flags = _REFERS_TO_OTHERS * bool(value.refers) | _GROWS * value.grows | _ADOPTS * value.adopts
    return core.with_footer(text, value.size, size, name, keep, table_at, flags)


@functools.lru_cache(maxsize=256)
def _parse_footer(tail: bytes, file_size: int) -> Footer | None:
    if len(tail) < _FOOTER.size or not tail.endswith(_MAGIC):
        return None
    raw, keep, idle_since, table_size, table_start, size, flags, version, _ = _FOOTER.unpack(tail)
    if not (table_start + table_size <= size <= file_size - _FOOTER.size and keep >= 0 and 0 <= idle_since < math.inf):
        return None
    name = None
    if raw[0]:
        try:
            name = raw.rstrip(b"\0").decode()
            if not name.isprintable():
                names.encode(name)
        except ValueError:
            return None
    refers, grows, adopts = flags & _REFERS_TO_OTHERS > 0, flags & _GROWS > 0, flags & _ADOPTS > 0
    return Footer(name, keep, idle_since, size, refers, grows, adopts, version, table_start, table_size)


def read_footer(fd: int, file_size: int) -> Footer | None:
    """None if the creator has not written it, or it is damaged."""
    return _parse_footer(os.pread(fd, SMALLEST, file_size - SMALLEST), file_size) if file_size >= SMALLEST else None


def data_size(file_size: int, footer: Footer) -> int:
    return file_size - _FOOTER.size - footer.descriptor_size


def charge(fd: int) -> int:
    """The memory that a segment counts for: all of its size, unless it grows."""
    size = os.fstat(fd).st_size
    if (footer := read_footer(fd, size)) and footer.grows:
        # From its header, not from `st_blocks`, which gVisor works out from the size. The last page is the trailer's.
        committed: int = GROWING_HEADER.unpack(os.pread(fd, GROWING_HEADER.size, 0))[1]
        return min(max(committed, PAGE), size) + PAGE
    return round_up(size, PAGE)


def _read_descriptor(fd: int, file_size: int, footer: Footer) -> bytes:
    """With an empty list in place of a long one."""
    start = data_size(file_size, footer)
    if not footer.table_size:
        return read_all(fd, footer.descriptor_size, start)
    rest = start + footer.table_start + footer.table_size
    return read_all(fd, footer.table_start, start) + b"[]" + read_all(fd, file_size - SMALLEST - rest, rest)


def read(fd: int, file_size: int) -> tuple[Footer, descriptor.Descriptor]:
    footer, value = parse(os.pread(fd, _FIRST_READ, max(file_size - _FIRST_READ, 0)), file_size)
    if value is None:
        value = _decode(_read_descriptor(fd, file_size, footer), data_size(file_size, footer))
        value.unread = (value.size + footer.table_start, footer.table_size) if footer.table_size else None
    return footer, value


# A server attaches the same values again and again.
@functools.lru_cache(maxsize=256)
def parse(tail: bytes, file_size: int) -> tuple[Footer, descriptor.Descriptor | None]:
    """The descriptor is None unless it is all in these last bytes of the file."""
    footer = _parse_footer(tail[-SMALLEST:], file_size)
    if footer is None:
        raise FormatError("a stored value's trailer is missing or damaged")
    if footer.format_version != FORMAT_VERSION:
        raise FormatError(
            f"a stored value has format {footer.format_version}, "
            f"and this release reads format {FORMAT_VERSION}; upgrade shmarray"
        )
    start = len(tail) - SMALLEST - footer.descriptor_size
    return footer, _decode(tail[start:-SMALLEST], data_size(file_size, footer)) if start >= 0 else None


def _decode(text: bytes, size: int) -> descriptor.Descriptor:
    if (value := descriptor.decode(text)).size != size:
        raise FormatError(f"a stored value claims {value.size} bytes and has {size}")
    return value


def read_refers(fd: int, file_size: int, footer: Footer) -> tuple[str, ...]:
    return descriptor.decode_refers(_read_descriptor(fd, file_size, footer))


def write_name(fd: int, file_size: int, name: str, keep: float) -> None:
    os.pwrite(fd, _NAME_AND_KEEP.pack(name.encode(), keep), file_size - _FOOTER.size)


def write_idle_since(fd: int, file_size: int, when: float) -> None:
    os.pwrite(fd, _SECONDS.pack(when), file_size - _FOOTER.size + _NAME_AND_KEEP.size)
