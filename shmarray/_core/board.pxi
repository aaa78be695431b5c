# The board: one file that a store's processes map, with the queues of all locks and the versions of the names.
#
# Whoever owns or awaits a lock has a *place*, which has the lock's key and a ticket. The lowest ticket of a key owns
# the lock. Nobody writes to the place of a live process, except to say that it is awaited. So there is no inner lock,
# and a stopped process holds up only those who are behind it.
#
# A place names its process by the token of its presence. So the kernel says who lives, anybody may clear the place of
# one who does not, and a free lock needs no system call.
#
# Keys are spread over columns. A column's word has its last ticket and, in the low bits, how many rows are in use.

cdef enum:
    LAYOUT = 1
    COLUMNS = 16
    VERSIONS = 128
    ONE_TICKET = 1 << 14
    MOST_ROWS = ONE_TICKET - 1
    # So many rows are not worth giving back.
    FEW_ROWS = 4
    # The bits of `Place.awaited`.
    BY_SLEEPER = 1
    BY_DAEMON = 2

# A name's version is trusted for so long. That covers a store that is deleted while it has no daemon, and a client that
# is killed between linking a name and saying so.
cdef double STAMP_SECONDS = 0.02

cdef struct Place:
    uint64_t token
    # 0 until it is in the queue. Tickets are odd, and wrap around.
    uint64_t ticket
    uint64_t key[2]
    uint64_t thread
    uint64_t task
    uint64_t awaited
    uint64_t unused

cdef struct Column:
    uint64_t word
    uint64_t rest_of_cache_line[7]

cdef struct Layout:
    uint64_t layout
    uint64_t is_closed
    uint64_t unused[6]
    Column columns[COLUMNS]
    # Odd while the daemon changes a name. A client that has linked one adds 2.
    uint64_t versions[VERSIONS]
    Place rows[MOST_ROWS][COLUMNS]

BOARD_LAYOUT, LARGEST_BOARD, MOST_PLACES = LAYOUT, sizeof(Layout), MOST_ROWS


@cython.final
cdef class Board(Presence):
    cdef Mapping mapping
    cdef Layout *shared
    cdef bytes path
    cdef readonly tuple identity
    cdef off_t file_size
    # The bytes that are known to exist, so that a damaged count of rows cannot lead to a bus error.
    cdef uint64_t size

    def __cinit__(self, Handle file, uint64_t token, bytes path not None, Handle memory not None):
        cdef struct_stat status
        checked(fstat(file.fileno(), &status))
        self.file_size, self.identity = status.st_size, (status.st_dev, status.st_ino)
        checked(fstat(memory.fileno(), &status))
        self.path, self.size = path, status.st_size
        self.mapping = Mapping(memory.fileno(), sizeof(Layout), "r+")
        self.shared = <Layout *>self.mapping.data
        if self.size < self.end_of(FEW_ROWS) or load(&self.shared.layout) != LAYOUT:
            raise FormatError("the store's board of locks is damaged, or is of a later release")

    cdef uint64_t end_of(self, uint64_t rows) noexcept:
        return <char *>self.shared.rows[rows] - <char *>self.shared

    cpdef bint is_usable(self) noexcept:
        cdef struct_stat status
        if not self.file.is_ours() or fstat(self.file.entry.fd, &status) or not status.st_nlink:
            return False
        return status.st_size >= self.file_size and not load(&self.shared.is_closed)

    cdef int require_rows(self, uint64_t rows) except -1:
        cdef struct_stat status
        if self.end_of(rows) > load(&self.size):
            checked(fstat(self.file.entry.fd, &status) if self.file.is_ours() else stat(self.path, &status))
            if self.end_of(rows) > <uint64_t>status.st_size:
                raise FormatError(f"the store's board of locks is damaged: it claims {rows} rows")
            store_release(&self.size, status.st_size)
        return 0

    cdef Py_ssize_t rows_of(self, size_t column) except -1:
        cdef uint64_t rows = load(&self.shared.columns[column].word) % ONE_TICKET
        self.require_rows(rows)
        return rows

    cdef Py_ssize_t claim_row(self, size_t column) except -2:
        """-1 if there is none."""
        cdef uint64_t row
        for row in range(MOST_ROWS):
            if self.end_of(row + 1) > load(&self.size):
                if not self.file.is_ours() or posix_fallocate(self.file.entry.fd, 0, self.end_of(row + 1)):
                    break
                self.require_rows(row + 1)
            if not load(&self.shared.rows[row][column].token):
                if compare_and_swap(&self.shared.rows[row][column].token, 0, self.token):
                    return row
        return -1

    cdef bint tell_waiters(self, Place *place) noexcept:
        """That its ticket has changed. True if any was asleep."""
        cdef char byte
        cdef uint64_t awaited = exchange(&place.awaited, 0) if load(&place.awaited) else 0
        step()
        if awaited & BY_SLEEPER:
            futex_wake(low_half(&place.ticket))
        # A read is an event too, and works after the process has changed its user or its root.
        if awaited & BY_DAEMON and not (self.file.is_ours() and unistd.pread(self.file.entry.fd, &byte, 1, 0) > 0):
            utimensat(AT_FDCWD, self.path, NULL, 0)
        return awaited & BY_SLEEPER

    cdef bint clear(self, Place *place, uint64_t ticket) noexcept:
        """A place that has our token."""
        if not compare_and_swap(&place.ticket, ticket, 0):
            return False
        step()
        cdef bint has_woken = self.tell_waiters(place)
        compare_and_swap(&place.token, self.token, 0)
        step()
        return has_woken

    cdef void give_back_rows(self, size_t column) noexcept:
        cdef uint64_t *word = &self.shared.columns[column].word
        cdef uint64_t seen = load(word), rows = seen % ONE_TICKET
        # Whoever claims one of them meanwhile takes a ticket afterwards, and that changes the word.
        if FEW_ROWS < rows and self.end_of(rows) <= load(&self.size):
            while FEW_ROWS < rows and not load(&self.shared.rows[rows - 1][column].token):
                rows -= 1
            compare_and_swap(word, seen, seen - seen % ONE_TICKET + rows)

    cdef bint is_in_use(self, Place *place) except -1:
        """If its process has ended, this clears it."""
        cdef uint64_t token = load(&place.token)
        if self.is_alive(token):
            return True
        if (token or load(&place.ticket)) and compare_and_swap(&place.token, token, self.token):
            step()
            self.clear(place, load(&place.ticket))
        return False

    cpdef Py_ssize_t sweep(self) except -1:
        cdef Py_ssize_t count = 0
        for column in range(COLUMNS):
            for row in range(self.rows_of(column)):
                count += self.is_in_use(&self.shared.rows[row][column])
            self.give_back_rows(column)
        return count

    def watch(self, size_t number, uint64_t ticket):
        if number // COLUMNS >= <size_t>self.rows_of(number % COLUMNS):
            return False
        cdef Place *place = &self.shared.rows[number // COLUMNS][number % COLUMNS]
        fetch_or(&place.awaited, BY_DAEMON)
        return load(&place.ticket) == ticket

    def tickets(self):
        return [load(&self.shared.columns[column].word) // ONE_TICKET for column in range(COLUMNS)]

    def set_closed(self, bint is_closed):
        exchange(&self.shared.is_closed, is_closed)

    cdef uint64_t *version_of(self, bytes name) except NULL:
        cdef uint32_t mixed = 2166136261U
        cdef unsigned char byte
        for byte in name:
            mixed = (mixed ^ byte) * 16777619U
        return &self.shared.versions[(mixed ^ mixed >> 16) % VERSIONS]

    def stamp(self, bytes name not None):
        cdef Stamp stamp = Stamp.__new__(Stamp)
        stamp.board, stamp.version = self, self.version_of(name)
        stamp.seen = load(stamp.version)
        stamp.expiry = 0 if stamp.seen % 2 else clock_seconds(CLOCK_MONOTONIC_COARSE) + STAMP_SECONDS
        return stamp

    def begin_change(self, bytes name not None):
        fetch_or(self.version_of(name), 1)

    def end_changes(self):
        for index in range(VERSIONS):
            if load(&self.shared.versions[index]) % 2:
                fetch_add(&self.shared.versions[index], 1)


@cython.final
@cython.no_gc
cdef class Stamp:
    cdef Board board
    cdef uint64_t *version
    cdef uint64_t seen
    cdef double expiry

    cdef bint is_fresh(self) noexcept:
        return clock_seconds(CLOCK_MONOTONIC_COARSE) < self.expiry and load(self.version) == self.seen

    def __bool__(self):
        return self.is_fresh()
