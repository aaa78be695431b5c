"""A fault in the daemon after each system call by which it changes anything. Prints how many moments there were."""

import itertools
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil

import shmarray as sa
import shmarrayd.main
from tests.programs.faults import DATA, strike_at
from tests.support import entries, stop_daemon, store_path, wait_until

CHANGES = {"symlink", "rename", "unlink", "ftruncate", "pwrite", "sendmsg", "bind", "begin_change", "end_changes"}


def start_doomed_daemon(moment, fault, tell):
    if not (daemon := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        changes = itertools.count()

        def is_change(function):
            if function.__name__ in CHANGES and next(changes) == moment:
                os.write(tell, b"!")
            return function.__name__ in CHANGES

        sys.argv[1:] = [str(store_path()), "--foreground"]
        strike_at(moment, fault, only=is_change)
        try:
            shmarrayd.main.main()
        finally:
            os._exit(1)
    process = psutil.Process(daemon)
    wait_until(lambda: (store_path() / "daemon.sock").exists() or process.status() in ("zombie", "stopped"))
    return daemon


def clients_work():
    first = sa.get_or_create("x", DATA.copy, keep=timedelta(hours=1))
    sa.share(first[1:], name="part", keep=True)
    second = sa.share(DATA + 1, name="x", replace=True, keep=False)
    message = ForkingPickler.dumps(first)
    del first
    sa.unlink("part")
    assert np.array_equal(pickle.loads(message), DATA)
    with sa.lock("x"):
        sa.set_keep("x", timedelta(hours=1))
    del second
    assert sa.stats().segments == 2
    assert np.array_equal(sa.share(DATA + 2), DATA + 2)
    assert np.array_equal(sa.attach("x"), DATA + 1)
    sa.unlink("x")
    assert (sa.names(), sa.stats().segments, entries("holds")) == (["steady"], 1, [])


def wake_when_stopped(daemon):
    if os.WIFSTOPPED(os.waitpid(daemon, os.WUNTRACED)[1]):
        try:
            assert sa.attach("steady")[0] == 7
        finally:
            os.kill(daemon, signal.SIGCONT)
        os.waitpid(daemon, 0)


def main(fault):
    sa.full(1, 7, name="steady", keep=True)
    told, tell = os.pipe2(os.O_NONBLOCK)
    for moment in itertools.count():
        stop_daemon()
        daemon = start_doomed_daemon(moment, fault, tell)
        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(wake_when_stopped, daemon)
            try:
                clients_work()
            except BaseException:
                print(f"at moment {moment}", file=sys.stderr)
                raise
            finally:
                stop_daemon()
            watcher.result()
        try:
            os.read(told, 1)
        except BlockingIOError:
            sa.unlink("steady")
            return moment


if __name__ == "__main__":
    print(main(sys.argv[1]))
