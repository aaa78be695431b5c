"""What version 0.2 can keep beyond 0.1: its streams, dicts, replay buffers, events, barriers and semaphores.

As a program, run with that version and an empty store, it writes the golden files `live-1.*`.
"""

import gzip
import subprocess
import sys

import numpy as np

import shmarray as sa
from tests.support import stop_daemon, store_path

LARGE = 20_000
ITEMS = {"text": "é", b"bytes": b"b", -1: 2, 1 << 70: 0.5, "pickle": {"k": None}, "long": "x" * 200_000}
ARRAYS = {"small": np.arange(6, dtype="f4").reshape(2, 3), "large": np.ones(LARGE), "record": np.zeros(2, "u1,f4")}


def new_dict(**options):
    d = sa.Dict(dict.fromkeys(range(400), 0) | ITEMS | ARRAYS, max_bytes=1 << 20, **options)
    for key in range(5, 400):
        del d[key]
    return d


def new_buffer(**options):
    buffer = sa.data.ReplayBuffer(20, alpha=0.5, **options)
    buffer.extend({"x": np.arange(25.0), "pair": (np.arange(25), np.ones((25, 2), "?"))}, [4] * 24 + [16])
    return buffer


def check_dict(d):
    assert (len(d), d.max_bytes, {key: d[key] for key in ITEMS}) == (14, 1 << 20, ITEMS)
    assert all(np.array_equal(d[key], array) and d[key].dtype == array.dtype for key, array in ARRAYS.items())
    d.update(dict.fromkeys(range(2000), 1))
    assert len(list(d)) == 2009


def check_buffer(buffer):
    buffer.add({"x": 25.0, "pair": (25, [True, True])})
    data, ids, weights = buffer.sample(999, beta=1, rng=0)
    assert set(ids) == set(range(6, 26)) and (data["x"] == ids).all() and (data["pair"][0] == ids).all()
    assert weights.tolist() == [0.5 if each >= 24 else 1 for each in ids]


def make():
    q = sa.Queue(name="queue", keep=True)
    q.put("read already"), q.get()
    for message in [*ITEMS.values(), *ARRAYS.values(), ARRAYS, bytes(300_000), sa.Queue(), *[bytes(900)] * 100]:
        q.put(message)
    full = sa.Queue(1, name="dropping", keep=True, when_full="drop")
    full.put(1), full.put(2), full.shutdown()
    sa.Topic(name="topic", keep=True), new_dict(name="dict", keep=True), new_buffer(name="buffer", keep=True)
    sa.Event(name="event", keep=True).set(), sa.Barrier(1, name="barrier", keep=True).wait()
    sa.Semaphore(2, name="semaphore", keep=True).acquire()


def check():
    q = sa.attach("queue")
    assert [q.get_nowait() for _ in ITEMS] == list(ITEMS.values())
    found = [q.get_nowait() for _ in ARRAYS] + list(q.get_nowait().values())
    assert all(np.array_equal(*pair) for pair in zip(found, [*ARRAYS.values()] * 2, strict=True))
    assert q.get_nowait() == bytes(300_000) and q.get_nowait().empty()
    assert [q.get_nowait() for _ in range(q.qsize())] == [bytes(900)] * 100
    assert (list(sa.attach("dropping")), sa.attach("dropping").dropped, sa.attach("topic").subscribers) == ([2], 1, 0)
    check_dict(sa.attach("dict")), check_buffer(sa.attach("buffer"))
    # Whoever had waited on the one and acquired the other has ended.
    assert (sa.attach("event").is_set(), sa.attach("barrier").broken, sa.attach("semaphore").get_value()) == (
        True,
        True,
        2,
    )


if __name__ == "__main__":
    with gzip.open(f"{sys.argv[1]}.shmarray.gz", "wb") as file:
        sa.save(file, [new_dict(), new_buffer()], format="shmarray")
    make()
    stop_daemon()
    command = ["tar", "--sparse", "--exclude=daemon.*", "--exclude=board", "-czf", f"{sys.argv[1]}.tar.gz"]
    subprocess.run([*command, "-C", store_path(), "."], check=True)
