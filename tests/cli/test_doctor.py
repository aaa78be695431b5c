import itertools
import sys

import pytest

import shmarray as sa
from shmarray._cli.findings import remove_ipc
from tests.support import FEW_DESCRIPTORS, cli, no_huge_pages, run, store_path


def test_the_doctor_covers_every_topic_and_starts_nothing():
    topics = [line[6:17].strip() for line in cli("doctor").stdout.splitlines() if not line.startswith(" ")]
    assert topics == ["/dev/shm", "memory", "huge pages", "ulimits", "inotify", "RemoveIPC", "daemon", "CUDA"]
    assert not store_path().exists()


def test_each_warning_comes_with_its_fix(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "1PiB")
    held = sa.zeros(1)
    cli("daemon", "stop")
    with no_huge_pages():
        report = run(*FEW_DESCRIPTORS, sys.executable, "-m", "shmarray", "doctor").stdout
    lines = report.splitlines()
    fixes = {line[6:17].strip(): after for line, after in itertools.pairwise(lines) if line.startswith("warn")}
    assert fixes.keys() >= {"memory", "huge pages", "ulimits", "daemon"}
    assert all(fix.lstrip().startswith("Fix: ") for fix in fixes.values())
    assert f"{len(held)} segments" in report


def test_an_unusable_store_fails():
    store_path().touch()
    done = cli("doctor", check=False)
    store_path().unlink()
    assert done.returncode == 1
    assert "not a directory" in done.stdout


@pytest.mark.parametrize(
    ("files", "level"),
    [
        ({}, "warn"),
        ({"etc/systemd/logind.conf": "#RemoveIPC=no"}, "warn"),
        ({"etc/systemd/logind.conf": "RemoveIPC = No"}, "ok"),
        ({"etc/systemd/logind.conf": "RemoveIPC=no", "run/systemd/logind.conf.d/a.conf": "RemoveIPC=yes"}, "warn"),
        ({"var/lib/systemd/linger/54321": ""}, "ok"),
    ],
)
def test_remove_ipc_is_read_as_logind_reads_it(tmp_path, files, level):
    for name, content in {"run/systemd/system/unit": "", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert remove_ipc(str(tmp_path), 54321).level == level
