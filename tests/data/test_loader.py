import multiprocessing
import os
import types

import numpy as np
import pytest

import shmarray as sa
from shmarray.data import DataLoader
from tests.data.datasets import WIDTH, Draws, Faulty, Foreign, Nested, Orphaning, Pair, Rows, Stream
from tests.support import ROOT, START_METHODS, has_exited, in_a_slot, python, wait_until


def firsts(loader):
    return [batch[:, 0].astype(int).tolist() for batch in loader]


@pytest.mark.parametrize("options", [{}, *({"num_workers": 2, "multiprocessing_context": m} for m in START_METHODS)])
def test_nested_and_ragged_samples_become_numpy_batches(options):
    first, last = DataLoader(Nested(7), batch_size=4, **options)
    assert (first["x"].shape, first["x"].dtype, type(first["x"])) == ((4, WIDTH), "f4", np.ndarray)
    assert (last["x"] == [[4], [5], [6]]).all()
    assert type(first["pair"]) is Pair
    assert (first["pair"].left.tolist(), first["pair"].right[0].tolist()) == ([0, 1, 2, 3], [0.5] * 4)
    assert (last["name"], last["pair"].right[1].shape) == (["n4", "n5", "n6"], (3, 3))
    assert [(len(row), set(row)) for row in last["ragged"]] == [(38_400, {4}), (WIDTH, {5}), (WIDTH, {6})]
    assert in_a_slot(first["x"]) == bool(options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2}, [[0, 1], [2, 3], [4]]),
        ({"batch_size": 2, "drop_last": True}, [[0, 1], [2, 3]]),
        ({"batch_size": 3, "sampler": [4, 4, 1, 0]}, [[4, 4, 1], [0]]),
        ({"batch_sampler": [[3], [0, 2, 1]], "prefetch_factor": 1}, [[3], [0, 2, 1]]),
        ({"batch_size": None, "collate_fn": lambda row: row[None]}, [[0], [1], [2], [3], [4]]),
        ({"batch_size": 4, "collate_fn": lambda rows: -np.stack(rows)}, [[0, -1, -2, -3], [-4]]),
    ],
)
def test_the_arguments_mean_what_they_do_in_torch(options, expected, workers):
    loader = DataLoader(Rows(5), num_workers=workers, multiprocessing_context="fork", **options)
    assert (firsts(loader), len(loader)) == (expected, len(expected))


def test_iterable_data_sets_are_read_in_turn_until_all_are_exhausted():
    assert firsts(DataLoader(Stream(), 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    loader = DataLoader(Stream(), 2, num_workers=2, persistent_workers=True)
    assert firsts(loader) == firsts(loader) == [[0, 1], [3, 4], [2], [5, 6], [7, 8], [9]]
    assert firsts(DataLoader(Stream(), 2, num_workers=2, drop_last=True)) == [[0, 1], [3, 4], [5, 6], [7, 8]]


def test_out_of_order_passes_a_slow_worker():
    batches = iter(DataLoader(Faulty("hang"), 2, num_workers=2, in_order=False))
    assert len({int(next(batches)[0, 0]) for _ in range(17)}) == 17


def test_a_seed_repeats_a_run_and_differs_by_epoch_and_worker():
    def epochs(**options):
        loader = DataLoader(Draws(8), 2, shuffle=True, num_workers=2, **options)
        return [np.concatenate([np.stack(batch, 1) for batch in loader]).tolist() for _ in range(2)]

    run = epochs(seed=1)
    assert run == epochs(seed=1, persistent_workers=True) != epochs(seed=2)
    order, *draws, seeds = np.concatenate(run).T
    assert (sorted(order[:8]), order[:8].tolist() != order[8:].tolist()) == (list(range(8)), True)
    assert (len(np.unique(draws)), len(set(seeds))) == (32, 4)
    assert np.ravel(firsts(DataLoader(Rows(8), 2, shuffle=True, seed=1))).tolist() == order[:8].tolist()


def test_worker_init_runs_once_in_each_worker():
    calls = sa.zeros(2, int)

    def init(number):
        info = sa.data.get_worker_info()
        calls[number] += (info.id, info.num_workers, len(info.dataset)) == (number, 2, 40)

    loader = DataLoader(
        Rows(), 8, num_workers=2, worker_init_fn=init, persistent_workers=True, multiprocessing_context="fork"
    )
    assert firsts(loader) == firsts(loader)
    assert (calls.tolist(), sa.data.get_worker_info()) == ([1, 1], None)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_never_aliases_the_data_set(workers):
    dataset = sa.zeros((4, WIDTH))
    for batch in DataLoader(dataset, batch_size=None, num_workers=workers):
        batch += 1
    for batch in DataLoader([dataset[0], dataset[1, :9]], batch_size=2, num_workers=workers):
        batch[0] += 1
        batch[1] += 1
    assert not dataset.any()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("raise", KeyError, "missing"),
        ("odd error", RuntimeError, "(?s)Traceback.*Unpicklable: 1 2"),
        ("kill", RuntimeError, r"worker 0 \(pid \d+\) was killed by SIGKILL"),
        ("exit", RuntimeError, "exited with status 3"),
        ("hang", sa.WaitTimeoutError, "within the timeout of 1 s"),
    ],
)
def test_a_workers_fault_is_an_error_and_ends_the_workers(fault, error, message):
    is_fatal = fault not in ("raise", "odd error")
    with pytest.raises(error, match=message) as caught:
        firsts(DataLoader(Faulty(fault), 2, num_workers=2, timeout=fault == "hang", persistent_workers=is_fatal))
    assert fault != "raise" or "in __getitem__" in str(caught.value.__cause__)
    if not is_fatal:
        # The epoch could go on, and the traceback has its iterator.
        del caught
    assert multiprocessing.active_children() == []


def test_errors_are_the_same_once_dask_has_changed_how_they_are_pickled():
    pytest.importorskip("tblib")
    code = """
        import gc, multiprocessing, pickle, tblib.pickling_support
        from tests.data.datasets import Faulty
        full = sa.StoreFullError("why")
        tblib.pickling_support.install()
        gc.disable()
        try:
            list(sa.data.DataLoader(Faulty("raise"), 2, num_workers=2))
        except KeyError:
            print(repr(pickle.loads(pickle.dumps(full))))
        print(multiprocessing.active_children())
    """
    assert python(code) == "StoreFullError('why')\n[]"


def test_workers_leave_after_a_break_unless_they_persist():
    for _ in DataLoader(Faulty("hang"), 2, num_workers=2):
        break
    assert multiprocessing.active_children() == []
    loader = DataLoader(Rows(8), 2, num_workers=2, persistent_workers=True)
    for _ in loader:
        break
    workers = set(multiprocessing.active_children())
    assert (firsts(loader), set(multiprocessing.active_children())) == ([[0, 1], [2, 3], [4, 5], [6, 7]], workers)
    assert all(np.array_equal(one, other) for one, other in zip(loader, loader, strict=True))
    del loader
    assert multiprocessing.active_children() == []


def test_workers_leave_at_ctrl_c(peer):
    peer(f"sys.path.append({str(ROOT)!r}); from tests.data.datasets import *; import multiprocessing")
    peer("batches = iter(sa.data.DataLoader(Faulty('hang'), 2, num_workers=2)); next(batches); next(batches)")
    workers = peer("[child.pid for child in multiprocessing.active_children()]")
    peer("_ = signal.signal(signal.SIGALRM, signal.default_int_handler)")
    peer.begin("try:\n signal.setitimer(signal.ITIMER_REAL, 0.05); next(batches)\nexcept KeyboardInterrupt: pass")
    peer.result()
    wait_until(lambda: len(workers) == 2 and all(map(has_exited, workers)))


def test_large_tasks_and_large_answers_do_not_block_each_other():
    loader = DataLoader(range(400_000), 100_000, num_workers=1, collate_fn=list, prefetch_factor=4)
    assert sum(map(sum, loader)) == sum(range(400_000))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"timeout": -1},
    ],
)
def test_conflicting_arguments_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        DataLoader(Rows(), **options)


def test_it_needs_no_torch():
    code = """
        sys.modules["torch"] = None
        print(sum(batch.sum() for batch in sa.data.DataLoader(np.ones((9, 9000)), 2, num_workers=2)))
    """
    assert python(code, check=False) == "81000.0"


def test_lists_are_never_taken_for_fields_and_integers_stay_exact():
    tokens = [[1, 2], [3, 4, 5], [6, 7], [8, 9], [10, 11, 12]]
    assert list(DataLoader(tokens, 2)) == [tokens[:2], tokens[2:4], tokens[4:]]
    assert next(iter(DataLoader([2**63 + 1, 5], 2))).tolist() == [2**63 + 1, 5]
    with pytest.raises(ValueError, match="differ in length"):
        list(DataLoader([(1,), (1, 2)], 2))


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}])
def test_without_workers_a_batch_does_not_alias_the_data_set(options):
    samples = [types.SimpleNamespace(x=np.zeros(3))]
    for batch in DataLoader(samples, **options):
        batch[0].x += 1
    assert not samples[0].x.any()


def test_a_killed_worker_is_reported_while_its_own_child_lives(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(DataLoader(Orphaning(fifo), num_workers=1, multiprocessing_context="spawn"))
    fifo.write_text("")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_goes_on_after_a_sample_has_raised(workers):
    batches, found = iter(DataLoader(Faulty("raise"), 2, num_workers=workers)), []
    for _ in range(20):
        try:
            found.append(next(batches)[0, 0])
        except KeyError:
            found.append("raised")
    assert found == [0, 2, "raised", *range(6, 40, 2)] and next(batches, None) is None


@pytest.mark.parametrize("workers", [0, 1])
def test_another_librarys_arrays_keep_their_class(workers):
    samples = [Foreign(np.full(40_000, index)) for index in range(2)]
    (q := sa.Queue()).put(samples[1])
    for batch in (*DataLoader(samples, 2, num_workers=workers, collate_fn=list), [samples[0], q.get()]):
        assert [(type(sample), sample.array[0]) for sample in batch] == [(Foreign, 0), (Foreign, 1)]
