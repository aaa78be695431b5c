"""Runs a command as an ordinary user. Start it as root in a mount namespace of its own.

Python or the checkout may lie in a folder that only root can enter. In this namespace alone, such a folder is
covered with an open one that shows nothing but the way to them. With `--later`, the command changes user itself.
"""

import os
import subprocess
import sys
from pathlib import Path

NOBODY = 65534

needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])}
for folder in sorted({parent for path in needed for parent in (path, *path.parents)}):
    if not folder.stat().st_mode & 0o001:
        ways = {path.relative_to(folder).parts[0] for path in needed if folder in path.parents}
        children = [child for child in folder.iterdir() if child.is_dir() and (folder in needed or child.name in ways)]
        handles = {child: os.open(child, os.O_RDONLY) for child in children}
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "open", folder], check=True)
        for child, handle in handles.items():
            child.mkdir(0o755)
            command = ["mount", "--no-canonicalize", "--rbind", f"/proc/self/fd/{handle}", child]
            subprocess.run(command, pass_fds=[handle], check=True)
os.chdir("/")
if sys.argv[1] == "--later":
    del sys.argv[1]
else:
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
os.execv(sys.argv[1], sys.argv[1:])
