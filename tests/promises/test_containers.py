"""Small or absent /dev/shm, cgroups, namespaces and limits."""

import contextlib
import math
import os
from pathlib import Path

import pytest

import shmarray as sa
from shmarray._os import limits
from shmarray._store.directory import Directory
from shmarrayd.expiry import HoldExpiry
from shmarrayd.loop import Loop
from shmarrayd.pool import Pool
from shmarrayd.segments import Segments
from tests.support import (
    FEW_DESCRIPTORS,
    MIB,
    ROOT,
    PeerError,
    entries,
    python,
    require_command,
    stop_daemon,
    store_path,
    wait_until,
    wait_until_freed,
)

GIB = 1 << 30


@pytest.fixture
def container(new_peer):
    """Peers that share a mount namespace, set up by a shell command. Its store must end up empty."""
    firsts = []

    def start(setup, **environment):
        require_command("unshare", "-Urm", "sh", "-c", setup)
        environment = {"SHMARRAY_DIR": "", **environment}
        first = new_peer(wrapper=("unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "sh"), **environment)
        first(f"sys.path.append({str(ROOT)!r}); from tests.support import *")
        enter = ("nsenter", f"--target={first.pid}", "-U", "-m", "--preserve-credentials")
        second = new_peer(wrapper=enter, **environment)
        firsts.append((first, second))
        return first, second

    yield start
    for first, second in firsts:
        second.kill()
        try:
            first("globals().pop('a', None) is None")
            first("wait_until_freed()")
        finally:
            first("(pid := sa.stats().daemon_pid) and os.kill(pid, signal.SIGTERM)")


DOCKER = "mount -t tmpfs -o size=64m shm /dev/shm"
READ_ONLY = "mount -t tmpfs -o ro shm /dev/shm"
SETUPS = {
    "64 MiB": DOCKER,
    "full": f"{DOCKER} && fallocate -l 64M /dev/shm/filler",
    "read-only": READ_ONLY,
    "overlay": f"{DOCKER} && cd /dev/shm && mkdir l u w m && "
    "mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay m && cd - >/dev/null",
}


@pytest.mark.parametrize("kind", SETUPS)
def test_a_large_array_is_shared_by_name_whatever_dev_shm_is(container, kind):
    size = GIB if kind == "64 MiB" else 80 * MIB
    store = {"SHMARRAY_DIR": "/dev/shm/m"} if kind == "overlay" else {"SHMARRAY_STORE": f"test-{os.getpid()}"}
    first, second = container(SETUPS[kind], **store)
    first(f"a = [sa.full({size}, 1, 'u1', name='x'), sa.full(3, 2, name='small')]")
    assert second("(a := sa.attach('x'))[::4096].sum().item(), sa.attach('small').tolist()") == (size // 4096, [2] * 3)
    second("a[-1] = 9")
    assert first("a[0][-1].item(), sa.info('x').holders") == (9, tuple(sorted((first.pid, second.pid))))
    with holding_lock(first), pytest.raises(PeerError, match="is taken"):
        second("sa.lock('x', timeout=0).__enter__()")
    message = second("bytes(ForkingPickler.dumps(a[-1:]))")
    first("del a")
    second.kill()
    assert first(f"pickle.loads({message}).tolist()") == [9]
    first("wait_until_freed()")
    first("wait_until(lambda: not any('memfd:shmarray' in file for file in open_files(sa.stats().daemon_pid)))")


@contextlib.contextmanager
def holding_lock(peer):
    peer("held = sa.lock('x'); held.__enter__()")
    yield
    peer("held.__exit__()")


def test_running_out_of_dev_shm_while_committing_overflows(container):
    first, _ = container(DOCKER)
    first("""
        def fill_up(frame, event, _):
            if event == "call" and frame.f_code.co_name == "commit":
                sys.setprofile(None)
                run("fallocate", "-l", "50M", "/dev/shm/filler")
        sys.setprofile(fill_up)
        a = sa.share(np.arange(5 << 20), name="x")
    """)
    assert first("os.path.exists('/dev/shm/filler'), np.array_equal(sa.attach('x'), np.arange(5 << 20))") == (
        True,
        True,
    )


def test_overflow_memory_is_reused_and_zeros_are_zero(container):
    first, _ = container(DOCKER)
    first("inode = lambda a: [m.split()[4] for m in open('/proc/self/maps') if m.startswith('%x-' % a.ctypes.data)]")
    first("wait_until(lambda: inode(sa.full(80 << 20, 1, 'u1')) == inode(sa.full(80 << 20, 2, 'u1')))")
    assert first("sa.zeros(80 << 20, 'u1').any().item()") is False


def test_overflow_arrays_lose_only_their_names_if_the_daemon_and_its_keeper_die_at_once(container):
    first, second = container(DOCKER)
    first("a = [sa.full(80 << 20, 1, 'u1', name='big', keep=True), sa.full(1, 2, name='small')]")
    first("a.append(sa.share(a[0][:5], name='part'))")
    first("kill_daemon_and_keeper()")
    assert second("sa.names()") == ["small"]
    assert first("a[0].all().item(), sa.is_shared(a[0])") == (True, False)
    with pytest.raises(PeerError, match="daemon died"):
        first("ForkingPickler.dumps(a[0])")
    first("a = sa.share(a[0], name='big')")
    assert second("sa.attach('big').all().item()")


def test_a_daemon_killed_during_an_overflow_copy_fails_no_call(container):
    first, second = container(DOCKER)
    first("""
        def strike(frame, event, _):
            if event == "call" and frame.f_code.co_name == "commit":
                sys.setprofile(None)
                kill_daemon()
        sys.setprofile(strike)
        a = sa.get_or_create("x", lambda: np.ones(80 << 20, "u1"))
    """)
    assert second("sa.attach('x').all().item()")


def test_overflow_past_the_daemons_descriptors_is_refused(container):
    first, second = container(f"{SETUPS['full']} && ulimit -n 64")
    first("a = []")
    with pytest.raises(PeerError, match="StoreFullError.*ulimit -Hn"):
        first("while True: a.append(sa.full(1, len(a), name=str(len(a))))")
    assert second("[sa.attach(str(i)).item() for i in range(20)]") == list(range(20))


def test_without_inotify_the_store_still_works(container):
    first, second = container(f"{DOCKER} && echo 0 > /proc/sys/user/max_inotify_instances")
    first("a = [sa.zeros(1, name='x'), sa.zeros(80 << 20, 'u1')]")
    assert "polling" in first("(store_path() / 'daemon.log').read_text()")
    with holding_lock(first):
        second.begin_waiting("sa.lock('x').__enter__()")
    second.result()
    assert "warn  inotify" in first("cli('doctor').stdout")


def test_past_its_capacity_the_store_says_who_has_the_memory(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "10MiB")
    arrays = [sa.zeros(5 * MIB, "u1", name="big"), sa.zeros(MIB, "u1")]
    with pytest.raises(sa.StoreFullError) as caught:
        sa.zeros(5 * MIB, "u1", name="more")
    caught.match(r"\(5\.0 MiB\) asked, \d+ bytes \(6\.0 MiB\) used, 10485760 bytes \(10\.0 MiB\) allowed")
    caught.match(f"'big', 5.0 MiB, held by pid {os.getpid()}; unnamed, 1.0 MiB")
    assert (sa.names(), sa.stats().capacity) == (["big"], 10 * MIB)
    arrays.clear()
    for _ in range(20):
        assert sa.full(9 * MIB, 1, "u1").all()


@pytest.fixture
def small_cgroup():
    folders = [(Path(folder), files[0][0]) for folder, files in limits._cgroup_folders("/proc")]
    usable = [(folder, limit_file) for folder, limit_file in folders if (folder / limit_file).exists()]
    try:
        parent, limit_file = usable[-1]
        folder = parent / f"shmarray-test-{os.getpid()}"
        folder.mkdir()
    except (IndexError, OSError) as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    try:
        if not (folder / limit_file).exists():
            pytest.skip("the memory controller is not delegated")
        (folder / limit_file).write_text(str(400 * MIB))
        yield ("sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh")
    finally:
        stop_daemon()
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.mark.parametrize(("daemon_inside", "mib"), [(True, 64), (False, 64), (True, 1)])
def test_a_cgroup_limit_is_an_error_and_not_a_kill(small_cgroup, daemon_inside, mib):
    outside = None if daemon_inside else sa.zeros(1)
    code = f"""
        arrays = [sa.zeros(1)]
        taken_since_the_daemon_started = np.ones(128 << 20, "u1")
        try:
            while True:
                arrays.append(sa.full({mib} << 20, 1, "u1"))
        except sa.StoreFullError as error:
            print(len(arrays), sa.stats().capacity < 400 << 20, "available" in str(error))
    """
    count, limited, explained = python(code, wrapper=small_cgroup).split()
    assert (128 <= (int(count) - 1) * mib < 272, limited, explained) == (True, str(outside is None), "True")


def test_warm_pages_go_only_to_the_cgroup_that_they_are_charged_to(small_cgroup, new_peer):
    held, inside = sa.zeros(1), new_peer(wrapper=small_cgroup)
    inside(f"path = {str(store_path())!r}")
    inside("def inode(): a = sa.empty(4 << 20, 'u1'); return os.stat(f'{path}/segments/{sa.info(a).id}').st_ino")

    def reused_inside_only():
        first = inside("inode()")
        assert sa.stats().segments == len(held)
        outside = sa.empty(4 * MIB, "u1")
        assert (store_path() / "segments" / sa.info(outside).id).stat().st_ino != first
        return inside("inode()") == first

    # More than once only if this process is held up for the pool's whole second.
    wait_until(reused_inside_only)
    inside.kill()


@pytest.mark.parametrize(
    ("pod_high", "job_high", "expected"),
    [("max", "max", (1000, 500)), ("800", "max", (800, 300)), ("2000", "max", (1000, 500)), ("max", "350", (350, 50))],
)
def test_cgroup_v2_limits_are_read_up_to_the_root_of_the_mount(tmp_path, pod_high, job_high, expected):
    files = {
        "self/cgroup": "0::/pod/job\n",
        "self/mountinfo": f"1 0 0:1 / {tmp_path}/cg rw - cgroup2 cgroup2 rw\n",
        "cg/pod/memory.max": "1000\n",
        "cg/pod/memory.current": "700\n",
        "cg/pod/memory.stat": "anon 400\nshmem 100\ninactive_file 150\nactive_file 50\n",
        "cg/pod/memory.high": f"{pod_high}\n",
        "cg/pod/job/memory.max": "max\n",
        "cg/pod/job/memory.high": f"{job_high}\n",
        "cg/pod/job/memory.current": "300\n",
        "cg/pod/job/memory.stat": "anon 300\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert limits.cgroup_memory(str(tmp_path)) == expected


@pytest.mark.parametrize("own_proc", [("--mount-proc",), ()])
def test_a_holder_and_a_sender_in_another_pid_namespace_count(new_peer, own_proc):
    # Without root a user namespace is needed too, in which this user must keep its uid.
    wrapper = ("unshare", *(("-Uc", "--keep-caps") if os.geteuid() else ()), "-pf", "--kill-child", *own_proc)
    require_command(*wrapper, "true")
    array, inside = sa.full(1, 4, name="x"), new_peer(wrapper=wrapper)
    assert inside("os.getpid(), (a := sa.attach('x')).item(), sa.use_count(a) >= 1") == (1, 4, True)
    del array
    assert sa.use_count("x") == 1
    message = inside("bytes(ForkingPickler.dumps(a))")
    inside("del a")
    with pytest.raises(sa.WaitTimeoutError):
        sa.attach("never", timeout=0.5)
    assert (review_later(), sa.exists("x")) == (set(), True)
    inside(f"a = pickle.loads({message})")
    inside("ForkingPickler.dumps(a) and None")
    inside.kill()
    wait_until(review_later, "the ticket to lapse")
    stop_daemon()
    assert sa.names() == []


def review_later():
    """The segments whose tickets lapse if a daemon had found them unguarded long ago."""
    directory = Directory(str(store_path()))
    with directory.open("daemon.lock") as lock:
        long_ago = dict.fromkeys(entries("holds"), -math.inf)
        return HoldExpiry(Segments(directory, Pool(Loop(), directory)), lock.fileno(), long_ago).review().released


def test_twenty_thousand_arrays_live_under_64_descriptors():
    code = """
        arrays = [sa.full(1, i, name=str(i)) for i in range(20_000)]
        assert all(sa.attach(str(i), mode="r")[0] == i for i in range(0, 20_000, 7))
        print(sa.stats().segments, len(sa.names()))
    """
    assert python(code, wrapper=FEW_DESCRIPTORS) == "20000 20000"
    wait_until_freed()


def test_more_clients_than_the_daemon_has_descriptors_are_served():
    code = """
        ready, tell = os.pipe()
        go, release = os.pipe()
        counts = sa.zeros(80, int)
        for child in range(80):
            if not os.fork():
                os.close(release)
                counts[child] += sa.full(1, 1)[0]
                os.write(tell, b"."), os.read(go, 1)
                counts[child] += sa.full(1, 1)[0]
                os._exit(0)
            os.read(ready, 1)
        os.close(release)
        print({os.wait()[1] for _ in counts}, counts.sum())
    """
    assert python(code, wrapper=FEW_DESCRIPTORS) == "{0} 160"


def test_running_out_of_mappings_names_the_limit():
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 2**21:
        pytest.skip("vm.max_map_count is too high to reach")
    printed = python("""
        import mmap
        arrays, fillers = [sa.zeros(1)], []
        try:
            while True:
                fillers.append(mmap.mmap(-1, 1))
        except (OSError, MemoryError):
            del fillers[-50:]
        try:
            while True:
                arrays.append(sa.zeros(1))
        except sa.StoreFullError as error:
            del fillers
            print(error)
    """)
    assert "vm.max_map_count" in printed


def test_a_queue_carries_bytes_to_gigabytes_in_default_docker(container):
    first, second = container(DOCKER)
    sizes = [1, 100 * MIB, 5000, 30 * MIB, 0, GIB + MIB, 20_000, 30 * MIB, 9 * MIB]
    first("a = sa.Queue(2, name='q')")
    second.begin("[(each.size, int(each.sum())) for each in sa.attach('q')]")
    first(f"for size in {sizes}: a.put(np.ones(size, 'u1'))")
    first("a.shutdown()")
    assert second.result() == [(size, size) for size in sizes]


def test_in_default_docker_the_death_of_both_processes_loses_only_the_messages_that_had_overflowed(container):
    first, second = container(DOCKER)
    first(f"a = sa.Queue(name='q'); [a.put(np.ones(size, 'u1')) for size in ({100 * MIB}, {100 * MIB}, {MIB})]")
    first("assert a.get().size")
    first("kill_daemon_and_keeper()")
    first(f"a.put(np.ones({100 * MIB}, 'u1'))")
    with pytest.raises(PeerError, match="a message was lost"):
        second("sa.attach('q').get().size")
    assert second("[int(sa.attach('q').get().sum()) for _ in range(2)]") == [MIB, 100 * MIB]


def test_a_queue_that_is_made_in_a_nearly_full_dev_shm_outlives_the_daemon(container):
    first, second = container(DOCKER)
    first(f"a = [sa.ones({MIB}, 'u1') for _ in range(70)], sa.Queue(8, name='q')")
    first("kill_daemon()")
    first("a[1].put(np.ones(3000))")
    assert second("float(sa.attach('q').get().sum())") == 3000
