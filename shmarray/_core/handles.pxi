# Descriptors that neither Ctrl-C nor a fork can leak. A leaked descriptor of a segment would be a holder for ever.
#
# The program may also close them all, as daemonizing code does, and open its own files under the same numbers. So each
# open file gets a mark, which is checked before it is closed. The mark is the signal that the file would send for
# asynchronous I/O, which we never turn on. An inode would not do, because a new file may get that of a deleted one.
#
# A descriptor gets its `Handle` before the interpreter is released, so no other thread can fork in between.

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t *, void *)
    int pthread_mutex_lock(pthread_mutex_t *)
    int pthread_mutex_unlock(pthread_mutex_t *)
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef extern from "<sys/un.h>" nogil:
    enum: AF_UNIX, SOCK_SEQPACKET, SOCK_NONBLOCK, SOCK_CLOEXEC
    struct sockaddr
    struct sockaddr_un:
        int sun_family
        char sun_path[108]
    int socket(int, int, int)
    int connect(int, sockaddr *, int)

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR
    struct dirent:
        char *d_name
    DIR *opendir(const char *)
    dirent *readdir(DIR *)
    int closedir(DIR *)

cdef enum:
    MARK = 61
    FIRST_UNRESERVED = 3

cdef struct Entry:
    int fd
    bint is_marked
    Entry *previous
    Entry *next

# The marked descriptors, in a ring.
cdef Entry entries = Entry(-1, False, &entries, &entries)
cdef pthread_mutex_t entries_lock
cdef bint is_marking = True
# How many forks this process and its ancestors have made, and how many of those lie between them and it.
cdef uint64_t forks = 0, generation = 0


cdef void before_fork() noexcept nogil:
    pthread_mutex_lock(&entries_lock)
    fetch_add(&forks, 1)


cdef void after_fork_in_parent() noexcept nogil:
    pthread_mutex_unlock(&entries_lock)


cdef void after_fork_in_child() noexcept nogil:
    fetch_add(&generation, 1)
    while entries.next != &entries:
        close_entry(entries.next)
    pthread_mutex_unlock(&entries_lock)


pthread_mutex_init(&entries_lock, NULL)
pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)


cdef bint is_intact(Entry *entry) noexcept nogil:
    return entry.fd >= 0 and (not entry.is_marked or fcntl(entry.fd, F_GETSIG) == MARK)


cdef void forget_entry(Entry *entry) noexcept nogil:
    entry.previous.next, entry.next.previous, entry.fd = entry.next, entry.previous, -1


cdef void close_entry(Entry *entry) noexcept nogil:
    if is_intact(entry):
        unistd.close(entry.fd)
    if entry.fd >= 0:
        forget_entry(entry)


def let_children_inherit():
    global is_marking
    is_marking = False


@cython.final
cdef class Handle:
    cdef Entry entry
    cdef object __weakref__

    def __cinit__(self, int fd):
        self.entry = Entry(-1, False, &self.entry, &self.entry)
        cdef int given = checked(fd)
        # In a program that has closed its standard output, `print` would otherwise write to this file.
        if fd < FIRST_UNRESERVED:
            fd = fcntl(given, F_DUPFD_CLOEXEC, FIRST_UNRESERVED)
            unistd.close(given)
        self.entry.fd = checked(fd)
        # A path descriptor takes no mark, and holds no lock either.
        if is_marking and not fcntl(fd, F_SETSIG, MARK):
            self.add_entry()
        step()

    cdef void add_entry(self) noexcept:
        pthread_mutex_lock(&entries_lock)
        cdef Entry *other = entries.next
        while other != &entries and other.fd != self.entry.fd:
            other = other.next
        # The program has closed that one.
        if other != &entries:
            forget_entry(other)
        self.entry = Entry(self.entry.fd, True, &entries, entries.next)
        entries.next.previous = &self.entry
        entries.next = &self.entry
        pthread_mutex_unlock(&entries_lock)

    cpdef int fileno(self) except -1:
        if self.entry.fd < 0:
            raise OSError(EBADF, "the descriptor is closed")
        return self.entry.fd

    @property
    def closed(self):
        return self.entry.fd < 0

    cpdef bint is_ours(self) noexcept:
        return is_intact(&self.entry)

    cpdef void close(self) noexcept:
        cdef int fd = self.entry.fd
        if fd >= 0 and self.entry.is_marked:
            pthread_mutex_lock(&entries_lock)
            close_entry(&self.entry)
            pthread_mutex_unlock(&entries_lock)
        elif fd >= 0:
            self.entry.fd = -1
            # The last close of a large file frees its pages.
            with nogil:
                unistd.close(fd)

    def send(self, const unsigned char[::1] data, Handle enclosed=None):
        cdef int fd = self.fileno(), other = -1 if enclosed is None else enclosed.fileno()
        cdef void *start = <void *>&data[0]
        cdef ssize_t sent
        while True:
            with nogil:
                sent = send_packet(fd, start, data.shape[0], other)
            if not was_interrupted(sent):
                return sent

    def receive(self, Py_ssize_t size, list files):
        cdef int[MOST_ENCLOSED] enclosed
        cdef int count
        cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
        cdef ssize_t received = receive_packet(self.fileno(), <char *>data, size, enclosed, &count)
        try:
            return data[:checked(received)]
        finally:
            for index in range(count):
                files.append(Handle(enclosed[index]))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def __dealloc__(self):
        self.close()


def open_handle(bytes path not None, int flags, int directory=AT_FDCWD):
    cdef const char *text = path
    cdef int fd
    if directory != AT_FDCWD:
        fd = openat(directory, text, flags | O_CLOEXEC, 0o600)
    else:
        # It may be on a slow disk. Such a file is no segment, so a child that inherits it does no harm.
        with nogil:
            fd = openat(directory, text, flags | O_CLOEXEC, 0o600)
    if fd < 0:
        PyErr_SetFromErrnoWithFilenameObject(OSError, path.decode("utf-8", "surrogateescape"))
    return Handle(fd)


def first_entries(bytes path not None, Py_ssize_t count):
    cdef DIR *folder = opendir(path)
    cdef dirent *entry
    checked(-(folder == NULL))
    try:
        found = []
        while len(found) < count and (entry := readdir(folder)):
            if entry.d_name[0] != b".":
                found.append(os.fsdecode(entry.d_name))
        return found
    finally:
        closedir(folder)


def connect_to(bytes path not None):
    cdef sockaddr_un address
    address.sun_family = AF_UNIX
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", <char *>path)
    handle = Handle(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0))
    checked(connect(handle.fileno(), <sockaddr *>&address, sizeof(address)))
    return handle


@cython.final
@cython.no_gc
cdef class Holding:
    cdef object lock
    cdef bint is_held

    def __cinit__(self, lock):
        self.lock = lock

    def __enter__(self):
        self.is_held = self.lock.acquire()

    def __exit__(self, *error):
        self.is_held = False
        self.lock.release()

    def __dealloc__(self):
        if self.is_held:
            self.lock.release()
