# Copying the rows of a batch, each of which would cost more in NumPy than its bytes do.

cdef enum:
    # So many bytes take longer to copy than it takes to let other threads run.
    WORTH_RELEASING = 64 << 10
    ROWS_AT_ONCE = 16
    CACHE_LINE = 64
    # The processor notices by itself that the rest of a row is wanted.
    MOST_PREFETCHED = 8


cdef inline void prefetch_row(char *row, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(min(size // CACHE_LINE + 1, MOST_PREFETCHED)):
        __builtin_prefetch(row + line * CACHE_LINE)


cdef bint has_shape(Py_buffer *row, Py_buffer *batch) noexcept:
    return row.ndim == batch.ndim - 1 and not memcmp(row.shape, batch.shape + 1, row.ndim * sizeof(Py_ssize_t))


cdef bint stack_some(tuple rows, Py_ssize_t first, Py_ssize_t count, batch, dtype, Py_buffer *target) except -1:
    """All are asked for before any is copied, so that their misses of the cache overlap."""
    cdef Py_buffer[ROWS_AT_ONCE] sources
    cdef Py_ssize_t index, taken = 0, size = target.len // target.shape[0]
    cdef char *to = <char *>target.buf + first * size
    try:
        for index in range(count):
            row = rows[first + index]
            if type(row) is not type(batch) or (other := row.dtype) is not dtype and other != dtype:
                return False
            PyObject_GetBuffer(row, &sources[index], PyBUF_STRIDES)
            taken += 1
            if not has_shape(&sources[index], target) or sources[index].len != size:
                return False
            prefetch_row(<char *>sources[index].buf, size)
        for index in range(count):
            if not PyBuffer_IsContiguous(&sources[index], b"C"):
                batch[first + index] = rows[first + index]
            elif size < WORTH_RELEASING:
                memcpy(to + index * size, sources[index].buf, size)
            else:
                with nogil:
                    memcpy(to + index * size, sources[index].buf, size)
        return True
    finally:
        for index in range(taken):
            PyBuffer_Release(&sources[index])


def stack(tuple rows not None, batch):
    cdef Py_buffer target
    cdef Py_ssize_t first
    PyObject_GetBuffer(batch, &target, PyBUF_ND | PyBUF_WRITABLE)
    try:
        if target.ndim < 2 or target.shape[0] != len(rows):
            raise ValueError("the batch has another length")
        for first in range(0, len(rows), ROWS_AT_ONCE):
            if not stack_some(rows, first, min(len(rows) - first, ROWS_AT_ONCE), batch, batch.dtype, &target):
                return False
        return True
    finally:
        PyBuffer_Release(&target)
