"""What needs real kernels: CuPy and torch computing on attached memory."""

import multiprocessing
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from tests.data.datasets import Rows
from tests.gpu.gpu import host, new_peer
from tests.support import wait_until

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
        assert sa.info(batch).nbytes >= batch.nbytes
        torch.cuda._sleep(20_000_000)
        arrived.append(batch.to("cuda", non_blocking=True))
    assert torch.cat(arrived)[:, -1].tolist() == list(range(200))


def test_cuda_tensors_arrive_from_the_loader_whole_on_a_busy_side_stream():
    torch, sums = cuda_torch(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in sa.torch.DataLoader(Rows(200), 2, num_workers=2, device="cuda"):
            torch.cuda._sleep(5_000_000)
            sums.append(batch.mean(1))
        assert torch.cat(sums).round().tolist() == list(range(200))


def test_the_loader_moves_every_kind_of_tensor():
    torch = cuda_torch()
    images = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    sample = [images, torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse(), packed, torch.empty(0), np.ones(1)]
    (found,) = sa.torch.DataLoader([sample], None, collate_fn=list, device="cuda")
    assert (found[0].stride(), torch.equal(found[0].cpu(), images)) == (images.stride(), True)
    assert [each.is_cuda for each in (*found[:3], found[3].data, found[3].batch_sizes, found[4])] == [1, 1, 1, 1, 0, 1]
    assert (found[2].to_dense().sum().item(), type(found[5])) == (2, np.ndarray)


def test_torch_captures_a_graph_while_arrays_are_dropped_and_batches_arrive():
    torch = cuda_torch()
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    held = [sa.zeros(1, device="cuda"), sa.pin(sa.zeros(1, name="x"))]
    batches = iter(sa.torch.DataLoader(list(enumerate(np.ones((40, 5000)))), 2, num_workers=1, pin_memory=True))
    next(batches)
    with torch.cuda.graph(graph):
        total += 1
        held.clear()
        assert len([next(batches)[1].shape for _ in range(5)]) == 5
        assert sa.exists("x")
        total += 2
    wait_until(lambda: not sa.exists("x"))
    graph.replay()
    assert total.item() == 3


def read_last(inbox, outbox):
    while (tensor := inbox.get()) is not None:
        outbox.put(tensor[-1].item())


def test_a_tensor_that_a_slow_kernel_fills_is_whole_when_it_leaves_a_queue():
    torch, context = cuda_torch(), multiprocessing.get_context("spawn")
    inbox, outbox, tensor = context.Queue(), context.Queue(), sa.share(torch.zeros(9, device="cuda"))
    (child := context.Process(target=read_last, args=(inbox, outbox))).start()
    for value in (1, 2, 3):
        torch.cuda._sleep(200_000_000)
        inbox.put(tensor.fill_(value))
        assert outbox.get() == value
    inbox.put(None)
    child.join()
