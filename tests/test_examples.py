"""Each example, run as its docstring says."""

import http.client
import json
import re
import runpy
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmarray as sa
from tests.support import ROOT, START_METHODS, default_start_method, run, torchrun, wait_until

EXAMPLES = ROOT / "examples"


@pytest.fixture(params=START_METHODS)
def every_start_method(request, tmp_path):
    with default_start_method(request.param, tmp_path):
        yield


@pytest.mark.usefixtures("every_start_method")
def test_ranks_and_their_workers_train_on_one_graph():
    output = torchrun(2, EXAMPLES / "gnn.py")
    accuracies, graphs = zip(*re.findall(r"accuracy (\S+) on the graph (\w+)", output), strict=True)
    assert (output.count("building"), len(graphs), len(set(graphs))) == (1, 2, 1)
    assert min(map(float, accuracies)) > 0.8


def test_a_model_is_swapped_under_load_with_no_failed_request():
    example, done, versions = runpy.run_path(str(EXAMPLES / "server.py")), threading.Event(), set()
    expected = {version: example["score"](example["load_model"](version), 7) for version in range(1, 7)}

    def load(address):
        while not done.is_set():
            connection = http.client.HTTPConnection(*address, timeout=100)
            connection.request("GET", "/predict/7")
            answer = json.load(connection.getresponse())
            connection.close()
            assert answer["score"] == pytest.approx(expected[answer["version"]], rel=1e-12)
            versions.add(answer["version"])

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(3) as pool:
        options = ["--app-dir", EXAMPLES, "--workers", "2", "--fd", str(listener.fileno()), "--log-level", "warning"]
        command = [sys.executable, "-m", "uvicorn", *options, "--timeout-worker-healthcheck", "100", "server:app"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            clients = [pool.submit(load, listener.getsockname()) for _ in range(3)]
            try:
                for version in expected:
                    if version > 1:
                        run(sys.executable, EXAMPLES / "server.py", version)
                    wait_until(lambda v=version: v in versions or any(client.done() for client in clients))
            finally:
                done.set()
                failures = [client.exception() for client in clients]
                server.terminate()
    assert (failures, versions, sa.stats().segments) == ([None] * 3, set(expected), 1)
    sa.unlink(example["NAME"])


@pytest.mark.usefixtures("every_start_method")
def test_no_row_of_the_replay_buffer_is_torn():
    assert run(sys.executable, EXAMPLES / "replay.py").stdout.endswith(", 0 torn; learnt a decay of 0.90\n")


@pytest.mark.usefixtures("every_start_method")
def test_the_classifier_reaches_the_same_loss_as_with_stock_torch():
    theirs, ours = map(
        float, re.findall(r"\d\.\d+", run(sys.executable, EXAMPLES / "classifier.py", check=False).stdout)
    )
    assert ours == theirs < 0.3
