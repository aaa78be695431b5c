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
