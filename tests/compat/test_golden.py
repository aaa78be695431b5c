"""What released versions stored. Add files here; never change or remove one."""

import base64
import contextlib
import gzip
import importlib.util
import io
import json
import os
import pickle
from datetime import date, timedelta
from pathlib import Path

import ml_dtypes
import numpy as np

import shmarray as sa
from shmarray._client import store
from shmarray._os.identity import incarnation
from shmarray._pickling import values
from shmarray._store import trailer
from shmarray.data import _cache
from tests.compat import kept, live, samples
from tests.support import entries, run, stop_daemon, store_path

HERE = Path(__file__).parent


def unpack(archive):
    store_path().mkdir(0o700, parents=True)
    run("tar", "--no-same-owner", "-mxzf", HERE / archive, "-C", store_path())


def test_a_format_1_store_opens_whole():
    unpack("store-1.tar.gz")
    assert sa.names() == ["empty", "timed", "train/特徴", "view"]
    features, info = sa.attach("train/特徴"), sa.info("train/特徴")
    assert (features.tolist(), features.dtype, features.strides) == ([[0, 2, 4], [1, 3, 5]], ">i2", (2, 4))
    assert (info.dims, info.version, info.keep) == (("row", "column"), "v1", True)
    features[0, 1] = 20
    assert sa.attach("view").tolist() == [3, 20]
    assert (sa.attach("empty").shape, sa.attach("empty").dtype) == ((0, 2), "<f4")
    record = sa.attach("timed")
    assert record.dtype == np.dtype([("a", "u1"), ("b", ml_dtypes.bfloat16, (2,)), ("c", "<M8[D]")], align=True)
    assert (record["a"][0], record["b"].tolist(), record["c"].tolist()) == (1, [[0.5, 2]], [date(2020, 1, 2)])
    assert sa.info("timed").keep == timedelta(days=1)
    for name in sa.names():
        sa.unlink(name)
    held = {}
    for entry in entries("holds"):
        segment, kind, *_ = entry.split(".")
        if kind != "part":
            # Held while its link goes, since only the drop tells the daemon to look.
            array = values.rebuild(values.attacher.by_id(store.current(), segment, "r", through_hold=False))
            (store_path() / "holds" / entry).unlink()
            held[kind] = array.tolist()
    assert held == {"linger": 7, "ticket": [9, 9]}


def test_format_1_objects_open_whole():
    unpack("objects-1.tar.gz")
    stored = {name: sa.attach(name) for name in ("dict", "list", "rows", "strings")}
    assert (stored["dict"]["a"].tolist(), stored["dict"]["text"]) == ([0, 1, 2], "é")
    assert stored["dict"]["tied"] is stored["dict"]["a"]
    assert (stored["list"][:3], stored["list"][3].tolist()) == (["é", b"b", {"k": 1}], [0, 1])
    stored["rows"].extend(np.ones((999, 2)))
    assert (stored["rows"][0].tolist(), len(stored["rows"]), list(stored["strings"])) == ([1, 2], 1000, ["é", ""])
    # As its pickle does. No call finds it by name, since nothing says whose samples it has.
    options = {"version": None, "keep": True, "max_bytes": None}
    cache = _cache._restore([None, None], sa.ref(sa.attach("cache")), "cache", options)
    assert (cache[0].tolist(), cache[1]["x"].tolist()) == ([7, 7], [1])
    if importlib.util.find_spec("scipy"):
        matrix = sa.attach("matrix")
        assert (matrix.formats, matrix.as_format("coo").toarray().tolist()) == (("coo", "csr"), [[1, 0], [0, 1]])
    if importlib.util.find_spec("torch"):
        tensors = {**sa.attach("tensors"), "bare": sa.attach("tensor")}
        tensors["w"][3] = 9
        assert {key: t.tolist() for key, t in tensors.items()} == {
            "w": [0, 1, 2, 9],
            "half": [2, 9],
            "b": [1],
            "bare": [0, 1],
        }
    for name in sa.names():
        sa.unlink(name)


@contextlib.contextmanager
def in_place_of(original, base, monkeypatch):
    """References have the store's path in them. One of the same length can take its place."""
    monkeypatch.setenv("SHMARRAY_DIR", str(base / ("x" * (len(original) - len(str(store_path())) - 1))))
    try:
        yield lambda data: data.replace(original.encode(), bytes(store_path()))
        for name in sa.names():
            sa.unlink(name)
        # Those of messages that needed a missing extra.
        for ticket in store_path().glob("holds/*.ticket.*"):
            ticket.unlink()
        stop_daemon()
        assert sa.stats().segments == 0
    finally:
        stop_daemon()


def test_what_format_1_pickled_loads_whole(base, monkeypatch):
    golden = json.loads((HERE / "pickles-1.json").read_text())
    with in_place_of(golden["store"], base, monkeypatch) as relocate:
        unpack("pickles-1.tar.gz")
        assert (
            samples.check({label: relocate(base64.b64decode(text)) for label, text in golden["pickles"].items()}) >= 17
        )


def test_what_0_1_kept_opens_whole(base, tmp_path, monkeypatch):
    golden = json.loads((HERE / "kept-1.json").read_text())
    monkeypatch.chdir(tmp_path)
    with in_place_of(golden["store"], base, monkeypatch) as relocate:
        unpack("kept-1.tar.gz")
        np.save(kept.MAPPED, np.ones(3))
        edit_segment("references", relocate)
        edit_segment("mapped", lambda data: with_file(data, tmp_path / kept.MAPPED))
        kept.check()
        assert (sa.attach("mapped").tolist(), sa.info("mapped").file) == ([1, 1, 1], str(tmp_path / kept.MAPPED))
        Path("store").mkdir(0o700)
        Path("store/daemon.lock").write_bytes(kept.SECRET)
        assert pickle.loads(relocate(pickle.dumps(sa.Ref.parse(golden["text"])))).get().tolist() == [0, 2]


def test_the_live_containers_of_0_2_open_whole():
    unpack("live-1.tar.gz")
    live.check()
    for name in sa.names():
        sa.unlink(name)
    d, buffer = sa.load(io.BytesIO(gzip.decompress((HERE / "live-1.shmarray.gz").read_bytes())), allow_pickle=True)
    live.check_dict(d), live.check_buffer(buffer)


def edit_segment(name, edit):
    segment = store_path() / "segments" / os.readlink(store_path() / "names" / f"={name}")
    segment.write_bytes(edit(segment.read_bytes()))


def with_file(data, path):
    """No archive keeps a file's inode, so the segment gets that of its stand-in."""
    stored, status = json.loads(data[: -trailer.SMALLEST]), path.stat()
    with open(path) as file:
        stored["file"] |= {"device": status.st_dev, "inode": status.st_ino}
        stored["file"] |= {"path": base64.b64encode(bytes(path)).decode(), "incarnation": incarnation(file.fileno())}
    return json.dumps(stored, separators=",:").encode().ljust(len(data) - trailer.SMALLEST) + data[-trailer.SMALLEST :]
