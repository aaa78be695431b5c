import numpy as np
import pytest
from hypothesis import given, strategies as st

import shmarray as sa


def test_a_view_reinterprets_bytes_and_keeps_its_parent_alive():
    view = sa.view(sa.share(np.arange(8, dtype="<u2"), name="x"), (2, 1), "<u4", offset=4, strides=(8, 4))
    assert view.tolist() == [[2 + (3 << 16)], [6 + (7 << 16)]]
    view[0] = 0
    assert sa.attach("x").tolist() == [0, 1, 0, 0, 4, 5, 6, 7]
    assert sa.is_shared(view)
    assert not sa.view(sa.attach("x", mode="r"), 2).flags.writeable
    del view
    assert not sa.exists("x")


def test_a_view_takes_lanes_and_dtypes_that_have_no_buffer_format():
    assert sa.view(np.arange(8, dtype="i1"), 2, "int8x2", strides=4).tolist() == [[0, 1], [4, 5]]
    assert sa.view(sa.zeros((), "M8[s]"), 4, "bfloat16").tolist() == [0] * 4
    assert sa.view(sa.zeros(0), (0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": 9}, "ends at byte 72, and its source has 64"),
        ({"shape": 1, "offset": 64}, "ends at byte 72"),
        ({"shape": 1, "offset": -8}, "negative"),
        ({"shape": 2, "strides": -8}, "negative"),
        ({"shape": 1, "offset": 4}, "misaligned"),
        ({"shape": 2, "strides": 12}, "misaligned"),
        ({"shape": (2, 2), "strides": 8}, "do not fit"),
        ({"shape": 5, "strides": 2**62}, "ends at byte"),
        ({"shape": 1, "strides": 2**64}, "do not fit"),
        ({"shape": (2**32, 2**32), "strides": (0, 0)}, "too large"),
    ],
)
def test_a_view_is_checked_against_its_source_not_its_segment(arguments, message):
    with pytest.raises(ValueError, match=message):
        sa.view(sa.zeros(100)[8:16], **arguments)


def test_a_view_needs_a_contiguous_source_without_pointers():
    with pytest.raises(ValueError, match="C-contiguous"):
        sa.view(np.ones(4)[::2], 1)
    with pytest.raises(TypeError, match="pointers"):
        sa.view(np.ones(4), 1, object)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), max_size=3), st.integers(0, 70))
def test_a_view_is_accepted_exactly_when_every_element_is_inside(axes, offset):
    shape, strides = [axis[0] for axis in axes], [axis[1] for axis in axes]
    places = [offset + int(np.dot(index, strides)) for index in np.ndindex(*shape)]
    source = np.arange(64, dtype="u1")
    if all(place < 64 for place in places) and offset <= 64:
        assert sa.view(source, shape, offset=offset, strides=strides).ravel().tolist() == places
    else:
        with pytest.raises(ValueError, match="ends at byte"):
            sa.view(source, shape, offset=offset, strides=strides)
