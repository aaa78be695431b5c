"""Whose code a function is, and which names outside itself it reads."""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

ABSENT = type("Absent", (), {})
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class Name(NamedTuple):
    """A variable of a module, or an attribute of something there."""

    # The module, and the names that lead from it to this one.
    path: tuple[str, ...]
    namespace: Mapping[str, Any]

    @property
    def value(self) -> Any:
        return self.namespace.get(self.path[-1], ABSENT)


def find(path: tuple[str, ...]) -> Name:
    """Without importing or running anything."""
    owner = sys.modules.get(path[0])
    for step in path[1:-1]:
        owner = attributes(owner).get(step)
    return Name(path, attributes(owner))


def attributes(obj: object) -> Mapping[str, Any]:
    # A `__getattr__` may raise anything, or answer for another object.
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def is_library(module: object) -> bool:
    """Whether the module of that name is Python's, ours, or an installed package's. Any other is the user's."""
    if not isinstance(module, str) or (top := module.partition(".")[0]) in ("__main__", "__mp_main__", ""):
        return False
    # Cython keeps the class of its functions in a module that has no file.
    if top == "shmarray" or top in sys.builtin_module_names or top.startswith("_cython_"):
        return True
    if (loaded := sys.modules.get(top)) is not None:
        spec, path = attributes(loaded).get("__spec__"), attributes(loaded).get("__file__")
    else:
        spec, path = importlib.util.find_spec(top), None
    if spec is not None and path is None:
        path = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    if path is None:
        return False
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return is_installed or path == "frozen" or path.startswith(_STANDARD_LIBRARY)


def release_of(module: str) -> tuple[str, str, bytes]:
    """What stands for the code of a module that is not looked into."""
    version = attributes(sys.modules.get(module.partition(".")[0])).get("__version__")
    path = attributes(sys.modules.get(module)).get("__file__") or ""
    return module, str(version), _file_digest(path) if path.endswith(".py") or not is_library(module) else b""


@functools.cache
def _file_digest(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return hashlib.sha256(file.read()).digest()
    return b""


def parts_of(code: types.CodeType) -> tuple[object, ...]:
    """What it does, without where it was written."""
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    return code.co_code, code.co_consts, code.co_names, arguments, getattr(code, "co_exceptiontable", None)


def names_read_by(function: types.FunctionType) -> Iterator[Name]:
    """Globals, what it imports of the user's modules, and the environment variables that it spells out."""
    scope = function.__globals__
    for code in _with_inner_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval != "__name__":
                if step.argval == "globals" and step.argval not in scope:
                    raise TypeError("it calls `globals`, and so may read anything")
                yield _narrowed(Name((str(scope.get("__name__")), step.argval), scope), steps, index + 1)
            elif step.opname == "IMPORT_NAME":
                yield from _imported(step.argval, steps[index - 2].argval, steps[index - 1].argval, scope)
        if not {"environ", "getenv"}.isdisjoint(code.co_names):
            texts = [text for text in code.co_consts if type(text) is str and text.isidentifier()]
            yield from (Name(("os", "environ", text), os.environ) for text in texts)


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)


def _narrowed(name: Name, steps: list[dis.Instruction], index: int) -> Name:
    """`args.size` reads one attribute. The others, such as the rank, must not count."""
    while steps[index].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        owner, attribute = name.value, steps[index].argval
        is_opaque = is_library(owner.__name__) if isinstance(owner, types.ModuleType) else isinstance(owner, type)
        if is_opaque or attribute not in attributes(owner) or hasattr(type(owner), attribute):
            break
        name, index = Name((*name.path, attribute), attributes(owner)), index + 1
    return name


def _imported(module: str, level: int, wanted: tuple[str, ...] | None, scope: dict[str, Any]) -> Iterator[Name]:
    """It is imported now, so that it makes no difference whether the function has run."""
    if level or not is_library(module):
        try:
            imported = __import__(module, scope, None, wanted or ("__name__",), level)
        except ImportError:
            return
        yield from (Name((imported.__name__, name), vars(imported)) for name in wanted or public_names(imported))


def public_names(module: types.ModuleType) -> list[str]:
    return sorted(name for name in vars(module) if not name.startswith("__"))
