# Copying the rows of a batch, each of which would cost more in NumPy than its bytes do.

cdef extern from "rows.h" nogil:
    ctypedef struct Rows:
        char *first
        Py_ssize_t count
        Py_ssize_t stride
        Py_ssize_t size
    void prefetch_row(const char *, Py_ssize_t)
    char *row_at(Rows, int64_t)
    Py_ssize_t copy_some_rows(Rows, const int64_t *, Py_ssize_t at, Py_ssize_t stop, Py_ssize_t count, char *)

cdef extern from "<sys/resource.h>" nogil:
    enum: RUSAGE_THREAD
    struct rusage:
        long ru_majflt
    int getrusage(int, rusage *)

cdef enum:
    # So many bytes take longer to copy than it takes to let other threads run.
    WORTH_RELEASING = 64 << 10
    ROWS_AT_ONCE = 16
    MOST_ROWS_BETWEEN_LOOKS = 32
    FEW_INDICES = 16

# Rows that take longer than this, and than their bytes explain, may have waited for a disk.
cdef double SLOW_SECONDS = 20e-6, SECONDS_FOR_EACH_BYTE = 1e-9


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


cdef void ask_for_rows(Rows *rows, const int64_t *indices, Py_ssize_t count) noexcept nogil:
    """So that the disk reads them all at once, and nothing around them. One run is left to the kernel's read-ahead."""
    cdef Py_ssize_t index
    cdef uintptr_t start = 0, stop = 0, low
    cdef bint is_one_run = True
    for index in range(count):
        if not -rows.count <= indices[index] < rows.count:
            break
        low = <uintptr_t>row_at(rows[0], indices[index])
        if stop and not start <= low <= stop + PAGE:
            mman.madvise(<void *>start, stop - start, mman.MADV_WILLNEED)
            stop, is_one_run = 0, False
        start, stop = start if stop else low - low % PAGE, max(stop, low + rows.size)
    if not is_one_run:
        mman.madvise(<void *>start, stop - start, mman.MADV_WILLNEED)


cdef bint has_waited_for_disk() noexcept nogil:
    cdef rusage usage
    getrusage(RUSAGE_THREAD, &usage)
    return has_changed_here(usage.ru_majflt)


cdef Py_ssize_t copy_rows(Rows *rows, const int64_t *indices, Py_ssize_t count, char *target) noexcept nogil:
    """In steps that begin short, so that it soon notices a disk. Returns how far it came."""
    cdef Py_ssize_t done = 0, stop, length
    cdef double before = clock_seconds(CLOCK_MONOTONIC), now
    while done < count:
        length = min(2 * done + 1, MOST_ROWS_BETWEEN_LOOKS + done // 2, count - done)
        stop, done = done + length, copy_some_rows(rows[0], indices, done, done + length, count, target)
        if done < stop or done == count:
            break
        now = clock_seconds(CLOCK_MONOTONIC)
        if now - before > SLOW_SECONDS + length * rows.size * SECONDS_FOR_EACH_BYTE and has_waited_for_disk():
            ask_for_rows(rows, indices + done, count - done)
            return copy_some_rows(rows[0], indices, done, count, count, target)
        before = now
    return done


cdef bint has_whole_rows(Py_buffer *view) noexcept:
    cdef Py_ssize_t axis, expected = view.itemsize
    for axis in range(view.ndim - 1, 0, -1):
        if view.shape[axis] > 1 and view.strides[axis] != expected:
            return False
        expected *= view.shape[axis]
    return True


cpdef bint gather(array, indices, batch) except -1:
    cdef Py_buffer source, chosen, target
    cdef Rows rows
    cdef Py_ssize_t done
    # So that one which was not taken can be released too.
    memset(&source, 0, sizeof(Py_buffer))
    chosen = target = source
    try:
        PyObject_GetBuffer(array, &source, PyBUF_STRIDES)
        PyObject_GetBuffer(indices, &chosen, PyBUF_SIMPLE)
        PyObject_GetBuffer(batch, &target, PyBUF_WRITABLE)
        if not source.ndim:
            raise IndexError("an array with no axes has no rows")
        rows = Rows(<char *>source.buf, source.shape[0], source.strides[0], source.len // max(source.shape[0], 1))
        if target.len != chosen.len // 8 * rows.size:
            raise ValueError("the batch has another size")
        if not has_whole_rows(&source):
            return False
        if chosen.len + target.len < WORTH_RELEASING // 16:
            done = copy_rows(&rows, <int64_t *>chosen.buf, chosen.len // 8, <char *>target.buf)
        else:
            with nogil:
                done = copy_rows(&rows, <int64_t *>chosen.buf, chosen.len // 8, <char *>target.buf)
        if done < chosen.len // 8:
            index = (<int64_t *>chosen.buf)[done]
            raise IndexError(f"index {index} is out of range for axis 0, which has {rows.count} elements")
        return True
    finally:
        PyBuffer_Release(&source)
        PyBuffer_Release(&chosen)
        PyBuffer_Release(&target)


def as_positions(list indices not None, int64_t[::1] positions, int64_t length):
    cdef Py_ssize_t count = 0
    cdef int overflow = 0
    for index in indices:
        if type(index) is not int:
            return False
        positions[count] = PyLong_AsLongLongAndOverflow(index, &overflow)
        if overflow or not 0 <= positions[count] < length:
            return False
        count += 1
    return count == positions.shape[0]


def take_if_plain(array, indices, empty, index_dtype, Py_ssize_t most_bytes):
    if type(indices) is not type(array) or indices.dtype is not index_dtype or not indices.flags.c_contiguous:
        return None
    if (dtype := array.dtype).hasobject or not (shape := <tuple?>array.shape) or not shape[0]:
        return None
    if indices.ndim == 1 and 0 < len(indices) < FEW_INDICES and array.flags.carray:
        return array.take(indices, 0)
    batch = empty(indices.shape + shape[1:], dtype)
    return batch if batch.nbytes < most_bytes and gather(array, indices, batch) else None
