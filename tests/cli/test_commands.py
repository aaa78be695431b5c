import importlib.metadata
import json
import os
import pickle
import pty
import re
import signal
import subprocess
import sys
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pytest

import shmarray as sa
from tests.support import cli, run, store_path, wait_until


def refused(*arguments):
    done = cli(*arguments, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


def on_terminal(*arguments, columns=80):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "shmarray", *map(str, arguments)]
    environment = {**os.environ, "COLUMNS": str(columns), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment), open(reader, "rb", 0) as screen:
        os.close(terminal)
        shown = b""
        try:
            while piece := screen.read(4096):
                shown += piece
        except OSError:  # The terminal's last writer has gone.
            pass
    return shown.decode()


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i2").reshape(2, 3, order="F"),
        np.zeros((0, 3)),
        np.array(1.5),
        np.array([(1, "2020-01-01")], [("año", "u1"), ("when", "M8[D]")]),
    ],
)
def test_put_then_get_gives_the_same_file(tmp_path, array):
    source, target = tmp_path / "in put.npy", tmp_path / "出力"
    np.save(source, array)
    cli("put", "a/b", source)
    np.testing.assert_array_equal(sa.attach("a/b"), array, strict=True)
    cli("get", "a/b", target)
    assert target.read_bytes() == source.read_bytes()
    assert sorted(tmp_path.iterdir()) == [source, target]
    cli("rm", "a/b")


def test_put_refuses_what_is_no_whole_npy_file(tmp_path):
    np.save(tmp_path / "whole.npy", np.arange(100))
    np.save(tmp_path / "objects.npy", np.array([None]))
    (tmp_path / "cut").write_bytes((tmp_path / "whole.npy").read_bytes()[:-1])
    (tmp_path / "pickled").write_bytes(pickle.dumps([1]))
    for file, cause in {"cut": "cut short", "pickled": "pickle", "objects.npy": "objects", "absent": "No such"}.items():
        assert cause in refused("put", "x", tmp_path / file)
    assert "regular file" in refused("put", "x", tmp_path)
    assert sa.names() == []


def test_a_failed_get_leaves_the_old_file(tmp_path):
    target = tmp_path / "old.npy"
    target.write_text("old")
    held = sa.zeros(1, [("a", ml_dtypes.bfloat16)], name="x")
    assert str(held.dtype) in refused("get", "x", target)
    assert "nothing is named 'y'" in refused("get", "y", target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_get_keeps_the_mode_of_the_file_that_it_replaces(tmp_path):
    target = tmp_path / "old.npy"
    target.touch(0o600)
    held = sa.full(1, 3, name="x")
    cli("get", "x", target)
    assert (np.load(target), target.stat().st_mode & 0o777) == (held, 0o600)
    assert refused("get", "x", tmp_path / "absent" / "new.npy").endswith("absent'\n")


def test_ls_and_info_show_what_is_stored():
    held = sa.zeros((2, 512), "f4", name="train/x", dims=("a", "b"), keep=timedelta(minutes=30))
    sa.zeros((), name="other", keep=True)
    header, row = cli("ls", "train/*").stdout.splitlines()[:2]
    assert header.split()[0] == "NAME"
    assert {"train/x", "2x512", "float32", "4.0", "KiB", "30m"} <= set(row.split())
    listed = json.loads(cli("ls", "--json").stdout)
    assert [(each["name"], each["keep"], each["holders"]) for each in listed] == [
        ("other", True, []),
        ("train/x", 1800, [os.getpid()]),
    ]
    assert json.loads(cli("info", "train/x", "--json").stdout) == listed[1]
    assert f"{os.getpid()}  " in cli("info", "train/x").stdout
    assert json.loads(cli("stats", "--json").stdout) == vars(sa.stats())
    cli("rm", "other", "train/x")
    assert sa.info(held).name is None


def test_rm_removes_the_rest_when_one_name_is_missing():
    sa.zeros(1, name="x", keep=True)
    assert "'missing'" in refused("rm", "missing", "x")
    assert sa.names() == []


def test_users_text_stays_text_on_a_terminal():
    held = sa.share(np.ones(1), name="[red]:smile:\u202e", version="\x1b[2J")
    assert "[red]:smile:\\u202e" in on_terminal("ls")
    assert "\\x1b[2J" in on_terminal("info", sa.info(held).name)


def test_completion_spells_a_name_as_ls_does_and_the_commands_take_that(tmp_path):
    names = ["a\u202eb", "a;b *", "a\\u202ec"]
    for name in (*names, "au202eb"):
        sa.zeros(1, name=name, keep=True)
    for shell in ("bash", "zsh", "fish"):
        asking = {"_SHMARRAY_COMPLETE": f"{shell}_complete", "COMP_WORDS": "shmarray rm a", "COMP_CWORD": "2"}
        printed = cli(env={**os.environ, **asking, **({"COMP_CWORD": "a"} if shell == "fish" else {})}).stdout
        assert ("a\\u202eb" in printed, "\u202e" in printed) == (True, False)
    (command := tmp_path / "shmarray").write_text(f'#!/bin/sh\nexec {sys.executable} -m shmarray "$@"')
    command.chmod(0o700)
    script = """
        eval "$(_SHMARRAY_COMPLETE=bash_source shmarray)"
        COMP_WORDS=(shmarray rm a) COMP_CWORD=2
        _shmarray_completion shmarray
        eval "shmarray rm ${COMPREPLY[*]:0:3}"
    """
    run("bash", "-c", script, env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert sa.names() == ["au202eb"]
    sa.unlink("au202eb")


class Runs:
    def __reduce__(self):
        code = "import warnings; warnings.warn('\\x1b[1J'); raise RuntimeError('\\x1b[2J')"
        return exec, (f"import sys\nif sys.argv[1:2] == ['get']: {code}",)


def test_what_a_stored_object_raises_or_warns_of_stays_text(tmp_path):
    sa.share([Runs(), np.ones(1)], name="x", keep=True)
    printed = cli("get", "x", tmp_path / "x.shmarray", check=False).stderr
    assert ("\\x1b[1J" in printed, "\\x1b[2J" in printed, "\x1b" in printed) == (True, True, False)
    sa.unlink("x")


def test_help_does_not_import_numpy():
    imports = run(sys.executable, "-X", "importtime", "-m", "shmarray", "--help", check=False).stderr
    assert "click" in imports
    assert "numpy" not in imports


def test_put_and_get_convert_between_formats(tmp_path):
    np.savez(tmp_path / "in.npz", a=np.arange(3), b=np.ones((2, 2)))
    assert "/56 bytes" in on_terminal("put", "x", tmp_path / "in.npz")
    assert "/56 bytes" in on_terminal("get", "x", tmp_path / "out.SafeTensors")
    assert sa.load(tmp_path / "out.SafeTensors", format="safetensors")["a"].tolist() == [0, 1, 2]
    assert "one dense array" in refused("get", "x", tmp_path / "out.npy")
    cli("rm", "x")


@pytest.mark.parametrize(("command", "function"), [("put", "read_into"), ("get", "write")])
def test_ctrl_c_leaves_no_name_and_no_file(tmp_path, command, function):
    np.save(path := tmp_path / "file.npy", np.arange(999))
    held = sa.zeros(999, name="old")
    code = f"""if True:
        import os, signal, sys, shmarray._cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(frame, event, _):
            if event == 'call' and frame.f_code.co_name == {function!r} and 'shmarray' in frame.f_code.co_filename:
                if any(type(v) in (bytes, memoryview) and len(v) == 7992 for v in frame.f_locals.values()):
                    os.kill(os.getpid(), signal.SIGINT)
        sys.setprofile(interrupt)
        shmarray._cli.main()
    """
    done = run(sys.executable, "-c", code, command, "new" if command == "put" else "old", path, check=False)
    assert (done.returncode, done.stderr.strip(), sa.names(), sa.stats().segments) == (130, "", ["old"], 1)
    assert (list(tmp_path.iterdir()), np.load(path)[-1], held[-1]) == ([path], 998, 0)


def test_ls_sums_what_has_no_name():
    held = sa.share({"part": sa.zeros(1 << 22, "u1")}, name="whole"), sa.zeros(1 << 21, "u1")
    message = ForkingPickler.dumps(sa.zeros(1 << 20, "u1"))
    header, row, _, *notes = cli("ls").stdout.splitlines()
    assert header.split() == ["NAME", "TYPE", "SHAPE", "DTYPE", "DEVICE", "SIZE", "KEEP", "AGE", "HOLDERS"]
    assert row.split()[:7] == ["whole", "dict", "-", "-", "cpu", "4.0", "MiB"]
    assert notes == [
        f"unnamed: 2.0 MiB in 1 segment, held by pid {os.getpid()}",
        f"in transit: 1.0 MiB in 1 segment, sent by pid {os.getpid()}",
    ]
    assert pickle.loads(message).size == held[1].size / 2


def test_ls_fits_80_columns_and_cuts_no_name():
    held = sa.zeros((1000, 3, 224, 2), "datetime64[ns]", name="Z" * 60)
    lines = re.sub("\x1b\\[[0-9;]*m", "", on_terminal("ls")).splitlines()
    assert (max(map(len, lines)) <= 80, "".join(lines).count("Z") - 1) == (True, len(sa.info(held).name))


def test_watch_shows_a_new_name_and_ends_at_ctrl_c():
    code = "import signal, shmarray._cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    with subprocess.Popen([sys.executable, "-c", code, "ls", "--watch", "--json"], stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline()) == []
        held = sa.zeros(1, name="new")
        assert next(filter(None, map(json.loads, watch.stdout)))[0]["id"] == sa.info(held).id
        watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0


def test_looking_starts_no_daemon_and_prolongs_no_life():
    sa.zeros(1, name="kept", keep=True)
    cli("daemon", "stop")
    completing = {"_SHMARRAY_COMPLETE": "bash_complete", "COMP_WORDS": "shmarray rm k", "COMP_CWORD": "2"}
    assert cli(env={**os.environ, **completing}).stdout == "plain,kept\n"
    assert all("kept" in cli(*command).stdout for command in (["ls"], ["info", "kept"]))
    assert sa.stats().daemon_pid is None
    sa.set_keep("kept", timedelta(seconds=3))
    wait_until(lambda: "kept" not in cli("ls").stdout)


def test_a_wrong_command_is_one_line_and_the_version_is_shown():
    for arguments in (["nonsense"], ["put", "x"], ["ls", "--wide"], ["daemon"]):
        done = cli(*arguments, check=False)
        assert (done.returncode, done.stderr.count("\n"), "--help" in done.stderr) == (2, 1, True)
    assert cli("--version").stdout.startswith("shmarray 0.")


def test_standard_output_is_written_to_and_never_replaced(tmp_path):
    held = sa.full(2, 7, name="x")
    (log := tmp_path / "log").write_bytes(b"kept")
    with log.open("ab") as output:
        subprocess.run([sys.executable, "-m", "shmarray", "get", "x", "-"], stdout=output, check=True)
    assert log.read_bytes().startswith(b"kept")
    subprocess.run([sys.executable, "-m", "shmarray", "put", "y", "-"], input=log.read_bytes()[4:], check=True)
    assert sa.attach("y").tolist() == held.tolist()
    cli("rm", "y")


def test_one_damaged_value_does_not_hide_the_others():
    held = sa.zeros(1, name="bad"), sa.zeros(1, name="good")
    with (store_path() / "segments" / sa.info(held[0]).id).open("r+b") as file:
        file.write(bytes(16))
    done = cli("ls", check=False)
    assert ("good" in done.stdout, "cannot read 'bad'" in done.stderr) == (True, True)


def test_put_takes_a_keep_and_a_version_and_replaces(tmp_path):
    np.save(file := tmp_path / "a.npy", np.arange(3))
    cli("put", "a", file)
    assert "pass --replace" in cli("put", "a", file, check=False).stderr
    cli("put", "a", file, "--replace", "--keep", "1h30m", "--version", "v2")
    assert (sa.info("a").keep.total_seconds(), sa.info("a").version) == (5400, "v2")
    for bad in ("30", "0s", "-1m", "soon"):
        assert "no length of time" in cli("put", "b", file, f"--keep={bad}", check=False).stderr
    sa.unlink("a")


def test_rm_takes_patterns_only_when_asked():
    held = [sa.zeros(1, name=name) for name in ("run/1", "run/2", "run*", "other")]
    cli("rm", "run*")
    assert len(sa.names()) == len(held) - 1
    cli("rm", "--glob", "run*", "run/1")
    assert sa.names() == ["other"]
    assert "no name matches 'run*'" in cli("rm", "--glob", "run*", check=False).stderr


def test_the_version_is_that_of_the_package():
    assert cli("--version").stdout.split() == ["shmarray", sa.__version__]
    assert sa.__version__ == importlib.metadata.version("shmarray")


def test_ls_tells_which_replaced_value_a_worker_still_holds(peer):
    old = sa.share({"own": np.ones(3), "part": sa.ones(100_000)}, name="model")
    peer("held = sa.attach('model')")
    assert sa.info(old).former_name is None
    new = sa.zeros(1, name="model", replace=True)
    assert (sa.info(old).name, sa.info(old).former_name, sa.info(new).former_name) == (None, "model", None)
    del old
    assert re.search(rf"unnamed, formerly 'model': 78\S+ KiB in 3 segments, held by pid {peer.pid}$", cli("ls").stdout)
