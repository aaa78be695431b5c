"""`cached(directory=...)`."""

import os
import random
import shutil
import sys
import threading

import numpy as np
import pytest

import shmarray as sa
from tests.data.datasets import WIDTH, Counted, Rows
from tests.support import ROOT, python, require_command, stop_daemon


def check(dataset, **options):
    loader = sa.data.DataLoader(dataset, 4, **options)
    for batch, labels in zip(loader, np.arange(40).reshape(-1, 4), strict=True):
        assert (batch["x"] == labels[:, None]).all() and (batch["label"] == labels).all()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_samples_outlive_the_store_and_take_none_of_its_room(tmp_path, monkeypatch, method):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "16MiB")
    for expected in (1, 0):
        dataset = sa.data.cached(source := Counted(), "a/b", directory=tmp_path / "new")
        for _ in range(2):
            check(dataset, num_workers=2, multiprocessing_context=method)
        dataset[0]["x"][:] = -1
        assert (source.calls.tolist(), dataset[0]["x"][0], sa.stats().nbytes < 40 * WIDTH) == ([expected] * 40, 0, True)
        del dataset, source
        stop_daemon()


def test_another_version_is_rebuilt_and_the_job_that_has_the_old_one_goes_on(tmp_path):
    old = sa.data.cached([1, 2], "c", version="1", directory=tmp_path)
    assert old[0] == 1
    assert list(sa.data.cached([3, 4, 5], "c", version="2", directory=tmp_path)) == [3, 4, 5]
    assert (list(old), len(os.listdir(tmp_path))) == ([1, 2], 1)
    assert list(sa.data.cached([0, 0, 0], "c", version="2", directory=tmp_path)) == [3, 4, 5]
    assert list(sa.data.cached([6], "other", version="2", directory=tmp_path)) == [6]
    with pytest.raises(sa.MismatchError, match="caches 3 samples, not 1"):
        sa.data.cached([0], "c", version="2", directory=tmp_path)
    shutil.rmtree(tmp_path)
    assert list(old) == [1, 2]


def test_whatever_part_of_the_file_is_lost_no_sample_is_torn(tmp_path):
    check(sa.data.cached(Counted(), "c", directory=tmp_path))
    (path,), chance, computed = tmp_path.iterdir(), random.Random(0), []
    for trial in range(60):
        size = path.stat().st_size
        start = chance.choice([0, chance.randrange(1100), chance.randrange(size), chance.randrange(size)])
        with open(path, "r+b") as file:
            file.seek(start)
            count = chance.choice([1, 8, 512, 4096, 50_000])
            file.truncate(start) if trial % 3 == 0 else file.write(bytes(count))
        dataset = sa.data.cached(source := Counted(), "c", directory=tmp_path)
        check(dataset), check(dataset)
        assert source.calls.max() <= 1
        computed.append(source.calls.sum())
    assert min(computed) <= 1 and max(computed) == 40


@pytest.mark.parametrize("stores", [("one", "one"), ("one", "other")])
def test_two_jobs_fill_one_directory_at_once(tmp_path, new_peer, stores):
    jobs = [new_peer(SHMARRAY_STORE=store) for store in stores]
    for job in jobs:
        job(f"sys.path.append({str(ROOT)!r}); from tests.data.datasets import *; source = Counted(400)")
    for job in jobs:
        job.begin(f"sum(s['x'].sum().item() for s in sa.data.cached(source, 'c', directory={str(tmp_path)!r}))")
    assert [job.result() for job in jobs] == [WIDTH * sum(range(400))] * 2
    assert stores[0] != stores[1] or sum(job("source.calls.sum().item()") for job in jobs) == 400
    dataset = sa.data.cached(source := Counted(400), "c", directory=tmp_path)
    assert ([sample["x"][-1] for sample in dataset], source.calls.any()) == (list(range(400)), False)


def test_past_max_bytes_the_rest_are_computed_each_time(tmp_path):
    dataset = sa.data.cached(source := Counted(), "c", directory=tmp_path, max_bytes=11 * 4 * WIDTH)
    check(dataset), check(dataset)
    assert source.calls.tolist() == [1] * 10 + [2] * 30


def test_the_golden_file_of_format_1_is_used(tmp_path):
    (golden,) = ROOT.glob("tests/compat/golden-*.samples")
    shutil.copy(golden, tmp_path)
    first, second = sa.data.cached([None, None], "golden", version="1", directory=tmp_path)
    assert (first.tolist(), second["x"].tolist(), second["y"]) == ([0, 1, 2], [1.5], "text")


def test_a_sample_from_another_store_may_arrive_while_this_job_begins_on_it(tmp_path, new_peer):
    other, seen = new_peer(SHMARRAY_STORE="other"), []

    def read_in_another_thread():
        (thread := threading.Thread(target=lambda: seen.append(cache[0].tolist()))).start()
        thread.join()

    class Interrupted(Rows):
        def __getitem__(self, index):
            read_in_another_thread()
            return np.arange(3)

    def just_before_it_notes_its_pid(frame, event, called):
        if event == "c_call" and called is os.getpid and "shmarray/data/" in frame.f_code.co_filename:
            sys.setprofile(None)
            other(f"sa.data.cached([np.arange(3)], 'c', version='1', directory={str(tmp_path)!r})[0].size")
            read_in_another_thread()

    cache = sa.data.cached(Interrupted(1), "c", version="1", directory=tmp_path)
    sys.setprofile(just_before_it_notes_its_pid)
    assert [cache[0].tolist(), *seen] == [[0, 1, 2]] * 3


def test_another_versions_file_may_be_copied_over_a_running_jobs(tmp_path):
    assert len(list(sa.data.cached(np.full((40, WIDTH), -1, "f4"), "c", version="2", directory=tmp_path / "a"))) == 40
    cache = sa.data.cached(Rows(), "c", version="1", directory=tmp_path / "b")
    assert len(list(cache)) == len(list(cache)) == 40
    (theirs,), (ours,) = (tmp_path / "a").iterdir(), (tmp_path / "b").iterdir()
    shutil.copy(ours, backup := tmp_path / "backup")
    copying = threading.Thread(target=lambda: [shutil.copy(each, ours) for each in [backup, theirs] * 100])
    copying.start()
    is_over = False
    while not is_over:
        is_over = not copying.is_alive()
        assert (next(iter(sa.data.DataLoader(cache, 40))) == np.arange(40)[:, None]).all()
    other = sa.data.cached(np.full((40, WIDTH), -1, "f4"), "c", version="2", directory=tmp_path / "b")
    assert (np.array(list(other)) == -1).all()


def test_a_file_of_a_later_format_is_refused_and_left_alone(tmp_path):
    sa.data.cached([1], "c", directory=tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(later := b"SHMCACHE\2" + path.read_bytes()[9:])
    with pytest.raises(sa.FormatError, match="later format, 2; upgrade"):
        sa.data.cached([1], "c", directory=tmp_path)
    assert path.read_bytes() == later


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    sa.data.cached([1], "c", directory="~/c")
    assert [path.parent for path in tmp_path.rglob("*.samples")] == [tmp_path / "home" / "c"]


def test_it_leaves_a_tenth_of_the_disk(tmp_path):
    setup = f"mount -t tmpfs -o size=10m small {tmp_path}"
    require_command("unshare", "-Urm", "sh", "-c", setup)
    code = f"""
        import shutil
        cache = sa.data.cached(np.ones((400, 5000)), "cache", directory={str(tmp_path)!r})
        print(sum(row.sum() for row in [*cache, *cache]), shutil.disk_usage({str(tmp_path)!r}).free)
        os.kill(sa.stats().daemon_pid, signal.SIGTERM)
    """
    total, free = python(code, wrapper=("unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "sh")).split()
    assert float(total) == 4e6 and 1 << 20 <= int(free) < 1_100_000
