"""Optional libraries: asking for one, and acting when somebody else imports one.

wrapt has post-import hooks too, but importing it loads asyncio, which would slow every program's first call.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def require(module: str, extra: str | None = None) -> ModuleType:
    """Each extra is named after its distribution, which is by default the module's top-level package."""
    extra = extra or module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"this needs {extra}, shmarray's `{extra}` extra: `pip install '.[{extra}]'` in the checkout, "
            f"or `pip install {extra}`",
            name=extra,
        ) from None


class _AfterImport:
    """A finder that finds nothing itself, and has the real loader call back when it is done."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[], object]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Taken out for the search, which comes by here again.
        action = self.actions.pop(name, None)
        if action is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.actions[name] = action
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self.actions.pop(name, None) is not None:
                    action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_finder = _AfterImport()


def after_import(name: str, action: Callable[[], object]) -> None:
    """Run `action` now if the module is imported, and otherwise when it is."""
    if sys.modules.get(name) is not None:
        action()
        return
    _finder.actions[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
