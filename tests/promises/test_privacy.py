"""Other users, untrustworthy directories, and clients that misbehave."""

import contextlib
import json
import os
import socket
import sys

import pytest

import shmarray as sa
from shmarray._store import protocol
from tests.support import PROGRAMS, entries, python, require_command, store_path, wait_until

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.fixture
def nobody(base):
    """A command prefix that runs Python as an ordinary user with no capability."""
    base.chmod(0o1777)
    wrapper = ("unshare", "-m", sys.executable, str(PROGRAMS / "as_nobody.py"))
    require_command("unshare", "-m", "true")
    return wrapper


def connect():
    client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    client.connect(str(store_path() / "daemon.sock"))
    return client


@as_root
def test_an_ordinary_user_has_a_whole_store_of_their_own(new_peer, nobody, base):
    ours, peer = sa.full(1, 1, name="x"), new_peer(wrapper=nobody)
    assert peer("os.geteuid(), sa.names()") == (NOBODY, [])
    peer("a = sa.get_or_create('x', lambda: np.full(1 << 20, 2))")
    other = new_peer(wrapper=nobody)
    assert other("(a := sa.attach('x', mode='c'))[0].item(), sa.use_count('x'), sa.is_shared(a)") == (2, 2, True)
    other.kill()
    peer("del a; os.kill(sa.stats().daemon_pid, signal.SIGTERM)")
    wait_until(lambda: not (base / f"shmarray-{NOBODY}-default").exists())
    assert sa.attach("x")[0] == ours[0]


@as_root
def test_another_user_can_neither_read_nor_list_nor_plant(nobody):
    held = sa.zeros(1, name="x")
    code = f"""
        import socket
        store = {str(store_path())!r}
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            for attempt in (
                lambda: os.listdir(store),
                lambda: os.readlink(store + "/names/=x"),
                lambda: open(store + "/segments/{sa.info(held).id}"),
                lambda: os.symlink("0", store + "/names/=planted"),
                lambda: os.rename(store, store + "-moved"),
                lambda: client.connect(store + "/daemon.sock"),
            ):
                try:
                    attempt()
                except PermissionError:
                    print("denied", end=" ")
    """
    assert python(code, wrapper=nobody).split() == ["denied"] * 6


@as_root
def test_the_daemon_hangs_up_on_another_uid(new_peer, nobody, base):
    peer = new_peer(wrapper=nobody)
    peer("a = sa.zeros(1)")
    # Root passes the directory's mode, so only the daemon's own check stands in its way.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(str(base / f"shmarray-{NOBODY}-default" / "daemon.sock"))
        assert client.recv(100) == b""
    assert "uid 0" in (base / f"shmarray-{NOBODY}-default" / "daemon.log").read_text()
    peer("del a; os.kill(sa.stats().daemon_pid, signal.SIGTERM)")
    wait_until(lambda: not (base / f"shmarray-{NOBODY}-default").exists())


@pytest.mark.parametrize(
    "fault", ["symbolic link", "not a directory", "mode is 0755", pytest.param("uid", marks=as_root)]
)
def test_a_directory_that_cannot_be_trusted_is_refused(base, fault):
    path, real = store_path(), base / "real"
    real.mkdir(0o700)
    if fault == "symbolic link":
        path.symlink_to(real)
    elif fault == "not a directory":
        path.touch()
    else:
        real.rename(path)
        os.chown(path, NOBODY, NOBODY) if fault == "uid" else path.chmod(0o755)
    for call in (sa.names, sa.stats, lambda: sa.attach("x"), lambda: sa.zeros(1)):
        with pytest.raises(sa.DaemonError, match=fault):
            call()
    assert list(base.glob("*/*")) == []
    path.rename(base / "set aside")


MALFORMED = [
    b"\xff\x00",
    b"[]",
    b"[" * 9000,
    b'{"op":"teleport"}',
    b'{"op":"create","size":-1}',
    b'{"op":"create","size":1e400}',
    b'{"op":"create","size":9223372036854775807}',
    b'{"op":"open","id":"../daemon.lock"}',
    b'{"op":"find","name":"\\u0000"}',
    b'{"op":"lock","kind":"../x","name":"a"}',
    b'{"op":"publish","id":"%s","name":"y"}' % (b"0" * 32),
    b'{"op":"status"}' + b" " * protocol.MAX_MESSAGE,
]


def test_malformed_and_oversized_requests_get_an_error_and_harm_nobody():
    held, daemon = sa.full(1, 1, name="x"), sa.stats().daemon_pid
    with connect() as client:
        for packet in MALFORMED:
            client.send(packet)
            assert json.loads(client.recv(protocol.MAX_MESSAGE))["op"] == "failure", packet[:50]
    assert (sa.stats().daemon_pid, sa.names(), sa.full(1, 1)[0]) == (daemon, ["x"], held[0])


def test_silent_clients_and_one_that_never_reads_harm_nobody():
    held, daemon = sa.full(1, 1), sa.stats().daemon_pid
    with contextlib.ExitStack() as stack:
        *_, deaf = [stack.enter_context(connect()) for _ in range(50)]
        with pytest.raises(ConnectionError):
            for _ in range(100_000):
                deaf.send(protocol.encode(protocol.Create(512)))
        assert (sa.full(1, 1)[0], sa.stats().daemon_pid) == (held[0], daemon)
    wait_until(lambda: len(entries("segments")) == 1)
