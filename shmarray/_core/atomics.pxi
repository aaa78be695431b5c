# Atomic operations on the elements of an array.

cdef enum:
    LOAD, STORE, ADD, EXCHANGE, COMPARE_EXCHANGE

cdef struct Element:
    char *address
    bint is_wide
    bint is_float
    bint is_signed


# The dtypes that have been found fit, each with its kind.
cdef dict kinds = {}


cdef char kind_of(dtype) except 0:
    if (known := kinds.get(dtype)) is not None:
        return known
    if dtype.kind in "iuf" and dtype.isnative and dtype.itemsize in (4, 8):
        return kinds.setdefault(dtype, ord(dtype.kind))
    raise TypeError(f"an atomic needs native integers or floats of 32 or 64 bits, not {dtype}")


cdef int view_elements(Element *element, Py_buffer *view, array, bint writes) except -1:
    cdef char kind = kind_of(array.dtype)
    PyObject_GetBuffer(array, view, PyBUF_STRIDES)
    if writes and view.readonly or view.itemsize not in (4, 8):
        PyBuffer_Release(view)
        raise ValueError("the array is read-only")
    element[0] = Element(<char *>view.buf, view.itemsize == 8, kind == b"f", kind == b"i")
    return 0


cdef int step_to(Element *element, Py_buffer *view, int axis, index) except -1:
    cdef Py_ssize_t position = PyNumber_AsSsize_t(index, IndexError), length = view.shape[axis]
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range for axis {axis}, which has {length} elements")
    element.address += (position + length * (position < 0)) * view.strides[axis]
    return 0


cdef inline int require_aligned(Element *element, uintptr_t address) except -1:
    if address % (8 if element.is_wide else 4):
        raise ValueError("an atomic needs an aligned array")
    return 0


cdef uint64_t bits_of(Element *element, value, bint wraps) except? 0:
    cdef double wide
    cdef float narrow
    cdef uint64_t bits = 0
    if element.is_float:
        wide = PyFloat_AsDouble(value)
        narrow = wide
        memcpy(&bits, <void *>&wide if element.is_wide else <void *>&narrow, 8 if element.is_wide else 4)
        return bits
    number = value if type(value) is int else PyNumber_Index(value)
    cdef int overflow = 0, width = 64 if element.is_wide else 32
    cdef int64_t small = PyLong_AsLongLongAndOverflow(number, &overflow)
    if not overflow and 0 <= small < 1 << 30:
        return small
    # To subtract, one adds a negative number, also where the dtype has none.
    top = (<object>1) << width - element.is_signed
    if not (-top if element.is_signed or wraps else 0) <= number < top:
        raise OverflowError(f"{number} is out of range for {'' if element.is_signed else 'u'}int{width}")
    return number & ((<object>1) << width) - 1


cdef inline double real_of(Element *element, uint64_t bits) noexcept nogil:
    cdef double wide
    cdef float narrow
    memcpy(&wide, &bits, 8)
    memcpy(&narrow, &bits, 4)
    return wide if element.is_wide else narrow


cdef object number_of(Element *element, uint64_t bits):
    if element.is_float:
        return real_of(element, bits)
    if element.is_signed:
        return <int64_t>bits if element.is_wide else <int64_t><int32_t>bits
    return bits


cdef inline uint64_t load_element(Element *element) noexcept nogil:
    return load(<uint64_t *>element.address) if element.is_wide else load_32(<uint32_t *>element.address)


cdef inline bint swap_element(Element *element, uint64_t expected, uint64_t bits) noexcept nogil:
    if element.is_wide:
        return compare_and_swap(<uint64_t *>element.address, expected, bits)
    return compare_and_swap_32(<uint32_t *>element.address, expected, bits)


cdef inline uint64_t add_to_element(Element *element, uint64_t bits) noexcept nogil:
    cdef uint64_t old, total
    cdef double wide
    cdef float narrow
    if not element.is_float and element.is_wide:
        return fetch_add(<uint64_t *>element.address, bits)
    while True:
        old = load_element(element)
        total = old + bits
        if element.is_float:
            narrow = wide = real_of(element, old) + real_of(element, bits)
            memcpy(&total, <void *>&wide if element.is_wide else <void *>&narrow, 8 if element.is_wide else 4)
        if swap_element(element, old, total):
            return old


def atomic(int operation, array, index, value, expected):
    cdef Py_buffer view
    cdef Element element
    cdef uint64_t old, bits, wanted = 0
    cdef double wanted_real = 0
    cdef Py_ssize_t count = len(<tuple>index) if type(index) is tuple else 1, axis
    view_elements(&element, &view, array, operation != LOAD)
    try:
        if count != view.ndim:
            raise IndexError(f"an element of this array has {view.ndim} indices, not {count}")
        for axis in range(count):
            step_to(&element, &view, axis, (<tuple>index)[axis] if type(index) is tuple else index)
        require_aligned(&element, <uintptr_t>element.address)
        if operation == LOAD:
            return number_of(&element, load_element(&element))
        bits = bits_of(&element, value, operation == ADD)
        if operation == ADD:
            return number_of(&element, add_to_element(&element, bits))
        if operation == COMPARE_EXCHANGE and element.is_float:
            # Not rounded, so that the caller's own comparison of the result agrees with ours.
            wanted_real = PyFloat_AsDouble(expected)
        elif operation == COMPARE_EXCHANGE:
            wanted = bits_of(&element, expected, False)
        while True:
            old = load_element(&element)
            if operation == COMPARE_EXCHANGE:
                if real_of(&element, old) != wanted_real if element.is_float else old != wanted:
                    break
            if swap_element(&element, old, bits):
                break
        return None if operation == STORE else number_of(&element, old)
    finally:
        PyBuffer_Release(&view)


def add_at(array, const int64_t[::1] rows, const int64_t[::1] offsets, const unsigned char[::1] values):
    cdef Py_buffer view
    cdef Element element
    cdef Py_ssize_t row, column, axis
    cdef uint64_t bits = 0
    view_elements(&element, &view, array, True)
    try:
        require_aligned(&element, <uintptr_t>view.buf)
        for axis in range(view.ndim):
            require_aligned(&element, view.strides[axis] * (view.shape[axis] > 1))
        if not view.ndim or values.shape[0] != rows.shape[0] * offsets.shape[0] * view.itemsize:
            raise ValueError("there must be a value for each element of each row")
        with nogil, cython.boundscheck(False):
            for row in range(rows.shape[0]):
                for column in range(offsets.shape[0]):
                    element.address = <char *>view.buf + rows[row] * view.strides[0] + offsets[column]
                    memcpy(&bits, &values[(row * offsets.shape[0] + column) * view.itemsize], view.itemsize)
                    add_to_element(&element, bits)
    finally:
        PyBuffer_Release(&view)
