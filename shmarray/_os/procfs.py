"""What /proc says about processes and their mappings."""

import contextlib
import ctypes
import fcntl
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator

from shmarray._os.files import File, read_all
from shmarray._os.libc import libc
from shmarray._os.memory import PAGE, round_up

_SYS_PIDFD_OPEN = 434
# In a pagemap entry's top byte: 0x80 is present, 0x40 swapped, 0x20 still the file's page.
_UNCOPIED = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)
_PAGEMAP_SCAN, _SCAN = 0xC0606610, struct.Struct("12Q")
_IS_FILE, _IS_PRESENT, _IS_SWAPPED = 4, 8, 16
_TOP_BYTE = 7 if sys.byteorder == "little" else 0


def _read(path: str) -> bytes:
    with File(path) as file:
        return file.readall()


def boot_id() -> bytes:
    return _read("/proc/sys/kernel/random/boot_id")


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def shows_own_pids() -> bool:
    """False after `unshare --pid` without a new /proc, whose numbers then mean other processes."""
    return os.readlink("/proc/self") == str(os.getpid())


def start_time(pid: int) -> int | None:
    """When the process began, in clock ticks, which tells it from a later one with its pid. None if it ended."""
    try:
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except OSError:
        return None
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return None if state in b"ZX" and threads <= 1 else started


def is_running(pid: int) -> bool:
    """False if it is stopped, as by Ctrl-Z or a debugger, or if there is no such process."""
    try:
        return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[0] not in b"TtZX"
    except OSError:
        return False


def runs_python(pid: int) -> bool:
    try:
        program = os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return False
    return os.path.basename(program).startswith("python") or program == os.readlink("/proc/self/exe")


def open_pidfd(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends. None before Linux 5.3, or if it is gone."""
    fd: int = libc.syscall(_SYS_PIDFD_OPEN, pid, 0)
    return fd if fd >= 0 else None


def file_identity(fd: int) -> bytes:
    """A file's device and inode, as /proc/*/maps spells them."""
    status = os.fstat(fd)
    return b"%02x:%02x %d" % (os.major(status.st_dev), os.minor(status.st_dev), status.st_ino)


def identity_at(address: int) -> bytes | None:
    """The identity of the file that this process has mapped from `address` on."""
    match = re.search(rb"^0*%x-\S+ \S+ \S+ (\S+ \d+) " % address, _read("/proc/self/maps"), re.MULTILINE)
    return match[1] if match else None


def path_at(address: int) -> bytes:
    """The present path of the file that this process has mapped from `address` on. A deleted one's leads nowhere."""
    match = re.search(rb"^0*%x-(?:\S+ +){5}(.*)" % address, _read("/proc/self/maps"), re.MULTILINE)
    return match[1].replace(b"\\012", b"\n") if match else b""


def mappers(identities: Iterable[bytes]) -> dict[bytes, list[int]]:
    """For each file, the visible pids that map it, in order."""
    found: dict[bytes, list[int]] = {identity: [] for identity in identities}
    if not found:
        return found
    devices = b"|".join({identity.split()[0] for identity in found})
    pattern = re.compile(rb" ((?:%s) \d+) " % devices)
    for pid in sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        try:
            mapped = pattern.findall(_read(f"/proc/{pid}/maps"))
        except OSError:
            continue
        for identity in found.keys() & mapped:
            found[identity].append(pid)
    return found


def has_private_pages(address: int, size: int, *, if_unknown: bool = True) -> bool:
    """Whether a copy-on-write range was written to. Not every kernel will say."""
    try:
        with contextlib.suppress(OSError):
            return _scan_for_private_page(address, size)
        return any(flags.translate(None, _UNCOPIED) for flags in _page_flags(address, size))
    except OSError:
        return if_unknown


def _scan_for_private_page(address: int, size: int) -> bool:
    """Since Linux 6.7. It passes a huge page in one step."""
    found, start, stop = (ctypes.c_uint64 * 3)(), address - address % PAGE, round_up(address + size, PAGE)
    # One page at most that is present or swapped, and is not the file's.
    wanted = _IS_FILE, _IS_FILE, _IS_PRESENT | _IS_SWAPPED, _IS_PRESENT
    request = _SCAN.pack(_SCAN.size, 0, start, stop, 0, ctypes.addressof(found), 1, 1, *wanted)
    with File("/proc/self/pagemap") as pagemap:
        return bool(fcntl.ioctl(pagemap.fileno(), _PAGEMAP_SCAN, bytearray(request)))


def _page_flags(address: int, size: int) -> Iterator[bytes]:
    first, stop, batch = address // PAGE, (address + size - 1) // PAGE + 1, 1 << 16
    with File("/proc/self/pagemap") as pagemap:
        for page in range(first, stop, batch):
            yield read_all(pagemap.fileno(), 8 * min(batch, stop - page), 8 * page)[_TOP_BYTE::8]


def mapping_limit() -> int:
    return int(_read("/proc/sys/vm/max_map_count"))


def mapping_count() -> int:
    # In small pieces: the caller may be unable to map memory for a large one.
    with File("/proc/self/maps") as maps:
        return sum(piece.count(b"\n") for piece in iter(lambda: maps.read(PAGE), b""))
