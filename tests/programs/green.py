"""usage: green.py eventlet|gevent first|later    Prints "ok" if each wait let other green threads run."""

import sys
import warnings

warnings.simplefilter("ignore")
library, order = sys.argv[1:]
if order == "later":
    import shmarray as sa

    earlier = sa.zeros(1)
    with sa.lock("earlier"):
        sa.data.cached([earlier], "earlier")[0]
if library == "eventlet":
    import eventlet

    eventlet.monkey_patch()
    spawn, switch, result = eventlet.spawn, eventlet.sleep, lambda thread: thread.wait()
else:
    import gevent.monkey

    gevent.monkey.patch_all()
    spawn, switch, result = gevent.spawn, gevent.sleep, lambda thread: thread.get()

import os  # noqa: E402
import threading  # noqa: E402

import numpy as np  # noqa: E402

import shmarray as sa  # noqa: E402
from shmarray._client.exchange import Exchange  # noqa: E402

# A wait for a name that only another green thread will make.
answers, received = [], Exchange.received
Exchange.received = lambda exchange, packet: answers.append(received(exchange, packet))
waiter = spawn(sa.attach, "x", timeout=None)
# Until it is queued. A child shares eventlet's epoll, and would take any event that is still to come from the parent.
while not answers:
    switch(0.001)
# A forked child inherits that green thread, and must survive it.
if not (child := os.fork()):
    switch(0.01)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
made = sa.share(np.arange(3 << 20), name="x")
assert np.array_equal(result(waiter), np.arange(3 << 20))


def count():
    for _ in range(10):
        with sa.lock(made):
            seen = made[0]
            switch(0.001)
            made[0] = seen + 1


list(map(result, [spawn(count) for _ in range(4)]))
assert made[0] == 40

work = sa.Queue(1)
readers = [spawn(lambda: [int(array[0]) for array in work]) for _ in range(2)]
for number in range(20):
    work.put(np.full(5000, number))
work.shutdown()
assert sorted(result(readers[0]) + result(readers[1])) == list(range(20))

calls = []


class Yielding:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        calls.append(index)
        switch(0.01)
        return np.ones(2)


cache = sa.data.cached(Yielding(), "cache")
builders = [spawn(sa.get_or_create, "built", lambda: Yielding()[7]) for _ in range(3)]
assert [result(each).sum() for each in (*builders, *[spawn(cache.__getitem__, 0) for _ in range(3)])] == [2] * 6
assert sorted(calls) == [0, 7]


class Gated:
    """Its worker gets no further until a green thread of the consumer has run."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.full(5000, index + sa.attach("gate", timeout=None)[0])


def open_gate():
    wanted.wait()
    # gevent may also run this in a forked worker.
    return os.getpid() == consumer and sa.full(1, consumer, name="gate")


wanted, consumer = threading.Event(), os.getpid()
opener = spawn(open_gate)
switch(0)
batches = iter(sa.data.DataLoader(Gated(), num_workers=2, multiprocessing_context="fork"))
wanted.set()
assert [batch[0, 0] - os.getpid() for batch in batches] == list(range(6))
print("ok")
