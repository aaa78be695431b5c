"""What the core's table needs of Python: its segments, and the keys and values that it cannot convert by itself."""

import contextlib
import math
import os
import struct
from typing import Any

import numpy as np

from shmarray._arrays import Array, live, memories
from shmarray._arrays.table import Table as Plan, describe_bytes
from shmarray._client import Mapping, Mode, Store, attachment, creation
from shmarray._client.backings import shared_memory
from shmarray._client.value_lock import WritersLock
from shmarray._core import core
from shmarray._errors import Error, NotFoundError, StoreFullError
from shmarray._os import memory
from shmarray._pickling import culprits, moved, packing, records
from shmarray._store import holds, sizes
from shmarray._store.descriptor import TABLE

_KINDS = core.ENTRY_KINDS
# A value in a segment: what that counts for, and its hold.
_OUTSIDE = struct.Struct("<Qc32s")
# No less than that of a segment of bytes takes.
_TRAILER = 768
_OPTIONS = packing.ELEMENTS_ONLY._replace(keeps_types=True)


class TooLargeError(Error, ValueError):
    """An entry is larger than `max_bytes`."""


def create(store: Store, max_bytes: int) -> Array:
    mapping = live.create(store, core.TABLE_SIZE, TABLE)
    core.Table.lay_out(mapping, max_bytes, *struct.unpack("QQ", os.urandom(16)))
    return live.header_of(mapping)


def over(header: Array) -> "Table":
    mapping = live.mapping_of(header, "Dict")
    return Table(mapping, np.ndarray, mapping.id, WritersLock(mapping.store, mapping.id, math.inf, None))


class Table(core.Table):
    def plain_key(self, key: object) -> Any:
        if isinstance(key, str):
            return _KINDS["text"], str.encode(key, "utf-8", "surrogatepass"), None
        if isinstance(key, bytes):
            return memoryview(key).tobytes()
        if not isinstance(key, int | np.integer) or isinstance(key, np.timedelta64):
            raise TypeError(f"a key of a Dict is a str, bytes or an int, not {type(key).__name__}")
        if -(1 << 63) <= (number := int(key)) < 1 << 63:
            return number
        return _KINDS["long integer"], number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True), None

    def parts_of(self, value: Any) -> tuple[Any, ...]:
        if type(value) is np.ndarray and value.nbytes <= self.largest_in_log and (head := records.head_if_plain(value)):
            return _KINDS["array"], b"%c%b" % (len(head), head), value
        try:
            if (pickled := packing.dumps_if_plain(value, ())) is not None and len(pickled) <= self.largest_in_log:
                return _KINDS["pickle"], pickled, None
            record = records.Record(
                packing.pack(value, _OPTIONS) if pickled is None else packing.Packed("", [], pickled)
            )
        except culprits.ERRORS as error:
            raise culprits.explain(value, error, "store").with_traceback(error.__traceback__) from None
        if record.size <= self.largest_in_log:
            record.write(data := np.zeros(record.size, np.uint8))
            return _KINDS["record"], b"", data
        if (nbytes := memory.round_up(record.size + _TRAILER, memory.PAGE)) > (self.max_bytes or math.inf):
            raise self.too_large(nbytes)
        (descriptor := describe_bytes(record.size)).carrier = True
        mapping = record.store(self.mapping.store, descriptor)
        return _KINDS["segment"], _OUTSIDE.pack(nbytes, holds.LEAVES[0].encode(), mapping.id.encode()), None, mapping

    layout_of = staticmethod(records.layout_of_plain)

    def value_of(self, kind: int, copied: Any) -> Any:
        if kind == _KINDS["pickle"]:
            return moved.loads(copied)
        if kind == _KINDS["record"]:
            return records.read(memories.array_in(core.ReadOnly(copied), (len(copied),), np.dtype(np.uint8)))
        if not isinstance(copied, Mapping):
            raise self.damage()
        (data := memories.array_in(copied, (copied.descriptor.size,), np.dtype(np.uint8))).flags.writeable = False
        return records.read(data, copies_tensors=False)

    def map_value(self, outside: bytes) -> Mapping | None:
        return self._map(_OUTSIDE.unpack(outside)[2].decode(errors="replace"), "r")

    def map_part(self, segment: str) -> Mapping | None:
        return self._map(segment, "r+")

    def _map(self, segment: str, mode: Mode) -> Mapping | None:
        try:
            return attachment.on_host.by_id(self.mapping.store, segment, mode, through_hold=True)
        except NotFoundError:
            return None

    def new_part(self, size: int, zeroed: bool) -> Mapping:
        store = self.mapping.store
        part = Plan().allocate(store, describe_bytes(size), zeroed=zeroed).mapping
        creation.adopt(self.mapping, part, holds.CHUNKS)
        memory.prefault(part, 0, size)
        return part

    def tidy(self, used: set[str]) -> None:
        if (directory := self.mapping.store.opened()) is None:
            return
        for entry in holds.inside(directory, self.mapping.id, (holds.CHUNKS,)):
            if (segment := holds.segment_of(entry)) in used:
                continue
            # A process that is idle would keep it mapped.
            if (part := self.map_part(segment)) is not None:
                with contextlib.suppress(Error):
                    shared_memory.shrink(part, 0, part.descriptor.size // memory.PAGE * memory.PAGE)
            holds.release(directory, entry)

    def directory_for_links(self) -> core.Handle:
        if (directory := attachment.supervised(self.mapping.store)) is None:
            raise creation.left_the_store(self.mapping.store)
        return directory.handle

    def link_error(self, number: int) -> Exception:
        return creation.explain_link(self.mapping.store, OSError(number, os.strerror(number)))

    def too_large(self, nbytes: int) -> Exception:
        return TooLargeError(f"this entry takes {nbytes} bytes, and the Dict's max_bytes is {self.max_bytes}")

    def too_many(self) -> Exception:
        count, nbytes, _ = self.counts()
        return StoreFullError(f"a Dict cannot grow beyond its {count} entries and {sizes.show(nbytes)}; use several")

    def damage(self) -> Exception:
        return NotFoundError(
            "a part of this Dict is lost or damaged: the store's directory was deleted, or it was in overflow memory "
            "and the daemon died with its keeper. Make the Dict again"
        )
