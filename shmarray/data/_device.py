"""`device=`: each batch is copied to the GPU while the consumer works on the one before."""

import contextlib
from collections.abc import Generator
from typing import Any

from shmarray._arrays import OnGpu, layout
from shmarray._gpu import interface as gpu
from shmarray._interop import adapters
from shmarray._interop.adapter import Options
from shmarray._pickling import culprits, packing
from shmarray._store.descriptor import TENSOR
from shmarray.data._fetching import Failure
from shmarray.data._progress import Step


class Mover:
    """Tensors always move. With `options.moving_to`, so do the arrays that CuPy can hold."""

    def __init__(self, device: int, options: Options, *, has_workers: bool) -> None:
        self.prefetch, self.options = gpu.Prefetch(device, pins_slots=has_workers), options
        self._has_workers = has_workers

    def steps(self, steps: Generator[Step, None, None], *, ahead: bool = True) -> Generator[Step, None, None]:
        # Without workers, the data set would draw from this process's random generators before the consumer's step.
        ahead = ahead and self._has_workers
        with contextlib.closing(steps):
            moving = self._begin(next(steps, None))
            while moving is not None:
                step, errors = moving.finish(), []
                try:
                    moving = self._begin(next(steps, None)) if ahead else None
                except Exception as error:
                    errors.append(error)
                yield step
                if errors:
                    raise errors.pop()
                moving = moving if ahead else self._begin(next(steps, None))

    def _begin(self, step: Step | None) -> "_Moving | None":
        return None if step is None else _Moving(self, step)


class _Moving:
    """One step on its way. An error takes the place of its batch."""

    def __init__(self, mover: Mover, step: Step) -> None:
        self._prefetch, self._step = mover.prefetch, step
        self._packed: packing.Packed | None = None
        # The consumer's streams when the memory was allocated, and by leaf what was made there.
        self._streams: set[int] | None = None
        self._made: dict[int, object] = {}
        if step.result and type(step.result[0]) is not Failure:
            try:
                self._plan(step.result.pop(), mover.options)
                # A graph's own memory pool would be used.
                if not self._prefetch.is_capturing(streams := self._current_streams()):
                    self._copy(streams)
            except Exception as error:
                self._packed, step.result[:] = None, [Failure([error])]

    def finish(self) -> Step:
        if self._packed is not None:
            try:
                streams = self._current_streams()
                # An allocator reuses memory in the order of the stream that it was allocated for, and of no other.
                if self._streams is None or (streams != self._streams and not self._prefetch.is_capturing(streams)):
                    self._copy(streams)
                self._prefetch.finish(streams)
                self._step.result.append(packing.unpack_with(self._packed, self._made))
            except Exception as error:
                self._step.result.append(Failure([error]))
            self._packed, self._made = None, {}
        return self._step

    def _plan(self, batch: object, options: Options) -> None:
        try:
            packed = packing.pack(batch, options)
        except culprits.ERRORS as error:
            raise culprits.explain(batch, error, "move").with_traceback(error.__traceback__) from None
        kinds = [packed.type] if packed.pickle is None else [tag[0] if tag else None for tag in packed.tags]
        self._libraries: dict[int, Any] = {}
        self._storages = {index for index, kind in enumerate(kinds) if kind == "storage"}
        for index, (leaf, kind) in enumerate(zip(packed.leaves, kinds, strict=True)):
            if kind in (TENSOR, "tensor", "storage"):
                adapters.library("torch").require_cuda()
                self._libraries[index] = adapters.library("torch")
            elif options.moving_to and adapters.library("cupy").has_dtype(leaf.dtype):
                self._libraries[index] = adapters.library("cupy")
            elif type(leaf) is not OnGpu:
                # Out of its slot, which is about to be pinned and so is no longer safe to copy from unannounced.
                packed.leaves[index] = layout.packed_copy(leaf)
        self._packed = packed

    def _current_streams(self) -> set[int]:
        return {library.current_stream(self._prefetch.device) for library in set(self._libraries.values())}

    def _copy(self, streams: set[int]) -> None:
        assert self._packed is not None
        pairs = []
        for index, library in self._libraries.items():
            leaf = self._packed.leaves[index]
            dtype = leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder("=")
            made = library.empty_on_gpu(leaf.shape, dtype, layout.strides_of_copy(leaf), self._prefetch.device)
            pairs.append((adapters.array_of(made, "a batch"), leaf))
            self._made[index] = made.untyped_storage() if index in self._storages else made
        self._prefetch.start(pairs, streams)
        self._streams = streams
