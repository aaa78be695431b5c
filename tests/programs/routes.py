"""Sends shared arrays through every route of multiprocessing, with the start method in argv."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np


def touch(view):
    """Write through the view, and answer with a view of it. This module has not imported shmarray."""
    view += 1
    return {"row": view[0]}


def echo(receive, send):
    send(touch(receive()))


def create_and_exit(queue):
    import shmarray as sa

    queue.put(sa.full(3, 9, name="made"))


def relay(context, receive, send, post, collect, view):
    worker = context.Process(target=echo, args=(receive, send))
    worker.start()
    post(view)
    answer = collect()
    worker.join()
    return answer


def queues(context, view, make):
    there, back = make(), make()
    return relay(context, there.get, back.put, there.put, back.get, view)


def pipe(context, view):
    ours, theirs = context.Pipe()
    return relay(context, theirs.recv, theirs.send, ours.send, ours.recv, view)


def pool(context, view):
    with context.Pool(1) as workers:
        return workers.map(touch, [view])[0]


def executor(context, view):
    with ProcessPoolExecutor(1, context) as workers:
        return workers.submit(touch, view).result()


def manager(context, view):
    with context.Manager() as server:
        held = server.dict(view=view)
        return queues(context, held["view"], server.Queue)


def arguments(context, view):
    worker = context.Process(target=touch, args=(view,))
    worker.start()
    worker.join()
    return {"row": view[0]}


def main():
    import shmarray as sa

    context = multiprocessing.get_context(sys.argv[1])
    routes = [pipe, pool, executor, manager, arguments]
    routes += [lambda c, v, make=make: queues(c, v, make) for make in (context.Queue, context.SimpleQueue)]
    for route in routes:
        array, expected = sa.zeros((4, 6), "i4"), np.zeros((4, 6), "i4")
        row = route(context, array[::-2, 1::2])["row"]
        touch(expected[::-2, 1::2])
        assert np.array_equal(array, expected), route
        assert (row.ctypes.data, row.strides) == (array[3, 1:].ctypes.data, (8,)), route
    del array, row

    queue = context.Queue()
    sender = context.Process(target=create_and_exit, args=(queue,))
    sender.start()
    sender.join()
    assert sa.use_count("made") == 0
    assert queue.get().tolist() == [9, 9, 9]
    assert not sa.exists("made")
    print(len(routes), "routes")


if __name__ == "__main__":
    main()
