"""Our own format."""

import collections
import io
import os
import random
import struct
import types
import zlib

import ml_dtypes
import msgspec
import numpy as np
import pytest

import shmarray as sa
from tests.data.datasets import Pair
from tests.support import MIB, ROOT, cli, peak_growth

GRID = np.arange(24).reshape(2, 3, 4)
PLAIN = {
    "c": GRID,
    7: [GRID.T, (GRID.transpose(1, 2, 0).astype(">f4"), GRID[::-1, :, ::2])],
    "größe": collections.OrderedDict(none=np.ones((0, 2)), one=np.array(1.5), nothing=[]),
    "odd": (np.ones(3, ml_dtypes.bfloat16), np.array(["a", "ßc"]), np.zeros(2, "u1,M8[D]")),
    "tied": GRID,
}
GOLDEN = ROOT / "tests" / "compat"


def saved(obj):
    sa.save(file := io.BytesIO(), obj, format="shmarray")
    return file.getvalue()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    else:
        assert len(found) == len(expected) and (not isinstance(found, dict) or list(found) == list(expected))
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key])


@pytest.mark.parametrize("mmap", [False, True])
def test_arrays_in_dicts_lists_and_tuples_need_no_pickle(tmp_path, mmap):
    sa.save(path := tmp_path / "x.shmarray", PLAIN)
    assert_same(found := sa.load(path, mmap=mmap, name="x"), PLAIN)
    assert (found["tied"] is found["c"], found[7][0].strides) == (True, GRID.T.strides)
    assert_same(sa.load(path, mmap=mmap, keys=["odd", 7]), {"odd": PLAIN["odd"], 7: PLAIN[7]})
    sa.save(path, sa.share(GRID.T, dims=["x", "y", "z"]))
    assert (sa.info(one := sa.load(path, mmap=mmap)).dims, sa.info(one).shape) == (("x", "y", "z"), (4, 3, 2))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_state_dict_keeps_its_ties_layouts_and_versions(tmp_path, mmap):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 2), torch.nn.Conv2d(3, 3, 2), torch.nn.BatchNorm2d(3))
    model[1].weight = model.bfloat16().to(memory_format=torch.channels_last)[0].weight
    sa.save(path := tmp_path / "x.shmarray", state := model.state_dict())
    found = sa.load(path, mmap=mmap)
    assert (found._metadata, found["0.weight"].stride()) == (state._metadata, state["0.weight"].stride())
    assert found["0.weight"].data_ptr() == found["1.weight"].data_ptr()
    assert all(torch.equal(found[key], state[key]) for key in state)
    assert type(sa.load(path, framework="numpy")["0.bias"]) is np.ndarray
    sa.save(path, model)
    whole = sa.load(path, mmap=mmap, allow_pickle=True)
    assert (whole[0].weight is whole[1].weight, torch.equal(whole[0].weight, model[0].weight)) == (True, True)


@pytest.mark.parametrize("mmap", [False, True])
def test_anything_that_share_takes_comes_back(tmp_path, peer, mmap):
    pd, pl, pa, sparse = map(pytest.importorskip, ("pandas", "polars", "pyarrow", "scipy.sparse"))
    (vector := sa.Vector(int)).extend([1, 2])
    frame = pd.DataFrame({"n": [1.5, 2], "s": ["a", None], "c": pd.Categorical(["x", "y"])}, index=[3, 4])
    matrix = sparse.random(9, 9, 0.5, "csr", random_state=0)
    obj = {
        "frame": frame,
        "polars": pl.DataFrame({"a": [1, 2]}),
        "table": pa.table({"a": [[1], [2, 3]]}),
        "scipy": matrix,
        "matrix": sa.sparse.Matrix(matrix),
        "list": sa.SharedList(["a", GRID]),
        "vector": vector,
        "rest": Pair(types.SimpleNamespace(x=np.ma.array([1, 2], mask=[0, 1])), "text"),
    }
    sa.save(path := tmp_path / "x.shmarray", obj)
    found = sa.load(path, mmap=mmap, allow_pickle=True, name="x")
    pd.testing.assert_frame_equal(found["frame"], frame)
    assert found["polars"].equals(obj["polars"]) and found["table"].equals(obj["table"])
    assert (found["scipy"] != matrix).nnz == 0 and found["matrix"].shape == (9, 9)
    assert (found["list"][1].tolist(), list(found["vector"])) == (GRID.tolist(), [1, 2])
    assert (found["rest"].left.x.tolist(), found["rest"].right) == ([1, None], "text")
    for key in obj.keys() - {"vector"}:
        assert sa.info(sa.share(found[key])).file == (str(path) if mmap else None), key
    found["vector"].append(3)
    assert len(vector) == 2
    with pytest.raises(sa.FormatError, match="Queue"):
        sa.save(path, [GRID, sa.Queue()])


def test_other_keys_are_not_read_even_from_a_pickle(tmp_path):
    sa.save(path := tmp_path / "x.shmarray", {"small": np.ones(2), "large": np.ones(8 * MIB), "note": "text"})
    statement = f"found = sa.load('{path}', allow_pickle=True, keys=['small', 'note'])"
    assert max(peak_growth(statement, f"{statement}; assert sa.stats().nbytes < 20_000")) < 8 * MIB
    with pytest.raises(sa.MismatchError, match="no key or column 'absent'; it has 'small', 'large'"):
        sa.load(path, allow_pickle=True, keys=["absent"])


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_without_allow_pickle(tmp_path):
    sa.save(path := tmp_path / "x.shmarray", [GRID, RunsCode(str(tmp_path / "ran"))])
    for options in ({}, {"mmap": True}, {"keys": [0]}):
        with pytest.raises(sa.FormatError, match="allow_pickle=True"):
            sa.load(path, **options)
    assert "allow_pickle" in cli("put", "x", path, check=False).stderr
    assert not (tmp_path / "ran").exists()
    sa.load(path, allow_pickle=True)
    assert (tmp_path / "ran").exists()


def with_header(data, text):
    """The file with another header, whose checksum and lengths are right."""
    rest = data[-(-(32 + struct.unpack_from("<Q", data, 16)[0]) // 64) * 64 :]
    sizes = struct.pack("<QQ", len(text), (start := -(-(32 + len(text)) // 64) * 64) + len(rest))
    return (data[:12] + struct.pack("<I", zlib.crc32(sizes + text)) + sizes + text).ljust(start, b"\0") + rest


def header_of(data):
    return data[32 : 32 + struct.unpack_from("<Q", data, 16)[0]]


def edited(edit):
    header = msgspec.msgpack.decode(header_of(data := saved({"a": GRID, "b": -GRID})))
    edit(header)
    return with_header(data, msgspec.msgpack.encode(header))


def nested(depth):
    return {"kind": "list", "items": [nested(depth - 1)] if depth else []}


DAMAGE = {
    "no .shmarray file": lambda data: b"X" + data[1:],
    "version 3 of the format": lambda data: data[:8] + b"\3" + data[9:],
    "header is damaged: it claims": lambda data: data[:22] + b"\1" + data[23:],
    "checksum is wrong": lambda data: data[:40] + b"\xff" + data[41:],
    "cut short": lambda data: data[:-1],
    "header is malformed": lambda data: with_header(data, b"\x90"),
    "dtype.*cannot be read": lambda _: edited(lambda h: h["blocks"][0].update(dtype="nonsense")),
    "dtype object": lambda _: edited(lambda h: h["blocks"][0].update(dtype="|O")),
    "axes or names": lambda _: edited(lambda h: h["blocks"][0].update(axes=[0, 0, 1])),
    "overlaps": lambda _: edited(lambda h: h["blocks"][1].update(offset=0)),
    "outside the file": lambda _: edited(lambda h: h["blocks"][1].update(shape=[1 << 40])),
    "array that it does not have": lambda _: edited(lambda h: h["tree"]["items"][0].update(block=2)),
    "keys and items": lambda _: edited(lambda h: h["tree"].update(keys=["a", "a"])),
    "container that it does not have": lambda _: edited(lambda h: h.update(tree={"kind": "again", "container": 0})),
    "levels deep": lambda _: edited(lambda h: h.update(tree=nested(70))),
    "neither a tree nor a pickle": lambda _: edited(lambda h: h.pop("tree")),
    "cannot be rebuilt here": lambda _: edited(lambda h: h.update(tree=None, pickle=b"cabsent\nThing\n.")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_each_kind_of_damage_is_named(cause):
    with pytest.raises(sa.FormatError, match=cause):
        sa.load(io.BytesIO(DAMAGE[cause](saved(PLAIN))), format="shmarray", allow_pickle=True, name="x")
    assert sa.names() == []


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


ODD = [
    None,
    -1,
    0,
    1,
    64,
    2**62,
    2**64 - 1,
    "",
    "O",
    "V0",
    "U0",
    "T",
    "(2,)f4",
    "tensor",
    "dict",
    b"",
    [],
    [0],
    [2**40] * 2,
]
ODD += [[1] * 70, {}, {"base": "O", "shape": [1]}, {"names": ["a"]}, 1.5, [[]], ["a"], [0, 2**62, 2**62]]


@pytest.mark.filterwarnings("ignore")
def test_a_fuzzed_header_loads_or_is_a_format_error(tmp_path):
    pytest.importorskip("torch")
    chance, data, path, loaded = random.Random(0), saved(PLAIN), tmp_path / "x", 0
    for trial in range(3000):
        text = bytearray(header_of(data))
        if trial % 2:
            for _ in range(chance.randint(1, 3)):
                text[chance.randrange(len(text))] = chance.randrange(256)
        else:
            owner, key = chance.choice(list(places_in(header := msgspec.msgpack.decode(text))))
            owner[key] = chance.choice(ODD)
            text = msgspec.msgpack.encode(header)
        path.unlink(missing_ok=True)
        path.write_bytes(with_header(data, bytes(text)))
        try:
            sa.load(path, mmap=trial % 3 == 0)
            loaded += 1
        except sa.FormatError:
            pass
    assert 50 < loaded < 1500


@pytest.mark.parametrize("mmap", [False, True])
def test_the_golden_files_load(mmap):
    for version in (1, 2):
        assert_same(sa.load(GOLDEN / f"plain-{version}.shmarray", mmap=mmap), PLAIN)
    found = sa.load(GOLDEN / "pickled-1.shmarray", mmap=mmap, allow_pickle=True)
    assert (found["note"], list(found["list"]), list(found["vector"])) == ("text", ["a", b"b", {"c": 1}], [1, 2])
    assert (found["masked"].tolist(), found["grid"].tolist()) == ([1, None], GRID.T.tolist())


def test_the_same_arrays_give_the_same_bytes():
    assert saved(PLAIN) == (GOLDEN / "plain-2.shmarray").read_bytes()


def test_a_container_that_appears_twice_is_saved_once():
    nested = [np.ones(1)]
    for _ in range(30):
        nested = [nested, nested]
    data = saved({"first": nested, "second": (nested[0],)})
    assert len(data) < 5000
    found = sa.load(io.BytesIO(data))
    assert found["first"][0] is found["first"][1] is found["second"][0]
    (part,) = sa.load(io.BytesIO(data), keys=["second"])["second"]
    assert part[0] is part[1]


def test_a_chain_of_such_containers_that_is_too_deep_for_a_tree_is_pickled():
    chain = [[np.ones(1)]]
    for _ in range(70):
        chain.append([chain[-1]])
    found = sa.load(io.BytesIO(saved(chain)), allow_pickle=True)
    assert found[-1][0] is found[-2]


@pytest.mark.parametrize(
    ("obj", "options"),
    [
        (np.arange(5 * MIB // 2), {}),
        ({"a": GRID, "b": np.arange(200_000)[::2]}, {"keys": ["b"]}),
        ({"a": GRID, "b": np.arange(100_000), "note": "pickled"}, {"keys": ["b"], "allow_pickle": True}),
        ({"b": np.arange(100_000), "note": "pickled"}, {"allow_pickle": True}),
    ],
)
def test_a_flipped_bit_is_found_by_a_copy_and_not_looked_for_by_a_mapping(tmp_path, obj, options):
    sa.save(path := tmp_path / "x.shmarray", obj)
    data, rng = path.read_bytes(), random.Random(0)
    sa.load(path, **options)
    for offset in (len(data) - 1, *(len(data) - rng.randrange(1000, 790_000) for _ in range(3))):
        with open(path, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), bytes([data[offset] ^ 1 << rng.randrange(8)]), offset)
            with pytest.raises(sa.FormatError, match="data is damaged"):
                sa.load(path, name="x", **options)
            sa.load(path, mmap=True, **options)
            os.pwrite(file.fileno(), data[offset : offset + 1], offset)
