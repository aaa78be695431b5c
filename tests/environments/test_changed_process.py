"""The program around shmarray has changed the process."""

import importlib.util
import os
import sys
from unittest import mock

import pytest

import shmarray as sa
from tests.support import PROGRAMS, UNDER_A_SHELL, program, python, require_command


@pytest.mark.parametrize("order", ["first", "later"])
@pytest.mark.parametrize("library", ["eventlet", "gevent"])
def test_waits_let_other_green_threads_run(library, order):
    # Not `importorskip`, which would bring the library into this process.
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    assert program("green.py", library, order, timeout=100) == "ok"


CALLS = {
    "create": "sa.full(1, 2, name='new')[0] == 2",
    "attach": "sa.attach('x', mode='r')[0] == 1",
    "look": "sa.names() == ['x'] and sa.info(array).name == 'x' and sa.stats().daemon_pid",
    "send": "pickle.loads(ForkingPickler.dumps(array))[0] == 1",
    "append": "vector.extend(range(9999)) is None and len(vector) == 9999",
    "unlock": "held.__exit__(None, None, None) is None and sa.lock('held', timeout=0).__enter__() is None",
    "fork": "os.waitpid(os.fork() or os._exit(not all(map(is_intact, files))), 0)[1] == 0",
    "another store": "os.environ.update(SHMARRAY_STORE='other') or sa.zeros(1).size",
    "exit": "True",
    "lock again": "is_still_held()",
    "another epoch": "len(list(loader)) == 4",
    "drop a loader": "globals().pop('loader') is not None",
}


@pytest.mark.parametrize("call", CALLS)
def test_after_closerange_calls_work_and_the_programs_files_are_left_alone(tmp_path, call):
    python(
        f"""
        import contextlib, ctypes, pickle, subprocess, warnings
        from multiprocessing.reduction import ForkingPickler
        warnings.simplefilter("ignore")
        array, vector, held = sa.full(1, 1, name="x"), sa.Vector(int), sa.lock("held")
        held.__enter__()
        loader = sa.data.DataLoader(range(4), num_workers=2, persistent_workers=True, multiprocessing_context="fork")
        list(loader)
        # A Python built without getrandom keeps this file, and itself closes that number at exit.
        os.closerange(4 if os.readlink("/proc/self/fd/3") == "/dev/urandom" else 3, 4096)
        # The C library writes these out after Python has freed its objects, so a stray close at exit shows too.
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        streams = [ctypes.c_void_p(libc.fopen(b"%d" % index, b"w+")) for index in range(20)]
        [libc.fputs(b"whole", stream) for stream in streams]
        files = list(enumerate(map(libc.fileno, streams)))

        def is_intact(file):
            has_lock = "lock:" in open(f"/proc/self/fdinfo/{{file[1]}}").read()
            return os.path.samestat(os.stat(str(file[0])), os.fstat(file[1])) and not has_lock

        def is_still_held():
            other = [sys.executable, "-c", "import shmarray; shmarray.lock('held', timeout=0).__enter__()"]
            with contextlib.suppress(RuntimeError), sa.lock("held", timeout=60):
                return False
            return b"is taken" in subprocess.run(other, capture_output=True).stderr

        assert {CALLS[call]}
        assert all(map(is_intact, files))
        """,
        cwd=tmp_path,
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 20


def test_files_that_get_the_inodes_of_a_deleted_store_are_left_alone(tmp_path):
    python(
        """
        import subprocess
        os.environ["SHMARRAY_DIR"] = os.getcwd()
        stop = lambda: subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], stdout=subprocess.DEVNULL)
        sa.zeros(1), stop()
        os.closerange(3, 4096)
        files = [os.open(str(index), os.O_CREAT | os.O_WRONLY, 0o600) for index in range(20)]
        sa.zeros(1), stop()
        assert all(os.path.samestat(os.fstat(fd), os.stat(str(index))) for index, fd in enumerate(files))
        """,
        cwd=tmp_path,
    )


def test_any_one_descriptor_may_be_taken_over(tmp_path):
    python(f"""
        array = sa.full(1, 1, name="x")
        for fd in range(3, 12):
            with open({str(tmp_path / "file")!r}, "a+") as file:
                os.dup2(file.fileno(), fd)
            assert sa.attach("x", mode="c")[0] + sa.full(1, 1)[0] == 2 and sa.names() == ["x"]
    """)
    assert (tmp_path / "file").read_text() == ""


def test_what_a_program_prints_to_its_closed_output_reaches_no_socket():
    python("""
        sa.zeros
        os.closerange(0, 3)
        for turn in range(3):
            array = sa.share(np.full(1, turn), name="x", replace=True)
            for fd in range(3):
                try:
                    os.write(fd, b"text")
                except OSError:
                    pass
            assert sa.attach("x")[0] == turn
            os.closerange(0, 4096)
    """)


def test_a_default_timeout_for_sockets_does_not_end_a_loaders_workers():
    printed = python("""
        import socket
        socket.setdefaulttimeout(0)
        loader = sa.data.DataLoader(range(50), num_workers=2, persistent_workers=True)
        print([int(sum(batch[0] for batch in loader)) for _ in range(2)])
    """)
    assert printed == "[1225, 1225]"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_worker_that_drops_root_sends_views_by_value_with_one_warning():
    require_command("unshare", "-m", "true")
    wrapper = (*UNDER_A_SHELL, "unshare", "-m", sys.executable, PROGRAMS / "as_nobody.py", "--later")
    assert program("dropped_privileges.py", wrapper=wrapper).splitlines() == [
        *["[['5', '3', '1'], ['7'], ['a', 'b']]"] * 2,
        "[('PrivateCopyWarning', True)]",
        "(True, False) -1",
    ]


def test_calls_follow_an_environment_that_is_replaced_whole():
    ours = sa.zeros(1, name="ours")
    with mock.patch("os.environ", {**os.environ, "SHMARRAY_STORE": "other"}):
        theirs = sa.zeros(1, name="theirs")
        assert sa.names() == ["theirs"]
    assert (sa.names(), sa.info(ours).name, sa.info(theirs).name) == (["ours"], "ours", "theirs")


def test_a_first_call_under_a_replaced_environment_does_not_stick():
    printed = python("""
        from unittest import mock
        with mock.patch("os.environ", {**os.environ, "SHMARRAY_STORE": "other"}):
            theirs = sa.zeros(1, name="theirs")
        ours = sa.zeros(1, name="ours")
        print(sa.names())
    """)
    assert printed == "['ours']"


def test_a_child_that_c_code_forks_does_not_wait_for_the_parents_gpu_thread():
    code = """
        import ctypes, threading, warnings
        from shmarray._gpu.release import pending
        warnings.simplefilter("ignore")
        pending.events.start()
        pending.kept[1] = None, None
        (holder := threading.Thread(target=(holding := pending.kept_lock()).__enter__)).start()
        holder.join()
        if not (child := ctypes.PyDLL(None).fork()):
            signal.alarm(20)
            sa.zeros(1)
            os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
        os._exit(0)
    """
    assert python(code) == "0"
