# Mappings that keep no descriptor. Dropping one is `munmap` and nothing else, so Ctrl-C cannot get in the way.

cdef enum:
    HUGE_PAGE = 2 << 20
    # The first words of a growing segment. See docs/format.md.
    USED = 0
    COMMITTED = 1
    GROWING_HEADER = 64

cdef size_t PAGE = unistd.sysconf(unistd._SC_PAGESIZE)


cdef char *map_file(char *address, size_t size, int fd, bint is_shared, bint is_writable=True) except NULL:
    cdef int flags = mman.MAP_SHARED if is_shared else mman.MAP_PRIVATE | mman.MAP_NORESERVE
    cdef int protection = mman.PROT_READ | mman.PROT_WRITE * is_writable
    cdef void *mapped = mman.mmap(address, size, protection, flags | (mman.MAP_FIXED if address else 0), fd, 0)
    checked(-(mapped == mman.MAP_FAILED))
    step()
    return <char *>mapped


cdef char *reserve_aligned(size_t size) except NULL:
    """Huge pages are used only where the address is aligned, in every process."""
    cdef int flags = mman.MAP_PRIVATE | mman.MAP_ANONYMOUS | mman.MAP_NORESERVE
    size += -size % PAGE
    cdef char *room = <char *>mman.mmap(NULL, size + HUGE_PAGE, mman.PROT_NONE, flags, -1, 0)
    checked(-(room == mman.MAP_FAILED))
    cdef size_t gap = -<uintptr_t>room % HUGE_PAGE
    if gap:
        mman.munmap(room, gap)
    mman.munmap(room + gap + size, HUGE_PAGE - gap)
    return room + gap


cdef class Mapping:
    cdef char *data
    cdef Py_ssize_t size
    cdef public uintptr_t address
    cdef public str mode
    cdef object __weakref__

    def __cinit__(self, int fd, Py_ssize_t size, str mode not None):
        self.size, self.mode = size, mode
        if size >= HUGE_PAGE:
            self.data = reserve_aligned(size)
        # "r" is private too, so that a library that ignores the read-only flag harms nobody.
        self.data = map_file(self.data, size, fd, mode == "r+")
        self.address = <uintptr_t>self.data

    def __dealloc__(self):
        if self.data and self.size < HUGE_PAGE:
            mman.munmap(self.data, self.size)
        elif self.data:
            with nogil:
                mman.munmap(self.data, self.size)

    cdef char *at(self, Py_ssize_t offset, Py_ssize_t size, Py_ssize_t alignment=1) except NULL:
        if offset < 0 or size < 0 or size > self.size - offset or offset % alignment:
            raise FormatError(f"a stored value is damaged: it has no {size} bytes at {offset}")
        return self.data + offset

    def __len__(self):
        return self.size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def read(self, Py_ssize_t offset, Py_ssize_t size):
        return PyBytes_FromStringAndSize(self.at(offset, size), size)

    def write(self, Py_ssize_t offset, data):
        cdef Py_buffer view
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            memcpy(self.at(offset, view.len), view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    def map_over(self, Py_ssize_t offset, Py_ssize_t size, int fd, bint is_shared, bint is_writable=True):
        map_file(self.at(offset, size), size, fd, is_shared, is_writable)

    def advise(self, Py_ssize_t offset, Py_ssize_t size, int advice):
        cdef char *start = self.at(offset, size)
        with nogil:
            advice = mman.madvise(start, size, advice)
        return not advice

    def flush(self, Py_ssize_t size):
        cdef char *start = self.at(0, size)
        with nogil:
            size = mman.msync(start, size, mman.MS_SYNC)
        checked(size)

    cdef bint append(self, void *element, size_t size) except -1:
        """For a growing segment's writer. False if more must be committed first."""
        cdef uint64_t *header = <uint64_t *>self.at(0, GROWING_HEADER)
        cdef uint64_t used = load(&header[USED]), committed = load(&header[COMMITTED])
        if not (size and GROWING_HEADER <= committed and used <= committed // size):
            raise FormatError(f"a stored container is damaged: it claims {used} elements in {committed} bytes")
        if GROWING_HEADER + (used + 1) * size > min(committed, <uint64_t>self.size):
            return False
        memcpy(self.data + GROWING_HEADER + used * size, element, size)
        step()
        store_release(&header[USED], used + 1)
        step()
        return True


def fence():
    acquire_release_fence()


def address_of(array):
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    PyBuffer_Release(&view)
    return <uintptr_t>view.buf


def copy_bytes(uintptr_t target, uintptr_t source, size_t size):
    with nogil:
        memcpy(<void *>target, <void *>source, size)


def write_to_file(int fd, uintptr_t address, size_t size, off_t offset):
    cdef ssize_t written
    while size:
        with nogil:
            written = unistd.pwrite(fd, <void *>address, size, offset)
        if not was_interrupted(written):
            address, size, offset = address + written, size - written, offset + written
