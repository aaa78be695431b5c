"""Laying out arrays one after another in a run of bytes."""

from shmarray._arrays import dtypes, layout
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import OnGpu
from shmarray._client.pages import Piece
from shmarray._objects.packing import ALIGNMENT
from shmarray._os.memory import round_up
from shmarray._store.descriptor import ArrayEntry

# What cudaMalloc gives, and so what kernels count on.
_GPU_ALIGNMENT = 256


class Table:
    def __init__(self, *, on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu
        self.entries: list[ArrayEntry] = []
        self.size = 0
        # Contiguous sources are copied as bytes; the others, by index, must be gathered or transferred.
        self.pieces: list[Piece] = []
        self.strided: dict[int, Array] = {}

    def add(self, array: Array, *, keep_strides: bool = False) -> None:
        """With `keep_strides`, an array without gaps keeps its layout, such as torch's channels-last."""
        entry = ArrayEntry(dtypes.encode(array.dtype), array.shape, array.strides)
        size, contiguous = array.nbytes, array.flags.forc
        if keep_strides and (span := layout.extent(array.shape, array.strides, array.itemsize)[1]) <= size:
            size, contiguous = span, True
        else:
            entry.strides = layout.packed_strides(array.shape, array.itemsize, layout.is_fortran(array))
        if size:
            contiguous = contiguous and not self._on_gpu and type(array) is not OnGpu
            entry.offset = self.add_bytes(array, size) if contiguous else self._reserve(size)
            if not contiguous:
                self.strided[len(self.entries)] = array
        self.entries.append(entry)

    def add_room(self, entry: ArrayEntry, size: int) -> None:
        """For an array that the caller fills."""
        entry.offset = self._reserve(size) if size else 0
        self.entries.append(entry)

    def add_bytes(self, array: Array, size: int) -> int:
        offset = self._reserve(size)
        self.pieces.append(Piece(offset, layout.address_of(array), size, array))
        return offset

    def _reserve(self, size: int) -> int:
        offset = round_up(self.size, _GPU_ALIGNMENT if self._on_gpu else ALIGNMENT)
        self.size = offset + size
        return offset
