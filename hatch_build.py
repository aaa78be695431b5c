"""Compiles the core: for a wheel, for an editable install, and again for the tests after it has been edited."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "shmarray" / "_core"
MODULE = f"core{sysconfig.get_config_var('EXT_SUFFIX')}"
HEADERS = Path(sysconfig.get_path("include"))


def system_compiler() -> list[str] | None:
    commands = map(shlex.split, filter(None, (os.environ.get("CC"), "cc", "gcc", "clang")))
    return next((command for command in commands if shutil.which(command[0])), None)


def require_headers() -> None:
    if not (HEADERS / "Python.h").exists():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"shmarray needs Python's headers to be built: install the package {python}-dev on Debian or Ubuntu, "
            f"or {python}-devel on Fedora or RHEL, and try again."
        )


def compile_core(folder: Path, *options: str) -> Path:
    compiler = system_compiler() or [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    flags = ["-shared", "-fPIC", "-O2", "-std=gnu11", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNDEBUG"]
    flags += [f"-I{HEADERS}", f"-I{SOURCES}", *shlex.split(os.environ.get("CFLAGS", "")), *options]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        source, module = Path(work, "core.c"), Path(work, MODULE)
        subprocess.run([sys.executable, "-m", "cython", SOURCES / "core.pyx", "-o", source], check=True)
        subprocess.run([*compiler, *flags, source, "-o", module, "-pthread"], check=True)
        # Not written in place, since a running process may have the last one mapped.
        return module.replace(folder / MODULE)


def compile_if_edited(folder: Path = SOURCES, options: Sequence[str] = ()) -> Path:
    edited = max(path.stat().st_mtime for path in SOURCES.iterdir() if path.suffix in (".pyx", ".pxi", ".h"))
    is_current = (folder / MODULE).exists() and (folder / MODULE).stat().st_mtime >= edited
    return folder / MODULE if is_current else compile_core(folder, *options)


class CoreHook(BuildHookInterface[Any]):
    def dependencies(self) -> list[str]:
        require_headers()
        # It is a compiler from PyPI, and has 400 MB.
        return [] if system_compiler() else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        require_headers()
        if version == "editable":
            compile_core(SOURCES)
            return
        self._work = tempfile.TemporaryDirectory()
        build_data["force_include"][str(compile_core(Path(self._work.name), "-s"))] = f"shmarray/_core/{MODULE}"
        build_data.update(pure_python=False, infer_tag=True)


if __name__ == "__main__":
    compile_if_edited()
