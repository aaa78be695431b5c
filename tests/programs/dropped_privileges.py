"""A master that runs as root, and a forked worker that becomes another user."""

import multiprocessing
import os
import warnings

import numpy as np

import shmarray as sa

array, vector, texts = sa.share(np.arange(6), name="x"), sa.Vector(int), sa.SharedList("ab")
vector.append(7)


def work(channel):
    os.setgid(65534)
    os.setuid(65534)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            channel.send([array[::-2], vector, texts])
    channel.send([(each.category.__name__, "uid 65534" in str(each.message)) for each in caught])
    # It has this one mapped, and so can take it by reference.
    channel.recv()[0] = -1
    try:
        channel.recv()
    except sa.DaemonError as error:
        channel.send(("another user" in str(error), sa.is_shared(array)))


ours, theirs = multiprocessing.Pipe()
worker = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
worker.start()
theirs.close()
for _ in range(2):
    print([list(map(str, each)) for each in ours.recv()])
print(ours.recv())
ours.send(array[1:])
ours.send(sa.zeros(1))
print(ours.recv(), array[1])
worker.join()
