"""The `device` argument. Inside, a device is a GPU's ordinal, or None for the host."""

import re
from typing import Any

from shmarray._client import gpus
from shmarray._os import cuda_driver


def resolve(device: Any) -> int | None:
    if type(device) is str and device == "cpu":
        return None
    library = type(device).__module__.partition(".")[0]
    if not isinstance(device, str) and library not in ("torch", "cupy"):
        raise TypeError(f"device must be a string or a torch or CuPy device, not {type(device).__name__}")
    text = f"cuda:{device.id}" if library == "cupy" and hasattr(device, "id") else str(device)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", text):
        return gpus.describe(cuda_driver.current_device() if match[1] is None else int(match[1])).ordinal
    if not re.fullmatch(r"cpu(:0)?", text):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {text!r}")
    return None


def label(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"
