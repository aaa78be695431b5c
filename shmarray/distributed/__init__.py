"""One load for each job and one copy for each host, over `torch.distributed`."""

from shmarray import _extras

_extras.require("torch")

from shmarray.distributed._agreeing import get_or_create  # noqa: E402

__all__ = ["get_or_create"]
