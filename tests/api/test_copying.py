import threading

import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB


@pytest.mark.parametrize("shape", [(), (0, 2), (5, 3), (3, MIB + 1), (1, 2 * MIB, 1)])
@pytest.mark.parametrize("order", "CF")
def test_copy_into_copies_and_leaves_no_thread(shape, order):
    threads = threading.active_count()
    source = np.random.default_rng(0).random((*shape, 2))[..., 1]
    target = sa.empty(shape, ">f8", order=order)
    sa.copy_into(target, source)
    assert np.array_equal(target, source)
    assert threading.active_count() == threads


@pytest.mark.parametrize("mode", ["r+", "r"])
def test_copy_into_bears_overlap_even_between_two_mappings(mode):
    array = sa.share(np.arange(4 * MIB), name="x")
    sa.copy_into(array[1:], sa.attach("x", mode=mode)[:-1])
    assert np.array_equal(array[1:], np.arange(4 * MIB - 1))


def test_copy_into_neither_casts_nor_broadcasts():
    target = sa.zeros(3, name="x")
    for source in (np.ones(1), np.ones(3, "f4")):
        with pytest.raises(sa.MismatchError, match=r"into float64 \(3,\)"):
            sa.copy_into(target, source)
    with pytest.raises(ValueError, match="read-only"):
        sa.copy_into(sa.attach("x", mode="r"), np.ones(3))
    with pytest.raises(TypeError, match="src"):
        sa.copy_into(target, [1, 2, 3])
    assert not target.any()
