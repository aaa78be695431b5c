"""What a user's type checker infers. It is checked by mypy, and never run."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import assert_type

import shmarray as sa


class Samples(torch.utils.data.Dataset[str]):
    def __getitem__(self, index: int) -> str:
        return "a"


def use(floats: NDArray[np.float32], model: torch.nn.Linear, table: dict[str, torch.Tensor]) -> None:
    assert_type(sa.share(floats), NDArray[np.float32])
    assert_type(sa.share(model, name="model", keep=True), torch.nn.Linear)
    assert_type(sa.share(floats, device="cuda"), Any)
    assert_type(sa.zeros(3, np.float32), NDArray[np.float32])
    assert_type(sa.empty((2, 3), np.dtype(np.int8), name="x"), NDArray[np.int8])
    assert_type(sa.full(3, 1, np.uint16), NDArray[np.uint16])
    assert_type(sa.zeros(3, "float32x4"), NDArray[Any])
    assert_type(sa.zeros(3, np.float32, device="cuda"), Any)
    assert_type(sa.get_or_create("table", lambda: table), dict[str, torch.Tensor])
    assert_type(sa.ref(table), sa.Ref[dict[str, torch.Tensor]])
    assert_type(sa.ref(floats).get(), NDArray[np.float32])
    assert_type(sa.SharedList(["a"])[0], str)
    assert_type(sa.SharedList([1])[1:], sa.SharedList[int])
    assert_type(sa.data.cached(Samples(), "samples")[0], str)
    assert_type(torch.utils.data.DataLoader(sa.data.cached([1], "numbers")), torch.utils.data.DataLoader[int])
    assert_type(sa.torch.DataLoader(sa.data.cached(Samples(), "samples")), sa.torch.DataLoader[str])
    assert_type(sa.Queue[int]().get(), int)
    assert_type(next(iter(sa.Topic[str]().subscribe())), str)
    sa.zeros(3, nmae="x")  # type: ignore[call-overload]
