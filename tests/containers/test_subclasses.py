import copy
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import scipy.sparse

import shmarray as sa


class Log(sa.Vector):
    def __init__(self, unit, **options):
        self.unit, self.totals = unit, np.zeros(2)
        super().__init__(int, **options)


class Graph(sa.sparse.Matrix):
    __slots__ = ("title",)


class Paths(sa.SharedList):
    pass


def sent(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


def test_a_vector_of_a_subclass_is_shared_with_its_class_and_attributes():
    log = Log("ms")
    shared = sa.share({"log": log}, name="logs")["log"]
    for count, found in enumerate((shared, sa.attach("logs")["log"], sent(log), sa.ref(log).get()), 1):
        found.append(count)
        assert (type(found), found.unit, len(log)) == (Log, "ms", count)
    for private in (copy.deepcopy(log), pickle.loads(pickle.dumps(log)), sa.share(log, copy=True)):
        private.append(0)
        assert (type(private), private.unit, len(private), len(log)) == (Log, "ms", 5, 4)


def test_a_named_subclass_shares_the_attributes_that_it_had_when_it_was_made():
    log = Log("ms", name="log")
    log.totals[0] = 7
    assert (type(found := sa.attach("log")), found.unit, found.totals[0]) == (Log, "ms", 7)


def test_a_matrix_and_a_list_keep_their_class(tmp_path):
    graph, paths = Graph(scipy.sparse.csr_array(np.eye(2))), Paths(["a", "b"])
    graph.title, paths.root = "eye", "/data"
    for carry in (sa.share, sent, copy.deepcopy):
        found = carry((graph, paths))
        assert (tuple(map(type, found)), found[0].title, found[1].root) == ((Graph, Paths), "eye", "/data")
        assert np.shares_memory(found[0].as_format("csc").data, graph.as_format("csc").data) == (carry != copy.deepcopy)
        assert found[1] == ["a", "b"]
    sa.save(tmp_path / "graph.npz", graph)
    assert scipy.sparse.load_npz(tmp_path / "graph.npz").sum() == 2


def test_a_subclass_that_cannot_be_pickled_works_until_it_is_shared():
    log = Log(threading.Lock())
    log.append(1)
    with pytest.raises(TypeError, match=r"cannot share Log\.unit: .*lock"):
        sa.share(log)
