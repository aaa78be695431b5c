"""Real processes, and waiting on conditions."""

import ast
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import shmarray as sa
from shmarray._client import connection, exchange, store as stores
from shmarray._store import board, launch, protocol
from shmarray._store.directory import Directory
from tests import core_builds

MIB = 1 << 20
ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
START_METHODS = ("fork", "spawn", "forkserver")
# So that the test, a Python parent, does not guard the command's tickets. `exit` keeps the shell from exec'ing.
UNDER_A_SHELL = ("sh", "-c", '"$@"; exit $?', "sh")
WITH_TESTS = ("env", f"PYTHONPATH={ROOT}")
FEW_DESCRIPTORS = ("sh", "-c", 'ulimit -n 64 && exec "$@"', "sh")
PRELUDE = "import os, signal, sys\nfrom datetime import timedelta\nimport numpy as np, shmarray as sa\n"


def wait_until(condition, what="the condition", seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.002)
    return result


def is_asleep(pid):
    return "futex" in Path(f"/proc/{pid}/wchan").read_text()


def store_path():
    return Path(stores.current().path)


def entries(folder):
    """What the directory itself has, which no call of the library can tidy first."""
    try:
        return sorted(os.listdir(store_path() / folder))
    except FileNotFoundError:
        return []


def in_a_slot(batch):
    """Such an array counts as private all the same."""
    with contextlib.suppress(ValueError):
        return sa.info(batch).nbytes > 0 and not sa.is_shared(batch)
    return False


def held():
    """The holds that are in force, which are those in folders too."""
    return sorted(path.name for path in (store_path() / "holds").rglob("*") if path.is_file())


def turns(path=None):
    """How many living processes or threads own or await a lock."""
    try:
        return board.open_in(Directory(str(path or store_path()))).sweep()
    except (FileNotFoundError, sa.Error):
        return 0


def wait_until_freed():
    wait_until(lambda: not any(map(entries, ("segments", "names", "holds"))), "the store to be empty")


def has_exited(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def open_files(pid):
    """Where its descriptors lead, leaving out those that it closes meanwhile."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_exited(pid), f"pid {pid} to die")


def kill_daemon():
    pid = sa.stats().daemon_pid
    kill(pid)
    return pid


def keepers(role="keeper"):
    """The pids of this store's keepers, or of their standbys."""
    title = [f"shmarrayd.{role}", str(store_path())]
    listed = [each.info for each in psutil.process_iter(["pid", "ppid", "cmdline"])]
    parents = {each["pid"]: each["ppid"] for each in listed if (each["cmdline"] or [])[:2] == title}
    # A standby has its keeper's title from its fork until it sets its own.
    return [pid for pid, parent in parents.items() if parent not in parents]


def kill_daemon_and_keeper():
    wait_until(lambda: sa.stats() and not keepers("standby"))
    (keeper,) = wait_until(keepers)
    with frozen(daemon := sa.stats().daemon_pid):
        kill(keeper)
        os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: has_exited(daemon))


def stop_daemon(store=None):
    with contextlib.suppress(exchange.NoDaemon):
        connection.ask(store or stores.current(), protocol.Stop(), start=False)


def start_daemon(*options, wrapper=()):
    # Its stderr closes once it listens.
    command = [*wrapper, *launch.command(str(store_path()), *options)]
    assert subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True).stderr == b""
    return sa.stats().daemon_pid


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def no_huge_pages():
    """PR_SET_THP_DISABLE: the kernel itself then refuses to collapse, as an old one does."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(41, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    try:
        yield
    finally:
        prctl(41, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if check:
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done


def python(code, *, wrapper=(), **options):
    """What a fresh interpreter prints. It must succeed and say nothing on stderr."""
    return run(*wrapper, sys.executable, "-X", "dev", "-c", PRELUDE + textwrap.dedent(code), **options).stdout.strip()


def program(name, *arguments, wrapper=(), **options):
    return run(*wrapper, sys.executable, PROGRAMS / name, *arguments, **options).stdout.strip()


def torchrun(ranks, *script):
    """What the ranks print. They meet on loopback, at a port that the kernel picks."""
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node", ranks, *script]
    done = run("env", "GLOO_SOCKET_IFNAME=lo", *command, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cli(*arguments, **options):
    return run(sys.executable, "-m", "shmarray", *arguments, **options)


def require_command(*command):
    """Skip where this machine does not allow it, as with namespaces in most containers."""
    try:
        done = run(*command, check=False)
    except FileNotFoundError:
        pytest.skip(f"{command[0]} is not installed")
    if done.returncode:
        pytest.skip(f"`{' '.join(command)}` is not allowed here: {done.stderr.strip()}")


class PeerError(Exception):
    pass


class Peer:
    """An independent interpreter that runs what it is told."""

    def __init__(self, wrapper=(), **environment):
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, str(PROGRAMS / "peer.py"), PRELUDE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            env={**os.environ, **environment},
        )
        self.pid = self.process.pid

    def begin(self, code):
        self.process.stdin.write(f"{textwrap.dedent(code).strip()!r}\n")

    def result(self):
        line = self.process.stdout.readline()
        assert line, f"the peer died with status {self.process.wait()}"
        error, value = ast.literal_eval(line)
        if error:
            raise PeerError(error)
        return value

    def __call__(self, code):
        """Run statements, or return the value of an expression."""
        self.begin(code)
        return self.result()

    def begin_waiting(self, code):
        """Return once `code` is blocked on a request that the daemon has queued."""
        self("announce_when_queued()")
        self.begin(code)
        assert self.result() == "queued"

    def exit(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


def with_fault_points(peer):
    """A new peer gets `points`, with which it strikes itself at a step of the core."""
    if not core_builds.HAS_SOURCE:
        pytest.skip("a wheel has no fault points")
    peer(f"sys.path.append({str(ROOT)!r}); from tests.core_builds import FaultPoints")
    peer(f"points = FaultPoints({str(core_builds.with_fault_points())!r})")
    return peer


@contextlib.contextmanager
def default_start_method(method, folder):
    """Interpreters started meanwhile default to it, with no change to the scripts that they run."""
    with pytest.MonkeyPatch.context() as patch:
        Path(folder, "sitecustomize.py").write_text(f"import multiprocessing as m; m.set_start_method({method!r})")
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        assert (
            run(sys.executable, "-c", "import multiprocessing as m; print(m.get_start_method(True))").stdout.strip()
            == method
        )
        yield


def peak_growth(setup, statement):
    """The most bytes that `statement` adds in a fresh interpreter: resident ones, and those on the heap.

    The first counts from the present size, since an earlier peak would hide growth, and ru_maxrss even starts at the
    parent's. The second shows a private copy where shared pages are written through the file and never resident.
    """
    printed = python(f"""
        import pathlib, tracemalloc
        def status(field): return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0])
        {setup}
        tracemalloc.start()
        before = status("VmRSS:")
        {statement}
        print(status("VmHWM:") - before, tracemalloc.get_traced_memory()[1])
    """)
    return tuple(map(int, printed.split()))


def own_members(cls):
    """Its public attributes, with those that it inherits from our classes."""
    ours = [each for each in reversed(cls.__mro__) if each.__module__.startswith("shmarray")]
    return {name: member for each in ours for name, member in vars(each).items() if name[0] != "_"}
