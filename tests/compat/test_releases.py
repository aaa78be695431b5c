"""Each released client and daemon, taken from the git history, in one store with today's."""

import os

import pytest

import shmarray as sa
from tests.compat import samples
from tests.support import ROOT, PeerError, run

RELEASES = {"format 1": "e9c8529428c1df546eb9d2f05bf9a3c593156f12"}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = "git", "-C", ROOT, "archive", "-o", folder / "source.tar", RELEASES[request.param], "shmarray", "daemon"
    if not (ROOT / ".git").exists() or (run(*command, check=False).returncode and not os.environ.get("CI")):
        pytest.skip("the git history is not here")
    run("tar", "-xf", "source.tar", cwd=folder)
    return folder


@pytest.fixture(params=["released daemon", "today's daemon"])
def old(request, release, new_peer):
    """A released client, in a store whose daemon is of either kind."""
    peer = new_peer(PYTHONPATH=f"{release}:{release}/daemon")
    peer(f"sys.path.append({str(ROOT)!r}); from tests.compat import samples")
    assert peer("sa.__file__").startswith(str(release))
    is_old = request.param == "released daemon"
    peer("sa.zeros(1, name='pin', keep=True).size") if is_old else sa.zeros(1, name="pin", keep=True)
    daemon = sa.stats().daemon_pid
    with open(f"/proc/{daemon}/cmdline") as command:
        assert (str(release) in command.read()) == is_old
    sa.unlink("pin")
    yield peer
    peer.kill()
    for name in sa.names():
        sa.unlink(name)


def test_each_reads_what_the_other_stored_and_sent(old):
    assert samples.check(old("samples.make()")) >= 17
    for name in sa.names():
        sa.unlink(name)
    made = samples.make()
    with pytest.raises(PeerError, match="Vector needs shmarray 0.2 or later; upgrade"):
        old("len(sa.attach('vector'))")
    refused = {label: made.pop(label) for label in list(made) if "vector" in label and "by value" not in label}
    checked = samples.check(refused)
    sa.unlink("vector")
    assert checked + old(f"samples.check({made})") >= 17


def test_a_vector_that_a_release_made_is_written_without_moving_anything_under_its_readers(old):
    old("texts, numbers = sa.Vector(str, name='texts'), sa.Vector(int, name='numbers'); texts.extend(['a', 'b'])")
    old("numbers.extend(np.ones(1 << 20, int)); view = numbers.array()")
    texts = sa.attach("texts")
    for turn in range(100):
        texts[0] = str(turn) * 5000
        old(f"texts[1] = '{turn}'")
    sa.attach("numbers").resize(0)
    assert old("list(texts), view.all().item()") == (list(texts), True) == (["99" * 5000, "99"], True)


def test_they_wait_for_each_other_and_share_locks_and_containers(old):
    old("(vector := sa.Vector(int, name='vector')).extend(range(5000))")
    old.begin_waiting("sa.attach('start', timeout=None).size")
    start = sa.zeros(1, name="start")
    assert old.result() == start.size
    vector = sa.attach("vector")
    vector.extend(range(5000, 300_000))
    assert old("int(vector.array().sum())") == sum(range(300_000))
    with sa.lock("vector"), pytest.raises(PeerError, match="is taken"):
        old("sa.lock(vector, timeout=0).__enter__()")
    old("held = sa.lock('vector'); held.__enter__()")
    with pytest.raises(sa.WaitTimeoutError), sa.lock(vector, timeout=0):
        pass
    for turn in range(4):
        old(f"a = sa.share(np.full(1 << 17, {turn}), name='x', replace=True)")
        assert sa.get_or_create("x", list)[-1] == turn
        newer = sa.share(sa.attach("x") + 10, name="x", replace=True)
        assert old("sa.attach('x', newer_than=a)[-1].item()") == newer[0] == turn + 10
