"""DGL's format, against files that DGL 2.1.0 wrote."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import shmarray as sa
from tests.formats.test_files import assert_same, saved

FOLDER = Path(__file__).with_name("dgl")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

arrays = hnp.arrays(
    hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes() | hnp.complex_number_dtypes(),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
values = arrays | st.dictionaries(st.text(max_size=5), arrays, max_size=3)


@pytest.mark.parametrize("name", EXPECTED)
def test_dgls_files_load_and_are_written_back_byte_for_byte(name):
    loaded = sa.load(FOLDER / name)
    found = {key: {"dtype": a.dtype.name, "shape": list(a.shape), "values": a.tolist()} for key, a in loaded.items()}
    assert found == EXPECTED[name]
    assert saved(loaded, "dgl") == (FOLDER / name).read_bytes()


def test_one_record_is_the_tail_of_such_a_file_and_lanes_are_an_axis():
    record = (FOLDER / "f32_2x3.dgl").read_bytes()[33:]
    assert saved(sa.load(io.BytesIO(record)), "dgl") == record
    laned = record[:24] + struct.pack("<iBBHqq", 1, 2, 32, 3, 2, 24) + record[-24:]
    assert sa.load(io.BytesIO(laned)).tolist() == [[0, 1, 2], [3, 4, 5]]


@given(values)
def test_whatever_is_written_is_read_back(value):
    assert_same(sa.load(io.BytesIO(saved(value, "dgl"))), value, strict=False)


@settings(max_examples=300)
@given(values, st.integers(0, 200), st.binary(min_size=1, max_size=8), st.booleans())
def test_a_damaged_file_is_refused_or_accounts_for_every_byte(value, place, noise, inserted):
    data = bytearray(saved(value, "dgl"))
    place %= len(data)
    data[place : place + (0 if inserted else len(noise))] = noise
    try:
        loaded = sa.load(io.BytesIO(data), format="dgl")
    except sa.FormatError:
        return
    parts = loaded.values() if isinstance(loaded, dict) else [loaded]
    assert all(np.asarray(part).tobytes() in data for part in parts)
    # Lanes come back as an axis, which takes 8 bytes more.
    assert 0 <= len(saved(loaded, "dgl")) - len(data) <= 8 * len(parts)
