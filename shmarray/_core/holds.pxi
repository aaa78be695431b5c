# Holds in a segment's folders, as `holds/<owner>.<kind>/<id>.<key>`. Here each is its kind's first letter and its id.

cdef extern from "<unistd.h>" nogil:
    int linkat(int, const char *, int, const char *, int)
    int mkdirat(int, const char *, int)
    int fchmodat(int, const char *, int, int)

cdef enum:
    HOLD_LENGTH = 1 + ID_LENGTH


cdef size_t spell_hold(Path path, const char *owner, const char *hold, uint64_t key) noexcept:
    """Returns the length of its folder's path."""
    cdef const char *kind = b"chunks" if hold[0] == b"c" else b"branches" if hold[0] == b"b" else b"leaves"
    cdef size_t length = snprintf(path, LONGEST_PATH, "holds/%.32s.%s", owner, kind)
    snprintf(path + length, LONGEST_PATH - length, "/%.32s.%llx", hold + 1, <unsigned long long>key)
    return length


cdef int add_hold(int directory, const char *owner, const char *hold, uint64_t key) noexcept:
    """As a system call, it gives -1 and sets `errno`."""
    cdef Path source, target
    snprintf(source, LONGEST_PATH, "segments/%.32s", hold + 1)
    cdef size_t length = spell_hold(target, owner, hold, key)
    cdef int failed = linkat(directory, source, directory, target, 0)
    if failed and errno == ENOENT:
        target[length] = 0
        if mkdirat(directory, target, 0o700) and errno != EEXIST:
            return -1
        # Whatever the program's umask is.
        fchmodat(directory, target, 0o700, 0)
        step()
        target[length] = b"/"
        failed = linkat(directory, source, directory, target, 0)
    if failed and errno != EEXIST:
        return -1
    step()
    return 0


cdef void remove_holds(int directory, const char *owner, char *holds, size_t size, uint64_t key, bint mapped) noexcept:
    """The daemon looks at a segment when it is closed, so one that this process has not mapped is opened."""
    cdef Path path
    cdef char[HOLD_LENGTH] hold
    cdef size_t index
    cdef int fd
    for index in range(size // HOLD_LENGTH):
        # Copied, since it may be overwritten meanwhile.
        memcpy(hold, holds + index * HOLD_LENGTH, HOLD_LENGTH)
        if not is_id(hold + 1, ID_LENGTH):
            continue
        snprintf(path, LONGEST_PATH, "segments/%.32s", hold + 1)
        fd = -1 if mapped else openat(directory, path, O_RDWR | O_CLOEXEC)
        spell_hold(path, owner, hold, key)
        unlinkat(directory, path, 0)
        step()
        if fd >= 0:
            unistd.close(fd)
