# A table's keys and values as bytes. Numbers and strings are converted here, since a call into Python costs more than a
# lookup does. The table's subclass converts all others.

cdef extern from "siphash.h" nogil:
    uint64_t siphash(uint64_t, uint64_t, const char *, size_t)

cdef extern from "Python.h":
    const char *PyUnicode_AsUTF8AndSize(object, Py_ssize_t *) except NULL
    object PyUnicode_DecodeUTF8(const char *, Py_ssize_t, const char *)
    long long PyLong_AsLongLongAndOverflow(object, int *) except? -1

cdef enum:
    # The kinds. A key is one of the first four.
    INTEGER = 1
    TEXT = 2
    BYTES = 3
    LONG_INTEGER = 4
    FLOAT = 5
    PICKLE = 6
    ARRAY = 7
    RECORD = 8
    IN_A_SEGMENT = 9
    MOST_KEY_BYTES = 0xFFFF

ENTRY_KINDS = {
    "long integer": LONG_INTEGER, "text": TEXT, "pickle": PICKLE, "array": ARRAY, "record": RECORD,
    "segment": IN_A_SEGMENT,
}

# It comes before the key's bytes and the value's.
cdef struct EntryHead:
    uint32_t value_size
    uint16_t key_size
    uint8_t key_kind
    uint8_t value_kind

# The value of one that is IN_A_SEGMENT.
cdef packed struct Outside:
    uint64_t nbytes
    char hold[HOLD_LENGTH]


cdef inline uint64_t size_of(EntryHead *head) noexcept:
    return sizeof(EntryHead) + <uint64_t>head.key_size + head.value_size + 7 & ~7


def keyed_hash(uint64_t first, uint64_t second, bytes data not None):
    return siphash(first, second, data, len(data))


@cython.final
@cython.no_gc
@cython.freelist(8)
@cython.internal
cdef class Encoded:
    """Its bytes are those at `start`, and then those of `rest`."""
    cdef int kind
    cdef const char *start
    cdef Py_ssize_t size
    cdef int64_t number
    cdef object owner, rest
    cdef Py_buffer view

    def __dealloc__(self):
        if self.rest is not None:
            PyBuffer_Release(&self.view)

    cdef bint take_simple(self, obj) except -1:
        cdef int overflow = 0
        cdef double real
        self.start, self.size, self.owner = <char *>&self.number, 8, obj
        if type(obj) is str:
            try:
                self.kind, self.start = TEXT, PyUnicode_AsUTF8AndSize(obj, &self.size)
            except UnicodeEncodeError:
                return False
        elif type(obj) is int:
            self.kind, self.number = INTEGER, PyLong_AsLongLongAndOverflow(obj, &overflow)
        elif type(obj) is bytes:
            self.kind, self.start, self.size = BYTES, <bytes>obj, len(<bytes>obj)
        elif type(obj) is float:
            self.kind, real = FLOAT, obj
            memcpy(&self.number, &real, 8)
        else:
            return False
        return not overflow

    cdef int take_parts(self, tuple parts) except -1:
        """A kind, bytes, further bytes or None, and whatever else must live as long."""
        cdef bytes first = <bytes?>parts[1]
        self.kind, self.start, self.size, self.owner = parts[0], first, len(first), parts
        if parts[2] is not None:
            PyObject_GetBuffer(parts[2], &self.view, PyBUF_SIMPLE)
            self.rest = parts[2]
        return 0

    cdef void write(self, char *to) noexcept:
        memcpy(to, self.start, self.size)
        if self.view.len:
            memcpy(to + self.size, self.view.buf, self.view.len)


cdef object copy_out(int kind, char *start, Py_ssize_t size):
    """A number, or what `decode_simple` or the table's subclass takes. The bytes may be changing."""
    cdef int64_t number
    cdef double real
    cdef Py_ssize_t head_size = min(1 + <unsigned char>start[0], size) if size else 0
    if kind == INTEGER and size == 8:
        memcpy(&number, start, 8)
        return number
    if kind == FLOAT and size == 8:
        memcpy(&real, start, 8)
        return real
    if kind == ARRAY and size:
        return start[1:head_size], ReadOnly(start[head_size:size])
    return start[:size]


cdef inline object decode_simple(int kind, copied):
    if kind == TEXT:
        return PyUnicode_DecodeUTF8(<bytes>copied, len(<bytes>copied), "surrogatepass")
    return int.from_bytes(copied, "little", signed=True) if kind == LONG_INTEGER else copied
