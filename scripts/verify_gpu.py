"""The work of `scripts/gpu`: the basic checks alone, then the other tests side by side, then the benchmark."""

import atexit
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time

NEEDED = ("numpy", "ml_dtypes", "msgspec", "psutil", "click", "pytest", "torch", "cupy", "cuda")
# The seconds from the start by which each stage must be over.
BASICS_END, TESTS_END, BENCHMARK_END = 90, 320, 465
ONE_GPU = "not standin and not two_gpus"
# The rows of "What has run" in docs/gpu.md, with their files in tests/gpu and their markers.
ROWS = {
    "Making and freeing arrays; waiting for the device": (["basics"], ONE_GPU),
    "Attaching and sending CuPy arrays, with both kinds of handle": (["arrays"], ONE_GPU),
    "Killed and stopped creators": (["faults"], ONE_GPU),
    "Copies, streams, pinning and files": (["transfers"], ONE_GPU),
    "Order between processes, and no stalls": (["order"], ONE_GPU),
    "Graph captures": (["captures"], ONE_GPU),
    "Pinned loaders, and `device=` with CuPy arrays": (["loaders"], ONE_GPU),
    "Kernels, CUDA tensors, and torch's streams and graphs": (["kernels"], ONE_GPU),
    "Two GPUs: peers, reordered or hidden": (["arrays", "transfers"], "two_gpus"),
}
SPEED = "Speed"
NO_TESTS = 5
COUNT_GPUS = """
import shmarray
from shmarray._gpu import driver
try:
    shmarray.empty(1, device="cuda")
except shmarray.CudaError as error:
    raise SystemExit(f"no GPU to run on: {error}")
print(len(driver.uuids()))
"""


class Job:
    def __init__(self, *arguments):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-u", "-m", *arguments]
        self.process = subprocess.Popen(command, stdout=self.log, stderr=self.log, start_new_session=True)
        atexit.register(self.stop)

    def stop(self):
        atexit.unregister(self.stop)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def finish(self, deadline):
        """Print what it has printed, and return its cell of the table."""
        try:
            status = self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        self.stop()
        with self.log:
            self.log.seek(0)
            print(printed := self.log.read(), flush=True)
        counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)", printed.strip().rpartition("\n")[2]))
        if status is None:
            return "no: it ran out of time"
        if status == NO_TESTS:
            return "no: no test was chosen"
        if status:
            return f"FAILED: {counts or 'see above'}"
        if counts:
            return f"{'yes' if 'passed' in counts else 'no'}: {counts}"
        return f"yes: {printed.count(': met')} targets met, {printed.count(': MISSED')} missed"


def start_tests(files, markers):
    options = "-q", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning", "-m", markers
    return Job("pytest", *options, *(f"tests/gpu/test_{file}.py" for file in files), *sys.argv[1:])


def main():
    start = time.monotonic()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: pip install '.[cuda13]' pytest torch, or '.[cuda12]'")
    counted = subprocess.run([sys.executable, "-c", COUNT_GPUS], stdout=subprocess.PIPE, timeout=BASICS_END)
    if counted.returncode:
        sys.exit(counted.returncode)
    first, *others = ROWS
    cells = {first: start_tests(*ROWS[first]).finish(start + BASICS_END)}
    if int(counted.stdout) < 2:
        cells[others.pop()] = "no: there is one GPU"
    jobs = {row: start_tests(*ROWS[row]) for row in others}
    cells |= {row: job.finish(start + TESTS_END) for row, job in jobs.items()}
    cells[SPEED] = Job("benchmarks", "gpu").finish(start + BENCHMARK_END)
    print(f"What has run\n\n| Feature | {'Stand-in' if 'STANDIN_DIR' in os.environ else 'Real GPU'} |\n|---|---|")
    for row in (*ROWS, SPEED):
        print(f"| {row} | {cells[row]} |")
    sys.exit(any(cell.startswith("FAILED") or "out of time" in cell for cell in cells.values()))


if __name__ == "__main__":
    main()
