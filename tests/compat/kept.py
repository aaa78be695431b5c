"""What version 0.1 could keep beyond `samples.py`: streams with unread messages, frames, a mapped file, and more.

As a program, run with that version and a long SHMARRAY_DIR, it writes the golden files `kept-1.*`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import shmarray as sa
from tests.compat.samples import has

LARGE = 5000
MAPPED = "a-long-name-" * 15 + ".npy"
SECRET = bytes(range(32))


def messages(stream, shared):
    """One of each way in which a message can lie."""
    loans = stream.loan(LARGE), stream.loan(3)
    for loan in loans:
        loan[:] = 2
    (source := sa.Queue()).put(np.full(LARGE, 3))
    return [
        {"plain": "é"},
        b"x" * 20_000,
        np.arange(3),
        np.full(LARGE, 1),
        loans[0],
        [loans[1], np.ones(LARGE)],
        {"passed on": source.get(), "shared": shared[1:], "small": np.zeros(2, "u1,f4")},
    ]


def check_messages(found):
    plain, long, small, large, loan, (borrowed, own), mixed = found
    assert (plain, long, small.tolist()) == ({"plain": "é"}, b"x" * 20_000, [0, 1, 2])
    assert [(a.size, a.mean()) for a in (large, loan, borrowed, own)] == [(LARGE, 1), (LARGE, 2), (3, 2), (LARGE, 1)]
    assert (mixed["passed on"].sum(), mixed["shared"].tolist()) == (3 * LARGE, [1, 2])
    assert sa.info(mixed["shared"]).name == "shared" and mixed["small"].dtype == "u1,f4"


def with_a_reference(array):
    return {"ref": sa.ref(array), "follower": sa.follow("shared"), "function": sa.view, "held": np.ones(1)}


def make():
    import pandas
    import polars
    import pyarrow
    import torch

    shared = sa.share(np.arange(3), name="shared", keep=True)
    q = sa.Queue(name="queue", keep=True)
    q.put("read already"), q.get()
    for message in messages(q, shared):
        q.put(message)
    sa.Queue(name="tensor queue", keep=True).put([torch.ones(LARGE), sa.share(torch.nn.Parameter(torch.ones(2)))])
    full = sa.Queue(1, name="dropping", keep=True, when_full="drop")
    full.put(1), full.put(2), full.shutdown()
    sa.Topic(name="topic", keep=True)
    sa.Vector(bytes, name="bytes", keep=True).extend([b"a", b""])
    sa.share(
        [(signal := np.arange(2000.0)), signal[1000:], np.broadcast_to(signal, (2, 2000))], name="views", keep=True
    )
    sa.share({str(n): np.full(1, n) for n in range(40)}, name="long table", keep=True)
    sa.share(np.ma.masked_less([1, 2], 2), name="masked", keep=True)
    sa.share(with_a_reference(shared), name="references", keep=True)
    (source := sa.Queue()).put(np.full(LARGE, 4))
    sa.share([source.get()], name="from a slot", keep=True)
    columns = {"n": [1, 2], "text": ["a", None]}
    for name, kind in {"pandas": pandas.DataFrame, "polars": polars.DataFrame, "pyarrow": pyarrow.table}.items():
        sa.share(kind(columns), name=name, keep=True)
    sa.ones(3, file=MAPPED, name="mapped", keep=True)

    from shmarray._client import signed_text

    Path("store").mkdir(0o700)
    Path("store/daemon.lock").write_bytes(SECRET)
    return signed_text.encode(b"store", sa.ref(shared[::2])._message)


def check():
    check_messages([sa.attach("queue").get_nowait() for _ in range(7)])
    assert (list(sa.attach("dropping")), sa.attach("dropping").dropped) == ([2], 1)
    topic = sa.attach("topic")
    subscriber = topic.subscribe()
    for message in ("dropped", "dropped", "kept", *messages(topic, sa.attach("shared"))):
        topic.publish(message)
    assert subscriber.get_nowait() == "kept"
    check_messages([subscriber.get_nowait() for _ in range(7)])
    assert list(sa.attach("bytes")) == [b"a", b""] and sa.attach("masked").tolist() == [None, 2]
    signal, half, twice = sa.attach("views")
    half[0] = -1
    assert (signal[1000], twice[1, 1000], twice.flags.writeable) == (-1, -1, False)
    assert sum(sa.attach("long table").values()) == 780 and sa.attach("from a slot")[0].sum() == 4 * LARGE
    references = sa.attach("references")
    assert (
        references["ref"].get().sum() == references["follower"].get().sum() == 3 and references["function"] is sa.view
    )
    if has("torch"):
        copied, parameter = sa.attach("tensor queue").get_nowait()
        assert (copied.sum(), parameter.tolist(), parameter.requires_grad) == (LARGE, [1, 1], True)
    for name in ("pandas", "polars", "pyarrow"):
        if has(name):
            assert np.asarray(sa.attach(name)["n"]).tolist() == [1, 2] and sa.is_shared(sa.attach(name))


if __name__ == "__main__":
    stem, text = sys.argv[1], make()
    path = f"{os.environ['SHMARRAY_DIR']}/shmarray-{os.geteuid()}-default"
    subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], check=True)
    subprocess.run(["tar", "--sparse", "--exclude=daemon.*", "-czf", f"{stem}.tar.gz", "-C", path, "."], check=True)
    Path(f"{stem}.json").write_text(json.dumps({"store": path, "text": text}, indent=1))
