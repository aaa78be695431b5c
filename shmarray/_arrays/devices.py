"""The `device` argument."""

import re

from shmarray._errors import CudaError


def require_host(device: object) -> None:
    if device == "cpu":
        return
    library = type(device).__module__.partition(".")[0]
    if not isinstance(device, str) and library not in ("torch", "cupy"):
        raise TypeError(f"device must be a string or a torch or CuPy device, not {type(device).__name__}")
    if library == "cupy" or re.fullmatch(r"cuda(:[0-9]+)?", str(device)):
        raise CudaError(f"cannot use {device}: this release stores host arrays only; pass device='cpu'")
    if not re.fullmatch(r"cpu(:0)?", str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {str(device)!r}")
