import torch


class Image(torch.Tensor):
    """A subclass in the manner of torchvision's."""
