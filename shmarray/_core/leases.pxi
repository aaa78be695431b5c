# Slots, and the leases that keep their bytes from being used again. `_transport/slots.py` has the rules.

cdef enum:
    # The words after a slot's bytes.
    USERS = 0
    IS_EXPORTED = 1


cdef class Slot:
    cdef readonly Mapping mapping
    cdef readonly Py_ssize_t capacity
    cdef uint64_t *words

    def __cinit__(self, Mapping mapping not None, Py_ssize_t capacity):
        self.mapping, self.capacity, self.words = mapping, capacity, <uint64_t *>mapping.at(capacity, 16, 8)

    @property
    def users(self):
        return load(&self.words[USERS])

    @property
    def is_exported(self):
        return load(&self.words[IS_EXPORTED]) != 0

    def export(self):
        exchange(&self.words[IS_EXPORTED], 1)

    def add_users(self, int64_t count):
        fetch_add(&self.words[USERS], count)
        step()

    def lease(self, Mapping over not None):
        over.at(0, self.capacity)
        fetch_add(&self.words[USERS], 1)
        return Lease.of(self, over)

    cpdef Lease lease_if_free(self):
        if load(&self.words[USERS]) or not compare_and_swap(&self.words[USERS], 0, 1):
            return None
        # Only now, since a user sets that before it leaves.
        lease = Lease.of(self, self.mapping)
        return None if load(&self.words[IS_EXPORTED]) else lease


def lease_first_free(tuple slots not None, Py_ssize_t least, Py_ssize_t most):
    cdef Slot slot
    for each in slots:
        slot = <Slot?>each
        if least <= slot.capacity <= most and (lease := slot.lease_if_free()) is not None:
            return lease
    return None


@cython.final
@cython.no_gc
cdef class Unread:
    cdef readonly Slot slot
    cdef uint64_t is_settled, generation

    def __cinit__(self, Slot slot not None):
        self.slot, self.generation = slot, generation
        fetch_add(&slot.words[USERS], 1)
        step()

    def settle(self):
        if not exchange(&self.is_settled, 1):
            fetch_add(&self.slot.words[USERS], -1)
            step()

    def __dealloc__(self):
        if self.slot is not None and not self.is_settled and self.generation == generation:
            exchange(&self.slot.words[IS_EXPORTED], 1)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class ReadOnly:
    cdef Py_buffer view

    def __cinit__(self, data):
        PyObject_GetBuffer(data, &self.view, PyBUF_SIMPLE)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.view.buf, self.view.len, True, flags)

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


@cython.final
@cython.no_gc
cdef class Lease:
    cdef readonly Slot slot
    cdef readonly Mapping base
    cdef public bint is_readonly
    cdef public object loaned
    cdef uint64_t forks, generation
    cdef object __weakref__

    @staticmethod
    cdef Lease of(Slot slot, Mapping over):
        cdef Lease lease = Lease.__new__(Lease)
        lease.slot, lease.base, lease.forks, lease.generation = slot, over, load(&forks), generation
        step()
        return lease

    def __getbuffer__(self, Py_buffer *view, int flags):
        if self.slot is None:
            raise BufferError("only a slot makes a lease")
        PyBuffer_FillInfo(view, self, self.base.data, self.slot.capacity, False, flags)

    def __dealloc__(self):
        if self.slot is None or self.generation != generation:
            return
        # A child may have views that this process cannot see.
        if load(&forks) != self.forks:
            exchange(&self.slot.words[IS_EXPORTED], 1)
        fetch_add(&self.slot.words[USERS], -1)
