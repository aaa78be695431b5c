# Standing in a lock's queue on the board, and the `with` statement that does so.

cdef extern from "Python.h":
    void *PyThreadState_Get()
    uint64_t PyThreadState_GetID(void *)

cdef enum:
    SPINS = 100


cdef uint64_t this_thread() except? 0:
    """A green thread counts as one, and a signal handler as its thread. An ident alone may be that of a dead one."""
    return <uint64_t>threading.get_ident() ^ PyThreadState_GetID(PyThreadState_Get()) << 48


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Turn:
    cdef uint64_t[2] key
    cdef uint64_t task, ticket
    cdef size_t column
    cdef Board board
    # NULL unless it is in the queue.
    cdef Place *place
    cdef readonly bint closed, has_come
    cdef object __weakref__

    def __cinit__(self, bytes key not None, uint64_t task=0):
        if len(key) != sizeof(self.key):
            raise ValueError("a key has 16 bytes")
        memcpy(self.key, <char *>key, sizeof(self.key))
        self.task, self.column = task, self.key[0] % COLUMNS

    cpdef bint join(self, Board board) except -1:
        if self.place != NULL:
            self.leave()
        cdef uint64_t thread = this_thread(), seen, ticket
        cdef uint64_t *word = &board.shared.columns[self.column].word
        cdef Py_ssize_t row = board.claim_row(self.column)
        if row < 0:
            return False
        step()
        cdef Place *place = &board.shared.rows[row][self.column]
        store_release(&place.key[0], self.key[0])
        store_release(&place.key[1], self.key[1])
        store_release(&place.thread, thread)
        store_release(&place.task, self.task)
        # The ticket is shown before it is taken, so that whoever takes a later one sees it.
        seen = load(word)
        store_release(&place.ticket, ticket_after(seen))
        step()
        while not compare_and_swap(word, seen, ticket_after(seen) - 1 + max(seen % ONE_TICKET, <uint64_t>row + 1)):
            seen = load(word)
            exchange(&place.ticket, ticket_after(seen))
            board.tell_waiters(place)
        step()
        self.board, self.place, self.ticket = board, place, ticket_after(seen)
        return True

    def is_queued(self):
        return self.place != NULL and self.board.is_usable() and load(&self.place.ticket) == self.ticket

    cdef bint has_key(self, Place *place) noexcept nogil:
        return load(&place.key[0]) == self.key[0] and load(&place.key[1]) == self.key[1]

    cdef Py_ssize_t row_ahead(self, uint64_t *ticket) except -2:
        """Of the place that is just ahead, or -1. A place that is used again meanwhile has a later ticket."""
        cdef Py_ssize_t row, found = -1
        cdef Place *place
        cdef uint64_t seen
        for row in range(self.board.rows_of(self.column)):
            place = &self.board.shared.rows[row][self.column]
            seen = load(&place.ticket)
            if seen and <int64_t>(seen - self.ticket) < 0 and self.has_key(place):
                if found < 0 or <int64_t>(seen - ticket[0]) > 0:
                    found, ticket[0] = row, seen
        return found

    def ahead(self):
        cdef uint64_t ticket = 0
        if self.place == NULL:
            raise ValueError("it is in no queue")
        while (row := self.row_ahead(&ticket)) >= 0:
            if self.board.is_in_use(&self.board.shared.rows[row][self.column]):
                return row * COLUMNS + self.column, ticket
        self.has_come = True
        return None

    def wait(self, double seconds):
        cdef uint64_t ticket = 0
        cdef Py_ssize_t row, spins
        cdef Place *place
        cdef double until = clock_seconds(CLOCK_MONOTONIC) + seconds
        cdef Board board = self.board
        while self.place != NULL and (row := self.row_ahead(&ticket)) >= 0:
            PyErr_CheckSignals()
            if (seconds := until - clock_seconds(CLOCK_MONOTONIC)) <= 0:
                return False
            place, spins = &board.shared.rows[row][self.column], SPINS
            with nogil:
                while spins and load(&place.ticket) == ticket:
                    spins -= 1
                    relax()
                if not spins:
                    fetch_or(&place.awaited, BY_SLEEPER)
                    step()
                    futex_wait(low_half(&place.ticket), <uint32_t>ticket, seconds)
        return self.place != NULL and board.generation == generation and not load(&board.shared.is_closed)

    def rivals_here(self, Board board not None):
        cdef uint64_t thread = this_thread(), own = 0 if self.place == NULL else self.ticket
        cdef Place *place
        for row in range(board.rows_of(self.column)):
            place = &board.shared.rows[row][self.column]
            if load(&place.token) == board.token and load(&place.ticket) not in (0, own):
                if self.has_key(place) and (place.task == self.task if self.task else place.thread == thread):
                    return True
        return False

    cdef void leave(self) noexcept:
        cdef Place *place = self.place
        self.place, self.has_come = NULL, False
        # In a forked child the place is still the parent's.
        if place != NULL and self.board.generation == generation:
            if self.board.clear(place, self.ticket):
                # Or we would queue up again while the new owner is still waking, and so would everybody, for ever.
                with nogil:
                    sched_yield()
            self.board.give_back_rows(self.column)

    def close(self):
        self.closed = True
        self.leave()

    def __dealloc__(self):
        self.leave()


cdef inline uint64_t ticket_after(uint64_t word) noexcept:
    return word - word % ONE_TICKET + ONE_TICKET + 1


cdef class Lock:
    cdef readonly object store, target
    cdef readonly double seconds
    cdef readonly tuple keys
    cdef tuple turns

    def __cinit__(self, store, target, double seconds, tuple keys):
        self.store, self.target, self.seconds, self.keys = store, target, seconds, keys

    def fresh_keys(self):
        return self.present_keys()

    cdef tuple present_keys(self):
        cdef tuple keys
        with cython.critical_section(self):
            keys = self.keys
        if keys is None or not (<Stamp?>keys[0]).is_fresh():
            keys = self.look_up()
            with cython.critical_section(self):
                self.keys = keys
        return keys

    cdef tuple take_both(self):
        cdef Turn first = None, second = None
        cdef double until = self.seconds if self.seconds == INFINITY else clock_seconds(CLOCK_MONOTONIC) + self.seconds
        cdef tuple keys = self.present_keys()
        cdef Board board = (<Stamp?>keys[0]).board
        if board is not None and board.generation != generation:
            board = None
        try:
            if keys[1] is not None:
                self.take(first := Turn.__new__(Turn, keys[1]), board, until)
                keys, board = keys if (<Stamp>keys[0]).is_fresh() else self.present_keys(), first.board
            if keys[2] is not None:
                self.take(second := Turn.__new__(Turn, keys[2]), board, until)
        except BaseException:
            leave_both((first, second))
            raise
        return first, second

    cdef int take(self, Turn turn, Board board, double until) except -1:
        cdef uint64_t ticket = 0
        if board is None or not turn.join(board) or turn.row_ahead(&ticket) >= 0 or load(&board.shared.is_closed):
            self.wait(turn, until)
        return 0

    def __enter__(self):
        turns = self.take_both()
        with cython.critical_section(self):
            self.turns = turns

    def __exit__(self, kind=None, error=None, traceback=None):
        with cython.critical_section(self):
            turns, self.turns = self.turns, None
        if turns is not None:
            leave_both(turns)

    def append(self, Mapping mapping not None, bytes element not None):
        turns = self.take_both()
        try:
            return mapping.append(<char *>element, len(element))
        finally:
            leave_both(turns)


@cython.final
cdef class Entering:
    cdef Lock lock

    def __cinit__(self, Lock lock not None):
        self.lock = lock

    @property
    def done(self):
        Lock.__enter__(self.lock)


cdef void leave_both(tuple turns) noexcept:
    if turns[1] is not None:
        (<Turn>turns[1]).leave()
    if turns[0] is not None:
        (<Turn>turns[0]).leave()
