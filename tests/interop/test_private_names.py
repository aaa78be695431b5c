"""Other libraries' private names: we notice when one goes, and give right results without any."""

import ast

import pytest

from tests.support import ROOT, python

EXERCISE = """
    import pickle, warnings
    from multiprocessing.reduction import ForkingPickler
    warnings.simplefilter("ignore")
    import joblib, pandas, torch

    rows = torch.arange(40_000.0).reshape(4, -1)
    rows.note = "kept"
    stored = sa.share({
        "rows": rows,
        "tied": rows[1],
        "half": torch.ones(2, dtype=torch.bfloat16),
        "sparse": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "text": pandas.array(["a", "b"], "string[pyarrow]"),
    })
    for found in (stored, pickle.loads(ForkingPickler.dumps(stored)), sa.SharedList([stored])[0]):
        assert (found["rows"].note, found["tied"][0], found["half"].sum()) == ("kept", 10_000, 2)
        assert (found["sparse"].to_dense().tolist(), found["masked"].tolist()) == ([3, 0], [1, None])
        assert list(found["text"]) == ["a", "b"]
    assert joblib.Parallel(2)(joblib.delayed(np.sum)(sa.full(3, n)) for n in range(2)) == [0, 3]
    for kind in (sa.torch.DataLoader, sa.data.DataLoader):
        loader = kind([(row.numpy(), row, 1) for row in rows], 2, num_workers=1)
        assert [(a[1, 0], b[0, 0], c.sum()) for a, b, c in loader] == [(10_000, 0, 2), (30_000, 20_000, 2)]
    pickle.dumps(sa.torch.DataLoader([]))
"""


def test_every_private_name_is_where_we_look():
    # Some are used only in a worker, so this process plays one.
    ending = """
    from shmarray._interop import private, torch_loader
    torch_loader.stack_with(None, None), torch_loader.set_worker_info(None)
    print(sorted(private.missing))
    """
    assert python(EXERCISE + ending) == "[]"


def test_without_any_private_name_the_results_are_still_right():
    beginning = """
    from shmarray._interop import private
    private.find = lambda owner, path, fallback=None: fallback
    """
    assert python(beginning + EXERCISE + "    print(sa.is_shared(stored['rows']))") == "True"


@pytest.mark.parametrize("package", ["shmarray", "daemon"])
def test_nothing_reads_a_callers_frame(package):
    trees = [ast.parse(path.read_text()) for path in (ROOT / package).rglob("*.py")]
    used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert len(used) > 100 and not used & {"_getframe", "currentframe", "f_back", "extract_stack"}
