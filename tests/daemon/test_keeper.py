"""The keeper, through which overflow memory outlives the daemon."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import pytest

import shmarray as sa
from shmarray._client import store as stores
from shmarray._os import limits
from shmarray._store import launch
from tests.support import (
    MIB,
    PRELUDE,
    cli,
    entries,
    frozen,
    has_exited,
    keepers,
    kill,
    kill_daemon,
    open_files,
    python,
    stop_daemon,
    store_path,
    wait_until,
)


@pytest.fixture(autouse=True)
def on_disk(base, monkeypatch):
    """There every array overflows."""
    if limits.is_tmpfs("/var/tmp"):
        pytest.skip("/var/tmp is in memory")
    monkeypatch.setenv("SHMARRAY_DIR", folder := tempfile.mkdtemp(dir="/var/tmp"))
    yield
    try:
        stop_daemon()
        wait_until(lambda: not keepers() and not keepers("standby"), "the keeper and its standby to leave")
        assert os.listdir(folder) == []
    finally:
        shutil.rmtree(folder)


def memfds_of(pid):
    return sum("memfd:shmarray" in target for target in open_files(pid))


def is_watching(pid):
    with contextlib.suppress(FileNotFoundError):
        return any("inotify wd" in entry.read_text() for entry in Path(f"/proc/{pid}/fdinfo").iterdir())


ENDS = {
    "killed": kill_daemon,
    "stopped": lambda: cli("daemon", "stop"),
    "terminated": lambda: (os.kill(pid := sa.stats().daemon_pid, signal.SIGTERM), wait_until(lambda: has_exited(pid))),
}


@pytest.mark.parametrize("end", ENDS)
def test_nothing_is_lost_with_the_daemon(peer, end):
    sa.share({"a": np.arange(MIB), "b": sa.ones(2)}, name="kept", keep=True)
    held, sent, q = sa.full(2, 3, name="held"), ForkingPickler.dumps(sa.full(2, 4)), sa.Queue(name="q")
    q.put(np.full(MIB, 5))
    used = sa.stats().nbytes
    for _ in range(3):
        ENDS[end]()
        assert peer("sa.names(), sa.attach('kept')['a'][-1].item()") == (["held", "kept", "q"], MIB - 1)
    assert (sa.stats().nbytes, len(keepers())) == (used, 1)
    assert peer(f"pickle.loads({bytes(sent)})[0].item(), sa.attach('q').get()[-1].item()") == (4, 5)
    assert peer(f"pickle.loads({bytes(ForkingPickler.dumps(held))})[0].item()") == 3
    sa.unlink("kept")
    del held, q
    # With no call, so the new daemon must have noticed the drops by itself.
    wait_until(lambda: not entries("segments") and not keepers())


def test_each_restores_the_other_with_no_call():
    sa.ones(2, name="x", keep=True)
    for _ in range(3):
        kill(old := wait_until(keepers)[0])
        (keeper,) = wait_until(lambda old=old: [pid for pid in keepers() if pid != old and memfds_of(pid)])
        before = starts()
        kill_daemon()
        wait_until(lambda before=before: starts() > before)
        assert (keepers(), sa.attach("x").sum()) == ([keeper], 2)
    sa.unlink("x")


def starts():
    return (store_path() / "daemon.log").read_text().count("serving")


def test_it_starts_a_daemon_with_the_settings_of_the_last(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "100MiB")
    sa.ones(2, name="x", keep=True)
    stop_daemon()
    monkeypatch.setenv("SHMARRAY_CAPACITY", "200MiB")
    monkeypatch.setenv("LONG_AND_NOT_UTF8", "\udcff" * 50_000)
    assert (sa.attach("x").sum(), sa.stats().capacity) == (2, 200 * MIB)
    kill_daemon()
    wait_until(lambda: starts() == 3)
    assert sa.stats().capacity == 200 * MIB
    sa.unlink("x")


def test_it_starts_no_daemon_after_one_in_the_foreground_and_again_after_the_next():
    sa.ones(2, name="x", keep=True)
    keeper = wait_until(keepers)[0]
    stop_daemon()
    with subprocess.Popen([sys.executable, "-m", "shmarray", "daemon", "run"], stderr=subprocess.PIPE) as daemon:
        assert b"serving" in daemon.stderr.readline()
        daemon.kill()
    # It watches the directory only once it has done any restart.
    wait_until(lambda: is_watching(keeper))
    assert (starts(), sa.attach("x").sum()) == (2, 2)
    kill_daemon()
    wait_until(lambda: starts() == 4)
    sa.unlink("x")


def test_a_stopped_keeper_holds_up_nobody_and_catches_up():
    first = sa.ones(1)
    with frozen(keeper := wait_until(keepers)[0]):
        arrays = [sa.full(1, number, name=str(number)) for number in range(600)]
        sa.set_keep("599", True)
        assert "its keeper has not got it" in cli("daemon", "stop", check=False).stderr
    wait_until(lambda: memfds_of(keeper) == len(first) + len(arrays))
    kill_daemon()
    assert python("print(sum(sa.attach(name)[0] for name in sa.names()))") == str(sum(range(600)))
    sa.unlink("599")


def test_it_sleeps_and_is_there_only_while_there_is_something_to_keep(base, monkeypatch):
    sa.ones(2, name="x", keep=True)
    keeper = psutil.Process(wait_until(keepers)[0])
    stop_daemon()
    wait_until(lambda: is_watching(keeper.pid))
    wait_until(lambda: keeper.status() == psutil.STATUS_SLEEPING)
    # Another store's daemon tidies those beside it that have none.
    assert python("print(sa.ones(1).size)", env={**os.environ, "SHMARRAY_STORE": "other"}) == "1"
    cli("daemon", "stop", env={**os.environ, "SHMARRAY_STORE": "other"})
    assert sa.attach("x").sum() == 2
    sa.unlink("x")
    wait_until(lambda: has_exited(keeper.pid))
    with monkeypatch.context() as patch:
        patch.setenv("SHMARRAY_DIR", str(base))
        assert (sa.ones(MIB).size, psutil.Process(sa.stats().daemon_pid).children()) == (MIB, [])


def ready(role, besides=None):
    """Its pid, once it sleeps."""
    # A standby that is being replaced is there beside the next for a moment.
    (pid,) = wait_until(lambda: found if len(found := set(keepers(role)) - {besides}) == 1 else None)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
    return pid


@pytest.mark.parametrize("first", ["daemon", "keeper"])
@pytest.mark.slow
def test_the_survivor_of_a_kill_needs_no_new_interpreter(first, tmp_path):
    # The daemon's Python goes, so that nothing can be started.
    (interpreter := tmp_path / "python").symlink_to(sys.executable)
    subprocess.run([interpreter, *launch.command(str(store_path()))[1:]], check=True)
    # More than a socket holds.
    arrays = [sa.full(1, number, name=str(number)) for number in range(400)]
    sa.set_keep("399", True)
    del arrays[-1]
    interpreter.unlink()
    interpreter.write_text("#!/bin/sh\n")
    interpreter.chmod(0o700)
    daemon, keeper = sa.stats().daemon_pid, ready("keeper")
    if first == "keeper":
        kill(keeper)
        keeper = ready("keeper")
    kill(daemon)
    for _ in range(3):
        ready("standby")
        kill(keeper)
        keeper = ready("keeper")
        kill(ready("standby"))
    assert (len(sa.names()), sa.attach("399")[0]) == (400, 399)
    wait_until(lambda: (keepers(), keepers("standby")) == ([keeper], []))
    sa.unlink("399")


def test_nothing_is_lost_with_a_keeper_that_dies_while_no_daemon_runs():
    sa.ones(2, name="x", keep=True)
    stop_daemon()
    standby = ready("standby")
    kill(ready("keeper"))
    assert (ready("keeper"), starts(), sa.attach("x").sum()) == (standby, 1, 2)
    sa.unlink("x")


def test_nothing_is_lost_with_a_keeper_that_dies_as_it_hands_over():
    arrays = [sa.full(1, number, name=str(number)) for number in range(600)]
    stop_daemon()
    ready("standby")
    keeper = ready("keeper")
    starting = f"""
        from shmarrayd import keeping, main
        def adopt(*arguments, original=keeping.Keeping._adopt):
            os.kill({keeper}, signal.SIGKILL)
            keeping.Keeping._adopt = original
            original(*arguments)
        keeping.Keeping._adopt, sys.argv[1:] = adopt, [{str(store_path())!r}]
        main.main()
    """
    subprocess.run([sys.executable, "-c", PRELUDE + textwrap.dedent(starting)], stderr=subprocess.PIPE, check=True)
    assert (has_exited(keeper), len(sa.names())) == (True, len(arrays))


def test_one_that_no_daemon_can_reach_leaves():
    held = sa.ones(2)
    stop_daemon()
    both = ready("standby"), ready("keeper")
    (store_path() / "keeper.sock").unlink()
    wait_until(lambda: all(map(has_exited, both)))
    assert (sa.zeros(1).size, held.sum()) == (1, 2)


def test_it_has_none_of_the_files_of_the_daemon_that_forked_it():
    with sa.lock("taken"):
        held = sa.ones(2)
    others = [os.path.basename(target) for target in open_files(ready("keeper")) if "socket:" not in target]
    assert (sorted(others), held.sum()) == ([*["daemon.log"] * 3, "keeper.sock", "memfd:shmarray (deleted)"], 2)


@pytest.mark.parametrize("has_daemon", [True, False])
def test_it_leaves_when_the_store_is_deleted(has_daemon):
    sa.ones(2, name="x", keep=True)
    keeper = wait_until(keepers)[0]
    if not has_daemon:
        stop_daemon()
    shutil.rmtree(store_path())
    wait_until(lambda: has_exited(keeper))


def test_what_dies_after_the_daemon_was_stopped_is_still_freed():
    held = sa.ones(MIB)
    keeper = wait_until(keepers)[0]
    stop_daemon()
    wait_until(lambda: is_watching(keeper))
    del held
    wait_until(lambda: has_exited(keeper) and not entries("segments"))


def test_a_daemon_does_not_start_without_what_a_stopped_keeper_has():
    sa.ones(2, name="x", keep=True)
    keeper = wait_until(keepers)[0]
    stop_daemon()
    with frozen(keeper), pytest.raises(sa.DaemonError, match="keeper.*does not answer"):
        sa.zeros(1)
    # The keeper starts one now. If we started another, the slower might make the store again after we had stopped it.
    wait_until(stores.current().daemon_runs)
    assert sa.attach("x").sum() == 2
    sa.unlink("x")


def test_a_new_keeper_has_everything_before_the_daemon_answers_again():
    arrays = [sa.full(1, number, name=str(number)) for number in range(600)]
    kill(wait_until(keepers)[0])
    sa.stats()
    kill_daemon()
    assert len(sa.names()) == len(arrays)
