"""How much memory the machine and this process's cgroups have to give."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from shmarray._os import File
from shmarray._os.libc import last_error, libc

_Files = tuple[tuple[str, ...], str, tuple[str, ...]]

# File names under cgroup v1 and v2: limits, usage, and the memory.stat rows that the kernel can reclaim.
_V1: _Files = (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
# Past `memory.high` a process is not killed, but slowed almost to a stop, since shared memory cannot be reclaimed.
_V2: _Files = (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))
_UNLIMITED = 1 << 60
_TMPFS_MAGIC = 0x01021994


class Memory(NamedTuple):
    limit: int
    available: int


def is_tmpfs(path: str) -> bool:
    # Larger than any struct statfs, whose first word is the type.
    words = (ctypes.c_long * 64)()
    if libc.statfs(os.fsencode(path), words):
        raise last_error()
    return bool(words[0] == _TMPFS_MAGIC)


def _lines(path: str, separator: str | None = None, most: int = -1) -> list[list[str]]:
    with File(path) as file:
        return [line.split(separator, most) for line in os.fsdecode(file.readall()).splitlines()]


def machine_memory(proc: str = "/proc") -> Memory:
    with File(f"{proc}/meminfo") as file:
        rows = dict(re.findall(rb"Mem(\w+): *(\d+)", file.read(256)))
    return Memory(1024 * int(rows[b"Total"]), 1024 * int(rows.get(b"Available", rows[b"Free"])))


def cgroup_memory(proc: str = "/proc") -> Memory | None:
    """The tightest limit of this process's cgroup and its ancestors, and the least room under any."""
    found = []
    for folder, (limit_files, usage_file, reclaimable) in _cgroup_folders(proc):
        try:
            words = [_lines(f"{folder}/{name}")[0][0] for name in limit_files]
            limit = min(_UNLIMITED if word == "max" else int(word) for word in words)
            if limit >= _UNLIMITED:
                continue
            usage = int(_lines(f"{folder}/{usage_file}")[0][0])
            usage -= sum(int(row[1]) for row in _lines(f"{folder}/memory.stat") if row[0] in reclaimable)
        except (OSError, ValueError):  # No controller at this level.
            continue
        found.append(Memory(limit, max(0, limit - usage)))
    return Memory(min(m.limit for m in found), min(m.available for m in found)) if found else None


def available_memory() -> int:
    """What this process could take now without waking an out-of-memory killer."""
    return min(memory.available for memory in (machine_memory(), cgroup_memory()) if memory)


def cgroup_identity() -> str:
    """Equal for two processes only if their memory is charged to the same cgroup."""
    try:
        # Each container calls its own cgroup "/".
        namespace = os.readlink("/proc/self/ns/cgroup")
    except OSError:
        namespace = ""
    try:
        with File("/proc/self/cgroup") as file:
            groups = file.read(1 << 16)
    except OSError:
        return ""
    # Version 1's line for the memory controller, or else version 2's only line.
    match = re.search(rb"[:,]memory(?:,[^:]*)?:(.*)", groups) or re.search(rb"(?m)^0::(.*)", groups)
    return f"{namespace} {match[1][-1024:] if match else b''!r}"


def _cgroup_folders(proc: str) -> Iterator[tuple[str, _Files]]:
    try:
        groups = _lines(f"{proc}/self/cgroup", ":", 2)
    except OSError:
        return
    yield from _folders_of(proc, tuple(map(tuple, groups)))


@functools.lru_cache(maxsize=1)
def _folders_of(proc: str, groups: tuple[tuple[str, ...], ...]) -> list[tuple[str, _Files]]:
    """Remembered while the process stays in its cgroups, since the table of mounts is slow to read."""
    folders = []
    paths = {controller: path for _, controllers, path in groups for controller in controllers.split(",")}
    for row in _lines(f"{proc}/self/mountinfo"):
        root, mount_point, kind, options = row[3], row[4], row[row.index("-") + 1], row[-1].split(",")
        if kind == "cgroup2" and "" in paths:
            path, files = paths[""], _V2
        elif kind == "cgroup" and "memory" in options and "memory" in paths:
            path, files = paths["memory"], _V1
        else:
            continue
        # A container sees its own cgroup as the root of the mount.
        steps = [step for step in os.path.relpath(path, root).split("/") if step != "."]
        for depth in range(1 if ".." in steps else len(steps) + 1):
            folders.append((os.path.join(mount_point, *steps[:depth]), files))
    return folders
