"""Moving a stream that 0.1 has stored to a ring of today's layout. docs/format.md has both.

The old ring stays, since stored values refer to it. It holds the new one and has its id.
"""

import pickle
import struct
from collections.abc import Iterator

import msgspec

from shmarray._arrays import dtypes
from shmarray._arrays.growing import Growing
from shmarray._client import Mapping, attachment, creation
from shmarray._core import core
from shmarray._pickling import records, values
from shmarray._store import holds
from shmarray._store.descriptor import ArrayEntry
from shmarray._transport import ring as rings

# Its words.
_TAIL, _OLDEST, _RELEASED, _HELD_UNTIL, _LAYOUT, _IS_SHUT = range(6)
_HAS_MOVED, _CURSOR, _TAKEN = 29, 64, 320
# Offsets in bytes.
_BELLS, _SUCCESSOR, _RECORDS = (64, 128), slice(200, 232), 8128
_SLOT_IS_EXPORTED, _SLOT_DATA = 2, 576
_RECORD = struct.Struct("<QII")
_WRITERS_LOCK, _CURSOR_LOCK = 0, 1
# A reader of 0.1 cannot decode this, and quotes the reason.
_LAST_RECORD = records.encode(["", [], None, None, [["", "", "this stream needs shmarray 0.2; upgrade", False]]])


class _Leaf(msgspec.Struct, array_like=True):
    # Its bytes, or an index into the sources, or -1 for the envelope's own slot.
    where: bytes | int
    dtype: dtypes.Spelling
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    readonly: bool = False


class _Envelope(msgspec.Struct, array_like=True):
    type: str
    leaves: list[_Leaf]
    # If it is empty, the pickle is the last leaf.
    pickle: bytes | None
    slot: str | None = None
    sources: list[records.Outside] = []


def successor(mapping: Mapping, rules: rings.Rules) -> Mapping:
    old = Growing(values.rebuild(mapping))
    data = old.bytes.data
    words = data[:_RECORDS].cast("Q")
    if words[_HAS_MOVED] < 2:
        with old.locked(_WRITERS_LOCK), old.locked(_CURSOR_LOCK):
            if not words[_HAS_MOVED]:
                creation.adopt(mapping, new := _copy(mapping, data, rules))
                data[_SUCCESSOR] = new.id.encode()
                core.fence()
                words[_HAS_MOVED] = 1
            if words[_HAS_MOVED] == 1:
                _close(old, data)
                words[_HAS_MOVED] = 2
    return attachment.on_host.by_id(mapping.store, bytes(data[_SUCCESSOR]).decode(), "r+", through_hold=True)


def _unread(data: memoryview) -> Iterator[tuple[int, bytes]]:
    """A queue's records with their numbers, and then the next number."""
    words = data[:_RECORDS].cast("Q")
    position, size = max(words[_CURSOR], words[_OLDEST]), 1 << (words[_LAYOUT] & 0xFF)
    circle = data[_RECORDS : _RECORDS + size]
    while True:
        number, length, links = _RECORD.unpack_from(circle, position % size)
        if position >= words[_TAIL]:
            yield number, b""
            return
        start = (position + _RECORD.size) % size
        yield number, bytes(circle[start : start + length]) + bytes(circle[: max(start + length - size, 0)])
        position += _RECORD.size + length + links + -(length + links) % _RECORD.size


def _copy(old: Mapping, data: memoryview, rules: rings.Rules) -> Mapping:
    """A topic's messages are for subscribers that run 0.1."""
    words, dropped = data[:_RECORDS].cast("Q"), 0
    if not rules.is_topic:
        dropped = max(next(_unread(data))[0] - words[_TAKEN], 0)
    ring = rings.Ring(new := rings.create(old.store, rules, dropped), new.id)
    for _, body in () if rules.is_topic else _unread(data):
        if body:
            head, arrays, held = (body, None, b"") if body.startswith(pickle.PROTO) else _translate(old, body)
            ring.append(head, arrays, held, False)
    if words[_IS_SHUT]:
        ring.shut_down()
    return new


def _translate(old: Mapping, body: bytes) -> tuple[bytes, bytes, bytes]:
    """Its slots become plain stored arrays, so nothing large is copied."""
    envelope = msgspec.msgpack.decode(body, type=_Envelope)
    outside = envelope.sources + [(envelope.slot or "", envelope.slot or "", "r+", True)] * bool(envelope.slot)
    slots = {
        v: attachment.on_host.by_id(old.store, v, "r+", through_hold=True) for v, _, _, is_slot in outside if is_slot
    }
    for slot in slots.values():
        slot.write(_SLOT_IS_EXPORTED, b"\1")
    header = records.MessageHeader(
        envelope.type or "pickle", [], envelope.pickle, [(*each[:3], False) for each in outside]
    )
    if header.pickle == b"":
        last = envelope.leaves.pop()
        header.pickle = slots[outside[-1][0]].read(_SLOT_DATA + last.offset, last.shape[0])
    small = []
    for leaf in envelope.leaves:
        if isinstance(leaf.where, bytes):
            source, offset = len(header.sources), leaf.offset
            header.sources.append(len(leaf.where))
            small.append(leaf.where)
        else:
            source, offset = leaf.where % len(outside), leaf.offset + _SLOT_DATA * outside[leaf.where][3]
        header.entries.append(ArrayEntry(leaf.dtype, leaf.shape, leaf.strides, offset, None, source, leaf.readonly))
    return records.encode(header), b"".join(small), "".join({holds.BRANCHES[0] + each[0] for each in outside}).encode()


def _close(old: Growing, data: memoryview) -> None:
    """Leave it with one record, which tells a process of 0.1 to upgrade."""
    words, store = data[:_RECORDS].cast("Q"), old.mapping.store
    size = 1 << (words[_LAYOUT] & 0xFF)
    words[_IS_SHUT], words[_HELD_UNTIL] = 1, 0
    words[_OLDEST] = words[_RELEASED] = start = words[_TAIL] - words[_TAIL] % size + size
    record = _RECORD.pack(0, len(_LAST_RECORD), 0) + _LAST_RECORD + bytes(-len(_LAST_RECORD) % _RECORD.size)
    data[_RECORDS : _RECORDS + len(record) + _RECORD.size] = record + _RECORD.pack(1, 0, 0)
    core.fence()
    words[_TAIL] = start + len(record)
    for bell in (core.Bell(old.mapping, old.start + offset) for offset in _BELLS):
        bell.listen()
        bell.ring()
    old.shrink(2 * _RECORDS)
    if (directory := store.opened()) is not None:
        for entry, _, hold in holds.listed(directory, ()):
            if isinstance(hold, holds.PartOf) and hold.whole == old.mapping.id:
                holds.release(directory, entry)
