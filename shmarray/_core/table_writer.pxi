# Changing a dict's table, whose layout and readers are in `table.pxi`.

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
