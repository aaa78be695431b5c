"""What needs real kernels: CuPy and torch computing on attached memory."""

import multiprocessing
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from tests.cuda.gpu import host, new_peer
from tests.data.datasets import Rows

pytestmark = pytest.mark.kernels


def cuda_torch():
    if not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("it needs a CUDA build of torch")
    return torch


@pytest.mark.parametrize("make", ["empty", "cuda.empty_ipc"])
def test_cupy_computes_on_the_memory_of_a_killed_creator(make):
    import cupy

    creator = new_peer()
    creator(f"a = sa.{make}(1 << 20, 'i8', name='x', device='cuda'); a[:] = 3; a.device.synchronize()")
    array = sa.attach("x")
    creator.kill()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array *= 2
        sa.copy_into(out := cupy.empty_like(array), array, stream=stream)
        assert int(out.sum()) == 6 << 20
    assert new_peer()("int(sa.attach('x', mode='r').sum())") == 6 << 20
    assert host(sa.share(cupy.arange(4)[::-1])).tolist() == [3, 2, 1, 0]


def test_torch_runs_the_model_of_a_killed_creator():
    torch, creator = cuda_torch(), new_peer()
    creator("import torch; model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2)).cuda()")
    creator("shared = sa.share(model, name='model')")
    expected = creator("model(torch.ones(64, device='cuda')).tolist()")
    model = sa.attach("model")
    creator.kill()
    assert np.allclose(model(torch.ones(64, device="cuda")).tolist(), expected, atol=1e-5)
    assert (sa.is_shared(model), sa.stats().segments) == (True, 2)
    assert ForkingPickler.loads(ForkingPickler.dumps(model))[0].weight.data_ptr() == model[0].weight.data_ptr()


def add_one(tensor):
    tensor += 1
    sys.modules["torch"].cuda.synchronize()


def test_tensors_move_convert_and_travel_by_reference():
    torch = cuda_torch()
    state = sa.share({"w": torch.ones(4, 4, dtype=torch.bfloat16), "none": torch.empty(0)}, device="cuda")
    child = multiprocessing.get_context("spawn").Process(target=add_one, args=(state["w"][1:],))
    child.start()
    child.join()
    assert (state["none"].is_cuda, sa.share(state["w"], device="cpu")[:, 0].tolist()) == (True, [1, 2, 2, 2])
    array = sa.zeros(3, "f4", device="cuda")
    assert sa.torch.as_array(sa.torch.as_tensor(array)).data.ptr == array.data.ptr


def test_non_blocking_copies_from_the_loader_arrive_whole_on_a_busy_gpu():
    torch, arrived = cuda_torch(), []
    for batch in sa.torch.DataLoader(Rows(200), 2, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        assert sa.is_shared(batch)
        torch.cuda._sleep(20_000_000)
        arrived.append(batch.to("cuda", non_blocking=True))
    assert torch.cat(arrived)[:, -1].tolist() == list(range(200))
