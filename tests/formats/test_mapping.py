"""Values that lie in a user's file."""

import errno
import gzip
import io
import itertools
import os
import pickle
import shutil
import sys
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from shmarray._os import drafts
from tests.support import (
    MIB,
    PeerError,
    cli,
    keepers,
    kill_daemon,
    open_files,
    peak_growth,
    python,
    require_command,
    wait_until,
)

GRID = np.arange(24.0).reshape(2, 3, 4)
DICTS = ("npz", "safetensors", "dgl", "shmarray")


@pytest.fixture
def path(tmp_path):
    np.save(found := tmp_path / "größe\udcff.npy", GRID)
    return found


@pytest.mark.parametrize("extension", ["npy", "arrow", *DICTS])
def test_each_format_is_mapped_and_attached(tmp_path, peer, extension):
    pytest.importorskip("pyarrow" if extension == "arrow" else "numpy")
    path, is_dict = tmp_path / f"x.{extension}", extension in DICTS
    sa.save(path, {"odd": np.ones(3, "u1"), "none": np.ones(0), "a": GRID} if is_dict else GRID.T)
    found, expected = sa.load(path, mmap=True, name="x"), GRID if is_dict else GRID.T
    array = found["a"] if is_dict else found
    assert (array.tolist(), array.flags.writeable, sa.is_shared(found)) == (expected.tolist(), False, True)
    assert (sa.info("x").file, sa.info(found).name, sa.info(sa.zeros(1)).file) == (str(path), "x", None)
    peer("a = sa.attach('x')" + "['a']" * is_dict)
    assert peer("a.tolist(), a.flags.writeable") == (expected.tolist(), False)
    assert set(sa.info("x").holders) == {os.getpid(), peer.pid}
    del found, array
    assert sa.exists("x")
    peer.kill()
    assert (sa.exists("x"), path.exists()) == (False, True)


@pytest.mark.parametrize("extension", ["npy", "npz", "safetensors", "dgl", "shmarray", "feather"])
def test_mapping_reads_only_headers_and_counts_nothing(tmp_path, monkeypatch, extension):
    pytest.importorskip("pyarrow" if extension == "feather" else "numpy")
    monkeypatch.setenv("SHMARRAY_CAPACITY", "1MiB")
    for name, size in {"small": 9, "large": 8 * MIB}.items():
        sa.save(tmp_path / f"{name}.{extension}", np.arange(size) if extension == "npy" else {"a": np.arange(size)})
    statement = "found = sa.load('{}/{}.{}', mmap=True, name='{}', keep=True)".format
    growth = peak_growth(*(statement(tmp_path, name, extension, name) for name in ("small", "large")))
    assert max(growth) < 8 * MIB
    # A new daemon counts by the files.
    kill_daemon()
    assert (sa.info("large").nbytes, sa.zeros(1).size, sa.stats().nbytes < 40_000) == (64 * MIB, 1, True)
    sa.unlink("small"), sa.unlink("large")


def test_only_mode_r_plus_writes_to_the_file(path, peer):
    private = sa.load(path, mmap=True, mode="c", name="private")
    private[0] = -1
    assert peer("sa.attach('private').min().item(), sa.attach('private').flags.writeable") == (0, False)
    assert pickle.loads(ForkingPickler.dumps(private)).min() == -1
    assert np.load(path).min() == 0
    writable = sa.load(path, mmap=True, mode="r+", name="writable")
    peer("sa.attach('writable')[1] = 7; sa.flush(sa.attach('writable', mode='r'))")
    sa.flush({"a": writable, "b": private, "c": GRID})
    assert writable[1, 0, 0] == np.load(path)[1, 0, 0] == 7


def test_an_object_is_mapped_for_writing_only_if_writes_reach_the_file(tmp_path):
    sa.save(path := tmp_path / "x.shmarray", {"step": 3, "a": np.zeros(2)})
    sa.load(path, mmap=True, mode="r+", allow_pickle=True)["a"][0] = 7
    assert sa.load(path, allow_pickle=True)["a"].tolist() == [7, 0]
    (vector := sa.Vector(float)).append(1)
    sa.save(path, {"a": np.zeros(2), "vector": vector})
    with pytest.raises(sa.FormatError, match="writes would not reach it"):
        sa.load(path, mmap=True, mode="r+", allow_pickle=True)
    assert list(sa.load(path, mmap=True, allow_pickle=True)["vector"]) == [1]


def test_a_write_through_torch_never_reaches_the_file(path):
    pytest.importorskip("torch")
    tensor = sa.load(path, mmap=True, framework="torch")
    tensor += 1
    assert (tensor.min(), np.load(path).min()) == (1, 0)


def test_it_travels_by_reference_and_a_plain_memmap_is_copied(path, peer):
    mapped, q = sa.load(path, mmap=True, mode="r+"), sa.Queue(name="q")
    whole = sa.share({"part": mapped[1], "other": np.ones(2), "plain": np.load(path, "r")}, name="whole")
    q.put(mapped[1])
    peer(f"found = sa.attach('whole'), sa.attach('q').get(), pickle.loads({bytes(ForkingPickler.dumps(mapped[1]))})")
    mapped[1] = 5
    assert peer("[a.max().item() for a in (found[0]['part'], *found[1:], found[0]['plain'])]") == [5, 5, 5, 23]
    assert (sa.info(whole).file, sa.info(sa.share(mapped, copy=True)).file) == (str(path), None)


def rewrite(path):
    modified = path.stat().st_mtime_ns
    while path.stat().st_mtime_ns == modified:
        np.save(path, -GRID)


CHANGES = {
    "deleted": os.unlink,
    "replaced": lambda path: sa.save(path, -GRID),
    "replaced, by a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_goes_disturbs_no_holder_and_is_named_to_the_others(path, peer, change, mode):
    held = sa.load(path, mmap=True, mode=mode, name="x")
    CHANGES[change](path)
    assert held.tolist() == sa.attach("x").tolist() == GRID.tolist()
    with pytest.raises(PeerError, match=f"größe.*has been {change.partition(',')[0]}"):
        peer("sa.attach('x')")
    with pytest.warns(sa.PrivateCopyWarning, match="now copied"):
        assert peer(f"pickle.loads({bytes(ForkingPickler.dumps(held))}).tolist()") == GRID.tolist()


@pytest.mark.parametrize("change", [*CHANGES.values(), lambda path: os.utime(path, (1, 1))], ids=[*CHANGES, "touched"])
def test_what_was_sent_arrives_whatever_becomes_of_its_file_and_its_sender(path, peer, change):
    q = sa.Queue(name="q")
    peer(f"""
        from multiprocessing.reduction import ForkingPickler
        q, rows = sa.attach("q"), [sa.load({str(path)!a}, mmap=True) for _ in range(3)]
        q.put(rows[0][1]), q.put(sa.share({{"part": rows[1][1]}}))
    """)
    sent = peer("bytes(ForkingPickler.dumps(rows[2][1]))")
    change(path)
    # One that has been sent once is never copied.
    peer("q.put(rows[0][1])")
    peer.kill(), kill_daemon()
    for array in (q.get(), q.get()["part"], q.get(), pickle.loads(sent)):
        assert array.tolist() == GRID[1].tolist() and sa.info(array).file == str(path)


def test_a_pool_finishes_although_the_file_is_replaced_under_its_tasks(path):
    printed = python(f"""
        import multiprocessing
        with multiprocessing.Pool(1) as pool:
            rows = sa.load(path := {str(path)!a}, mmap=True).reshape(12, 2)
            results = pool.imap(np.sum, rows)
            first = next(results)
            sa.save(path, np.zeros((2, 3, 4)))
            print(first + sum(results))
    """)
    assert printed == "276.0"


def test_a_name_that_is_only_kept_does_not_keep_its_file_open(path):
    def is_open():
        return any(str(path) in file for pid in (sa.stats().daemon_pid, *keepers()) for file in open_files(pid))

    sent = ForkingPickler.dumps(sa.share([sa.load(path, mmap=True)], name="x", keep=True))
    assert is_open() and pickle.loads(sent)[0].max() == 23
    wait_until(lambda: not is_open())
    sa.unlink("x")


@pytest.mark.parametrize("extension", ["npy", "safetensors"])
@pytest.mark.parametrize("mode", ["r", "c", "r+"])
def test_a_file_that_is_replaced_at_any_step_of_a_load_is_mapped_whole(tmp_path, extension, mode):
    path, steps = tmp_path / f"x.{extension}", itertools.count()
    for version in (0, 1):
        sa.save(f"{path}{version}", {"a": GRID + version} if extension != "npy" else GRID + version, format=extension)

    def replace(*_):
        # A new file each time, as `save` makes.
        shutil.copy(f"{path}{next(steps) % 2}", tmp_path / "draft")
        os.replace(tmp_path / "draft", path)

    replace(), sa.load(path, mmap=True, mode=mode)
    sys.setprofile(replace)
    try:
        found = sa.load(path, mmap=True, mode=mode, name="x")
    finally:
        sys.setprofile(None)
    array = found if extension == "npy" else found["a"]
    assert (array - GRID).std() == 0 and sa.info(array).file == str(path) and next(steps) > 100


def test_saving_an_array_onto_its_own_file_loses_no_later_write(tmp_path):
    array = sa.zeros(9, file=(path := tmp_path / "x.npy"))
    sa.save(path, array)
    array[0] = 5
    sa.flush(array)
    assert np.load(path)[0] == 5
    path.rename(moved := tmp_path / "mo ved\n.npy")
    array[1] = 6
    sa.flush(array)
    assert np.load(moved)[:2].tolist() == [5, 6]


@pytest.mark.parametrize("change", [lambda path, _: path.unlink(), lambda path, array: sa.save(path, array[::-1])])
@pytest.mark.parametrize("is_new", [False, True])
def test_flush_says_when_writes_no_longer_reach_the_file(path, change, is_new):
    array = sa.zeros(9, file=path, replace=True) if is_new else sa.load(path, mmap=True, mode="r+")
    change(path, array)
    with pytest.raises(sa.NotFoundError, match="größe.*no longer reach it"):
        sa.flush({"a": array})


def mounted(commands):
    require_command("unshare", "-Urm", "sh", "-c", commands)
    return "unshare", "-Urm", "sh", "-c", f'{commands} && exec "$@"', "sh"


def test_where_holes_cannot_be_filled_mapping_for_writing_writes_nothing(tmp_path):
    # glibc would write zeros into the holes, and so over another process's write.
    code = f"""
        np.lib.format.open_memmap(path := "{tmp_path}/x.npy", "w+", "u1", (1 << 20,))
        os.utime(path, (1, 1))
        array = sa.load(path, mmap=True, mode="r+")
        print(os.stat(path).st_mtime)
        array[-1] = 7
        print(np.load(path).sum())
        os.kill(sa.stats().daemon_pid, signal.SIGTERM)
    """
    assert python(code, wrapper=mounted(f"mount -t ramfs ram {tmp_path}")).split() == ["1.0", "7"]


def test_two_containers_of_one_image_share_its_file_but_not_their_own_copies(tmp_path, new_peer):
    (tmp_path / "image").mkdir(), (tmp_path / "root").mkdir()
    np.save(tmp_path / "image" / "x.npy", GRID)
    held, containers, path = sa.zeros(1), [], tmp_path / "root" / "x.npy"
    for name in "ab":
        (tmp_path / name / "upper").mkdir(parents=True), (tmp_path / name / "work").mkdir()
        layers = f"lowerdir={tmp_path}/image,upperdir={tmp_path}/{name}/upper,workdir={tmp_path}/{name}/work"
        require_command("unshare", "-m", "mount", "-t", "overlay", "overlay", "-o", layers, tmp_path / "root")
        mount = f'mount -t overlay overlay -o {layers} {tmp_path}/root && exec "$@"'
        containers.append(new_peer(wrapper=("unshare", "-m", "sh", "-c", mount, "sh")))
        containers[-1](f"device = os.stat('{path}').st_dev")
    one, other = containers
    assert one("device") != other("device")
    one(f"read = sa.load('{path}', mmap=True, name='read')")
    assert other("sa.is_shared(x := sa.attach('read')), x.max().item()") == (True, 23)
    one(f"written = sa.load('{path}', mmap=True, mode='r+', name='written')")
    with pytest.raises(PeerError, match="has been replaced"):
        other("sa.attach('written')")
    del held


def test_a_read_only_file_is_not_replaced_and_another_keeps_its_mode(path):
    path.chmod(0o444)
    code = f"""
        for write in (lambda path: sa.save(path, np.ones(1)), lambda path: sa.ones(1, file=path, replace=True)):
            try:
                write({str(path)!a})
            except PermissionError:
                print("refused")
    """
    # Root may write to any file, unless it is in a user namespace that does not have it.
    require_command(*(wrapper := ("unshare", "-U") if os.geteuid() == 0 else ("env",)), "true")
    assert python(code, wrapper=wrapper).split() == ["refused"] * 2 and np.load(path).max() == 23
    path.chmod(0o640)
    sa.save(path, np.ones(1))
    assert (path.stat().st_mode & 0o777, np.load(path).max()) == (0o640, 1)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sa.save("~/a.npy", GRID), sa.ones(2, file=Path("~/b.npy"))
    assert (sa.load(b"~/a.npy").max(), sa.load("~/b.npy", mmap=True).max()) == (23, 1)
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.npy"]


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
def test_get_or_create_builds_again_what_has_lost_its_file(path, wrap):
    call = f"get_or_create('x', lambda: {wrap.format(f'sa.load({str(path)!a}, mmap=True)')}, keep=True)"
    for value, code in enumerate([f"sa.{call}", f"sa.{call}", f"__import__('asyncio').run(sa.aio.{call})"]):
        sa.save(path, np.array([value]))
        assert python(f"print(np.sum({code}))", check=False) == str(value)
    sa.unlink("x")


def test_a_writable_file_that_now_has_another_array_is_noticed(tmp_path):
    sa.zeros(9, "f8", file=tmp_path / "x.npy", name="x", keep=True)
    np.save(tmp_path / "x.npy", np.arange(9))
    with pytest.raises(sa.NotFoundError, match="has been changed"):
        sa.attach("x")
    sa.unlink("x")


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_kept_name_never_gives_a_later_file_that_has_got_the_same_inode(path, mode):
    sa.load(path, mmap=True, mode=mode, name="x", keep=True)
    before = path.stat()
    path.unlink()
    np.save(path, -GRID)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(sa.NotFoundError, match="has been replaced"):
        sa.attach("x")
    sa.unlink("x")


def test_a_kept_name_never_gives_a_file_that_was_rewritten_in_place(path):
    cli("put", "x", path, "--mmap")
    assert sa.attach("x").tolist() == GRID.tolist()
    rewrite(path)
    with pytest.raises(sa.NotFoundError, match="has been changed"):
        sa.attach("x")
    sa.unlink("x")


def test_what_cannot_be_mapped_says_why(path, tmp_path):
    np.savez_compressed(tmp_path / "small.npz", a=GRID)
    np.savez(tmp_path / "stored.npz", a=GRID)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "x.gz").write_bytes(gzip.compress(path.read_bytes()))
    with gzip.open(tmp_path / "x.gz") as unpacked, tempfile.TemporaryFile(buffering=0) as deleted:
        deleted.write(path.read_bytes()), deleted.seek(0)
        for file, options, cause in [
            (tmp_path / "small.npz", {}, "compressed"),
            (tmp_path / "stored.npz", {"mode": "r+"}, "checksum"),
            (tmp_path / "pipe", {}, "a pipe"),
            (io.BytesIO(path.read_bytes()), {}, "no plain file"),
            (unpacked, {}, "no plain file"),
            (deleted, {}, "no path"),
        ]:
            with pytest.raises(sa.FormatError, match=cause):
                sa.load(file, mmap=True, **options)
    with pytest.raises(ValueError, match="mmap=True"):
        sa.load(path, mode="r+")
    with pytest.raises(ValueError, match="mapped file"):
        sa.posix_name(sa.load(path, mmap=True))


def test_an_open_file_is_mapped_from_where_it_stands(tmp_path):
    with open(tmp_path / "two", "w+b") as file:
        np.save(file, GRID), np.save(file, -GRID)
    with open(tmp_path / "two", "rb") as file:
        assert [sa.load(file, mmap=True).min() for _ in range(2)] == [0, -23]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_new_array_in_a_file_is_a_npy_file_that_outlives_the_store(tmp_path, peer, order):
    path = tmp_path / "new.npy"
    array = sa.full((2, 3), [1, 2, 3], "i2", file=path, name="x", order=order, dims=["a", "b"])
    peer("sa.attach('x')[0, 1] = 9")
    assert (sa.info("x").file, sa.info(array).dims) == (str(path), ("a", "b"))
    with pytest.raises(sa.ExistsError, match="new.npy.*replace=True"):
        sa.zeros(1, file=path)
    with pytest.raises(sa.ExistsError, match="'x'"):
        sa.zeros(1, file=tmp_path / "other.npy", name="x")
    assert (np.load(path).tolist(), np.load(path).flags.fnc) == ([[1, 9, 3], [1, 2, 3]], order == "F")
    for make, value in ((sa.zeros, 0), (sa.ones, 1)):
        assert make(2, file=path, replace=True).tolist() == np.load(path).tolist() == [value] * 2
    assert sa.empty((0, 2), [("größe特", "u1")], file=path, replace=True).dtype == np.load(path).dtype
    assert (array[0, 1], os.listdir(tmp_path)) == (9, ["new.npy"])
    with pytest.raises(sa.FormatError, match="bfloat16"):
        sa.empty(1, "bfloat16", file=tmp_path / "other.npy")


def test_a_full_disk_is_an_error_at_creation_and_leaves_the_old_file(tmp_path):
    code = f"""
        os.chdir({str(tmp_path)!r})
        sa.ones(2, file="x.npy")
        large = np.ones(1 << 20)
        for attempt in (lambda: sa.empty(1 << 20, file="x.npy", replace=True), lambda: sa.save("x.npy", large)):
            try:
                attempt()
            except OSError as error:
                print(error.errno, os.listdir(), np.load("x.npy").sum())
        cache = sa.data.cached(np.ones((100, 5000)), "cache", directory=".")
        print(sum(row.sum() for row in [*cache, *cache]))
        del cache
        print(sa.data.cached(np.ones((100, 5000)), "cache", version="2", directory=".")[0].sum())
        os.kill(sa.stats().daemon_pid, signal.SIGTERM)
    """
    wrapper = mounted(f"mount -t tmpfs -o size=1m small {tmp_path}")
    *refusals, sum_of_all, sum_in_another_version = python(code, wrapper=wrapper).splitlines()
    assert refusals == [f"{errno.ENOSPC} ['x.npy'] 2.0"] * 2
    assert (sum_of_all, sum_in_another_version) == ("1000000.0", "5000.0")


@pytest.mark.parametrize("is_killed", [False, True])
def test_where_files_cannot_be_unnamed_a_draft_still_goes(tmp_path, is_killed):
    code = f"""
        import errno
        from shmarray._os import drafts
        def refuse(*_): raise OSError(errno.EOPNOTSUPP, "as on NFS")
        drafts._open_unnamed = refuse
        os.chdir({str(tmp_path)!r})
        sa.ones(2, file="x.npy")
        if {is_killed}:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        sa.save("x.npy", np.zeros(2))
    """
    python(code, check=False)
    wait_until(lambda: os.listdir(tmp_path) == ["x.npy"])
    assert np.load(tmp_path / "x.npy").sum() == 2 * is_killed


def test_where_files_cannot_be_renamed_save_says_so_and_a_file_object_works(path, monkeypatch):
    def refuse(number):
        def call(*_):
            raise OSError(number, os.strerror(number))

        return call

    # As Mountpoint for S3 answers.
    monkeypatch.setattr(drafts, "_open_unnamed", refuse(errno.EOPNOTSUPP))
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))
    with pytest.raises(OSError, match="cannot rename.*file object"):
        sa.save(path, -GRID)
    assert (os.listdir(path.parent), np.load(path).max()) == ([path.name], 23)
    with open(path, "wb") as file:
        sa.save(file, -GRID)
    assert np.load(path).min() == -23
