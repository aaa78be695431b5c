"""Tensors over shared arrays, with torch imported before or after shmarray has set its hooks."""

import sys

if sys.argv[1] == "torch":
    import torch

import shmarray as sa

array = sa.zeros(6, "f4")

import torch  # noqa: E402
import torch.multiprocessing  # noqa: E402


def add_one(tensor):
    return tensor.add_(1)[1:]


if __name__ == "__main__":
    tensor = torch.from_numpy(array)[2:]
    earlier_view = tensor.numpy()
    assert tensor.share_memory_().is_shared()
    with torch.multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
        answer = pool.apply(add_one, (tensor,))
    assert answer.data_ptr() == array[3:].ctypes.data
    assert tensor.data_ptr() == earlier_view.ctypes.data
    assert array.tolist() == [0, 0, 1, 1, 1, 1]
    assert not torch.ones(1).is_shared()
    assert not sa.is_shared(torch.ones(1).share_memory_())
    print("by reference")
