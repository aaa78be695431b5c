"""Read while a program is built. It bundles our modules that are imported by name, which PyInstaller cannot see."""

import importlib.resources

hiddenimports = ["shmarrayd.main", "shmarrayd.gpu_worker", "shmarray._core.core"]
_folders = [("shmarray", importlib.resources.files("shmarray"))]
for _package, _folder in _folders:
    for _entry in _folder.iterdir():
        if _entry.name in ("_cli", "__main__.py"):
            continue
        if _entry.joinpath("__init__.py").is_file():
            _folders.append((f"{_package}.{_entry.name}", _entry))
        elif _entry.name.endswith(".py"):
            hiddenimports.append(f"{_package}.{_entry.name.removesuffix('.py')}".removesuffix(".__init__"))

# The extras come to gigabytes, so each is bundled only if the program imports it too.
excludedimports = ["cuda", "cupy", "datasets", "pandas", "polars", "pyarrow", "scipy", "torch"]
