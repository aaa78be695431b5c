"""`replace`, and what becomes of a `keep`."""

import asyncio
import io
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from tests.support import wait_until

HOUR = timedelta(hours=1)


def npy():
    np.save(file := io.BytesIO(), np.ones(1))
    return io.BytesIO(file.getvalue())


MAKERS = {
    "empty": lambda **options: sa.empty(1, **options),
    "zeros": lambda **options: sa.zeros(1, **options),
    "ones": lambda **options: sa.ones(1, **options),
    "full": lambda **options: sa.full(1, 2, **options),
    "empty_like": lambda **options: sa.empty_like([1], **options),
    "zeros_like": lambda **options: sa.zeros_like([1], **options),
    "share": lambda **options: sa.share({"a": np.ones(1)}, **options),
    "load": lambda **options: sa.load(npy(), **options),
    "Vector": lambda **options: sa.Vector(int, **options),
    "SharedList": lambda **options: sa.SharedList("ab", **options),
    "Queue": sa.Queue,
    "Topic": sa.Topic,
    "Matrix": lambda **options: sa.sparse.Matrix(pytest.importorskip("scipy.sparse").eye(2), **options),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_whatever_takes_a_name_can_replace(make):
    old = sa.full(2, 7, name="x")
    with pytest.raises(sa.ExistsError, match="replace=True.*get_or_create"):
        make(name="x")
    new = make(name="x", replace=True)
    assert sa.info("x").id == sa.info(new).id != sa.info(old).id and old.tolist() == [7, 7]
    with pytest.raises(ValueError, match="replace needs a name"):
        make(replace=True)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_replacement_inherits_the_keep_unless_it_is_given_one(make):
    sa.zeros(1, name="x", keep=True)
    seen = []
    for options in ({}, {"keep": HOUR}, {}):
        make(name="x", replace=True, **options)
        seen.append(sa.info("x").keep)
    assert seen == [True, HOUR, HOUR]
    make(name="x", replace=True, keep=False)
    assert not sa.exists("x")


def test_an_object_with_no_array_can_live_on_an_inherited_keep():
    sa.share({"step": 1}, name="x", keep=True)
    sa.share({"step": 2}, name="x", replace=True)
    assert sa.attach("x") == {"step": 2}
    sa.unlink("x")


class KeptMeanwhile:
    def __reduce__(self):
        sa.set_keep("x", True)
        return np.zeros, (1,)


def test_the_keep_that_is_inherited_is_that_of_the_moment_of_replacing():
    _old = sa.zeros(1, name="x")
    sa.share([np.ones(1), KeptMeanwhile()], name="x", replace=True)
    assert sa.info("x").keep is True
    sa.unlink("x")


@pytest.mark.parametrize("get", [sa.get_or_create, lambda *a, **k: asyncio.run(sa.aio.get_or_create(*a, **k))])
def test_a_rebuild_inherits_the_keep(get, tmp_path):
    get("x", lambda: np.zeros(1), version="1", keep=HOUR)
    # The old value goes during the factory, as when a timed keep runs out.
    get("x", lambda: sa.unlink("x") or sa.zeros(1, file=tmp_path / "x.npy"), version="2")
    assert (sa.info("x").version, sa.info("x").keep) == ("2", HOUR)
    # The thread that built it has the file mapped until it ends.
    wait_until(lambda: not sa.use_count("x") and str(tmp_path) not in Path("/proc/self/maps").read_text())
    (tmp_path / "x.npy").unlink()
    get("x", lambda: np.ones(1))
    assert (sa.attach("x")[0], sa.info("x").keep) == (1, HOUR)
    sa.unlink("x")


@pytest.mark.parametrize(
    "get",
    [
        lambda **options: sa.get_or_create("x", lambda: np.zeros(1), **options),
        lambda **options: sa.data.cached(range(3), "x", **options),
    ],
)
def test_a_keep_is_lengthened_and_never_shortened(get):
    held, seen = get(), []
    for keep in (HOUR, HOUR / 2, False, 2 * HOUR, True, HOUR):
        get(keep=keep)
        seen.append(sa.info("x").keep)
    assert seen == [HOUR, HOUR, HOUR, 2 * HOUR, True, True]
    del held
    sa.unlink("x")
    sa.unlink("x", missing_ok=True)
    with pytest.raises(sa.NotFoundError):
        sa.unlink("x")
