"""Making, finding and sending GPU arrays, and how long they live."""

import contextlib
import multiprocessing
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import numpy as np
import psutil
import pytest

import shmarray as sa
from shmarray._gpu import driver
from shmarray._gpu.driver import call, using
from shmarray._gpu.handles import close_classic, open_classic
from tests.equivalents import WITH_A_GPU, check_equivalents
from tests.gpu import gpu
from tests.gpu.gpu import host, new_peer, new_stream, queue_copy, queue_fill, setting, stalled, used_bytes
from tests.support import (
    MIB,
    ROOT,
    PeerError,
    cli,
    has_exited,
    keepers,
    kill,
    kill_daemon,
    kill_daemon_and_keeper,
    python,
    stop_daemon,
    wait_until,
)
from tests.test_docs import code_blocks

KINDS = pytest.mark.parametrize("make", ["empty", "cuda.empty_ipc"])


def test_share_moves_arrays_either_way_and_leaves_shared_ones_be():
    source = np.arange(24, dtype="i2").reshape(2, 3, 4)[:, ::2].T
    there = sa.share(source, device="cuda")
    named, part = sa.share(there, name="whole"), sa.share(there[1:], name="part")
    assert (named.data.ptr, part.data.ptr) == (there.data.ptr, there[1:].data.ptr)
    assert sa.share(there, copy=True).data.ptr != there.data.ptr
    back = sa.share(sa.attach("part"), device="cpu")
    assert (sa.is_shared(there), sa.is_shared(back), back.tolist()) == (True, True, source[1:].tolist())
    assert sa.get_or_create("whole", lambda: 1 / 0).data.ptr == there.data.ptr
    assert host(sa.get_or_create("new", lambda: there[0], mode="r")).tolist() == source[0].tolist()


def test_an_object_is_one_allocation():
    tied = np.arange(5.0)
    model = sa.share({"a": tied, "b": tied, "c": [np.ones((2, 2), "u1"), np.empty(0)]}, name="model", device="cuda")
    assert (model["a"] is model["b"], model["c"][0].data.ptr - model["a"].data.ptr) == (True, 256)
    mixed = sa.share((model["c"][0], tied), name="mixed")
    peer = new_peer()
    peer("model, mixed = sa.attach('model'), sa.attach('mixed')")
    del model, mixed
    assert peer("host(model['b']).tolist(), host(mixed[0]).sum().item(), mixed[1].sum().item()") == (list(tied), 4, 10)
    assert (sa.info("model").device, sa.stats().segments) == ("cuda:0", 4)
    with pytest.raises(sa.CudaError, match="MaskedArray cannot be moved"):
        sa.share([np.ma.masked_all(2)], device="cuda")
    with pytest.raises(sa.CudaError, match="PickleBuffer cannot be moved"):
        sa.share([pickle.PickleBuffer(b"x")], device="cuda")
    with pytest.raises(sa.CudaError, match="must be on the host"):
        sa.SharedList([sa.attach("mixed")])


@KINDS
def test_a_dropped_name_is_free_at_the_next_call(make):
    for _ in range(20):
        assert sa.info(eval(f"sa.{make}")(40 * MIB // 8, name="x", device="cuda")).name == "x"
    wait_until(lambda: not sa.exists("x"))


@KINDS
def test_a_drop_waits_for_work_that_is_still_queued(make):
    peer = new_peer()
    peer(f"a, out = sa.{make}(4, 'u1', name='x', device='cuda'), sa.pin(sa.zeros(4, 'u1')); stream = new_stream()")
    peer("gate = stalled(stream); gate.__enter__(); queue_fill(a, 9, stream)")
    peer("queue_copy(out.ctypes.data, a.data.ptr, 4, stream); del a")
    # Only behind a classic handle does the memory need its hold until then.
    assert sa.exists("x") == (make != "empty")
    peer("gate.__exit__(None, None, None)")
    assert peer("out.tolist()") == [9] * 4
    wait_until(lambda: not sa.exists("x"))


def test_a_name_appears_only_when_the_copy_is_complete():
    peer, stream, source = new_peer(), new_stream(), sa.zeros(MIB, "u1", device="cuda")
    peer.begin_waiting("set(host(sa.attach('copy', timeout=None)).tolist())")
    queue_fill(source, 3, stream)
    copy = sa.share(source, name="copy", copy=True)
    assert (peer.result(), copy.size) == ({3}, MIB)


def forward(inbox, outbox):
    outbox.put(inbox.get()["x"][1:])


def test_references_are_passed_on_after_their_senders_have_gone():
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
    inbox.put({"x": sa.share(np.arange(12).reshape(3, 4), device="cuda")[::-1, ::2]})
    middle = context.Process(target=forward, args=(inbox, outbox))
    middle.start()
    middle.join()
    received = outbox.get()
    assert (host(received).tolist(), received.strides) == ([[4, 6], [0, 2]], (-32, 16))
    assert pickle.loads(pickle.dumps(sa.ref(received))).get().data.ptr == received.data.ptr


def test_a_classic_handle_opens_in_a_process_that_does_not_use_the_store():
    array = sa.cuda.empty_ipc(8, "u1")
    sa.copy_into(array, np.arange(8, dtype="u1"))
    handle, offset = sa.cuda.ipc_handle(array[3:])
    assert (len(handle), offset) == (64, 3)
    assert new_peer()(f"__import__('tests.gpu.test_arrays').gpu.test_arrays.read({handle}, {offset})") == [3, 4]
    assert "classic handles" in cli("daemon", "stop", check=False).stderr
    with pytest.raises(sa.CudaError, match="empty_ipc"):
        sa.cuda.ipc_handle(sa.empty(1, device="cuda"))
    with pytest.raises(ValueError, match="only a shared GPU array"):
        sa.cuda.ipc_handle(np.ones(1))


def read(handle, offset):
    address, out = open_classic(0, handle), np.empty(2, "u1")
    queue_copy(out.ctypes.data, address + offset, 2, 0)
    gpu.finish(0)
    close_classic(0, address)
    return out.tolist()


@pytest.mark.standin
def test_a_device_without_vmm_gets_classic_handles():
    setting("no-vmm").touch()
    array = sa.full(3, 5, name="x", device="cuda")
    assert (len(sa.cuda.ipc_handle(array)[0]), new_peer()("host(sa.attach('x')).tolist()")) == (64, [5] * 3)


def gpu_worker():
    # Another child may be a keeper that is starting, or one that has ended and is not yet collected.
    children = {child.pid for child in psutil.Process(sa.stats().daemon_pid).children()}
    commands = {each: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])}
    (worker,) = [each for each, command in commands.items() if each.pid in children and "gpu_worker" in command]
    return worker


@pytest.mark.parametrize("end", [kill_daemon, stop_daemon])
def test_kept_arrays_outlive_the_daemon(end):
    sa.share({"a": np.arange(3)}, name="kept", device="cuda", keep=True)
    sent = ForkingPickler.dumps(sa.full(2, 7, device="cuda"))
    for _ in range(2):
        end()
        assert new_peer()("host(sa.attach('kept')['a']).tolist()") == [0, 1, 2]
    assert (host(pickle.loads(sent)).tolist(), sa.stats().nbytes < MIB) == ([7, 7], True)
    sa.unlink("kept")
    wait_until(lambda: not keepers())


def test_an_array_behind_a_classic_handle_loses_its_name_with_the_daemon():
    held = sa.cuda.empty_ipc(1, name="classic"), sa.empty(1, name="vmm", device="cuda")
    kill_daemon()
    assert (sa.names(), len(held)) == (["vmm"], 2)


def test_a_view_behind_a_classic_handle_survives_the_daemon_and_is_freed_after_it():
    first, second, peer = sa.cuda.empty_ipc(2, "u1", name="x"), sa.cuda.empty_ipc(1), new_peer()
    peer("a = sa.attach('x'); queue_fill(a, 7, 0); finish(0)")
    worker = gpu_worker()
    kill_daemon()
    before = used_bytes()
    del first, second
    wait_until(lambda: used_bytes() < before)
    assert (peer("host(a).tolist()"), has_exited(worker.pid)) == ([7, 7], False)
    peer.kill()
    wait_until(lambda: has_exited(worker.pid))


@pytest.mark.standin
def test_the_mig_instances_of_one_gpu_are_told_apart_in_cuda_12_too():
    setting("mig").touch()
    if not hasattr(bindings := driver.api(), "cuDeviceGetUuid_v2"):
        # As cuda-bindings 12 has them.
        second = bindings.cuDeviceGetUuid_v2 = bindings.cuDeviceGetUuid
        bindings.cuDeviceGetUuid = lambda device: second(0)
    assert len(set(driver.uuids())) == 2


def test_views_survive_the_daemon_its_keeper_and_its_worker():
    array, worker = sa.full(3, 5, name="x", device="cuda"), gpu_worker()
    kill_daemon_and_keeper()
    wait_until(lambda: has_exited(worker.pid))
    assert (host(array).tolist(), sa.exists("x"), sa.is_shared(array)) == ([5] * 3, False, False)
    again = sa.share(array, name="x")
    assert new_peer()("host(sa.attach('x')).tolist()") == host(again).tolist() == [5] * 3


def test_a_killed_worker_takes_only_classic_arrays_with_it():
    held = sa.full(1, 5, name="vmm", device="cuda"), sa.cuda.empty_ipc(1, name="classic")
    message = ForkingPickler.dumps(held[1])
    kill(gpu_worker().pid)
    wait_until(lambda: sa.names() == ["vmm"])
    with pytest.raises(PeerError, match="CudaError.*helper"):
        new_peer()(f"pickle.loads({bytes(message)})")
    assert host(sa.full(1, 6, device="cuda")) == 6


def test_a_slow_gpu_holds_up_nobody_else():
    # Behind a classic handle, so that the worker is not dismissed as idle.
    held, peer = sa.cuda.empty_ipc(1), new_peer()
    (worker := gpu_worker()).suspend()
    peer.begin_waiting("sa.empty(1 << 20, device='cuda')")
    assert sa.zeros(1, name="host").size == held.size
    peer.kill()
    worker.resume()
    assert sa.stats().segments == 1


def test_threads_create_and_drop_at_once():
    sums = []

    def work(value):
        sums.extend(host(sa.full(10, value, device="cuda")).sum() for _ in range(5))

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(sums) == sorted([0, 10, 20, 30] * 5)


@pytest.mark.two_gpus
def test_devices_may_be_reordered_and_a_hidden_one_is_named():
    order = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    held = sa.full(2, 4, name="x", device="cuda:1")
    swapped, hidden = new_peer(CUDA_VISIBLE_DEVICES=f"{order[1]},{order[0]}"), new_peer(CUDA_VISIBLE_DEVICES=order[0])
    assert swapped("sa.info('x').device").startswith("cuda:GPU-")
    assert swapped("(a := sa.attach('x')).device.id, host(a).tolist(), sa.info(a).device") == (0, [4, 4], "cuda:0")
    swapped("b = sa.zeros(1, name='y', device='cuda')")
    assert (sa.attach("y").device.id, sa.share(held, device="cuda:0").device.id) == (1, 0)
    with using(1):
        assert (sa.empty(1, device="cuda").device.id, int(call("cuCtxGetDevice"))) == (1, 1)
    for code in ("sa.attach('x')", "sa.empty(1, device='cuda:1')"):
        with pytest.raises(PeerError, match="CudaError.*CUDA_VISIBLE_DEVICES"):
            hidden(code)
    assert hidden.pid not in sa.info("x").holders


def test_what_a_gpu_cannot_do_names_the_fix():
    held = sa.zeros(1, name="x", device="cuda")
    for attempt, fix in [
        (lambda: sa.empty(1 << 42, "u1", device="cuda"), "4.0 TiB.*out of memory; drop"),
        (lambda: sa.empty(1, "M8[s]", device="cuda"), "CuPy cannot hold"),
        (lambda: sa.share(np.ones(1, ">f4"), device="cuda"), "native byte order"),
        (lambda: sa.attach("x", mode="c"), "mode 'r'"),
    ]:
        with pytest.raises(sa.CudaError, match=fix):
            attempt()
    with pytest.raises(ValueError, match="read-only"):
        sa.copy_into(sa.attach("x", mode="r")[:], held)
    assert sa.stats().segments == 1


def test_a_forked_child_is_told_to_use_spawn_and_leaves_the_driver_alone():
    held = [sa.full(1, 3, name="x", device="cuda"), sa.pin(sa.zeros(1)), sa.pin(np.zeros(1))]
    if not (child := os.fork()):
        status = 1
        try:
            for attempt in (lambda: sa.attach("x"), lambda: sa.empty(1, device="cuda"), lambda: host(held[0])):
                with pytest.raises(sa.CudaError, match="spawn"):
                    attempt()
            held.clear()
            status = sa.cuda.is_available() or sa.zeros(1).size != 1
        finally:
            os._exit(status)
    assert (os.waitpid(child, 0)[1], host(held[0])) == (0, 3)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("function", "classic"),
    [
        *((name, False) for name in ("cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle")),
        *((name, False) for name in ("cuMemAddressReserve", "cuMemMap", "cuMemSetAccess", "cuMemcpyAsync")),
        *((name, True) for name in ("cuMemAlloc", "cuIpcGetMemHandle", "cuIpcOpenMemHandle")),
    ],
)
def test_a_failure_at_any_step_leaves_nothing(function, classic):
    if classic:
        setting("no-vmm").touch()
    setting(f"fail-{function}").write_text("999")
    with pytest.raises(sa.CudaError, match=function):
        sa.share(np.ones(3), name="x", device="cuda")
    setting(f"fail-{function}").unlink()
    assert host(sa.share(np.ones(3), name="x", device="cuda")).sum() == 3


@pytest.mark.standin
@pytest.mark.parametrize(
    ("setup", "fix"),
    [
        ("sys.modules['cupy'] = None", "need CuPy.*cuda13"),
        ("sys.modules['cuda'] = None", "need cuda-bindings.*cuda13"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no GPU is visible"),
    ],
)
def test_a_missing_part_is_named(setup, fix):
    peer = new_peer()
    peer(setup)
    with pytest.raises(PeerError, match=f"CudaError.*{fix}"):
        peer("sa.zeros(1, device='cuda')")
    assert peer("sa.cuda.is_available()") is False


def test_host_use_and_looking_import_neither_library():
    held = sa.zeros(1, name="x", device="cuda")
    code = """
        a = sa.share({'a': np.ones(3)}); sa.copy_into(a['a'], np.zeros(3)); sa.is_pinned(a['a']); sa.cuda.ipc_handle
        print(sa.info('x').device, [name for name in sys.modules if name.startswith(('cupy', 'cuda.bindings'))])
    """
    assert python(code) == f"cuda:{held.device.id} []"


def test_the_docs_examples_hold_with_a_gpu():
    @contextlib.contextmanager
    def busy_stream():
        with stalled(stream := new_stream()):
            yield stream

    (example,) = code_blocks((ROOT / "docs" / "gpu.md").read_text())
    assert python(f"{example}print(same.device.id)") == "0"
    pytest.importorskip("scipy")
    check_equivalents(WITH_A_GPU, busy_stream)


def test_a_queue_carries_gpu_arrays():
    q, peer, shared = sa.Queue(name="q"), new_peer(), sa.full(3, 2, device="cuda")
    # CuPy cannot allocate on the stand-in, and an array of another store is copied in the same way as its own.
    with mock.patch.dict(os.environ, SHMARRAY_STORE="another"):
        private = sa.ones(3, device="cuda")
    with pytest.warns(sa.PrivateCopyWarning, match="'another' is copied"):
        q.put([private, shared[1:], np.zeros(1)])
    q.put(shared)
    del private
    peer("found = sa.attach('q').get()")
    assert peer("host(found[0]).tolist(), host(found[1]).tolist(), found[2].tolist()") == ([1, 1, 1], [2, 2], [0])
    assert q.get().data.ptr == shared.data.ptr


@pytest.mark.standin
@pytest.mark.parametrize("is_supported", [True, False])
def test_memory_is_registrable_for_rdma_where_the_device_allows(is_supported):
    if not is_supported:
        setting("no-rdma").touch()
    array = sa.empty(1, device="cuda")
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    assert call("cuPointerGetAttribute", attribute, array.data.ptr) == is_supported


@pytest.mark.two_gpus
def test_a_peer_device_reaches_the_memory():
    if not call("cuDeviceCanAccessPeer", 1, 0):
        pytest.skip("these GPUs are no peers")
    array = sa.zeros(4, "u1", device="cuda:0")
    with using(1):
        call("cuMemsetD8Async", array.data.ptr, 6, 4, 0)
    gpu.finish(0, 1)
    assert host(array).tolist() == [6] * 4


@pytest.mark.standin
@pytest.mark.parametrize("hardware", ["no-peers", "peers-refused"])
def test_without_peer_access_its_own_device_still_does(hardware):
    setting(hardware).touch()
    assert host(sa.full(2, 6, device="cuda:1")).tolist() == [6, 6]
