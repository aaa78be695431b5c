"""`replace`, and what becomes of a `keep`."""

import io
from datetime import timedelta

import numpy as np
import pytest

import shmarray as sa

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
def test_replacing_a_kept_value_warns_once_unless_keep_is_given(make):
    sa.zeros(1, name="x", keep=True)
    make(name="x", replace=True, keep=HOUR)
    with pytest.warns(UserWarning, match=r"'x' is kept.*keep=timedelta\(seconds=3600\).*keep=False") as caught:
        make(name="x", replace=True)
    assert [warning.filename for warning in caught] == [__file__] and not sa.exists("x")
    sa.zeros(1, name="x", keep=True)
    make(name="x", replace=True, keep=False)
    assert not sa.exists("x")


def test_rebuilding_a_kept_value_for_a_new_version_warns_too():
    sa.get_or_create("x", lambda: np.zeros(1), version="1", keep=True)
    with pytest.warns(UserWarning, match="keep=True") as caught:
        sa.get_or_create("x", lambda: np.zeros(1), version="2")
    assert [warning.filename for warning in caught] == [__file__]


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
