"""Loaders that pin their batches, or put them on a GPU."""

import itertools
import pickle

import numpy as np
import pytest

import shmarray as sa
from tests.data.datasets import WIDTH, Faulty, Nested, Pair, Rows
from tests.gpu.gpu import (
    IS_STANDIN,
    address,
    as_current,
    capturing,
    finish,
    host,
    let_cupy_allocate,
    new_stream,
    queue_copy,
    setting,
    stalled,
    standin,
)
from tests.support import wait_until


@pytest.mark.parametrize(("front", "workers"), [("data", 0), ("data", 2), ("torch", 2)])
def test_no_slot_is_reused_under_a_copy_that_nobody_announced(front, workers):
    loader = pytest.importorskip(f"shmarray.{front}").DataLoader(Rows(80), 2, num_workers=workers, pin_memory=True)
    stream, out, batches = new_stream(), sa.empty((40, 2, WIDTH), "f4", device="cuda"), iter(loader)
    with stalled(stream) as gate:
        for number in range(40):
            # Pinning, and ending the epoch, may wait for the device; a real one could not stay stalled.
            gate[0] = not workers or not IS_STANDIN
            batch = next(batches)
            assert sa.is_pinned(batch)
            queue_copy(out[number].data.ptr, address(batch), 8 * WIDTH, stream)
    assert host(out)[:, :, -1].ravel().tolist() == list(range(80))


@pytest.mark.standin
def test_slots_are_pinned_once():
    stream, out = new_stream(), sa.empty((200, WIDTH), "f4", device="cuda")
    for number, batch in enumerate(sa.data.DataLoader(Rows(200), num_workers=1, pin_memory=True)):
        queue_copy(out[number].data.ptr, address(batch), 4 * WIDTH, stream)
    assert host(out)[:, 0].tolist() == list(range(200))
    # A slot that idles for a dozen batches is made again when it is needed.
    assert standin().standin_pins_made() < 100


def test_a_batch_that_its_user_pins_is_never_reused():
    stream, out, batches = (
        new_stream(),
        sa.empty((20, WIDTH), "f4", device="cuda"),
        sa.data.DataLoader(Rows(20), num_workers=1),
    )
    for number, batch in enumerate(batches):
        queue_copy(out[number].data.ptr, address(sa.pin(batch)), 4 * WIDTH, stream)
    assert host(out)[:, 0].tolist() == list(range(20))


@pytest.mark.standin
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_cannot_pin_warns_and_goes_on(workers):
    setting("fail-cuMemHostRegister").write_text("801")
    with pytest.warns(UserWarning, match="could not be pinned"):
        assert len(list(sa.data.DataLoader(Rows(3), num_workers=workers, pin_memory=True))) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_the_device_as_cupy_arrays(workers):
    import cupy

    let_cupy_allocate()
    loader = sa.data.DataLoader(Nested(7), 4, num_workers=workers, device="cuda", multiprocessing_context="spawn")
    first, last = pickle.loads(pickle.dumps(loader))
    assert (type(first["x"]), type(first["pair"]), last["name"]) == (cupy.ndarray, Pair, ["n4", "n5", "n6"])
    assert (host(last["x"])[:, -1].tolist(), host(first["pair"].left).tolist()) == ([4, 5, 6], [0, 1, 2, 3])
    assert [host(row).sum() for row in first["ragged"]] == [0, 9600, 38400, 86400]


def test_layouts_are_kept_and_what_a_gpu_cannot_hold_stays():
    let_cupy_allocate()
    numbers = np.arange(6).reshape(2, 3)
    sample = numbers.T, numbers[:, ::-2], numbers.astype(">i4"), np.array(["text"]), np.array(7)
    ((turned, strided, swapped, text, scalar),) = sa.data.DataLoader([sample], None, device="cuda")
    assert (turned.strides, host(turned).tolist()) == ((8, 24), numbers.T.tolist())
    assert (host(strided).tolist(), host(swapped).tolist()) == ([[2, 0], [5, 3]], numbers.tolist())
    assert (text.tolist(), host(scalar)) == (["text"], 7)
    with pytest.raises(sa.CudaError, match="MaskedArray cannot be moved"):
        list(sa.data.DataLoader([np.ma.zeros(2)], device="cuda"))


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_safe_on_the_current_stream_at_once_and_after_it_is_dropped(workers, streams):
    let_cupy_allocate()
    kept = []
    out, turns = sa.empty((30, WIDTH), "f4", device="cuda"), itertools.cycle([new_stream() for _ in range(streams)])
    batches = iter(sa.data.DataLoader(Rows(30), num_workers=workers, device="cuda"))
    for number, stream in zip(range(30), turns, strict=False):
        with as_current(stream):
            batch = next(batches)
        queue_copy(out[number].data.ptr, batch.data.ptr, batch.nbytes, stream)
        # The tests' allocator has one pool, where CuPy's has one for each stream.
        if IS_STANDIN and streams > 1:
            kept.append(batch)
    assert (host(out) == np.arange(30)[:, None]).all()


@pytest.mark.standin
def test_the_copies_are_from_pinned_memory_and_the_consumer_never_waits_for_them():
    let_cupy_allocate()
    stream, out = new_stream(), sa.empty((20, 2), "i8", device="cuda")
    samples = [(np.full(WIDTH, index), index) for index in range(40)]
    with stalled(stream), as_current(stream):
        before, batches = (
            standin().standin_pageable_bytes(),
            iter(sa.data.DataLoader(samples, 2, num_workers=2, device="cuda")),
        )
        for number, (_, labels) in enumerate(batches):
            queue_copy(out[number].data.ptr, labels.data.ptr, 16, stream)
        assert standin().standin_pageable_bytes() == before
    assert host(out).ravel().tolist() == list(range(40))


@pytest.mark.standin
def test_the_next_batch_is_copied_while_the_step_runs():
    let_cupy_allocate()
    stream, batches = new_stream(), iter(sa.data.DataLoader(Rows(3), num_workers=1, device="cuda"))
    with as_current(stream):
        next(batches)
        with stalled(stream):
            second, peeking = next(batches), new_stream()
            found = sa.pin(sa.zeros(1, "f4"))

            def has_arrived():
                queue_copy(found.ctypes.data, second.data.ptr, 4, peeking)
                finish(peeking)
                return found[0] == 1

            wait_until(has_arrived)


def test_without_workers_no_random_number_is_drawn_early():
    def run(**options):
        np.random.seed(0)
        loader = sa.data.DataLoader(range(3), collate_fn=lambda _: np.random.random(1), **options)
        return [np.random.random() for _ in loader]

    let_cupy_allocate()
    assert run(device="cuda") == run()


def test_errors_and_states_are_those_of_the_batch_that_is_delivered():
    let_cupy_allocate()
    batches = iter(loader := sa.data.DataLoader(Faulty("raise"), 2, num_workers=1, device="cuda"))
    assert [host(next(batches))[0, 0] for _ in range(2)] == [0, 2]
    (resumed := sa.data.DataLoader(Rows(), 2)).load_state_dict(loader.state_dict())
    assert next(iter(resumed))[0, 0] == 4
    with pytest.raises(KeyError):
        next(batches)
    assert [host(batch)[0, 0] for batch in batches] == list(range(6, 40, 2))


@pytest.mark.parametrize(("on_the_captured_stream", "blocking"), [(False, False), (True, False), (True, True)])
def test_a_batch_for_the_device_ruins_no_capture(on_the_captured_stream, blocking):
    let_cupy_allocate()
    stream, batches = new_stream(blocking=blocking), iter(sa.data.DataLoader(Rows(6), num_workers=1, device="cuda"))
    found = [next(batches)]
    with capturing(stream), as_current(stream if on_the_captured_stream else 0):
        found += itertools.islice(batches, 3)
    assert [host(batch)[0, -1] for batch in (*found, *batches)] == list(range(6))


@pytest.mark.standin
@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_moves_its_tensors_and_goes_on_after_an_error(workers):
    """A torch without CUDA has no GPU tensors, so CuPy's arrays take their place. `test_kernels` has the real ones."""
    from shmarray._interop import cupy as cupy_arrays, torch as tensors

    let_cupy_allocate()
    tensors.empty_on_gpu, tensors.current_stream = cupy_arrays.empty_on_gpu, cupy_arrays.current_stream
    tensors.require_cuda = lambda: None
    loader = sa.torch.DataLoader(Faulty("raise"), 2, num_workers=workers, device="cuda", pin_memory=True)
    batches = iter(loader)
    assert ([host(next(batches))[0, 0] for _ in range(2)], len(batches)) == ([0, 2], 20)
    with pytest.raises(KeyError):
        next(batches)
    assert [host(batch)[0, 0] for batch in batches] == list(range(6, 40, 2))
