"""Copying a batch to a GPU on a stream of its own, while the consumer's streams run the step before."""

import numpy as np

from shmarray._arrays import Array, OnGpu, copying, places
from shmarray._gpu import captures, driver, pinning, release, staging, transfers
from shmarray._os.memory import round_up


class Prefetch:
    """The destinations must come from a caching allocator, for use on the `consumers` streams."""

    def __init__(self, device: int, *, pins_slots: bool) -> None:
        self.device, self._pins_slots = device, pins_slots
        self._stream = driver.own_stream(device, "batches")

    def is_capturing(self, consumers: set[int]) -> bool:
        return any(driver.is_capturing(stream, self.device) for stream in consumers)

    def start(self, pairs: list[transfers.Pair], consumers: set[int]) -> None:
        release.pending.drop_finished()
        # The allocator may have given us memory that work on those streams still uses.
        for stream in consumers:
            captures.order_after_earlier_work(stream, self._stream, self.device)
        transfers.queue(self._from_pinned_memory(pairs), self._stream, self.device)

    def finish(self, consumers: set[int]) -> None:
        """After this, their work finds the copies done."""
        if self.is_capturing(consumers):
            driver.wait_for_stream(self._stream, self.device)
        else:
            for stream in consumers:
                driver.order(self._stream, stream, self.device)

    def _from_pinned_memory(self, pairs: list[transfers.Pair]) -> list[transfers.Pair]:
        """Before a copy from pageable memory, however small, the driver may make the host wait for the stream."""
        ready: list[transfers.Pair] = []
        pageable: list[transfers.Pair] = []
        for dst, src in pairs:
            (ready if type(src) is OnGpu or not src.size or self._pin_slot(dst, src) else pageable).append((dst, src))
        if pageable:
            buffer, offset = staging.take(self.device, sum(round_up(dst.nbytes, 64) for dst, _ in pageable)), 0
            for dst, src in pageable:
                copying.copy(staged := np.ndarray(dst.shape, dst.dtype, buffer, offset, dst.strides), src)
                ready.append((dst, staged))
                offset += round_up(dst.nbytes, 64)
        return ready

    def _pin_slot(self, dst: Array, src: Array) -> bool:
        """Whether it lies in a worker's slot just as it is wanted. The user never sees that slot."""
        place = (
            places.locate(src) if self._pins_slots and (dst.dtype, dst.strides) == (src.dtype, src.strides) else None
        )
        if place is None or place.memory.export_flag is None:
            return False
        pinning.pin_whole(place.memory)
        return True
