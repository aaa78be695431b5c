"""The public surface, and the package as users install it."""

import ast
import inspect
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from tests.support import ROOT, own_members, run

ERRORS = {
    "NotFoundError": FileNotFoundError,
    "ExistsError": FileExistsError,
    "MismatchError": ValueError,
    "StoreFullError": MemoryError,
    "WaitTimeoutError": TimeoutError,
    "FormatError": ValueError,
    "DaemonError": ConnectionError,
    "CudaError": RuntimeError,
    "ShutDownError": EOFError,
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def surface():
    for module in (sa, *(getattr(sa, name) for name in sa._SUBMODULES)):
        for name in sorted(module.__all__):
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            assert member.__doc__, path
            is_ours = inspect.isfunction(member) or (
                "__init__" in vars(member) and name not in ("Info", "Stats", "Ref", "Follower")
            )
            yield path + signature(member) if is_ours else path
            if inspect.isclass(member):
                yield from (f"{path}.{attribute}" for attribute in sorted(own_members(member)))


def test_the_public_surface_is_the_released_one():
    assert list(surface()) == (ROOT / "tests" / "surface.txt").read_text().splitlines()


def test_type_checkers_see_the_same_names():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(sa))) if isinstance(node, ast.ImportFrom)]
    assert {alias.asname for node in imports for alias in node.names} == {*sa.__all__, *sa._SUBMODULES}


@pytest.mark.parametrize(("name", "builtin"), ERRORS.items())
def test_errors_derive_from_the_builtin_and_survive_pickling(name, builtin):
    error = pickle.loads(pickle.dumps(getattr(sa, name)("why")))
    assert isinstance(error, builtin)
    assert isinstance(error, sa.Error)
    assert (type(error).__name__, str(error)) == (name, "why")


def test_importing_starts_and_loads_nothing(base):
    code = "import sys, shmarray; print([m for m in sys.modules if m.startswith(('numpy', 'shmarray.'))])"
    assert run(sys.executable, "-c", code).stdout == "[]\n"
    assert list(base.iterdir()) == []


def test_off_linux_the_import_says_so():
    done = run(sys.executable, "-c", "import sys; sys.platform = 'darwin'; import shmarray", check=False)
    assert "ImportError: shmarray runs only on Linux" in done.stderr


def test_the_installed_wheel_runs_the_readme_example_from_another_folder(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT, check=False)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "zipfile", "-e", wheel, site)
    assert (site / "shmarray" / "py.typed").exists()
    example = tmp_path / "example.py"
    example.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    # -S leaves out the hook through which the checkout is installed.
    path = f"PYTHONPATH={site}:{Path(np.__file__).parent.parent}"
    assert run("env", path, sys.executable, "-S", example, cwd=tmp_path).stdout.strip()


def test_without_a_compiler_the_build_asks_for_one_and_without_headers_it_names_them(tmp_path):
    code = "import hatchling.build as backend; print(backend.get_requires_for_build_wheel())"
    assert "ziglang" in run("env", "-u", "CC", "PATH=", sys.executable, "-c", code, cwd=ROOT).stdout
    assert "ziglang" not in run("env", f"CC={sys.executable}", sys.executable, "-c", code, cwd=ROOT).stdout
    no_headers = f"import sysconfig; sysconfig.get_path = lambda _: {str(tmp_path)!r}; "
    (sentence,) = run(sys.executable, "-c", no_headers + code, cwd=ROOT, check=False).stderr.splitlines()
    assert f"python3.{sys.version_info.minor}-dev on Debian" in sentence


@pytest.mark.parametrize("array", [None, np.arange(35.0).reshape(5, 7).T, np.array(["a", "bc"])])
def test_the_demo_passes_its_own_checks(tmp_path, array):
    files = [] if array is None else [tmp_path / "data.npy"]
    for file in files:
        np.save(file, array)
    assert "ok: the store is empty" in run(sys.executable, ROOT / "scripts" / "demo.py", *files).stdout


def test_a_subclass_of_the_full_store_error_takes_its_own_arguments():
    class Mine(sa.StoreFullError):
        def __init__(self, *, size):
            super().__init__(f"{size} bytes")

    assert str(Mine(size=3)) == "3 bytes"
