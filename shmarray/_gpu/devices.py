"""Which GPU an argument or a stored value means. A device is a GPU's ordinal here, or None for the host."""

import os
import re
from typing import Any

from shmarray._errors import CudaError
from shmarray._gpu import driver
from shmarray._store.descriptor import Gpu


def resolve(device: Any) -> int | None:
    """From a string, or torch's or CuPy's device."""
    if type(device) is str and device == "cpu":
        return None
    library = type(device).__module__.partition(".")[0]
    if not isinstance(device, str) and library not in ("torch", "cupy"):
        raise TypeError(f"device must be a string or a torch or CuPy device, not {type(device).__name__}")
    text = f"cuda:{device.id}" if library == "cupy" and hasattr(device, "id") else str(device)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", text):
        return describe(driver.current_device() if match[1] is None else int(match[1])).ordinal
    if not re.fullmatch(r"cpu(:0)?", text):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {text!r}")
    return None


def _visible() -> str | None:
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def _what_is_visible() -> str:
    setting = "is not set" if _visible() is None else f"is {_visible()!r}"
    return f"this process sees {len(driver.uuids())} GPUs, and CUDA_VISIBLE_DEVICES {setting}"


def describe(device: int) -> Gpu:
    if device >= len(driver.uuids()):
        raise CudaError(f"there is no cuda:{device}: {_what_is_visible()}")
    return Gpu(driver.uuids()[device], device, _visible())


def find(gpu: Gpu) -> int:
    if gpu.uuid not in driver.uuids():
        raise CudaError(f"this value is on {gpu.uuid}, which is hidden: {_what_is_visible()}. Add that GPU to it")
    return driver.uuids().index(gpu.uuid)


def label(device: int | Gpu | None) -> str:
    """This never starts CUDA, which would spoil a later fork. A GPU whose ordinal here is unknown gets its UUID."""
    if not isinstance(device, Gpu):
        return "cpu" if device is None else f"cuda:{device}"
    if driver.is_started():
        return f"cuda:{find(device) if device.uuid in driver.uuids() else device.uuid}"
    return f"cuda:{device.ordinal if device.visible == _visible() else device.uuid}"
