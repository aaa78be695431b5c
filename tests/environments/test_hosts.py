"""Programs in which `sys.executable` is no Python."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shmarray as sa
from tests.support import python, run, wait_until

FROZEN = """
import io, os, sys
print("started", *sys.argv[1:], flush=True)
with open(os.environ["STARTS"], "a") as starts:
    starts.write(".")
import shmarray as sa

total = sa.zeros(4)
sa.save(file := io.BytesIO(), {"w": sa.full(3, 2, "bfloat16")}, format="safetensors")
sa.load(io.BytesIO(file.getvalue()), name="w", keep=True)
print(total.sum(), sum(batch.sum() for batch in sa.data.DataLoader(range(9), num_workers=1)), *sa.SharedList("ab"))
"""


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_a_pyinstaller_program_starts_once_and_its_daemon_outlives_it(tmp_path):
    pytest.importorskip("PyInstaller")
    (tmp_path / "frozen.py").write_text(FROZEN)
    built = run(sys.executable, "-m", "PyInstaller", "--onefile", "frozen.py", cwd=tmp_path, check=False)
    assert built.returncode == 0, built.stderr
    # Small, although torch is installed beside it.
    assert (tmp_path / "dist" / "frozen").stat().st_size < 100 << 20
    environment = {"SHMARRAY_DIR": os.environ["SHMARRAY_DIR"], "STARTS": str(tmp_path / "starts"), "PATH": "/nowhere"}
    assert run(tmp_path / "dist" / "frozen", env=environment).stdout == "started\n0.0 36 a b\n"
    assert (tmp_path / "starts").read_text() == "."
    # Its unpacked files are gone by now.
    daemon = sa.stats().daemon_pid
    assert os.readlink(f"/proc/{daemon}/exe") == str(tmp_path / "dist" / "frozen")
    assert (sa.share(sa.attach("w")["w"], name="copy", copy=True).sum(), sa.stats().daemon_pid) == (6, daemon)
    sa.unlink("w")


def test_a_program_frozen_in_another_way_is_told_what_to_do():
    code = "sys.frozen = True\ntry: sa.zeros(1)\nexcept sa.DaemonError as error: print(error)"
    assert "Run `shmarray daemon run` beside it" in python(code)


@pytest.mark.parametrize("executable", ["''", "None", "'/gone/python3'"])
def test_the_daemon_starts_without_a_usable_sys_executable(executable):
    assert python(f"sys.executable = {executable}; print(sa.full(1, 4)[0])") == "4"


APPLICATION = """
import multiprocessing, os, sys
import numpy as np, shmarray as sa
{prelude}
model = sa.share(np.arange(4), name="model")

def application(environ, start_response):
    number = int(environ["PATH_INFO"][1:])
    for _ in range(20):
        own = sa.share(np.full(number + 1, number), name=f"request/{{number}}", replace=True)
        assert sa.attach(f"request/{{number}}").tolist() == [number] * (number + 1)
    start_response("200 OK", [])
    return [f"{{os.getpid()}} {{own[0] + sa.attach('model').sum()}}".encode()]
"""


@pytest.mark.parametrize("prelude", ["", f"multiprocessing.set_executable({sys.executable!r})"], ids=["plain", "told"])
def test_uwsgi_starts_the_daemon_and_its_workers_do_not_share_the_masters_connection(tmp_path, prelude):
    server = Path(sys.executable).with_name("uwsgi")
    if not server.exists():
        pytest.skip("uWSGI is not installed")
    (tmp_path / "application.py").write_text(APPLICATION.format(prelude=prelude))

    def ask(number):
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=100)) as connection:
            connection.request("GET", f"/{number}")
            pid, answer = connection.getresponse().read().split()
        assert int(answer) == number + 6
        return pid

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(4) as pool:
        address = listener.getsockname()
        options = f"--master --processes 3 --die-on-term --need-app --http-socket fd://{listener.fileno()}".split()
        command = [server, *options, "--wsgi-file", tmp_path / "application.py"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as uwsgi:
            listener.close()
            try:
                wait_until(lambda: len(set(pool.map(ask, range(24)))) > 1, "several workers to answer")
            finally:
                uwsgi.terminate()
