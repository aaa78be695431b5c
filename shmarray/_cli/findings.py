"""What the doctor looks at. It changes nothing and starts no daemon."""

import ctypes
import glob
import os
import pwd
import resource
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shmarray._client import connection, store
from shmarray._client.exchange import NoDaemon
from shmarray._core import core
from shmarray._errors import CudaError, Error
from shmarray._gpu import driver, handles
from shmarray._os import inotify, limits, memory, procfs
from shmarray._os.files import new_memfd
from shmarray._store import protocol, settings, sizes
from shmarray._store.directory import SEGMENTS

_LOGIND_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")


class Finding(NamedTuple):
    level: Literal["ok", "note", "warn", "fail"]
    text: str
    fix: str = ""


def examine() -> Iterator[tuple[str, Finding]]:
    checks = {
        "/dev/shm": _space,
        "memory": _memory,
        "huge pages": _huge_pages,
        "ulimits": _ulimits,
        "inotify": _inotify,
        "RemoveIPC": lambda: remove_ipc("/", os.geteuid()),
        "daemon": _daemon,
        "CUDA": _cuda,
    }
    for topic, check in checks.items():
        try:
            yield topic, check()
        except (Error, OSError, ValueError) as error:
            yield topic, Finding("fail", str(error))


def _space() -> Finding:
    base = os.path.dirname(store.current().path)
    while not os.path.exists(base):
        base = os.path.dirname(base)
    if not os.access(base, os.W_OK):
        return Finding("fail", f"{base} is not writable", "set SHMARRAY_DIR to a directory that is")
    in_memory, space = limits.is_tmpfs(base), os.statvfs(base)
    consequence = "overflow to memfd, at full speed, but lose their names if daemon and keeper die at once"
    if not in_memory:
        return Finding("warn", f"{base} is no tmpfs: all arrays {consequence}", "set SHMARRAY_DIR to a tmpfs")
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    text = f"{base} has {sizes.show(free)} free of {sizes.show(total)}" if total else f"{base} has no size limit"
    if total and free < limits.available_memory() // 8:
        fix = "docker run --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory; else mount -o remount,size=8g"
        return Finding("warn", f"{text}: arrays past that {consequence}", fix)
    return Finding("ok", text)


def _memory() -> Finding:
    machine, cgroup, fixed = limits.machine_memory(), limits.cgroup_memory(), settings.fixed_capacity()
    limit = f"the cgroup limit is {sizes.show(cgroup.limit)}" if cgroup else "no cgroup limit"
    text = f"{sizes.show(limits.available_memory())} available of {sizes.show(machine.limit)}; {limit}"
    if fixed and fixed > min(machine.limit, (cgroup or machine).limit):
        text += f". SHMARRAY_CAPACITY allows {sizes.show(fixed)}, so the kernel may kill before the store refuses"
        return Finding("warn", text, "lower or unset SHMARRAY_CAPACITY")
    return Finding("ok", text)


def can_collapse() -> bool:
    with new_memfd(b"probe") as file:
        file.truncate(memory.HUGE_PAGE)
        file.write(b"\0")
        return memory.collapse(core.Mapping(file.fileno(), memory.HUGE_PAGE, "r+"), 0)


def _huge_pages() -> Finding:
    if can_collapse():
        return Finding("ok", "large arrays get them")
    if memory.huge_page_size() != memory.HUGE_PAGE:
        size, page = sizes.show(memory.huge_page_size()), sizes.show(memory.PAGE)
        return Finding("note", f"they have {size} here, and are not used; arrays get pages of {page}")
    return Finding(
        "warn",
        f"Linux {os.uname().release} gave none, so large arrays are slower to make and attach",
        "use Linux 6.1 or later, with /sys/kernel/mm/transparent_hugepage/shmem_enabled not 'deny' "
        "and without prctl(PR_SET_THP_DISABLE)",
    )


def _ulimits() -> Finding:
    files, mappings = resource.getrlimit(resource.RLIMIT_NOFILE)[1], procfs.mapping_limit()
    text = f"{files} open files for the daemon's clients and overflow arrays; {mappings} mappings for each process"
    for limit, flag in ((resource.RLIMIT_FSIZE, "-f"), (resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if (size := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            return Finding("warn", f"{text}; no array can exceed {sizes.show(size)}", f"ulimit {flag} unlimited")
    if files < 1024:
        return Finding("warn", text, "raise `ulimit -Hn` to 1024 or more, as with docker run --ulimit nofile=65536")
    return Finding("ok", text)


def _inotify() -> Finding:
    try:
        inotify.Inotify().close()
    except OSError as error:
        return Finding("warn", f"{error.strerror}: a new daemon would poll", "raise fs.inotify.max_user_instances")
    return Finding("ok", "available")


def remove_ipc(root: str, uid: int) -> Finding:
    if not os.path.isdir(f"{root}/run/systemd/system"):
        return Finding("ok", "systemd does not run here")
    if uid < 1000:
        return Finding("ok", "systemd spares system users")
    if os.path.exists(f"{root}/var/lib/systemd/linger/{_user_name(uid)}"):
        return Finding("ok", "this user lingers")
    mains = [path for folder in _LOGIND_FOLDERS if os.path.exists(path := f"{root}{folder}/logind.conf")]
    drop_ins = {
        os.path.basename(path): path
        for folder in _LOGIND_FOLDERS
        for path in glob.glob(f"{glob.escape(root)}{folder}/logind.conf.d/*.conf")
    }
    setting = "yes"
    for path in (*mains[-1:], *(drop_ins[name] for name in sorted(drop_ins))):
        with open(path, encoding="utf-8", errors="replace") as file:
            for key, _, value in (line.partition("=") for line in file):
                if key.strip() == "RemoveIPC":
                    setting = value.strip().lower()
    if setting in ("no", "n", "false", "f", "off", "0"):
        return Finding("ok", "it is off")
    return Finding(
        "warn",
        "systemd may delete the store when this user's last session ends",
        "loginctl enable-linger, or RemoveIPC=no in /etc/systemd/logind.conf",
    )


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _daemon() -> Finding:
    current = store.current()
    try:
        report = connection.ask(current, protocol.Status(), start=False)[0]
    except NoDaemon:
        if current.directory is not None and (left := len(current.directory.entries(SEGMENTS))):
            return Finding("warn", f"none runs to look after {left} segments", "shmarray daemon start")
        return Finding("ok", "none runs; the first call will start one")
    assert isinstance(report, protocol.Report)
    text = f"pid {report.pid}: {sizes.show(report.nbytes)} of {sizes.show(report.capacity)} used"
    if report.nbytes > report.capacity * 0.9:
        return Finding("warn", text, "find what to remove with `shmarray ls`")
    return Finding("ok", text)


def _cuda() -> Finding:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Finding("note", "no NVIDIA driver; host arrays need none")
    from shmarray._interop import adapters

    try:
        kinds = list(map(handles.supports_descriptors, range(len(driver.uuids()))))
        text = f"{len(kinds)} GPUs, CuPy {adapters.library('cupy').VERSION}"
    except CudaError as error:
        return Finding("note", str(error))
    if not all(kinds):
        return Finding(
            "note", f"{text}; {kinds.count(False)} lack VMM, so their arrays lose their names with the daemon"
        )
    return Finding("ok", text)
