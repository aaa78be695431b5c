import torch


class Image(torch.Tensor):
    """A subclass in the manner of torchvision's."""


class Wrapper(torch.Tensor):
    """A subclass in the manner of DTensor, whose storage is only a size."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), inner.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented
