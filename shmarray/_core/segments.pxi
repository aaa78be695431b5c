# The steps by which a segment is filled, held and retired. `_store/refcount.py` has their rules, and
# docs/format.md the layout.

cdef extern from "<stdio.h>" nogil:
    int renameat(int, const char *, int, const char *)
    int symlinkat(const char *, int, const char *)
    int unlinkat(int, const char *, int)
    int faccessat(int, const char *, int, int)
    ssize_t readlinkat(int, const char *, char *, size_t)
    enum: AT_EACCESS, F_SETLEASE

cdef enum:
    ID_LENGTH = 32
    LONGEST_NAME = 200
    LONGEST_PATH = 256
    LARGEST_SMALL = 20 << 10
    # Enough for the footer and a bare array's descriptor.
    TAIL = 1024

LARGEST_DIRECT = LARGEST_SMALL

cdef struct Footer:
    char name[LONGEST_NAME]
    double keep
    double idle_since
    uint64_t table_size
    uint32_t table_start
    uint32_t reserved
    uint64_t descriptor_size
    uint32_t flags
    uint32_t version
    char magic[8]

ctypedef char Path[LONGEST_PATH]


cdef bint is_id(const char *text, Py_ssize_t length) noexcept:
    """The text of a name's link could be anything."""
    return length == ID_LENGTH and not memchr(text, b"/", ID_LENGTH)


cdef const char *spell(Path path, const char *prefix, const char *segment) noexcept:
    snprintf(path, LONGEST_PATH, "%s%s", prefix, segment)
    return path


cdef const char *spell_name(Path path, Footer *footer) noexcept:
    """As `names.encode`."""
    snprintf(path, LONGEST_PATH, "names/=%.200s", footer.name)
    cdef char *letter = path + len(b"names/")
    while letter[0]:
        letter[0] = 1 if letter[0] == b"/" else letter[0]
        letter += 1
    return path


cdef bint points_at(int directory, const char *name, const char *segment) noexcept:
    cdef char[ID_LENGTH + 2] found
    found[max(readlinkat(directory, name, found, ID_LENGTH + 1), 0)] = 0
    step()
    return not strcmp(found, segment)


def with_footer(bytes text not None, size_t offset, size_t least, str name, double keep, table, uint32_t flags):
    cdef Footer footer
    cdef bytes given = b"" if name is None else name.encode()
    cdef size_t length = len(text)
    # Aligned, so that the footer lies in one page and each write to it is whole or absent.
    length = max(length + -(offset + length) % sizeof(Footer) + sizeof(Footer), least) - sizeof(Footer)
    memset(&footer, 0, sizeof(footer))
    memcpy(footer.name, <char *>given, min(len(given), LONGEST_NAME))
    memcpy(footer.magic, b"SHMARRAY", 8)
    footer.keep, footer.descriptor_size, footer.flags, footer.version = keep, length, flags, 1
    footer.table_size, footer.table_start = table
    return text.ljust(length) + (<char *>&footer)[:sizeof(footer)]


cdef bint read_footer(int fd, off_t size, Footer *footer) noexcept:
    cdef off_t length = sizeof(Footer)
    return unistd.pread(fd, footer, length, size - length) == length and not memcmp(footer.magic, b"SHMARRAY", 8)


cdef off_t size_if_live(int directory, const char *segment, int fd, bint through_hold, const char *found_as) except -2:
    """-1 unless it is certain to be live. The size counts only if it is still in the store once it is held."""
    cdef struct_stat status
    cdef Footer footer
    cdef Path name
    cdef int lock = probe(fd)
    checked(fstat(fd, &status))
    if lock != F_UNLCK:
        return status.st_size if lock == F_RDLCK else -1
    if through_hold and status.st_nlink > 1:
        return status.st_size
    if not (read_footer(fd, status.st_size, &footer) and footer.keep > 0):
        return -1
    if footer.idle_since and not clock_seconds(CLOCK_MONOTONIC) < footer.idle_since + footer.keep:
        return -1
    is_named = not strcmp(spell_name(name, &footer), found_as) or points_at(directory, name, segment)
    return status.st_size if is_named else -1


cpdef str resolve(int directory, bytes name):
    cdef char[ID_LENGTH + 1] found
    cdef ssize_t length = readlinkat(directory, name, found, ID_LENGTH + 1)
    if length < 0 and errno == ENOENT:
        return None
    return found[:checked(length)].decode("ascii", "replace")


def looks_live(int directory, str segment not None, int fd):
    return size_if_live(directory, segment.encode(), fd, False, b"") >= 0


def hold_segment(int directory, str segment not None, bint through_hold, bytes found_as not None, kind, mode):
    cdef Path path
    cdef char[TAIL] tail
    cdef bytes text = segment.encode()
    cdef off_t size
    if not is_id(text, len(text)):
        return None
    # No Python runs while it is open, so it needs no handle.
    cdef int fd = openat(directory, spell(path, b"segments/", text), O_RDWR | O_CLOEXEC)
    if fd < 0 and errno == ENOENT:
        return None
    checked(fd)
    try:
        # The file is empty if the data is in a memfd or on a GPU.
        if (size := size_if_live(directory, text, fd, through_hold, found_as)) <= 0 or not try_lock(fd, F_RDLCK):
            return None
        if not (points_at(directory, found_as, text) if found_as else not faccessat(directory, path, 0, AT_EACCESS)):
            return None
        return kind(fd, size, mode), tail[:checked(unistd.pread(fd, tail, TAIL, max(size - TAIL, 0)))]
    finally:
        unistd.close(fd)


cdef bint fill(int fd, Py_ssize_t size, pieces, bytes trailer) except -1:
    """Write a whole small segment in one call. False if there is no room."""
    cdef char[LARGEST_SMALL] data
    cdef Py_ssize_t offset, length, total = size + len(trailer)
    cdef uintptr_t address
    if not 0 <= size <= LARGEST_SMALL - len(trailer):
        raise ValueError("it is too large to be made without the daemon")
    memset(data, 0, size)
    for offset, address, length, _ in pieces:
        if not (0 <= offset and 0 <= length <= size - offset):
            raise ValueError("a piece lies outside its segment")
        memcpy(data + offset, <void *>address, length)
    memcpy(data + size, <char *>trailer, len(trailer))
    if unistd.lseek(fd, 0, unistd.SEEK_END) > total and unistd.ftruncate(fd, total):
        return False
    length = unistd.pwrite(fd, data, total, 0)
    step()
    return length == total


cdef off_t size_if_unkept(int fd, Footer *footer) noexcept:
    """0 if it may have a hold or a keep, or if more than its file and its name would have to go with it."""
    cdef struct_stat status
    if fstat(fd, &status) or status.st_nlink != 1 or status.st_mode & S_IXUSR:
        return 0
    return status.st_size if read_footer(fd, status.st_size, footer) and not (footer.keep or footer.flags) else 0


cpdef bint is_open_only_here(int fd) noexcept:
    return not fcntl(fd, F_SETLEASE, F_WRLCK) and not fcntl(fd, F_SETLEASE, F_UNLCK)


def retire_if_dead(int directory, str segment not None):
    cdef Path path, other
    cdef Footer footer
    cdef off_t size
    cdef bytes text = segment.encode()
    cdef int fd = openat(directory, spell(path, b"segments/", text), O_RDWR | O_CLOEXEC)
    if fd < 0:
        return 0 if errno == ENOENT else None
    try:
        if not (try_lock(fd, F_WRLCK) and 0 < (size := size_if_unkept(fd, &footer)) <= LARGEST_SMALL):
            return None
        if footer.name[0]:
            if not points_at(directory, spell_name(other, &footer), text):
                spell(other, b"pool/link-", text)
            unlinkat(directory, other, 0)
        # It leaves segments/ first, so that nobody opens it after the proof.
        if renameat(directory, path, directory, spell(other, b"spares/", text)):
            return None
        if is_open_only_here(fd):
            return size
        unlinkat(directory, other, 0)
        return 0
    finally:
        unistd.close(fd)
