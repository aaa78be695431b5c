import numpy as np
import pytest
import scipy.sparse

import shmarray as sa


def unsorted(kind):
    """As `A[:, permutation]` and `A @ B` give, and with a duplicate."""
    return kind((np.array([1.0, 2, 3, 4, 5]), np.array([2, 0, 2, 1, 0]), np.array([0, 3, 5, 5])), shape=(3, 3))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_reading_an_unsorted_matrix_changes_no_memory(kind, mode):
    own, dense = unsorted(kind), unsorted(kind).toarray()
    held = sa.share({"matrix": own}, name="m")
    before = held["matrix"].indices.tolist(), held["matrix"].data.tolist()
    found = sa.attach("m", mode=mode)["matrix"]
    assert sa.is_shared(found) and type(found) is kind
    assert found.max() == dense.max() and np.array_equal(found[:2, 1:].toarray(), dense[:2, 1:])
    assert np.array_equal(found.power(2).toarray(), dense**2) and found.count_nonzero() == 4
    assert (held["matrix"].indices.tolist(), held["matrix"].data.tolist()) == before
    assert own.indices.tolist() == [2, 0, 2, 1, 0] and own.data.tolist() == [1, 2, 3, 4, 5]


def test_an_unsorted_matrix_is_sorted_on_every_way_in(tmp_path):
    own = unsorted(scipy.sparse.csr_array)
    scipy.sparse.save_npz(tmp_path / "m.npz", own)
    over_shared_arrays = scipy.sparse.csr_array(sa.share((own.data, own.indices, own.indptr)), shape=own.shape)
    for found in (
        sa.load(tmp_path / "m.npz"),
        sa.SharedList([own])[0],
        sa.sparse.Matrix(own).as_format("csr"),
        sa.get_or_create("m", lambda: own, mode="r"),
        sa.share(over_shared_arrays),
    ):
        assert found.indices.tolist() == [0, 2, 0, 1] and found.max() == 5
    assert own.indices.tolist() == over_shared_arrays.indices.tolist() == [2, 0, 2, 1, 0]


@pytest.mark.parametrize("format", ["coo", "bsr", "dia"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_the_other_sparse_formats_are_only_read_too(format, mode):
    own = scipy.sparse.coo_array(([1.0, 2, 3], ([1, 0, 1], [1, 2, 1])), shape=(2, 3))
    held = sa.share(own.asformat(format), name="m")
    before = held.data.tolist()
    found = sa.attach("m", mode=mode)
    assert found.sum() == 6 and found.count_nonzero() == 2 and found.tocsr().max() == 4
    assert held.data.tolist() == before
