"""The core, compiled again if it has been edited, and its variant with fault points."""

import ctypes
import fcntl
import os
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Without it, an installed wheel is being tested.
HAS_SOURCE = (ROOT / "hatch_build.py").exists()


def compiled(*arguments):
    with open(ROOT / "hatch_build.py") as script:
        fcntl.flock(script, fcntl.LOCK_EX)
        return runpy.run_path(script.name)["compile_if_edited"](*arguments)


def with_fault_points():
    """scripts/sanitize names its own build, which has them too."""
    return os.environ.get("TEST_CORE") or compiled(ROOT / "build" / "fault-points", ["-O0", "-DSHMARRAY_FAULT_POINTS"])


class FaultPoints:
    """It makes this process use that variant, so it must come before the first use of shmarray."""

    def __init__(self, module):
        import shmarray._core

        shmarray._core.__path__.insert(0, os.path.dirname(module))
        library = ctypes.CDLL(module)
        self._steps_left = ctypes.c_long.in_dll(library, "shmarray_steps_left")
        self._signal = ctypes.c_long.in_dll(library, "shmarray_signal")
        self._has_struck = False

    def arm(self, moment, number):
        self._signal.value, self._steps_left.value, self._has_struck = number, moment, None
        return self

    def disarm(self):
        self._has_struck, self._steps_left.value = bool(self), -1

    def __bool__(self):
        return self._steps_left.value < 0 if self._has_struck is None else self._has_struck
