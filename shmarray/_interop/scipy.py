"""SciPy's compressed sparse matrices.

Calls that seem only to read one, such as `max`, first sort its indices and sum its duplicates in place. In shared
memory that would corrupt it for the other readers, so it is stored with that already done.
"""

import copy
from typing import Any

import scipy.sparse

from shmarray._interop.adapter import Adapter, Options


def _canonical(matrix: Any) -> Any:
    """The matrix itself if there is nothing to do, and otherwise a copy."""
    # Asking sets an attribute, so it is asked of a shallow copy.
    if (result := copy.copy(matrix)).has_canonical_format:
        return matrix
    result.data, result.indices, result.indptr = matrix.data.copy(), matrix.indices.copy(), matrix.indptr.copy()
    result.sum_duplicates()
    return result


class _Compressed(Adapter):
    def take_apart(self, obj: Any, options: Options) -> Any:
        if options.is_stored and (result := _canonical(obj)) is not obj:
            return result.__reduce_ex__(5)
        return NotImplemented


_NAMES = ("csr_array", "csr_matrix", "csc_array", "csc_matrix", "bsr_array", "bsr_matrix")
ADAPTERS = {getattr(scipy.sparse, name): _Compressed() for name in _NAMES}
