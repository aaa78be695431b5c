"""The stand-in catches what it is there to catch."""

import signal

import pytest

import shmarray as sa
from tests.gpu.gpu import new_peer, setting
from tests.support import PeerError

pytestmark = pytest.mark.standin

PENDING = "a = sa.zeros(9, 'u1', device='cuda'); queue_fill(a, 1, new_stream())"
NO_WAIT = "captures.wait_for_device = lambda device, **_: None"
PINNED = "a, b = sa.pin(np.ones(9)), sa.empty(9, device='cuda'); queue_copy(b.data.ptr, a.ctypes.data, 9, 0)"
HANDLES = "from shmarray._gpu.handles import export_classic, free_classic, open_classic"
EXPORTED = f"{HANDLES}; address, key, _ = export_classic(0, 1); new_peer()(f'{HANDLES}; open_classic(0, {{key}})')"


def test_a_missing_wait_reads_stale_data():
    peer = new_peer()
    peer(f"{PENDING}; wait = captures.wait_for_device; {NO_WAIT}")
    assert peer("host(a).tolist()") == [0] * 9
    peer("captures.wait_for_device = wait")
    assert peer("host(a).tolist()") == [1] * 9


@pytest.mark.parametrize(
    ("code", "violation"),
    [
        (f"{PENDING}; {NO_WAIT}; del a; release.wait_for_dropped_memory()", "unmap with work pending"),
        (f"{PINNED}; {NO_WAIT}; sa.unpin(a)", "unregister with work pending"),
        (f"{HANDLES}; a = export_classic(0, 1)[0]; queue_copy(a, a + 9, 9, 0); free_classic(0, a)", "free with work"),
        (f"{EXPORTED}; free_classic(0, address)", "free before close"),
        ("d = driver.api(); os.fork() and (os.wait(), os.abort()); d.cuDeviceGetCount()", "use after fork"),
    ],
)
def test_what_is_undefined_aborts(code, violation):
    peer = new_peer()
    peer.begin(code)
    assert peer.process.wait() == -signal.SIGABRT
    assert setting("violations").read_text().startswith(violation)
    setting("violations").unlink()
    assert sa.names() == []


@pytest.mark.parametrize(
    ("blocking", "conflict"),
    [
        (False, "with using(0): call('cuCtxSynchronize')"),
        (False, "driver.event_after_all(0)"),
        (False, "call('cuEventQuery', event.handle)"),
        (True, "finish(0)"),
    ],
)
def test_a_call_that_conflicts_with_a_capture_ruins_it(blocking, conflict):
    peer = new_peer()
    peer(f"event = driver.event_after(0, 0); capture = capturing(new_stream(blocking={blocking})); capture.__enter__()")
    with pytest.raises(PeerError, match="STREAM_CAPTURE"):
        peer(conflict)
    with pytest.raises(PeerError, match="STREAM_CAPTURE_INVALIDATED"):
        peer("capture.__exit__(None, None, None)")


def test_it_counts_what_is_not_released():
    peer = new_peer()
    peer("a = sa.empty(1, device='cuda'); event = driver.event_after(0, 0)")
    assert peer("standin().standin_live(), used_bytes()") == (2, 2 << 20)
