# cython: language_level=3, freethreading_compatible=True, binding=False, auto_pickle=False, cdivision=True
# cython: autotestdict=False, embedsignature=True, embedsignature.format=clinic

cimport cython
from cpython.buffer cimport (
    PyBUF_ND, PyBUF_SIMPLE, PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_IsContiguous,
    PyBuffer_Release, PyObject_GetBuffer
)
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno, PyErr_SetFromErrnoWithFilenameObject
from cpython.float cimport PyFloat_AsDouble
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.number cimport PyNumber_AsSsize_t, PyNumber_Index
from libc.errno cimport EACCES, EAGAIN, EBADF, EEXIST, EINTR, ENOENT, ETIMEDOUT, errno
from libc.math cimport INFINITY, pow
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.string cimport memchr, memcmp, memcpy, memset, strcmp
from posix cimport mman, unistd
from posix.fcntl cimport (
    AT_FDCWD, F_RDLCK, F_UNLCK, F_WRLCK, O_CLOEXEC, O_CREAT, O_EXCL, O_RDWR, fcntl, flock, openat, posix_fallocate
)
from posix.stat cimport S_IXUSR, fchmod, fstat, stat, struct_stat, utimensat
from posix.time cimport CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE
from posix.types cimport off_t

import os
import threading

from shmarray._errors import Error, FormatError


cdef extern from "system.h" nogil:
    enum: OFD_GETLK, OFD_SETLK, OFD_SETLKW, MOST_ENCLOSED, F_SETSIG, F_GETSIG, F_DUPFD_CLOEXEC
    uint64_t load(uint64_t *)
    void store_release(uint64_t *, uint64_t)
    uint64_t exchange(uint64_t *, uint64_t)
    uint64_t fetch_add(uint64_t *, uint64_t)
    uint64_t fetch_or(uint64_t *, uint64_t)
    bint compare_and_swap(uint64_t *, uint64_t expected, uint64_t)
    uint32_t load_32(uint32_t *)
    bint compare_and_swap_32(uint32_t *, uint32_t expected, uint32_t)
    void acquire_release_fence()
    void sequential_fence()
    void relax()
    void __builtin_prefetch(const void *)
    void step()
    bint has_changed_here(long)
    double clock_seconds(int)
    uint32_t *low_half(uint64_t *)
    long futex_wait(uint32_t *, uint32_t seen, double seconds)
    long futex_wake(uint32_t *)
    long futex_add_and_wake(uint32_t *, int)
    long futex_or_and_wake(uint32_t *, int)
    ssize_t send_packet(int, void *, size_t, int enclosed)
    ssize_t receive_packet(int, void *, size_t, int *enclosed, int *count)


cdef Py_ssize_t checked(Py_ssize_t result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


cdef bint was_interrupted(Py_ssize_t result) except -1:
    """If a signal has ended the call, run its handler, which may raise. Any other failure is raised too."""
    if result < 0 and errno == EINTR:
        PyErr_CheckSignals()
        return True
    checked(result)
    return False


include "handles.pxi"
include "byte_locks.pxi"
include "mappings.pxi"
include "bells.pxi"
include "segments.pxi"
include "holds.pxi"
include "presence.pxi"
include "board.pxi"
include "turns.pxi"
include "access.pxi"
include "leases.pxi"
include "ring.pxi"
include "entries.pxi"
include "table.pxi"
include "table_writer.pxi"
include "atomics.pxi"
include "permits.pxi"
include "rows.pxi"
include "priorities.pxi"
include "replay.pxi"
include "weak_table.pxi"
