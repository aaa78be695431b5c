"""Each example, run as its docstring says."""

import contextlib
import http.client
import json
import re
import runpy
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shmarray as sa
from tests.support import ROOT, default_start_method, run, torchrun, turns, wait_until

EXAMPLES = ROOT / "examples"


@pytest.fixture(params=["spawn", *(pytest.param(method, marks=pytest.mark.slow) for method in ("fork", "forkserver"))])
def every_start_method(request, tmp_path):
    with default_start_method(request.param, tmp_path):
        yield


@pytest.mark.usefixtures("every_start_method")
def test_ranks_and_their_workers_train_on_one_graph_whose_features_stay_on_disk(tmp_path):
    (folder := tmp_path / "data").mkdir()
    output = torchrun(2, EXAMPLES / "gnn.py", path := folder / "features.npy")
    found = re.findall(rf"accuracy (\S+) on the graph (\w+), in {re.escape(str(path))}", output)
    accuracies, graphs = zip(*found, strict=True)
    assert (output.count("building"), len(graphs), len(set(graphs)), list(folder.iterdir())) == (1, 2, 1, [path])
    assert min(map(float, accuracies)) > 0.8


@contextlib.contextmanager
def serving(workers):
    """Gives a function that fetches a path from the example's server."""

    def fetch(path):
        with contextlib.closing(http.client.HTTPConnection(*listener.getsockname(), timeout=100)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [
            "--app-dir",
            EXAMPLES,
            "--workers",
            workers,
            "--fd",
            str(listener.fileno()),
            "--log-level",
            "warning",
        ]
        command = [sys.executable, "-m", "uvicorn", *options, "--timeout-worker-healthcheck", "100", "server:app"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield fetch
            finally:
                server.terminate()


def test_a_model_is_swapped_under_load_with_no_failed_request(capfd):
    example, done, versions = runpy.run_path(str(EXAMPLES / "server.py")), threading.Event(), set()
    row = example["features_of"](7)
    capfd.readouterr()
    expected = {version: example["score"](example["load_model"](version), row) for version in range(1, 7)}

    def load():
        while not done.is_set():
            answer = fetch("/predict/7")
            assert answer["score"] == pytest.approx(expected[answer["version"]], rel=1e-12)
            versions.add(answer["version"])

    with serving("2") as fetch, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            for version in expected:
                if version > 1:
                    run(sys.executable, EXAMPLES / "server.py", version)
                wait_until(lambda v=version: v in versions or any(client.done() for client in clients))
        finally:
            done.set()
            failures = [client.exception() for client in clients]
    assert (failures, versions, sa.stats().segments) == ([None] * 3, set(expected), 1)
    assert capfd.readouterr().out.count("computing the features of 7") == 1
    sa.unlink(example["NAME"])


def test_the_server_answers_its_health_route_while_it_waits_for_the_model(peer):
    peer.begin("sa.get_or_create('examples/model', signal.pause)")
    wait_until(turns)
    daemon = psutil.Process(sa.stats().daemon_pid)
    descriptors = daemon.num_fds()
    with serving("1") as fetch, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fetch, "/predict/7")
        try:
            wait_until(lambda: daemon.num_fds() > descriptors, "the server to ask the daemon")
            assert [fetch("/health") for _ in range(3)] == [{"has_model": False}] * 3 and not waiting.done()
        finally:
            peer.kill()
        assert (waiting.result()["version"], fetch("/health")) == (1, {"has_model": True})
    sa.unlink("examples/model")


@pytest.mark.usefixtures("every_start_method")
def test_the_video_pipeline_loses_no_frame():
    output = run(sys.executable, EXAMPLES / "video.py").stdout
    shown, skipped = map(int, re.search(r"showed (\d+) frames and skipped (\d+)", output).groups())
    assert "found the object in 208 of 208 frames" in output and shown + skipped == 208


def test_the_learner_learns_cartpole_while_an_actor_is_killed():
    assert float(re.search(r"stays up for (\d+)", run(sys.executable, EXAMPLES / "replay.py").stdout)[1]) >= 475


@pytest.mark.usefixtures("every_start_method")
def test_a_trainer_that_is_killed_in_mid_copy_resumes_from_the_last_whole_checkpoint(tmp_path):
    assert run(sys.executable, EXAMPLES / "checkpoint.py", tmp_path).stdout == "resumed from step 20\n"
    saved = {int(path.stem.removeprefix("step-")): sa.load(path) for path in tmp_path.glob("step-*")}
    assert 50 in saved
    for step, state in saved.items():
        assert (state["momentum"] == step).all() and (state["weights"] == step * (step + 1) // 2).all()


@pytest.mark.usefixtures("every_start_method")
def test_the_classifier_reaches_the_same_loss_as_with_stock_torch():
    theirs, ours = map(
        float, re.findall(r"\d\.\d+", run(sys.executable, EXAMPLES / "classifier.py", check=False).stdout)
    )
    assert ours == theirs < 0.3
