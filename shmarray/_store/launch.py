"""The daemon's command line. It is here so that the library can start the daemon without importing it."""

import importlib.util
import os
import sys

from shmarray._errors import DaemonError

# The standard library comes first, and nothing of the user's directory or site hooks is imported.
_BOOT = "import sys; sys.path = [*filter(None, sys.path), *{!r}]; from shmarrayd.{} import main; main()"
# A frozen program has no interpreter beside it. With this as its first argument, it runs that module instead.
FROZEN_FLAG = "--shmarrayd="

# Set by our PyInstaller hook, which is what acts on that flag.
is_hooked = False


def command(store_path: str, *options: str) -> list[str]:
    return [*python_command("main"), store_path, *options]


def python_command(module: str, *packages: str) -> list[str]:
    """The command that runs a module of `shmarrayd`, with these further packages of this process on its path."""
    if is_hooked:
        return [sys.executable, FROZEN_FLAG + module]
    interpreter = _interpreter()
    folders = list(dict.fromkeys(map(_folder_of, ("shmarrayd", "shmarray", "msgspec", *packages))))
    no_bytecode = ["-B"] if sys.dont_write_bytecode else []
    return [interpreter, "-S", *no_bytecode, "-c", _BOOT.format(folders, module)]


def _interpreter() -> str:
    """A Python that can load this one's extension modules. In uWSGI or mod_wsgi, `sys.executable` is the server."""
    # Here, because it loads three compression libraries, which a program with a running daemon does not need.
    import shutil

    if getattr(sys, "frozen", False):
        raise DaemonError(
            "cannot start the daemon: this frozen program was built without shmarray's PyInstaller hook. "
            "Run `shmarray daemon run` beside it"
        )
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    launcher = sys.executable if os.path.basename(sys.executable or "").startswith("python") else None
    # Python's own launcher under another name: a program that embeds Python leaves `orig_argv` empty.
    renamed = sys.executable if sys.orig_argv else None
    installed = [os.path.join(prefix, "bin", name) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    spawn = sys.modules.get("multiprocessing.spawn")
    chosen = os.fsdecode(spawn.get_executable() or "") if spawn else None
    for candidate in (launcher, *installed, chosen if chosen != sys.executable else None, renamed, name):
        if candidate and (found := shutil.which(candidate)):
            return os.path.abspath(found)
    raise DaemonError(
        f"cannot start the daemon: {sys.executable!r} is no Python interpreter, and there is no {name} in "
        f"{sys.base_exec_prefix!r} or on PATH. Name one with `multiprocessing.set_executable`"
    )


def environment() -> dict[str, str]:
    """This process's environment, less what would change the daemon's imports or hide a GPU from it."""
    return {
        key: value
        for key, value in os.environ.items()
        if key == "PYTHONHOME" or not (key.startswith("PYTHON") or key == "CUDA_VISIBLE_DEVICES")
    }


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise DaemonError(f"cannot start the daemon: {package} is missing; install shmarray with pip")
    return os.path.abspath(spec.origin).rsplit(os.sep, 2 + package.count("."))[0] or os.sep
