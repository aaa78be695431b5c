"""What both loaders promise about a batch's memory."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest

import shmarray as sa
from tests.data.datasets import WIDTH, Rows
from tests.support import ROOT, has_exited, program, require_command, wait_until, wait_until_freed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=["data", "torch"])
def front(request):
    return request.param


def load(front, dataset, **options):
    return getattr(sa, front).DataLoader(dataset, **{"batch_size": 2, "num_workers": 2, **options})


def is_batch(batch, number):
    return (np.asarray(batch) == [[2 * number], [2 * number + 1]]).all()


def test_slots_are_reused_and_memory_is_flat_across_epochs(front):
    for persistent in (True, False):
        loader, ids = load(front, Rows(200), persistent_workers=persistent), set()
        for _ in range(3):
            for number, batch in enumerate(loader):
                assert is_batch(batch, number)
                ids.add(sa.info(batch).id if number % 5 == 0 else None)
            assert sa.stats().segments <= 16
        assert len(ids) <= (20 if persistent else 40)
        del loader, batch
        assert sa.stats().segments == 0


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda batch: batch, lambda kept: kept),
        (lambda batch: batch[:, -1:], lambda kept: kept),
        (lambda batch: sa.torch.as_tensor(np.asarray(batch)[:, ::2]), lambda kept: kept),
        (np.from_dlpack, lambda kept: kept),
        (ForkingPickler.dumps, pickle.loads),
        (lambda batch: sa.share([batch]), lambda kept: kept[0]),
    ],
    ids=["kept", "sliced", "converted", "exported", "sent on", "shared"],
)
def test_a_batch_that_lives_on_is_never_overwritten(front, keep, read):
    kept = [keep(batch) if number % 3 == 0 else None for number, batch in enumerate(load(front, Rows(120)))]
    assert all(is_batch(read(kept[number]), number) for number in range(0, 60, 3))


def test_a_batch_that_was_forked_over_is_never_overwritten(front):
    batches = iter(load(front, Rows(120)))
    batch = next(batches)
    done, finish = os.pipe()
    if not (child := os.fork()):
        os.read(done, 1)
        os._exit(not is_batch(batch, 0))
    del batch
    assert all(is_batch(batch, number) for number, batch in enumerate(batches, 1))
    os.write(finish, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(done), os.close(finish)


def test_the_pool_grows_and_shrinks_again(front):
    loader = load(front, Rows(200), persistent_workers=True)
    kept = list(loader)
    assert 100 <= sa.stats().segments <= 105
    del kept
    assert sa.stats().segments <= 28
    assert sum(1 for _ in loader) == 100
    assert sa.stats().segments <= 14


def test_batches_may_vary_in_size(front):
    sizes = np.random.default_rng(0).integers(1, 60, 150)
    loader = load(front, Rows(60), batch_size=1, batch_sampler=[list(range(size)) for size in sizes])
    for size, batch in zip(sizes, loader, strict=True):
        assert np.array_equal(batch, np.arange(size).repeat(WIDTH).reshape(size, WIDTH))
        assert sa.stats().segments < 34


def test_breaking_early_again_and_again_leaves_nothing(front):
    loader = load(front, Rows())
    for _ in range(3):
        assert is_batch(next(iter(loader)), 0)
        assert sa.stats().segments == 0


def test_kill_9_leaves_no_worker_and_no_memory(front, peer):
    peer(f"sys.path.append({str(ROOT)!r}); from tests.data.datasets import *")
    peer(f"batches = iter(sa.{front}.DataLoader(Rows(), 2, num_workers=2)); batch = next(batches)")
    workers = [child.pid for child in psutil.Process(peer.pid).children()]
    peer.kill()
    wait_until(lambda: len(workers) == 2 and all(map(has_exited, workers)))
    wait_until_freed()


@pytest.mark.parametrize("filling", ["true", "fallocate -l 64m /dev/shm/full"])
def test_they_run_in_a_default_container_even_if_its_shm_is_full(front, filling):
    setup = f"mount -t tmpfs -o size=64m shm /dev/shm && {filling} && ulimit -n 256"
    require_command("unshare", "-Urm", "sh", "-c", setup)
    wrapper = ("env", "SHMARRAY_DIR=", "unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "sh")
    assert program("large_batches.py", front, wrapper=wrapper) == "12 batches of 38535168 bytes, 0 left"
