"""Random columns of every Arrow type."""

import decimal
import uuid

import numpy as np
import pyarrow as pa

_NUMBERS = [
    *(pa.int8(), pa.uint16(), pa.int32(), pa.uint64(), pa.float32(), pa.float64(), pa.date32()),
    *(pa.time32("s"), pa.time64("us"), pa.timestamp("us", "UTC"), pa.duration("ms")),
]
_FLAT = {
    **dict.fromkeys(_NUMBERS, int),
    pa.null(): lambda _: None,
    pa.bool_(): lambda n: n % 2 == 0,
    pa.float16(): np.float16,
    pa.date64(): lambda n: n * 86_400_000,
    pa.month_day_nano_interval(): lambda n: (n, n, n),
    **{make(9, 2): decimal.Decimal for make in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)},
    **{kind: lambda n: "é" * (n % 15) for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.json_())},
    **{kind: lambda n: bytes([n] * (n % 30)) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())},
    pa.binary(3): lambda n: bytes([n] * 3),
    pa.uuid(): lambda n: uuid.UUID(int=n).bytes,
}


def flat(random, count, kind):
    values = [None if random.random() < 0.2 else _FLAT[kind](random.randrange(100)) for _ in range(count)]
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(pa.array(values, kind.storage_type))
    return pa.array(values, kind)


def _nulls(random, count):
    return pa.array([random.random() < 0.2 for _ in range(count)], pa.bool_())


def _offsets(random, count):
    return np.cumsum([0, *(random.randrange(3) for _ in range(count))]).tolist()


def _lists(cls):
    def make(random, count, child):
        offsets = _offsets(random, count)
        return cls.from_arrays(offsets, child(offsets[-1]), mask=_nulls(random, count))

    return make


def _views(cls):
    def make(random, count, child):
        starts, sizes = ([random.randrange(top) for _ in range(count)] for top in (count, 3))
        return cls.from_arrays(starts, sizes, child(count + 2), mask=_nulls(random, count))

    return make


def _map(random, count, child):
    offsets = _offsets(random, count)
    return pa.MapArray.from_arrays(offsets, pa.array(map(str, range(offsets[-1])), pa.string()), child(offsets[-1]))


def _dense(random, count, child):
    codes = [random.choice((5, 7)) for _ in range(count)]
    offsets = pa.array([codes[:index].count(code) for index, code in enumerate(codes)], pa.int32())
    children = [child(codes.count(5)), child(codes.count(7))]
    return pa.UnionArray.from_dense(pa.array(codes, pa.int8()), offsets, children, ["a", "b"], [5, 7])


def _sparse(random, count, child):
    codes = pa.array([random.choice((5, 7)) for _ in range(count)], pa.int8())
    return pa.UnionArray.from_sparse(codes, [child(count), child(count)], ["a", "b"], [5, 7])


def _dictionary(random, count, child):
    indices = pa.array([random.choice((0, 1, 2, None)) for _ in range(count)], pa.int8())
    return pa.DictionaryArray.from_arrays(indices, child(3))


def _runs(random, count, child):
    ends = sorted({*range(2, count, 2), count} - {0})
    return pa.RunEndEncodedArray.from_arrays(pa.array(ends, pa.int32()), child(len(ends)))


def _extension(random, count, child):
    return pa.opaque((storage := child(count)).type, "kind", "maker").wrap_array(storage)


NESTED = {
    "list": _lists(pa.ListArray),
    "large list": _lists(pa.LargeListArray),
    "list view": _views(pa.ListViewArray),
    "large list view": _views(pa.LargeListViewArray),
    "fixed list": lambda random, count, child: pa.FixedSizeListArray.from_arrays(child(2 * count), 2),
    "struct": lambda random, count, child: pa.StructArray.from_arrays(
        [child(count), child(count)], ["a", "b"], mask=_nulls(random, count)
    ),
    "map": _map,
    "dense union": _dense,
    "sparse union": _sparse,
    "dictionary": _dictionary,
    "runs": _runs,
    "extension": _extension,
}
FLAT = list(_FLAT)
PLAIN = [kind for kind in FLAT if not isinstance(kind, pa.BaseExtensionType)]


def column(random, count, kinds):
    """`kinds` are keys of `NESTED`, from the outside in, and then one of `FLAT`."""
    if len(kinds) == 1:
        return flat(random, count, kinds[0])
    return NESTED[kinds[0]](random, count, lambda size: column(random, size, kinds[1:]))
