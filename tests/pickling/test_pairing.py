"""`copy_into` for two objects of one structure."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import shmarray as sa


@dataclasses.dataclass
class Batch:
    rows: object
    note: str = "same"


def model():
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(torch.bfloat16)


def test_a_state_dict_is_updated_in_place():
    shared, new = sa.share(model().state_dict(), name="weights"), model()
    sa.copy_into(shared, dict(reversed(new.state_dict().items())))
    assert all(torch.equal(sa.attach("weights")[key], value) for key, value in new.state_dict().items())
    sa.copy_into(whole := sa.share(model()), new)
    assert torch.equal(whole[0].weight, new[0].weight)


def test_arrays_and_tensors_are_found_at_any_depth():
    dst = sa.share({"batches": [Batch(np.zeros(2))], "rate": 0.1})
    sa.copy_into(dst, {"batches": (Batch(torch.ones(2, dtype=torch.float64)),), "rate": 0.1})
    assert dst["batches"][0].rows.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        ({"b": np.ones(3)}, sa.MismatchError, r"\(3,\) into .* at dst\[1\]\['b'\]"),
        ({"b": np.ones(2, "f4")}, sa.MismatchError, "float32"),
        ({}, sa.MismatchError, r"no src\[1\]\['b'\]"),
        ({"b": np.ones(2), "c": 1}, sa.MismatchError, r"no dst\[1\]\['c'\]"),
        ({"b": [1.0, 1.0]}, sa.MismatchError, "is a ndarray, and .* is a list"),
        (pd.DataFrame({"b": [1.0, 1.0]}), TypeError, "DataFrame cannot be copied"),
    ],
)
def test_nothing_is_copied_unless_all_can_be(last, error, message):
    dst = sa.share([np.zeros(2), {"b": np.zeros(2)}])
    with pytest.raises(error, match=message):
        sa.copy_into(dst, [np.ones(2), last])
    assert not dst[0].any()


def test_what_cannot_be_copied_must_be_equal_and_writable():
    dst = [np.zeros(1), Batch(np.broadcast_to(0.0, 1))]
    with pytest.raises(ValueError, match=r"dst\[1\].rows is read-only"):
        sa.copy_into(dst, [np.ones(1), Batch(np.ones(1))])
    with pytest.raises(sa.MismatchError, match=r"dst.note differs"):
        sa.copy_into(Batch(dst[0]), Batch(np.ones(1), "other"))
    with pytest.raises(TypeError, match="has none"):
        sa.copy_into([1], [1])
    assert not dst[0].any()


def test_two_arrays_can_be_swapped_even_through_another_mapping():
    pair = sa.share([np.zeros(2), np.ones(2)], name="pair")
    sa.copy_into(pair, sa.attach("pair", mode="r")[::-1])
    assert [each[0] for each in pair] == [1, 0]


def test_a_mask_is_copied_too():
    dst, src = sa.share(np.ma.array([1, 2], mask=[0, 1])), np.ma.array([3, 4], mask=[1, 0])
    sa.copy_into([dst], [src])
    assert dst.tolist() == [None, 4]
    with pytest.raises(sa.MismatchError, match="no mask"):
        sa.copy_into(np.ma.array([1, 2]), src)
