# The table under a `Dict`. Writers take a lock, and readers take none.
#
# Entries are added at the *end* of a log, and never change. The *index* is a hash table of words, each of which has a
# key's hash and where its entry lies. So one store adds, replaces, moves or removes an entry. The index and the log's
# *chunks* are segments, the table's *parts*. Before one is dropped or used again the *epoch* is raised, and a reader
# that finds it changed looks again.
#
# The *hand* follows the end through the log. It passes dead entries, and moves live ones to the end. To make room, it
# evicts those that have not been read since it last came by. That is the CLOCK policy.
#
# The counts that go with a store are first written to the other of two *states*, and the *sequence* is made odd.
# Whoever finds it odd looks whether that store has happened. So a killed writer leaves the table as before or as after.

cdef enum:
    TABLE_LAYOUT = 3
    PARTS = 1024
    SPARES = 2
    # A word of the index, from its low bits: an offset in steps of 8, a part, whether it was read, and a hash.
    EMPTY = 0
    TOMBSTONE = 1
    PART_SHIFT = 24
    HASH_SHIFT = 35
    HASH_BITS = 64 - HASH_SHIFT
    # The index begins with the count of its words that are not empty.
    INDEX_START = 8
    SMALLEST_INDEX = 504
    # What an entry counts for beyond its own bytes: its share of an index that is a third full.
    INDEX_SHARE = 24
    SMALLEST_CHUNK = 16 << 10
    LARGEST_CHUNK = 8 << PART_SHIFT
    LARGEST_IN_LOG = 128 << 10
    # Limits to the work of one write: entries that are spared, and bytes that are passed for each that it adds.
    MOST_SPARED = 1024
    CLEANING_PACE = 32
    KEYS_IN_A_SCAN = 32

cdef enum:
    ABSENT, FOUND, STALE

cdef uint64_t WAS_READ = <uint64_t>1 << HASH_SHIFT - 1

cdef struct Part:
    unsigned char id[16]
    uint64_t size
    # For a chunk that is not the last.
    uint32_t end
    uint32_t next

cdef struct Spot:
    uint32_t part
    uint32_t offset

cdef struct State:
    uint64_t count
    uint64_t nbytes
    uint64_t evicted
    # The bytes from the hand to the end, and of those the live ones.
    uint64_t logged
    uint64_t live
    Spot hand
    Spot end
    uint32_t spares[SPARES]

cdef struct Change:
    uint64_t position
    uint64_t word
    # The holds of the values that come and go, if they are in segments.
    char added[HOLD_LENGTH]
    char removed[HOLD_LENGTH]

cdef struct TableHead:
    uint64_t layout
    uint64_t max_bytes
    uint64_t secret[2]
    uint64_t index
    uint64_t epoch
    uint64_t parts_dropped
    # Whether it may hold a segment that it does not use.
    uint64_t is_untidy
    uint64_t sequence
    State states[2]
    Change change
    Part parts[PARTS]

TABLE_SIZE = sizeof(TableHead)


@cython.final
@cython.no_gc
@cython.internal
cdef class View:
    """A part that this process has mapped."""
    cdef Mapping mapping
    cdef unsigned char[16] id
    cdef uint64_t size, capacity
    cdef uint64_t *words

    cdef inline uint64_t home_of(self, uint64_t word) noexcept nogil:
        return (word >> HASH_SHIFT) * self.capacity >> HASH_BITS

    cdef inline uint64_t after(self, uint64_t position) noexcept nogil:
        return 0 if position + 1 == self.capacity else position + 1

    cdef inline uint64_t distance(self, uint64_t start, uint64_t stop) noexcept:
        return stop - start if stop >= start else stop + self.capacity - start

    cdef char *entry_at(self, uint64_t offset, EntryHead *head) noexcept:
        """Its key, or NULL if no entry fits there."""
        if offset + sizeof(EntryHead) > self.size:
            return NULL
        memcpy(head, self.mapping.data + offset, sizeof(EntryHead))
        return self.mapping.data + offset + sizeof(EntryHead) if offset + size_of(head) <= self.size else NULL

    cdef void clear_tombstones(self, uint64_t position) noexcept:
        """Those up to there that lie on no key's way from its home, so that no reader can miss one."""
        cdef uint64_t word, steps, needed = 0
        for steps in range(self.capacity):
            if load(&self.words[self.after(position)]) == EMPTY:
                break
            position = self.after(position)
        for steps in range(self.capacity):
            if (word := load(&self.words[position])) == EMPTY:
                break
            if word != TOMBSTONE:
                needed = max(needed, 1 + self.distance(self.home_of(word), position))
            elif not needed:
                store_release(&self.words[position], EMPTY)
                self.words[-INDEX_START] -= self.words[-INDEX_START] > 0
                step()
            needed, position = needed and needed - 1, (position or self.capacity) - 1


@cython.final
@cython.no_gc
@cython.freelist(8)
@cython.internal
cdef class Search:
    """A key, and what was found. `position` is its word's, or where that would go."""
    cdef const char *key
    cdef uint64_t hash, position, word
    cdef int key_kind
    cdef size_t key_size
    cdef EntryHead head
    cdef char *value
    cdef View index, chunk
    cdef object owner

    cdef uint64_t nbytes(self) noexcept:
        return size_of(&self.head) + INDEX_SHARE + ((<Outside *>self.value).nbytes if self.is_outside() else 0)

    cdef inline bint is_outside(self) noexcept:
        return self.head.value_kind == IN_A_SEGMENT and self.head.value_size == sizeof(Outside)


cdef inline uint64_t word_for(uint64_t hash, Spot spot) noexcept:
    return hash >> HASH_SHIFT << HASH_SHIFT | <uint64_t>spot.part << PART_SHIFT | spot.offset >> 3


cdef inline uint64_t part_of(uint64_t word) noexcept:
    return (word >> PART_SHIFT) % PARTS


cdef inline uint64_t offset_of(uint64_t word) noexcept:
    return word % (1 << PART_SHIFT) * 8


cdef class TableReader:
    cdef readonly Mapping mapping
    cdef readonly uint64_t max_bytes
    cdef TableHead *head
    cdef list views
    cdef uint64_t known_dropped
    cdef object array_class
    # The head of the array that was last read, and its shape and dtype.
    cdef tuple last_layout
    cdef object __weakref__

    def __cinit__(self, Mapping mapping not None, array_class, *rest):
        self.array_class, self.last_layout = array_class, (None,)
        self.mapping, self.head, self.views = mapping, <TableHead *>mapping.at(0, sizeof(TableHead), 8), [None] * PARTS
        if self.head.layout != TABLE_LAYOUT:
            raise FormatError("a stored Dict is damaged, or is of a later release")
        self.max_bytes = self.head.max_bytes

    cdef View view_of(self, uint64_t part):
        """None if it has gone."""
        cdef View view = <View>self.views[part % PARTS]
        if view is not None and not memcmp(view.id, self.head.parts[part % PARTS].id, 16):
            return view
        cdef Part found = self.head.parts[part % PARTS]
        view = View.__new__(View)
        memcpy(view.id, found.id, 16)
        view.mapping = self.map_part((<char *>view.id)[:16].hex()) if found.size else None
        if view.mapping is None or not 8 * INDEX_START < found.size <= <uint64_t>view.mapping.size:
            return None
        view.size, view.capacity = found.size, found.size // 8 - INDEX_START
        view.words = <uint64_t *>view.mapping.data + INDEX_START
        self.views[part % PARTS] = view
        return view

    cdef int forget_dropped_parts(self) except -1:
        cdef uint64_t dropped = load(&self.head.parts_dropped), part
        cdef View view
        if dropped != load(&self.known_dropped):
            store_release(&self.known_dropped, dropped)
            for part in range(PARTS):
                if (view := <View>self.views[part]) is not None and memcmp(view.id, self.head.parts[part].id, 16):
                    self.views[part] = None
        return 0

    cdef Search search_for(self, key):
        cdef Encoded encoded = Encoded.__new__(Encoded)
        if type(key) is float or not encoded.take_simple(key):
            key = self.plain_key(key)
            if type(key) is tuple:
                encoded.take_parts(key)
            elif not encoded.take_simple(key):
                raise TypeError("it is no plain key")
        if encoded.size > MOST_KEY_BYTES:
            raise ValueError(f"a key has at most {<int>MOST_KEY_BYTES} bytes, and this one has {encoded.size}")
        cdef Search search = self.search_at(encoded.start, encoded.size, encoded.kind)
        search.owner = encoded
        return search

    cdef Search search_at(self, const char *key, size_t size, int kind):
        cdef Search search = Search.__new__(Search)
        search.key, search.key_size, search.key_kind = key, size, kind
        search.hash = siphash(self.head.secret[0] ^ kind, self.head.secret[1], key, size)
        return search

    cdef int find(self, Search search) except -1:
        cdef uint64_t word, looks, part = load(&self.head.index)
        cdef bint has_tombstone = False
        cdef char *key
        cdef View index = self.view_of(part) if part else None
        search.index = index
        if index is None:
            return STALE if part else ABSENT
        cdef uint64_t position = index.home_of(search.hash)
        for looks in range(index.capacity):
            word = load(&index.words[position])
            if word <= TOMBSTONE:
                if not has_tombstone:
                    search.position, search.word, has_tombstone = position, word, True
                if word == EMPTY:
                    return ABSENT
            elif word >> HASH_SHIFT == search.hash >> HASH_SHIFT:
                search.chunk = self.view_of(part_of(word))
                if search.chunk is None or (key := search.chunk.entry_at(offset_of(word), &search.head)) == NULL:
                    return STALE
                if search.head.key_kind == search.key_kind and search.head.key_size == search.key_size:
                    if not memcmp(key, search.key, search.key_size):
                        search.position, search.word, search.value = position, word, key + search.key_size
                        return FOUND
            position = index.after(position)
        return ABSENT if has_tombstone else STALE

    cdef bint is_unchanged(self, uint64_t epoch, int outcome) except -1:
        acquire_release_fence()
        step()
        if load(&self.head.epoch) != epoch:
            return False
        if outcome == STALE:
            raise self.damage()
        return True

    cdef void note_read(self, Search search) noexcept:
        if self.max_bytes and not search.word & WAS_READ:
            compare_and_swap(&search.index.words[search.position], search.word, search.word | WAS_READ)

    cdef object decode(self, int kind, copied):
        if kind < PICKLE:
            return decode_simple(kind, copied)
        if kind != ARRAY or type(copied) is not tuple:
            return self.value_of(kind, copied)
        with cython.critical_section(self):
            layout = self.last_layout
        if layout[0] != (<tuple>copied)[0]:
            layout = ((<tuple>copied)[0], *self.layout_of((<tuple>copied)[0]))
            with cython.critical_section(self):
                self.last_layout = layout
        return self.array_class(layout[1], layout[2], (<tuple>copied)[1])

    def get(self, key, default):
        cdef Search search = self.search_for(key)
        cdef uint64_t epoch
        cdef int outcome
        self.forget_dropped_parts()
        missing = None
        while True:
            epoch = load(&self.head.epoch)
            if (outcome := self.find(search)) == FOUND:
                step()
                copied = copy_out(search.head.value_kind, search.value, search.head.value_size)
            if not self.is_unchanged(epoch, outcome):
                continue
            if outcome == ABSENT:
                return default
            self.note_read(search)
            if not search.is_outside():
                return self.decode(search.head.value_kind, copied)
            if (mapping := self.map_value(copied)) is not None:
                return self.decode(IN_A_SEGMENT, mapping)
            # Unless it is lost, it has just been replaced or removed.
            if copied == missing:
                raise self.damage()
            missing = copied

    def has(self, key):
        cdef Search search = self.search_for(key)
        cdef uint64_t epoch
        cdef int outcome
        while True:
            epoch = load(&self.head.epoch)
            if self.is_unchanged(epoch, outcome := self.find(search)):
                return outcome == FOUND

    def scan(self, uint64_t low):
        cdef uint64_t epoch, high, part
        self.forget_dropped_parts()
        while True:
            epoch, found = load(&self.head.epoch), {}
            if not (part := load(&self.head.index)):
                return [], None
            index = self.view_of(part)
            high = low + (1 if index is None else 1 + (<uint64_t>KEYS_IN_A_SCAN << HASH_BITS) // index.capacity)
            high = min(high, 1 << HASH_BITS)
            if self.is_unchanged(epoch, STALE if index is None else self.copy_keys(index, low, high, found)):
                return [decode_simple(kind, key) for kind, key in found], None if high >> HASH_BITS else high

    cdef int copy_keys(self, View index, uint64_t low, uint64_t high, dict found) except -1:
        """Those with a hash in that range. They lie from the first one's home to the gap after the last one's."""
        cdef uint64_t position = index.home_of(low << HASH_SHIFT), looks, word
        cdef uint64_t least = index.home_of(high - 1 << HASH_SHIFT) - position
        cdef EntryHead head
        cdef char *key
        for looks in range(index.capacity):
            if (word := load(&index.words[position])) == EMPTY and looks >= least:
                break
            if word > TOMBSTONE and low <= word >> HASH_SHIFT < high:
                if (chunk := self.view_of(part_of(word))) is None:
                    return STALE
                if (key := chunk.entry_at(offset_of(word), &head)) == NULL or head.key_kind > LONG_INTEGER:
                    return STALE
                found[head.key_kind, copy_out(head.key_kind, key, head.key_size)] = None
            position = index.after(position)
        return FOUND

    cdef int has_happened(self) except -2:
        """The store that an odd sequence announces. -1 if the index has gone."""
        cdef uint64_t position = self.head.change.position
        if (index := self.view_of(load(&self.head.index))) is None or position >= index.capacity:
            return -1
        return not (load(&index.words[position]) ^ self.head.change.word) & ~WAS_READ

    def counts(self):
        cdef uint64_t sequence
        cdef int has_happened
        cdef State state
        while True:
            sequence = load(&self.head.sequence)
            has_happened = self.has_happened() if sequence & 1 else 0
            state = self.head.states[(sequence >> 1) + (has_happened > 0) & 1]
            acquire_release_fence()
            if load(&self.head.sequence) == sequence:
                return min(state.count, <uint64_t>1 << HASH_BITS), state.nbytes, state.evicted


cdef class Table(TableReader):
    cdef Lock lock
    cdef bytes segment
    cdef readonly Py_ssize_t largest_in_log

    def __cinit__(self, Mapping mapping, array_class, str segment not None, Lock lock not None):
        self.segment, self.lock, self.largest_in_log = segment.encode(), lock, LARGEST_IN_LOG
        if self.max_bytes:
            # So that what is wasted at the end of each chunk stays small beside the limit.
            self.largest_in_log = min(max(<Py_ssize_t>(self.max_bytes // 512), SMALLEST_CHUNK // 4), LARGEST_IN_LOG)

    @staticmethod
    def lay_out(Mapping mapping not None, uint64_t max_bytes, uint64_t first, uint64_t second):
        cdef TableHead *head = <TableHead *>mapping.at(0, sizeof(TableHead), 8)
        head.layout, head.max_bytes, head.secret[0], head.secret[1] = TABLE_LAYOUT, max_bytes, first, second

    # What a writer is asked to do. A value is removed only once it has been read, since unpickling it may fail.

    cpdef put(self, key, value, bint keeps_old, bint returns):
        cdef Search search = self.search_for(key)
        cdef Encoded encoded = Encoded.__new__(Encoded)
        if not encoded.take_simple(value) or encoded.size > self.largest_in_log:
            encoded.take_parts(self.parts_of(value))
        if encoded.size + encoded.view.len > LARGEST_IN_LOG + 256:
            raise ValueError("it is too large for the log")
        cdef EntryHead head = EntryHead(encoded.size + encoded.view.len, search.key_size, search.key_kind, encoded.kind)
        cdef uint64_t nbytes = size_of(&head) + INDEX_SHARE
        if encoded.kind == IN_A_SEGMENT:
            nbytes += (<Outside *>encoded.start).nbytes
        if self.max_bytes and nbytes > self.max_bytes:
            raise self.too_large(nbytes)
        turns = self.lock.take_both()
        try:
            self.recover()
            if self.is_there(search) and keeps_old:
                self.note_read(search)
                result = self.copy_value(search)
            else:
                self.add(search, &head, encoded, nbytes)
                result = self.copy_value(search) if returns and self.is_there(search) else None
                self.clean_up(size_of(&head))
        finally:
            leave_both(turns)
        return None if result is None else self.decode(result[0], result[1])

    def update(self, items):
        for key, value in items:
            self.put(key, value, False, False)
            PyErr_CheckSignals()

    def pop(self, key, default, bint returns):
        cdef Search search = self.search_for(key)
        turns = self.lock.take_both()
        try:
            self.recover()
            if not self.is_there(search):
                return default
            return self.take_out(search, returns)
        finally:
            leave_both(turns)

    def pop_oldest(self, bint returns):
        cdef Search search
        turns = self.lock.take_both()
        try:
            self.recover()
            if not self.state().count:
                return None
            while (search := self.live_at_hand()) is None:
                pass
            key = copy_out(search.key_kind, <char *>search.key, search.key_size)
            return decode_simple(search.key_kind, key), self.take_out(search, returns)
        finally:
            leave_both(turns)

    cdef object take_out(self, Search search, bint returns):
        value = self.decode(search.head.value_kind, self.copy_value(search)[1]) if returns else None
        self.remove(search, False)
        self.clean_up(size_of(&search.head))
        return value

    cdef bint is_there(self, Search search) except -1:
        cdef int outcome = self.find(search)
        if outcome == STALE:
            raise self.damage()
        return outcome == FOUND

    cdef tuple copy_value(self, Search search):
        copied = copy_out(search.head.value_kind, search.value, search.head.value_size)
        if search.is_outside() and (copied := self.map_value(copied)) is None:
            raise self.damage()
        return search.head.value_kind, copied

    # States.

    cdef inline State *state(self) noexcept:
        return &self.head.states[self.head.sequence >> 1 & 1]

    cdef inline State *begin(self) noexcept:
        cdef State *following = &self.head.states[(self.head.sequence >> 1) + 1 & 1]
        # A reader that sees any of this must also see the sequence that made it the other state.
        acquire_release_fence()
        following[0] = self.state()[0]
        self.head.change.added[0] = self.head.change.removed[0] = 0
        return following

    cdef inline void advance(self, uint64_t steps) noexcept:
        step()
        store_release(&self.head.sequence, self.head.sequence + steps)
        step()

    cdef int commit(self, Search search, uint64_t word) except -1:
        """The following state, with the store that goes with it."""
        cdef Change *change = &self.head.change
        cdef Handle directory = <Handle?>self.directory_for_links() if change.added[0] or change.removed[0] else None
        change.position, change.word = search.position, word
        self.advance(1)
        if change.added[0] and add_hold(directory.fileno(), self.segment, change.added, 0):
            raise self.link_error(errno)
        store_release(&search.index.words[search.position], word)
        step()
        if change.removed[0]:
            remove_holds(directory.fileno(), self.segment, change.removed, HOLD_LENGTH, 0, False)
        self.advance(1)
        return 0

    cdef int recover(self) except -1:
        """Finish or undo what the last writer has left."""
        cdef int has_happened
        cdef char *hold
        self.forget_dropped_parts()
        if self.head.sequence & 1:
            if (has_happened := self.has_happened()) < 0:
                raise self.damage()
            hold = &self.head.change.removed[0] if has_happened else &self.head.change.added[0]
            if hold[0]:
                directory = <Handle?>self.directory_for_links()
                remove_holds(directory.fileno(), self.segment, hold, HOLD_LENGTH, 0, False)
            self.advance(1 if has_happened else 3)
        return 0

    # Entries.

    cdef int add(self, Search search, EntryHead *head, Encoded value, uint64_t nbytes) except -1:
        cdef bint replaces = search.index is not None and search.word > TOMBSTONE
        cdef uint64_t freed = search.nbytes() if replaces else 0, size = size_of(head), spared = 0
        cdef uint64_t sequence = self.head.sequence
        while self.max_bytes and self.state().nbytes - freed + nbytes > self.max_bytes:
            if (oldest := self.live_at_hand()) is None:
                continue
            if replaces and oldest.position == search.position or oldest.word & WAS_READ and spared < MOST_SPARED:
                self.move(oldest, 0)
                spared += 1
            else:
                self.remove(oldest, True)
        if not replaces and self.is_crowded(search.index):
            self.rebuild_index()
        cdef View chunk = self.chunk_with_room(size)
        if sequence != self.head.sequence:
            self.is_there(search)
        cdef State *state = self.begin()
        cdef uint64_t word = word_for(search.hash, state.end) | (search.word & WAS_READ if replaces else 0)
        cdef char *entry = chunk.mapping.data + state.end.offset
        memcpy(entry, head, sizeof(EntryHead))
        memcpy(entry + sizeof(EntryHead), search.key, search.key_size)
        value.write(entry + sizeof(EntryHead) + search.key_size)
        if value.kind == IN_A_SEGMENT:
            memcpy(self.head.change.added, (<Outside *>value.start).hold, HOLD_LENGTH)
        if replaces:
            self.subtract(state, search)
        else:
            search.index.words[-INDEX_START] += search.word == EMPTY
        state.count, state.nbytes, state.live = state.count + 1, state.nbytes + nbytes, state.live + size
        state.logged, state.end.offset = state.logged + size, state.end.offset + size
        return self.commit(search, word)

    cdef void subtract(self, State *state, Search search) noexcept:
        state.count, state.nbytes = state.count - 1, state.nbytes - search.nbytes()
        state.live -= size_of(&search.head)
        if search.is_outside():
            memcpy(self.head.change.removed, (<Outside *>search.value).hold, HOLD_LENGTH)

    cdef int remove(self, Search search, bint is_evicted) except -1:
        cdef State *state = self.begin()
        self.subtract(state, search)
        state.evicted += is_evicted
        if search.word & ~WAS_READ == word_for(search.hash, state.hand):
            state.hand.offset += size_of(&search.head)
            state.logged -= size_of(&search.head)
        self.commit(search, TOMBSTONE)
        search.index.clear_tombstones(search.position)
        return 0

    cdef int move(self, Search search, uint64_t was_read) except -1:
        """From the hand to the end."""
        cdef uint64_t size = size_of(&search.head)
        cdef View chunk = self.chunk_with_room(size)
        cdef State *state = self.begin()
        cdef uint64_t word = word_for(search.hash, state.end) | was_read
        memcpy(chunk.mapping.data + state.end.offset, search.key - sizeof(EntryHead), size)
        state.hand.offset, state.end.offset = state.hand.offset + size, state.end.offset + size
        return self.commit(search, word)

    cdef Search live_at_hand(self):
        """Or None, after the hand has passed a dead entry or left a chunk."""
        cdef State *state = self.state()
        cdef Spot hand = state.hand
        cdef Part *part = &self.head.parts[hand.part % PARTS]
        cdef EntryHead head
        cdef char *key
        if hand.part != state.end.part and hand.offset >= part.end:
            self.leave_chunk()
            return None
        cdef View chunk = self.view_of(hand.part)
        if chunk is None or (key := chunk.entry_at(hand.offset, &head)) == NULL or size_of(&head) > state.logged:
            raise self.damage()
        cdef Search search = self.search_at(key, head.key_size, head.key_kind)
        if self.is_there(search) and search.word & ~WAS_READ == word_for(search.hash, hand):
            return search
        state = self.begin()
        state.hand.offset, state.logged = hand.offset + size_of(&head), state.logged - size_of(&head)
        self.advance(2)
        return None

    cdef int clean_up(self, uint64_t size) except -1:
        """Give back memory, in proportion to the bytes that have just been added or removed."""
        cdef int64_t left = CLEANING_PACE * size
        cdef State *state
        cdef View index
        try:
            while left > 0 and self.has_waste(state := self.state()):
                if state.hand.part == state.end.part and self.is_oversize(state.hand.part):
                    self.begin_chunk(0)
                left -= self.state().logged
                if (oldest := self.live_at_hand()) is not None:
                    self.move(oldest, oldest.word & WAS_READ)
                    left -= size_of(&oldest.head)
                left += self.state().logged
            index = self.view_of(self.head.index)
            if index is not None and self.is_sparse(index):
                self.rebuild_index()
            if self.head.is_untidy:
                self.tidy(self.parts_in_use())
                self.head.is_untidy = False
        # The write itself has worked. The next one goes on from here.
        except (Error, OSError):
            pass
        return 0

    cdef bint has_waste(self, State *state) noexcept:
        cdef uint64_t allowed = state.live // 2
        if self.max_bytes:
            allowed = min(allowed, self.max_bytes // 12 + self.max_bytes - min(state.nbytes, self.max_bytes))
        return state.logged - state.live > allowed + SMALLEST_CHUNK or self.is_oversize(state.hand.part)

    # Parts.

    cdef inline bint is_oversize(self, uint64_t part) noexcept:
        return self.head.parts[part % PARTS].size > self.state().live // 16 + HUGE_PAGE

    cdef View chunk_with_room(self, uint64_t size):
        cdef Spot end = self.state().end
        cdef View chunk = self.view_of(end.part) if end.part else None
        if chunk is None and end.part:
            raise self.damage()
        if chunk is None or end.offset + size > chunk.size:
            self.begin_chunk(size)
            if (chunk := self.view_of(self.state().end.part)) is None or size > chunk.size:
                raise self.damage()
        return chunk

    cdef int begin_chunk(self, uint64_t size) except -1:
        cdef uint64_t wanted = min(max(self.state().live // 64, 8 * size, <uint64_t>SMALLEST_CHUNK), LARGEST_CHUNK)
        cdef uint64_t part = 0, spare, was_untidy = self.head.is_untidy
        cdef uint32_t[SPARES] spares = self.state().spares
        for spare in range(SPARES):
            if self.head.parts[spares[spare] % PARTS].size < wanted // 2 or self.is_oversize(spares[spare]):
                was_untidy, spares[spare] = was_untidy or spares[spare], 0
            elif not part:
                part, spares[spare] = spares[spare] % PARTS, 0
        if part:
            self.head.is_untidy = was_untidy != 0
            fetch_add(&self.head.epoch, 1)
        else:
            part = self.add_part(wanted + -wanted % PAGE, False)
        cdef State *state = self.begin()
        if state.end.part:
            self.head.parts[state.end.part % PARTS].end = state.end.offset
            self.head.parts[state.end.part % PARTS].next = part
        else:
            state.hand = Spot(part, 0)
        state.end, state.spares = Spot(part, 0), spares
        self.advance(2)
        self.head.is_untidy = was_untidy != 0
        return 0

    cdef int leave_chunk(self) except -1:
        cdef State *state = self.begin()
        cdef uint32_t left = state.hand.part, spare
        state.hand = Spot(self.head.parts[left % PARTS].next, 0)
        if state.hand.part == left or not state.hand.part:
            raise self.damage()
        for spare in range(SPARES):
            if not state.spares[spare]:
                state.spares[spare], left = left, 0
            if self.is_oversize(state.spares[spare]):
                state.spares[spare], self.head.is_untidy = 0, True
        if left:
            self.head.is_untidy = True
        self.advance(2)
        return 0

    cdef uint64_t add_part(self, uint64_t size, bint is_zeroed) except 0:
        cdef uint64_t part = 1
        while part < PARTS and self.head.parts[part].size:
            part += 1
        if part == PARTS:
            raise self.too_many()
        self.head.is_untidy = True
        step()
        mapping = self.new_part(size, is_zeroed)
        cdef bytes identity = bytes.fromhex(mapping.id)
        memcpy(self.head.parts[part].id, <char *>identity, min(len(identity), 16))
        store_release(&self.head.parts[part].size, size)
        step()
        if self.view_of(part) is None:
            raise self.damage()
        return part

    cdef set parts_in_use(self):
        """Their ids. All others are forgotten."""
        cdef State *state = self.state()
        cdef uint64_t part = state.hand.part
        used = {self.head.index, state.end.part, state.spares[0], state.spares[1]}
        while part not in used:
            used.add(part)
            part = self.head.parts[part % PARTS].next
        fetch_add(&self.head.epoch, 1)
        for part in range(PARTS):
            if self.head.parts[part].size and part not in used:
                store_release(&self.head.parts[part].size, 0)
                memset(self.head.parts[part].id, 0, 16)
                step()
        fetch_add(&self.head.parts_dropped, 1)
        self.forget_dropped_parts()
        return {(<char *>self.head.parts[<uint64_t>each % PARTS].id)[:16].hex() for each in used}

    cdef bint is_crowded(self, View index) noexcept:
        if index is None or 3 * (self.state().count + 1) > 2 * index.capacity:
            return True
        return 8 * index.words[-INDEX_START] > 7 * index.capacity

    cdef bint is_sparse(self, View index) noexcept:
        cdef uint64_t count = self.state().count
        if self.max_bytes and 8 * index.capacity > INDEX_SHARE * count + self.max_bytes // 32 + 8 * SMALLEST_INDEX:
            return True
        return index.capacity > max(8 * count, <uint64_t>SMALLEST_INDEX)

    cdef int rebuild_index(self) except -1:
        cdef uint64_t capacity = max(3 * self.state().count, <uint64_t>SMALLEST_INDEX), position, old_position, word
        if capacity >> HASH_BITS + 1:
            raise self.too_many()
        cdef View old = self.view_of(self.head.index) if self.head.index else None
        if old is None and self.head.index:
            raise self.damage()
        cdef uint64_t part = self.add_part(8 * (INDEX_START + capacity), True)
        cdef View new = self.view_of(part)
        with nogil:
            for old_position in range(0 if old is None else old.capacity):
                if (word := load(&old.words[old_position])) > TOMBSTONE and new.words[-INDEX_START] < capacity - 1:
                    position = new.home_of(word)
                    while new.words[position]:
                        position = new.after(position)
                    new.words[position] = word
                    new.words[-INDEX_START] += 1
        step()
        store_release(&self.head.index, part)
        # So that `add` looks for its key again.
        self.begin()
        self.advance(2)
        return 0
