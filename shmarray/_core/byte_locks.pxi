# Open-file-description locks on single bytes. Such a lock lasts until its open file is closed and unmapped.

SHARED, EXCLUSIVE, UNLOCKED = F_RDLCK, F_WRLCK, F_UNLCK


cdef int lock_call(int fd, int command, int kind, off_t byte, off_t length=1) noexcept nogil:
    """The kind that the kernel reports, or -1."""
    cdef flock request
    memset(&request, 0, sizeof(request))
    request.l_type, request.l_start, request.l_len = kind, byte, length
    cdef int failed = fcntl(fd, command, &request)
    step()
    return -1 if failed else request.l_type


cpdef bint try_lock(int fd, int kind, off_t byte=0) except -1:
    if lock_call(fd, OFD_SETLK, kind, byte) >= 0:
        return True
    if errno != EAGAIN and errno != EACCES:
        checked(-1)
    return False


def wait_for_lock(int fd, int kind, off_t byte):
    cdef int result
    while True:
        PyErr_CheckSignals()
        with nogil:
            result = lock_call(fd, OFD_SETLKW, kind, byte)
        if not was_interrupted(result):
            return


cpdef int probe(int fd, off_t byte=0, off_t length=1) except -1:
    return checked(lock_call(fd, OFD_GETLK, F_WRLCK, byte, length))


cpdef Handle take_idle(idle):
    cdef Handle handle
    try:
        handle = <Handle?>idle.pop()
    except IndexError:
        return None
    return handle if handle is not None and handle.is_ours() else None
