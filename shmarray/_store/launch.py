"""The daemon's command line. It is here so that the library can start the daemon without importing it."""

import importlib.util
import os
import sys

from shmarray._errors import DaemonError

# The standard library comes first, and nothing of the user's directory or site hooks is imported.
_BOOT = "import sys; sys.path = [*filter(None, sys.path), *{!r}]; from shmarrayd.{} import main; main()"


def command(store_path: str, *options: str) -> list[str]:
    return [*_python("main"), store_path, *options]


def gpu_worker_command() -> list[str]:
    """Call it once cuda-bindings is imported."""
    return _python("gpu_worker", *filter(sys.modules.__contains__, ("cuda.bindings", "cuda.pathfinder", "numpy")))


def gpu_worker_environment() -> dict[str, str]:
    """What it needs of this process's, to find the same driver and see the same devices."""
    return {key: value for key, value in os.environ.items() if key == "LD_LIBRARY_PATH" or key.startswith("CUDA_")}


def _python(module: str, *packages: str) -> list[str]:
    folders = list(dict.fromkeys(map(_folder_of, ("shmarrayd", "shmarray", "msgspec", *packages))))
    no_bytecode = ["-B"] if sys.dont_write_bytecode else []
    return [sys.executable, "-S", *no_bytecode, "-c", _BOOT.format(folders, module)]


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
