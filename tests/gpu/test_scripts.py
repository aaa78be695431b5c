"""The scripts for a real GPU, so that they still work when somebody has one."""

import contextlib
import io
import sys
import time

import pytest

from tests.gpu.gpu import let_cupy_allocate
from tests.support import MIB, ROOT

pytestmark = pytest.mark.standin


def test_the_benchmark_runs():
    sys.path.append(str(ROOT / "scripts"))
    from benchmarks import gpu, harness

    let_cupy_allocate()
    gpu.ROUNDS = 1
    with contextlib.redirect_stdout(printed := io.StringIO()):
        gpu.run(16 * MIB, 3, 1)
    assert [len(row) for row in harness.REPORTED.values()] == [1, 1, 3, 4]
    assert "hides the copy" in printed.getvalue()


def test_the_table_is_that_of_the_docs_and_tells_how_each_job_ended():
    sys.path.append(str(ROOT / "scripts"))
    import verify_gpu

    page = (ROOT / "docs" / "gpu.md").read_text()
    assert all(f"| {row} |" in page for row in (*verify_gpu.ROWS, verify_gpu.SPEED))
    files = {file for files, _ in verify_gpu.ROWS.values() for file in files} | {"errors", "scripts", "standin"}
    assert {f"test_{file}.py" for file in files} == {path.name for path in ROOT.glob("tests/gpu/test_*.py")}
    sys.argv[1:] = ["-k", "covers"]
    with contextlib.redirect_stdout(io.StringIO()):
        cells = [
            verify_gpu.start_tests([file], verify_gpu.ONE_GPU).finish(time.monotonic() + seconds)
            for file, seconds in (("basics", 100), ("basics", 0), ("missing", 100))
        ]
    assert cells == ["yes: 1 passed", "no: it ran out of time", "FAILED: see above"]
