# The ring: a stream's numbered records, in order, for any number of writers and readers. It has no lock.
#
# The *tail* is one word: the next record's number, a count of attempts, and two flags. Without the flags it is a *key*.
# A writer sets WRITING, writes its record, links the holds that the record lists, and then raises the number. If it is
# killed or stopped in between, the next writer waits for a moment and begins another attempt, in a new *chunk*. The
# first one then writes only where nobody will read, finds that the tail has changed, and tries again.
#
# A chunk is a circle of records, with a table that says where each ends. The first is in the ring's own segment. The
# others are segments, held under their first key. Writers also go on to a new one when theirs is full.
#
# A reader copies a record, and then claims it by raising its cursor. The copy is good if that works. A record has
# *passed* once no reader can claim it, so a writer drops the oldest just by adding one. Anybody then removes its holds.

cdef enum:
    RING_LAYOUT = 2
    READERS = 256
    FIRST_CHUNK = 14 << 10
    BYTES_FOR_EACH_END = 64
    # The tail's bits.
    WRITING = 1
    SHUT = 2
    ONE_ATTEMPT = 4
    NUMBER_SHIFT = 14

cdef uint64_t FIRST_KEY = 1 << NUMBER_SHIFT, NO_DATA = <uint64_t>-1
# For a writer that seems stuck. It doubles with each attempt, so that a slow one gets through in the end.
cdef double PATIENCE = 0.02

cdef struct Cursor:
    # The next number to read, or 0 if there is no such reader.
    uint64_t number
    # That number less the records that were dropped, in a stream that drops.
    uint64_t accounted

cdef struct Head:
    uint64_t layout
    uint64_t is_topic
    uint64_t maxsize
    uint64_t drops
    uint64_t readers
    # The key of the chunk that is being written to.
    uint64_t current
    uint64_t unused[2]
    uint64_t tail
    uint64_t rest_of_tails_line[7]
    # Only the records from `released` up to `held_until` may still have holds.
    uint64_t released
    uint64_t held_until
    uint64_t message_bell
    uint64_t room_bell
    uint64_t rest_of_bells_line[4]
    Cursor cursors[READERS]

cdef struct Record:
    uint64_t key
    uint64_t holds_size
    uint64_t head_size
    uint64_t data_size

RING_SIZE, MOST_READERS, KEY_SHIFT = sizeof(Head) + FIRST_CHUNK, READERS, NUMBER_SHIFT
FIRST_CHUNK_AT, MESSAGE_BELL_AT, ROOM_BELL_AT = sizeof(Head), 144, 152


cdef inline void raise_to(uint64_t *word, uint64_t value) noexcept nogil:
    cdef uint64_t seen = load(word)
    while seen < value and not compare_and_swap(word, seen, value):
        seen = load(word)


@cython.final
@cython.no_gc
cdef class Chunk:
    cdef Mapping mapping
    # For each number, how many bytes were used before it. They go round too.
    cdef uint64_t *ends
    cdef char *records
    cdef uint64_t count, key, stop
    cdef readonly uint64_t size

    def __cinit__(self, Mapping mapping, Py_ssize_t offset, Py_ssize_t size, uint64_t key, uint64_t stop):
        self.mapping, self.key, self.stop = mapping, key, stop
        if mapping is not None:
            self.ends = <uint64_t *>mapping.at(offset, max(size, FIRST_CHUNK), 8)
            self.count = max(size, FIRST_CHUNK) // BYTES_FOR_EACH_END
            self.records, self.size = <char *>&self.ends[self.count], self.count * (BYTES_FOR_EACH_END - 8)

    cdef inline uint64_t end_before(self, uint64_t number) noexcept:
        return 0 if number <= self.key >> NUMBER_SHIFT else load(&self.ends[number % self.count])

    cdef int64_t room_for(self, uint64_t number, uint64_t oldest, uint64_t size) noexcept:
        """Where the record would begin, or -1. One that would cross the end begins at the start instead."""
        oldest = min(max(oldest, self.key >> NUMBER_SHIFT), number)
        if size > self.size or number + 1 - oldest >= self.count:
            return -1
        cdef uint64_t start = self.end_before(number) & ~7
        if start % self.size + size > self.size:
            start += self.size - start % self.size
        return start if oldest == number or start + size - self.end_before(oldest) <= self.size else -1

    cdef char *find(self, uint64_t number, Record *found) noexcept:
        """What follows its header, which may be overwritten meanwhile. NULL unless it looks like that record."""
        if self.mapping is None:
            return NULL
        cdef uint64_t start = self.end_before(number) & ~7, offset = start % self.size
        if self.end_before(number + 1) - start > self.size - offset:
            offset = 0
        if offset + sizeof(Record) > self.size:
            return NULL
        memcpy(found, self.records + offset, sizeof(Record))
        cdef uint64_t left = self.size - offset - sizeof(Record)
        cdef uint64_t data_size = 0 if found.data_size == NO_DATA else found.data_size
        if found.key >> NUMBER_SHIFT != number or max(found.holds_size, found.head_size, data_size) > left:
            return NULL
        if found.holds_size + found.head_size + data_size > left:
            return NULL
        return self.records + offset + sizeof(Record)


cdef class Ring:
    cdef readonly Mapping mapping
    cdef readonly bint is_topic, drops, waits
    cdef readonly uint64_t maxsize
    cdef Head *head
    cdef bytes segment
    # The chunks in which this process has last written a record, and removed holds.
    cdef Chunk writing, releasing
    # What writers last found. They look at the readers' words again only if that is not enough.
    cdef uint64_t known_passed, known_oldest
    cdef Spinner spinner
    cdef object __weakref__

    def __cinit__(self, Mapping mapping not None, str segment not None):
        self.mapping, self.segment, self.head = mapping, segment.encode(), <Head *>mapping.at(0, sizeof(Head), 8)
        if self.head.layout != RING_LAYOUT:
            raise FormatError("a stored stream is damaged, or is of a later release")
        self.is_topic, self.maxsize = self.head.is_topic != 0, self.head.maxsize
        self.drops, self.waits = self.maxsize and self.head.drops, self.maxsize and not self.head.drops

    @staticmethod
    def lay_out(Mapping mapping not None, bint is_topic, uint64_t maxsize, bint drops, uint64_t dropped):
        cdef Head *head = <Head *>mapping.at(0, sizeof(Head), 8)
        head.layout, head.is_topic, head.maxsize, head.drops = RING_LAYOUT, is_topic, maxsize, drops
        head.tail = head.current = FIRST_KEY
        if not is_topic:
            head.readers, head.cursors[0] = 1, Cursor(1, 1 - dropped)

    @property
    def tail(self):
        return load(&self.head.tail) >> NUMBER_SHIFT

    @property
    def current(self):
        return load(&self.head.current)

    @property
    def is_shut(self):
        return load(&self.head.tail) & SHUT != 0

    def shut_down(self):
        fetch_or(&self.head.tail, SHUT)
        step()
        ring_bell(&self.head.message_bell)
        ring_bell(&self.head.room_bell)

    # Cursors.

    def cursors(self):
        return [load(&self.head.cursors[reader].number) for reader in range(min(load(&self.head.readers), READERS))]

    cdef Cursor *cursor_of(self, size_t reader) except NULL:
        if reader >= READERS:
            raise IndexError("no such reader")
        return &self.head.cursors[reader]

    def start_reader(self, size_t reader):
        cdef Cursor *cursor = self.cursor_of(reader)
        raise_to(&self.head.readers, reader + 1)
        exchange(&cursor.number, load(&self.head.tail) >> NUMBER_SHIFT)
        step()
        # For a writer that did not see that cursor, nothing has passed beyond the tail as it is now.
        cdef uint64_t number = load(&self.head.tail) >> NUMBER_SHIFT
        exchange(&cursor.number, number)
        exchange(&cursor.accounted, number)
        ring_bell(&self.head.room_bell)

    def end_reader(self, size_t reader):
        exchange(&self.cursor_of(reader).number, 0)
        ring_bell(&self.head.room_bell)

    cdef uint64_t *slowest(self, uint64_t *lowest) noexcept:
        """The lowest cursor, or NULL. Its reader may have died."""
        cdef uint64_t *found = NULL
        cdef uint64_t number, reader
        for reader in range(min(load(&self.head.readers), READERS)):
            number = load(&self.head.cursors[reader].number)
            if number and (found == NULL or number < lowest[0]):
                found, lowest[0] = &self.head.cursors[reader].number, number
        return found

    cdef inline uint64_t unless_dropped(self, uint64_t number, uint64_t tail) noexcept:
        return max(number, tail - self.maxsize) if self.drops and tail > self.maxsize else number

    cpdef uint64_t passed(self) noexcept:
        cdef uint64_t tail = load(&self.head.tail) >> NUMBER_SHIFT, lowest = tail
        self.slowest(&lowest)
        return self.unless_dropped(min(lowest, tail), tail)

    cpdef uint64_t oldest(self) noexcept:
        cdef uint64_t passed = self.passed(), released = load(&self.head.released)
        return min(passed, released) if released < load(&self.head.held_until) else passed

    # Writing.

    cpdef bint has_room(self, bint spins) noexcept:
        cdef uint64_t tail = load(&self.head.tail), number = tail >> NUMBER_SHIFT, lowest = 0
        cdef uint64_t *cursor
        while self.waits and not tail & SHUT and number >= load(&self.known_passed) + self.maxsize:
            if (cursor := self.slowest(&lowest)) == NULL:
                break
            store_release(&self.known_passed, min(lowest, number))
            if number >= lowest + self.maxsize and not (spins and spin(&self.spinner, cursor, lowest, 0)):
                return False
        return True

    cdef uint64_t settled_tail(self) noexcept:
        """It has WRITING only if that writer seems stuck."""
        cdef uint64_t seen = load(&self.head.tail), tail = seen, looks = 0
        cdef double until = 0
        if seen & (WRITING | SHUT) != WRITING:
            return seen
        with nogil:
            while tail & (WRITING | SHUT) == WRITING:
                if tail != seen:
                    seen, looks, until = tail, 0, 0
                looks += 1
                if looks < 4 * LOOKS_BEFORE_YIELDING:
                    relax()
                elif looks < 5 * LOOKS_BEFORE_YIELDING:
                    sched_yield()
                elif not until:
                    until = clock_seconds(CLOCK_MONOTONIC) + PATIENCE * (1 << min(seen % FIRST_KEY // ONE_ATTEMPT, 6))
                elif clock_seconds(CLOCK_MONOTONIC) < until:
                    unistd.usleep(min(looks, 500))
                else:
                    break
                tail = load(&self.head.tail)
        return tail

    def append(self, bytes head not None, data, bytes holds not None, bint spins):
        cdef Py_buffer view
        if data is None:
            return self.add(Record(0, len(holds), len(head), NO_DATA), holds, head, NULL, spins)
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            return self.add(Record(0, len(holds), len(head), view.len), holds, head, view.buf, spins)
        finally:
            PyBuffer_Release(&view)

    cdef int64_t add(self, Record record, bytes holds, bytes head, void *data, bint spins) except -2:
        cdef uint64_t data_size = 0 if record.data_size == NO_DATA else record.data_size, lowest = 0, number
        cdef uint64_t size = sizeof(Record) + record.holds_size + record.head_size + data_size + 7 & ~7
        cdef Handle directory = <Handle?>self.directory_for_links() if holds else None
        cdef int fd = directory.fileno() if holds else -1
        cdef int64_t start
        cdef Chunk chunk
        while True:
            if not self.has_room(spins):
                return 0
            record.key = self.settled_tail()
            number = record.key >> NUMBER_SHIFT
            if record.key & SHUT:
                return -1
            if self.is_topic and not record.key & WRITING and self.slowest(&lowest) == NULL:
                self.release(0)
                return number
            with cython.critical_section(self):
                chunk = self.writing
            if record.key & WRITING:
                self.grow(size, 0, load(&self.head.current), record.key)
            elif chunk is None or chunk.key != load(&self.head.current):
                chunk = <Chunk?>self.chunk_for(NO_DATA)
                with cython.critical_section(self):
                    self.writing = chunk
            elif (start := self.room_in(chunk, number, size)) < 0:
                if load(&self.head.tail) == record.key:
                    self.grow(size, chunk.size, chunk.key, 0)
            elif self.has_room(False) and compare_and_swap(&self.head.tail, record.key, record.key | WRITING):
                step()
                write_record(chunk.records + <uint64_t>start % chunk.size, &record, holds, head, data, data_size)
                store_release(&chunk.ends[(number + 1) % chunk.count], start + size)
                step()
                if holds:
                    self.add_holds(fd, holds, record.key)
                if compare_and_swap(&self.head.tail, record.key | WRITING, number + 1 << NUMBER_SHIFT):
                    break
                remove_holds(fd, self.segment, holds, record.holds_size, record.key, True)
        step()
        ring_bell(&self.head.message_bell)
        if self.drops or self.is_topic:
            self.release(0)
        return number + 1

    cdef int64_t room_in(self, Chunk chunk, uint64_t number, uint64_t size) noexcept:
        cdef int64_t start = chunk.room_for(number, load(&self.known_oldest), size)
        if start >= 0:
            return start
        cdef uint64_t oldest = self.oldest()
        store_release(&self.known_oldest, oldest)
        return chunk.room_for(number, oldest, size)

    def switch(self, Mapping mapping not None, Py_ssize_t size, bytes hold not None, uint64_t replaced, uint64_t stuck):
        cdef Handle directory = <Handle?>self.directory_for_links()
        cdef Chunk chunk = Chunk(mapping, 0, size, 0, 0)
        cdef uint64_t seen
        cdef int fd = directory.fileno()
        while True:
            seen = load(&self.head.tail) if stuck else self.settled_tail()
            if seen != stuck if stuck else seen & (WRITING | SHUT) or load(&self.head.current) != replaced:
                return False
            chunk.key = (seen & ~WRITING) + ONE_ATTEMPT
            if not chunk.key % FIRST_KEY:
                raise FormatError("a stored stream is damaged: thousands of writers in a row have not finished")
            if compare_and_swap(&self.head.tail, seen, chunk.key | WRITING):
                break
        step()
        if len(hold) != HOLD_LENGTH or add_hold(fd, self.segment, hold, chunk.key):
            compare_and_swap(&self.head.tail, chunk.key | WRITING, chunk.key | WRITING if stuck else seen)
            checked(-1)
        raise_to(&self.head.current, chunk.key)
        step()
        compare_and_swap(&self.head.tail, chunk.key | WRITING, chunk.key)
        with cython.critical_section(self):
            self.writing = chunk
        return True

    # Holds.

    cdef int add_holds(self, int directory, bytes holds, uint64_t key) except -1:
        """If that fails, the attempt is undone."""
        cdef Py_ssize_t offset
        if load(&self.head.held_until) <= load(&self.head.released):
            raise_to(&self.head.released, key >> NUMBER_SHIFT)
        raise_to(&self.head.held_until, (key >> NUMBER_SHIFT) + 1)
        for offset in range(0, len(holds) - HOLD_LENGTH + 1, HOLD_LENGTH):
            if add_hold(directory, self.segment, <char *>holds + offset, key):
                try:
                    checked(-1)
                finally:
                    remove_holds(directory, self.segment, holds, offset, key, True)
                    compare_and_swap(&self.head.tail, key | WRITING, key)
        return 0

    cdef inline bint has_record(self, Chunk chunk, uint64_t number) noexcept:
        """One that has been added."""
        if chunk is None or number < chunk.key >> NUMBER_SHIFT:
            return False
        return number < chunk.stop if chunk.stop else chunk.key == load(&self.head.current)

    cpdef int release(self, uint64_t mapped) except -1:
        cdef uint64_t number
        cdef Record record
        cdef char *holds
        cdef Chunk chunk
        cdef Handle directory = None
        cdef int fd
        try:
            while (number := load(&self.head.released)) < load(&self.head.held_until) and number < self.passed():
                with cython.critical_section(self):
                    chunk = self.releasing
                if not self.has_record(chunk, number):
                    chunk = <Chunk?>self.chunk_for(number)
                with cython.critical_section(self):
                    self.releasing = None if number + 1 == chunk.stop else chunk
                if (holds := chunk.find(number, &record)) != NULL and record.holds_size:
                    directory = directory or <Handle?>self.directory()
                    fd = directory.fileno()
                    remove_holds(fd, self.segment, holds, record.holds_size, record.key, number == mapped)
                compare_and_swap(&self.head.released, number, number + 1)
                step()
        # The caller has added or taken its message, and must not fail now. The next one tries again.
        except (Error, OSError):
            pass
        return 0


cdef inline void write_record(char *to, Record *record, char *holds, char *head, void *data, size_t size) noexcept:
    memcpy(to, record, sizeof(Record))
    memcpy(to + sizeof(Record), holds, record.holds_size)
    memcpy(to + sizeof(Record) + record.holds_size, head, record.head_size)
    if size:
        memcpy(to + sizeof(Record) + record.holds_size + record.head_size, data, size)


cdef class Reader:
    cdef readonly Ring ring
    cdef Cursor *cursor
    cdef Chunk chunk
    cdef Spinner spinner

    def __cinit__(self, Ring ring not None, size_t reader):
        self.ring, self.cursor = ring, ring.cursor_of(reader)

    cdef inline uint64_t next_number(self, uint64_t *cursor, uint64_t *tail) noexcept:
        cursor[0] = load(&self.cursor.number)
        tail[0] = load(&self.ring.head.tail) >> NUMBER_SHIFT
        return min(self.ring.unless_dropped(cursor[0], tail[0]), tail[0]) if cursor[0] else tail[0]

    def unread(self):
        cdef uint64_t cursor = 0, tail = 0, number = self.next_number(&cursor, &tail)
        return min(tail - number, self.ring.maxsize or NO_DATA)

    def dropped(self):
        cdef uint64_t cursor = 0, tail = 0, number = self.next_number(&cursor, &tail)
        return max(<int64_t>(number - load(&self.cursor.accounted)), 0) if self.ring.drops else 0

    def take(self, bint spins):
        cdef uint64_t cursor = 0, tail = 0, number
        cdef Record record
        cdef Chunk chunk
        cdef char *start
        while True:
            if (number := self.next_number(&cursor, &tail)) == tail:
                if spins and spin(&self.spinner, &self.ring.head.tail, tail, NUMBER_SHIFT):
                    continue
                self.ring.release(0)
                return None
            with cython.critical_section(self):
                chunk = self.chunk
            if not self.ring.has_record(chunk, number):
                chunk = <Chunk?>self.ring.chunk_for(number)
                with cython.critical_section(self):
                    self.chunk = chunk
            head = data = None
            if (start := chunk.find(number, &record)) != NULL:
                head = PyBytes_FromStringAndSize(start + record.holds_size, record.head_size)
                if record.data_size != NO_DATA:
                    data = PyByteArray_FromStringAndSize(start + record.holds_size + record.head_size, record.data_size)
            acquire_release_fence()
            step()
            if start == NULL or record.holds_size:
                if self.next_number(&cursor, &tail) == number:
                    return head, data, number
            elif self.claim(number):
                return head if data is None else (head, data, 0)

    cpdef bint claim(self, uint64_t number) except -1:
        cdef uint64_t cursor = 0, tail = 0
        cdef bint is_next = self.next_number(&cursor, &tail) == number < tail
        if not (is_next and compare_and_swap(&self.cursor.number, cursor, number + 1)):
            return False
        step()
        if self.ring.drops:
            fetch_add(&self.cursor.accounted, 1)
        elif self.ring.waits:
            ring_bell(&self.ring.head.room_bell)
        self.ring.release(number)
        return True
