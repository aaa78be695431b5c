import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests import core_builds

# Its idle threads would spin for longer than NumPy takes to import, in each of the interpreters that the tests start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if core_builds.HAS_SOURCE:
    core_builds.compiled()

from shmarray._client import connection, store as stores
from shmarray._store import protocol
from tests import support

# The GPU tests must run where it is not installed.
with contextlib.suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")

_FAILED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # The traceback of a test that did not pass still holds its arrays.
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or not report.passed
    return report


@pytest.fixture(autouse=True)
def base(request, monkeypatch):
    """Each test has a directory of stores to itself, and must leave every one of them empty."""
    folder = Path(tempfile.mkdtemp(prefix="shmarray-test-", dir="/dev/shm"))
    for variable in ("SHMARRAY_STORE", "SHMARRAY_CAPACITY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("SHMARRAY_DIR", str(folder))
    yield folder
    paths = list(folder.glob(f"shmarray-{os.geteuid()}-*"))
    try:
        if not request.node.stash[_FAILED]:
            for path in paths:
                _check_for_leaks(path)
    finally:
        for path in paths:
            support.stop_daemon(stores.at(str(path)))
        shutil.rmtree(folder)


def _check_for_leaks(path):
    def left():
        found = [entry for part in ("segments", "names", "holds") for entry in path.glob(f"{part}/*")]
        return found + list(path.glob("pool/link-*")) + ["a lock"] * support.turns(path)

    if left():
        connection.ask(stores.at(str(path)), protocol.Status())
    if left():
        gc.collect()
        support.wait_until(lambda: not left(), f"{left()[:5]} to be freed", seconds=20)
    for log in path.glob("daemon.log"):
        assert "Traceback" not in log.read_text()


@pytest.fixture
def new_peer(base):
    peers = []

    def start(**options):
        peers.append(support.Peer(**options))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()


@pytest.fixture
def peer(new_peer):
    return new_peer()
