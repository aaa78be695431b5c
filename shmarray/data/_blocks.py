"""How a batch's arrays are laid out for its consumer, so that they arrive as they do from torch's workers.

Each NumPy array arrives by itself. Tensors that overlap in one storage still do, and an expanded one stays expanded.
Unlike torch, we leave out the rest of the storage, which may be the whole data set.
"""

import collections
import contextlib
import copy
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmarray._arrays import Array, OnGpu, layout, overlap
from shmarray._interop import adapters
from shmarray._pickling import packing
from shmarray._store.descriptor import TENSOR
from shmarray._transport.messages import Block

_Leaves = list[tuple[int, Array]]


def lies_as_planned(block: Block) -> bool:
    starts = {layout.address_of(array) - offset for _, array, offset, _ in block.members}
    return len(starts) == 1 and all(array.strides == strides for _, array, _, strides in block.members)


def of(packed: packing.Packed) -> list[Block]:
    blocks, tensors = [], []
    for index, array in enumerate(packed.leaves):
        if packed.pickle is None:
            is_tensor = packed.type == TENSOR
        else:
            is_tensor = packed.tags[index][:1] in (("tensor",), ("storage",))
        if is_tensor and array.size:
            tensors.append((index, array))
        else:
            blocks.append(Block.alone(index, array))
    storages = collections.defaultdict(list)
    for leaf in tensors:
        storages[len(tensors) > 1 and adapters.library("torch_loader").storage_id(packed.owners[leaf[0]])].append(leaf)
    for leaves in storages.values():
        blocks += _of_one_storage(leaves)
    return blocks


def private_copy(batch: Any) -> Any:
    """The batch as a worker would deliver it. What can be neither pickled nor copied is returned as it is."""
    try:
        packed = packing.pack(batch, packing.BATCH)
    except (pickle.PicklingError, AttributeError, TypeError):
        # Such as an object of a local class.
        with contextlib.suppress(Exception):
            return copy.deepcopy(batch)
        return batch
    if OnGpu in map(type, packed.leaves):
        return packing.private_copy(batch, packing.BATCH)
    leaves = list(packed.leaves)
    for block in of(packed):
        block.write(data := np.empty(block.size, np.uint8), 0)
        for index, array, offset, strides in block.members:
            leaves[index] = np.ndarray(array.shape, array.dtype, data, offset, strides)
    return packing.unpack(packed.type, leaves, packed.pickle)


def _of_one_storage(leaves: _Leaves) -> Iterator[Block]:
    if len(leaves) == 1 and leaves[0][1].flags.c_contiguous:
        yield Block.alone(*leaves[0])
        return
    for _, members in overlap.groups([layout.byte_range(array) for _, array in leaves]):
        yield from _of_neighbours([leaves[member] for member in members])


def _of_neighbours(leaves: _Leaves) -> Iterator[Block]:
    """See their memory as one array whose axes have their strides, and keep the smallest box around them."""
    if len(leaves) == 1 and leaves[0][1].flags.c_contiguous:
        yield Block.alone(*leaves[0])
        return
    arrays = [array for _, array in leaves]
    start, itemsizes = min(map(layout.address_of, arrays)), {array.itemsize for array in arrays}
    if len(itemsizes) > 1:
        axes, start = [1], start - start % max(itemsizes)
    else:
        steps = {
            step for array in arrays for step, length in zip(array.strides, array.shape, strict=True) if length > 1
        }
        axes = sorted(steps - {0} | {1}, reverse=True)
        start = _start_of_a_row(arrays, start, axes[0])
    while True:
        corners = [_coordinates(layout.address_of(array) - start, axes) for array in arrays]
        boxes = [_box(array, corner, axes) for array, corner in zip(arrays, corners, strict=True)]
        ends = [max(box[axis][1] for box in boxes) for axis in range(len(axes))]
        # An axis is of no use if those inside it reach into its next row, as windows that overlap do.
        if (unfit := next((a for a in range(len(axes) - 1) if _reach(ends, axes, a + 1) > axes[a]), None)) is None:
            break
        del axes[unfit]
    lows: list[int] = []
    sizes: list[int] = []
    size = 1
    for axis in reversed(range(len(axes))):
        groups = list(overlap.groups([box[axis] for box in boxes]))
        if len(groups) > 1:
            for _, members in groups:
                yield from _of_neighbours([leaves[member] for member in members])
            return
        (low, high), _ = groups[0]
        # So that each stays aligned.
        low -= low % max(itemsizes) if axis == len(axes) - 1 else 0
        lows, sizes, size = [low, *lows], [size, *sizes], size * (high - low)
    placed = []
    for (index, array), corner in zip(leaves, corners, strict=True):
        offset = sum((at - low) * step for at, low, step in zip(corner, lows, sizes, strict=True))
        strides = tuple(_dot(_coordinates(stride, axes), sizes) for stride in array.strides)
        placed.append((index, array, offset, strides))
    yield Block(size, placed)


def _start_of_a_row(arrays: list[Array], start: int, row: int) -> int:
    """Views of a few columns may begin in any row. A row is taken to begin after the widest gap between those."""
    columns = sorted((layout.address_of(array) - start) % row for array in arrays)
    _, first = max(zip(np.diff([*columns, row]).tolist(), [*columns[1:], row], strict=True))
    return start - (row - first)


def _coordinates(offset: int, axes: list[int]) -> list[int]:
    found = []
    for step in axes:
        count, offset = divmod(offset, step)
        found.append(count)
    return found


def _box(array: Array, corner: list[int], axes: list[int]) -> list[overlap.Range]:
    last = list(corner)
    last[-1] += array.itemsize - 1
    for stride, length in zip(array.strides, array.shape, strict=True):
        last = [at + (length - 1) * step for at, step in zip(last, _coordinates(stride, axes), strict=True)]
    return [(low, high + 1) for low, high in zip(corner, last, strict=True)]


def _reach(ends: list[int], axes: list[int], first: int) -> int:
    return 1 + _dot([end - 1 for end in ends[first:]], axes[first:])


def _dot(counts: list[int], steps: list[int]) -> int:
    return sum(count * step for count, step in zip(counts, steps, strict=True))
