"""`sparse.Matrix`.

Beside its first format it has an *index*: a small segment with a slot for each format. Whoever builds one
shares it, makes the index hold it, and writes its id in the slot.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from shmarray import _extras as extras
from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._api.finding import lock
from shmarray._arrays import Array, layout, places
from shmarray._arrays.table import Table
from shmarray._client import attachment, creation, store as stores
from shmarray._containers.container import Container
from shmarray._core import core
from shmarray._errors import MismatchError, NotFoundError
from shmarray._interop import adapters
from shmarray._pickling import making, sharing, values

# In DGL's order of preference.
_FORMATS = ("coo", "csr", "csc")
_SLOT = np.dtype([("id", "S32"), ("ready", "?")])

scipy_sparse: Any = extras.require("scipy.sparse")


class Matrix(Container):
    """One sparse matrix in shared memory, in any of the formats COO, CSR and CSC. `+`, `-` and `*` are elementwise.

    Args:
        m: A 2-d sparse matrix or array of SciPy or torch.
        name, keep, replace: As for `share`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.
        StoreFullError: There is no room.
        MismatchError: The operands of an operator differ in dtype or shape.

    Example:
        >>> import scipy.sparse
        >>> m = sa.sparse.Matrix(scipy.sparse.csr_array(np.eye(2)))
        >>> (m + m).as_format("coo").data.tolist()
        [2.0, 2.0]
    """

    __module__ = "shmarray.sparse"
    __slots__ = ("__dict__", "_attached", "_first", "_index", "_mode", "_slots")

    def __init__(self, m: Any, *, name: str | None = None, keep: Keep = NO_KEEP, replace: bool = False) -> None:
        naming = arguments.naming(name, keep, replace)
        self._publish((_to_scipy(m), _new_index()), naming)

    def _load(self, state: tuple[Any, Array]) -> None:
        self._first, index = state
        place = places.locate(index)
        if place is None or not place.memory.descriptor.adopts:
            raise TypeError("a sparse.Matrix cannot be copied into this container; store one of its formats instead")
        self._mode = place.memory.mode
        # Writable whatever the mode: adding a format changes no value.
        self._index = attachment.on_host.by_id(place.memory.store, place.memory.id, "r+", through_hold=False)
        self._slots = values.rebuild(self._index)
        self._attached = {self._first.format: self._first}

    def _shared_state(self, can_refer: Callable[[Array], bool]) -> Any:
        first, index = self._state
        return first, index if can_refer(index) else _new_index()

    def _reduce_values(self) -> Any:
        return Matrix, (self._first,)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        shape: tuple[int, int] = self._first.shape
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the elements."""
        dtype: np.dtype[Any] = self._first.dtype
        return dtype

    @property
    def formats(self) -> tuple[str, ...]:
        """The formats that exist now, whichever process built them."""
        ready = zip(_FORMATS, self._slots["ready"], strict=True)
        return tuple(format for format, built in ready if built or format == self._first.format)

    def as_format(self, f: str) -> Any:
        """Return a read-only SciPy sparse array over shared memory.

        The first process that asks for a format builds it, and it then lasts as long as the matrix.

        Args:
            f: "coo", "csr" or "csc".

        Raises:
            StoreFullError: There is no room to build it.

        Example:
            >>> import scipy.sparse
            >>> m = sa.sparse.Matrix(scipy.sparse.csr_array(np.eye(2)))
            >>> m.as_format("csc").format, m.formats
            ('csc', ('csr', 'csc'))
        """
        if f not in _FORMATS:
            raise ValueError(f"the format must be 'coo', 'csr' or 'csc', not {f!r}")
        if f not in self._attached:
            slot = self._slots[_FORMATS.index(f)]
            if not self._attach(f, slot):
                with lock(self._slots):
                    if not self._attach(f, slot):
                        self._build(f, slot)
        # SciPy's in-place methods rebind attributes, which must not reach the next caller.
        matrix = copy.copy(self._attached[f])
        # The other formats would not show a write.
        matrix.data = matrix.data.view()
        matrix.data.flags.writeable = False
        return matrix

    def _attach(self, format: str, slot: Any) -> bool:
        if slot["ready"]:
            core.fence()
            try:
                value = attachment.on_host.by_id(self._index.store, slot["id"].decode(), self._mode, through_hold=True)
            except NotFoundError:  # It had overflowed, and the daemon died.
                return False
            self._attached[format] = values.rebuild(value)
        return format in self._attached

    def _build(self, format: str, slot: Any) -> None:
        store = self._index.store
        value, _ = sharing.put(store, self._first.asformat(format, copy=True))
        creation.adopt(self._index, value)
        slot["ready"] = False
        core.fence()
        slot["id"] = value.id
        core.fence()
        slot["ready"] = True
        self._attach(format, slot)

    def _elementwise(self, other: object, operation: Callable[[Any, Any], Any]) -> "Matrix":
        if not isinstance(other, Matrix):
            return NotImplemented  # type: ignore[no-any-return]
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            raise MismatchError(
                f"elementwise operands must agree in dtype and shape: {self.dtype} {self.shape} "
                f"and {other.dtype} {other.shape}"
            )
        format = min((*self.formats, *other.formats), key=_FORMATS.index)
        return Matrix(operation(self.as_format(format), other.as_format(format)).asformat(format))

    def __add__(self, other: "Matrix") -> "Matrix":
        return self._elementwise(other, operator.add)

    def __sub__(self, other: "Matrix") -> "Matrix":
        return self._elementwise(other, operator.sub)

    def __mul__(self, other: "Matrix") -> "Matrix":
        return self._elementwise(other, operator.mul)

    def __repr__(self) -> str:
        return f"<shmarray.sparse.Matrix of {self.dtype} {self.shape} in {', '.join(self.formats)}>"


def _new_index() -> Array:
    table = Table()
    table.add_room(layout.packed_entry((len(_FORMATS),), _SLOT, False), len(_FORMATS) * _SLOT.itemsize)
    (descriptor := table.describe()).adopts = True
    index: Array = making.make(stores.current(), table, descriptor, creation.UNNAMED, zeroed=True)[1]
    return index


def _to_scipy(m: Any) -> Any:
    if isinstance(m, Matrix):
        return m._first
    if adapters.is_tensor(m):
        m = _from_torch(m)
    if not scipy_sparse.issparse(m):
        raise TypeError(f"a Matrix is made from a SciPy or torch sparse matrix, not {type(m).__name__}")
    if m.ndim != 2:
        raise ValueError(f"a Matrix has 2 dimensions, not {m.ndim}")
    return getattr(scipy_sparse, f"{m.format if m.format in _FORMATS else 'csr'}_array")(m)


def _from_torch(tensor: Any) -> Any:
    tensors = adapters.library("torch")
    format = str(tensor.layout).removeprefix("torch.sparse_")
    if format not in _FORMATS or tensor.ndim != 2 or tensor.dense_dim():
        raise ValueError(f"a Matrix needs a 2-d COO, CSR or CSC tensor, not {tensor.layout} {tuple(tensor.shape)}")
    *indices, data = map(tensors.array_of, tensors.reduce_sparse(tensor)[1][:-1])
    parts = (data, tuple(indices[0])) if format == "coo" else (data, indices[1], indices[0])
    return getattr(scipy_sparse, f"{format}_array")(parts, shape=tuple(tensor.shape))
