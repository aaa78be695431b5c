# What a client does in a store without a request. The daemon says what it allows by locks on bytes of daemon.lock.

cdef off_t DIRECT = (<off_t>1 << 62) + 2, NAMING = DIRECT + 1

DIRECT_BYTE, NAMING_BYTE = DIRECT, NAMING


@cython.final
@cython.no_gc
cdef class Access:
    cdef Handle directory, lock
    cdef readonly long user

    def __cinit__(self, Handle directory not None, Handle lock):
        self.directory, self.lock, self.user = directory, lock, unistd.geteuid()

    cpdef bint is_ours(self) noexcept:
        return self.directory.is_ours() and (self.lock is None or self.lock.is_ours()) and self.user == unistd.geteuid()

    cdef bint permits(self, off_t byte) except -1:
        return self.lock is not None and probe(self.lock.fileno(), byte) == F_WRLCK

    def daemon_runs(self):
        return self.is_ours() and self.permits(0)

    def was_deleted(self):
        cdef struct_stat status
        if self.lock is None or not self.lock.is_ours():
            return False
        return not (fstat(self.lock.fileno(), &status) or status.st_nlink)

    def find(self, bytes name not None):
        return resolve(self.directory.fileno(), name) if self.is_ours() and self.permits(0) else None

    def create(self, str segment not None, str spare, Py_ssize_t size, pieces, bytes trailer not None):
        cdef Path draft, entry
        cdef bytes text = segment.encode()
        if not self.is_ours():
            return None
        cdef int directory = self.directory.fileno()
        cdef int fd = openat(directory, spell(draft, b"spares/", spare.encode()), O_RDWR | O_CLOEXEC) if spare else -1
        if fd < 0:
            fd = openat(directory, spell(draft, b"pool/new-", text), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0o600)
            # Whatever the program's umask is.
            fchmod(fd, 0o600)
        if fd < 0:
            return None
        handle = Handle(fd)
        spell(entry, b"segments/", text)
        if try_lock(handle.fileno(), F_RDLCK) and fill(handle.fileno(), size, pieces, trailer):
            if not renameat(directory, draft, directory, entry):
                step()
                # Only now: the daemon may be leaving, and would never notice the segment.
                if self.permits(DIRECT):
                    return handle
        # A daemon that has counted it by now hears of the last close only if that comes before the unlink.
        handle.close()
        unlinkat(directory, draft, 0)
        unlinkat(directory, entry, 0)
        return None

    def link_name(self, bytes name not None, str segment not None, Board board not None):
        cdef Path entry
        cdef bytes text = segment.encode()
        if not (self.is_ours() and self.permits(NAMING)):
            return False, False
        cdef int directory = self.directory.fileno()
        # The store may have been deleted and made again.
        if faccessat(directory, spell(entry, b"segments/", text), 0, AT_EACCESS):
            return False, False
        step()
        if symlinkat(text, directory, name) and not self.take_over(directory, name, text):
            return False, False
        step()
        fetch_add(board.version_of(name), 2)
        return True, not self.permits(NAMING)

    cdef bint take_over(self, int directory, const char *name, const char *segment) except -1:
        """The name of a dead segment."""
        cdef Path path, link
        cdef Footer footer
        cdef char[ID_LENGTH + 1] old
        if not is_id(old, readlinkat(directory, name, old, ID_LENGTH + 1)):
            return False
        old[ID_LENGTH] = 0
        cdef int fd = openat(directory, spell(path, b"segments/", old), O_RDWR | O_CLOEXEC)
        if fd < 0:
            return not symlinkat(segment, directory, name)
        try:
            if probe(fd) != F_UNLCK or not size_if_unkept(fd, &footer):
                return False
            if symlinkat(segment, directory, spell(link, b"pool/link-", segment)):
                return False
            step()
            if self.permits(NAMING) and try_lock(fd, F_WRLCK) and size_if_unkept(fd, &footer):
                if points_at(directory, name, old) and not renameat(directory, link, directory, name):
                    return True
            unlinkat(directory, link, 0)
            return False
        finally:
            unistd.close(fd)


@cython.final
cdef class Selector:
    cdef object select, first, second
    cdef dict module
    cdef tuple last
    cdef public object before

    def __cinit__(self, select, bytes first, bytes second):
        self.select, self.first, self.second, self.module = select, first, second, vars(os)

    def __call__(self):
        cdef tuple last
        if self.before is not None:
            self.before()
        # A program may replace `os.environ` itself. The real one's own `get` would take as long as a lock does.
        if type(raw := getattr(self.module.get("environ"), "_data", None)) is not dict:
            return self.select()
        first, second, user = (<dict>raw).get(self.first), (<dict>raw).get(self.second), unistd.geteuid()
        with cython.critical_section(self):
            last = self.last
        if last is None or last[0] is not first or last[1] is not second or <long>last[2] != user:
            last = first, second, user, self.select()
            with cython.critical_section(self):
                self.last = last
        return last[3]
