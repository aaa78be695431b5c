"""These tests use the real driver if there is a GPU, and otherwise the stand-in.

Each runs in an interpreter of its own, since a process that has used CUDA cannot fork for other tests.
"""

import functools
import os
import pickle
import sys

import pytest

from tests import cuda_standin
from tests.support import ROOT, run

COUNT_GPUS = "from shmarray._gpu import driver; print(len(driver.uuids()))"


@functools.cache
def real_gpus():
    return int(run(sys.executable, "-c", COUNT_GPUS, check=False).stdout or 0)


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    return cuda_standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture(autouse=True)
def driver(request, base, monkeypatch):
    marked, count = request.node.get_closest_marker, real_gpus()
    if marked("kernels") and not count:
        pytest.skip("it needs a real GPU")
    if count >= (2 if marked("two_gpus") else 1) and not marked("standin"):
        yield
        return
    (state := base / "standin").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(request.getfixturevalue("standin")), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_DIR", str(state))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield
    assert not (state / "violations").exists(), (state / "violations").read_text()


def pytest_pyfunc_call(pyfuncitem):
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    call = pickle.dumps((pyfuncitem.obj, parameters)).hex()
    done = run(sys.executable, "-c", "from tests.gpu.gpu import main; main()", call, cwd=ROOT, check=False, timeout=140)
    if done.returncode == os.EX_UNAVAILABLE:
        pytest.skip(done.stdout)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return True
