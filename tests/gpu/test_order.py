"""What a process has queued comes before what the receiver of its array does, and holds up nothing else."""

import asyncio
import pickle
import sys
import threading
import traceback
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from tests.gpu.gpu import IS_STANDIN, new_peer, new_stream, queue_fill, stalled
from tests.support import MIB, start_daemon, wait_until


def test_every_way_to_hand_an_array_over_waits_for_the_senders_work():
    peer, stream, q, topic = new_peer(), new_stream(), sa.Queue(name="q"), sa.Topic(name="topic")
    peer("q, subscriber = sa.attach('q'), sa.attach('topic').subscribe()")
    ways = [
        lambda a: f"pickle.loads({bytes(ForkingPickler.dumps({'a': a}))})['a']",
        lambda a: f"pickle.loads({pickle.dumps(sa.ref(a))}).get()",
        lambda a: (q.put([a]), "q.get()[0]")[1],
        lambda a: (asyncio.run(q.aput(a)), "q.get()")[1],
        lambda a: (topic.publish(a), "subscriber.get()")[1],
        lambda a: (sa.share(a, name="whole"), "sa.attach('whole')")[1],
        lambda a: (sa.share({"a": a}, name="object"), "sa.attach('object')['a']")[1],
        lambda a: (sa.get_or_create("built", lambda: a[1:]), "sa.attach('built')")[1],
    ]
    for value, way in enumerate(ways, 1):
        array = sa.zeros(2 if IS_STANDIN else 64 * MIB, "u1", device="cuda")
        # On a real GPU, enough to be running still when the peer looks.
        for each in [*[0] * 2000 * (not IS_STANDIN), value]:
            queue_fill(array, each, stream)
        assert peer(f"host({way(array)}[-1:]).item()") == value


def test_asyncio_goes_on_while_a_message_waits_for_the_gpu():
    q, array, stream = sa.Queue(), sa.zeros(1, device="cuda"), new_stream()

    async def main():
        with stalled(stream):
            sending = asyncio.create_task(q.aput(array))
            await asyncio.sleep(0)
            assert (await asyncio.to_thread(q.qsize), sending.done()) == (0, False)
        await sending

    asyncio.run(main())
    assert q.get().data.ptr == array.data.ptr


@pytest.mark.parametrize(
    "make", ["empty(1, name='x', device='cuda')", "cuda.empty_ipc(1)", "pin(sa.zeros(1))", "pin(np.zeros(1))"]
)
def test_no_host_call_waits_for_the_gpu_after_a_drop(make):
    array = eval(f"sa.{make}")
    with stalled(new_stream()):
        del array
        assert (sa.zeros(2, name="x").size, sa.names()) == (2, [])


def test_unpinning_holds_up_no_other_thread():
    array = sa.pin(sa.zeros(1))
    with stalled(new_stream()):
        (thread := threading.Thread(target=sa.unpin, args=[array])).start()
        wait_until(lambda: "wait_for_device" in str(stack_of(thread)))
        assert sa.zeros(2).size == 2
    thread.join()
    assert not sa.is_pinned(array)


def stack_of(thread):
    return traceback.extract_stack(sys._current_frames()[thread.ident])


@pytest.mark.standin
@pytest.mark.parametrize(
    "make",
    [
        "empty(150 * MIB, 'u1', device='cuda')",
        "cuda.empty_ipc(1, name='x')",
        "pin(sa.zeros(1, name='x'))",
        "pin(sa.share({'a': np.ones(1), 'b': sa.zeros(1)}, name='x')['a'])",
        "pin(sa.zeros(30 * MIB, 'u1'))",
    ],
)
def test_an_allocation_waits_for_the_memory_or_the_name_that_it_needs(make):
    start_daemon("--capacity", "50MiB")
    names = {"sa": sa, "np": np, "MIB": MIB}
    array = eval(f"sa.{make}", names)
    with stalled(new_stream()) as gate:
        del array
        threading.Timer(0.3, gate.fill, [1]).start()
        assert eval(f"sa.{make}", names).size


def test_no_host_call_waits_for_a_private_array_that_a_copy_has_kept_or_for_an_unrelated_name():
    live, dst, pinned = sa.zeros(1, name="live"), sa.zeros(4, device="cuda"), sa.pin(sa.zeros(1))
    src, busy, other = sa.pin(np.ones(4)), new_stream(), new_stream()
    with stalled(busy):
        with stalled(other):
            sa.copy_into(dst, src, stream=other)
            sa.record_stream(dst, busy)
            del src, pinned
        for _ in range(20):
            with pytest.raises(sa.ExistsError):
                sa.zeros(live.shape, name="live")
