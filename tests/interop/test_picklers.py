import pytest

from tests.support import program


@pytest.mark.parametrize("library", ["multiprocess", "pathos", "billiard", "loky", "gymnasium", "a_wrapper"])
def test_a_worker_writes_to_the_senders_memory(library):
    assert program("other_pools.py", library) == "6.0 [True, True]"


def test_dask_copies_an_array_and_carries_a_ref():
    assert program("with_dask.py") == "[1, 0, 1]"


def test_the_loaders_work_with_joblib_and_loky():
    assert program("loaders_and_loky.py").splitlines() == ["[0, 1, 2]"] * 4
