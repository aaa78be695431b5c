import operator
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import scipy.sparse as sp

import shmarray as sa
from tests.support import kill_daemon, wait_until_freed

FORMATS = ("coo", "csr", "csc")


def matrix(seed=0):
    return sp.random_array((7, 5), density=0.4, rng=seed)


@pytest.mark.parametrize("first", [*FORMATS, "lil"])
def test_every_format_has_the_same_values_in_shared_memory(first):
    shared = sa.sparse.Matrix(sp.coo_matrix(matrix()).asformat(first))
    assert (shared.shape, shared.dtype, shared.formats) == ((7, 5), "f8", (first.replace("lil", "csr"),))
    for format in FORMATS:
        converted = shared.as_format(format)
        assert (type(converted), sa.is_shared(converted)) == (getattr(sp, f"{format}_array"), True)
        assert np.array_equal(converted.toarray(), matrix().toarray())
    assert shared.formats == FORMATS


def test_a_format_is_built_once_and_lasts_as_long_as_the_matrix(new_peer):
    shared, peers = sa.sparse.Matrix(matrix(), name="m"), [new_peer() for _ in range(3)]
    for peer, mode in zip(peers, ("r+", "r", "c"), strict=True):
        peer(f"m = sa.attach('m', mode={mode!r})")
    for peer in peers:
        peer.begin("sa.info(m.as_format('csr')).id")
    (built,) = {peer.result() for peer in peers}
    for peer in peers:
        peer.kill()
    kill_daemon()
    assert (shared.formats, sa.names()) == (("coo", "csr"), ["m"])
    others = [sa.share([shared])[0], pickle.loads(ForkingPickler.dumps(shared))]
    assert {sa.info(each.as_format("csr")).id for each in (shared, *others)} == {built}
    copies = [pickle.loads(pickle.dumps(shared)), sa.share(shared, copy=True)]
    assert [each.formats for each in copies] == [("coo",)] * 2
    del shared, others, copies
    assert sa.stats().segments == 0
    wait_until_freed()


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul])
@pytest.mark.parametrize(
    ("left", "right", "chosen"),
    [("csc", "coo", "coo"), ("csc", "csr", "csr"), ("csr", "csr", "csr"), ("csc", "csc", "csc")],
)
def test_operators_choose_the_format_as_dgl_does(operation, left, right, chosen):
    result = operation(sa.sparse.Matrix(matrix(0).asformat(left)), sa.sparse.Matrix(matrix(1).asformat(right)))
    assert result.formats == (chosen,)
    assert np.array_equal(result.as_format(chosen).toarray(), operation(matrix(0).toarray(), matrix(1).toarray()))


def test_operands_and_arguments_are_checked():
    shared = sa.sparse.Matrix(matrix())
    for other in (matrix().astype("f4"), matrix().T):
        with pytest.raises(sa.MismatchError, match="dtype and shape"):
            shared + sa.sparse.Matrix(other)
    with pytest.raises(TypeError):
        shared * "x"
    with pytest.raises(TypeError, match="ndarray"):
        sa.sparse.Matrix(np.eye(2))
    with pytest.raises(ValueError, match="'dok'"):
        shared.as_format("dok")


def test_an_unsorted_source_is_left_alone_and_parallel_edges_stay_in_coo():
    source = sp.csr_array(([1.0, 2.0], [1, 0], [0, 2]), shape=(1, 2))
    assert sa.sparse.Matrix(source).as_format("csr").indices.tolist() == [0, 1]
    assert source.indices.tolist() == [1, 0]
    edges = sa.sparse.Matrix(sp.coo_array(([1, 2], ([0, 0], [0, 0]))))
    assert (edges.as_format("csr").data.tolist(), edges.as_format("coo").data.tolist()) == ([3], [1, 2])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_it_is_made_from_torch(format):
    import torch

    dense = torch.from_numpy(matrix().toarray())
    shared = sa.sparse.Matrix(dense.to_sparse(layout=getattr(torch, f"sparse_{format}")))
    assert shared.formats == (format,)
    assert np.array_equal(shared.as_format("coo").toarray(), dense)


def test_no_format_can_be_written_to_since_the_others_would_not_show_it():
    matrix = sa.sparse.Matrix(sp.coo_array(np.eye(2)))
    for name in ("coo", "csr"):
        with pytest.raises(ValueError, match="read-only"):
            matrix.as_format(name).data[:] = 5
    assert (matrix + matrix).as_format("csc").sum() == 4
