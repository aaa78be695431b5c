"""Other builds of Python. `scripts/test-wheel` runs these on conda-forge's, old, new and free-threaded."""

import ast
import importlib
import sys
import sysconfig
from pathlib import Path

import shmarray
import shmarrayd
from tests.support import python

SYSTEM_MODULES = {"os", "fcntl", "mmap", "select", "socket", "_socket", "posix", "resource", "signal", "time", "errno"}


def test_this_build_has_every_system_name_that_the_source_uses():
    paths = [path for package in (shmarray, shmarrayd) for path in Path(package.__file__).parent.rglob("*.py")]
    used = set()
    for tree in (ast.parse(path.read_text(encoding="utf-8")) for path in paths):
        imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                module = ast.unparse(node.value)
                if module in SYSTEM_MODULES & imported or module == "native.select":
                    used.add((module.removeprefix("native."), node.attr))
    assert len(used) > 100
    assert [(module, name) for module, name in used if not hasattr(importlib.import_module(module), name)] == []


def test_a_c_library_without_memfd_create_will_do():
    printed = python("""
        import types
        from shmarray._os import files
        files.libc = types.SimpleNamespace(syscall=files.libc.syscall)
        file = files.new_memfd(b"old")
        print(os.readlink(f"/proc/self/fd/{file.fileno()}"), os.get_inheritable(file.fileno()))
    """)
    assert printed == "/memfd:old (deleted) False"


def test_eight_threads_create_attach_send_lock_and_drop_from_their_first_call_on():
    printed = python("""
        import pickle, threading
        from concurrent.futures import ThreadPoolExecutor
        from multiprocessing.reduction import ForkingPickler
        sys.setswitchinterval(1e-5)
        start = threading.Barrier(8)

        def work(thread):
            start.wait()
            counter = sa.get_or_create("counter", lambda: np.zeros(1, int), keep=True)
            log = sa.get_or_create("log", lambda: sa.Vector(int), keep=True)
            for turn in range(150):
                size, mark = (1, 20_000, 1_200_000)[(turn % 50 == 0) + (turn % 5 == 0)], 1000 * thread + turn
                made = sa.share(np.full(size, mark), name=f"{thread}/{turn}")
                sent = pickle.loads(ForkingPickler.dumps(np.from_dlpack(made)))
                assert np.shares_memory(sent, made) and (sa.attach(f"{thread}/{turn}", mode="r") == mark).all()
                try:
                    assert sa.attach(f"{(thread + 1) % 8}/{turn}")[-1] == 1000 * ((thread + 1) % 8) + turn
                except sa.NotFoundError:
                    pass
                with sa.lock(counter):
                    counter[0] += 1
                log.append(mark)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
        print(sa.attach("counter")[0], len(set(sa.attach("log"))))
        sa.unlink("counter"), sa.unlink("log")
        print(sa.stats().segments, getattr(sys, "_is_gil_enabled", lambda: True)())
    """)
    has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert printed.split() == ["1200", "1200", "0", str(has_gil)], sys.version
