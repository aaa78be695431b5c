# A replay buffer's records. Writers take a lock. Samplers, and those who update priorities, take none.
#
# A record's id counts those before it. There is one row more than the capacity, so a writer fills a row that has no
# record, and adds it by raising the *count*. A sampler's copy is good if the count has not reached its row again.
#
# A row begins with its record's first weight. Anybody who finds the count ahead of the tree moves that to its leaf.

cdef enum:
    REPLAY_LAYOUT = 4
    AT_ONCE = 256
    JOURNALS = 16

cdef struct ReplayHead:
    uint64_t layout
    uint64_t capacity
    double alpha
    uint64_t chunks
    uint64_t row_size
    uint64_t unused[3]
    uint64_t count
    # The records before this id have their leaves.
    uint64_t in_tree
    uint64_t largest_weight
    uint64_t rest_of_line[5]
    # Whoever updates priorities takes a journal with its token, and lists the leaves there, so that others can finish.
    uint64_t updaters[JOURNALS]
    uint64_t journals[JOURNALS][AT_ONCE]
    Group top[FAN * FAN * FAN + FAN * FAN + FAN + 1]
    # Of the segment with the schema, and of the chunks.
    char ids[1 + MOST_CHUNKS][ID_LENGTH]

REPLAY_SIZE, REPLAY_IDS_AT = sizeof(ReplayHead), sizeof(ReplayHead) - (1 + MOST_CHUNKS) * ID_LENGTH
COUNTS_SIZE = 9 * 8 + 2 * sizeof(State)
cdef double LARGEST_WEIGHT = 1e280


def counts_in(bytes start not None):
    """It leaves out a write that is under way."""
    cdef TableHead *table = <TableHead *><char *>start
    cdef ReplayHead *replay = <ReplayHead *><char *>start
    if len(start) < COUNTS_SIZE or table.layout not in (TABLE_LAYOUT, REPLAY_LAYOUT):
        raise FormatError("a stored container is damaged, or is of a later release")
    if table.layout == REPLAY_LAYOUT:
        return min(replay.count, replay.capacity), min(replay.count, replay.capacity) * replay.row_size, None
    cdef State *state = &table.states[table.sequence >> 1 & 1]
    return state.count, state.nbytes, state.evicted


@cython.final
cdef class Field:
    cdef object dtype, array_class, scalar_class
    cdef tuple shape
    cdef Py_ssize_t size
    cdef char letter

    def __cinit__(self, array_class, dtype, tuple shape not None, Py_ssize_t size):
        self.array_class, self.dtype, self.shape, self.size = array_class, dtype, shape, size
        if not shape and dtype.isbuiltin == 1 and dtype.kind in "biufc":
            self.scalar_class, self.letter = dtype.type, ord(dtype.char)

    cdef object bytes_of(self, value):
        """Something with its bytes, or None unless it plainly fits."""
        cdef double wide
        cdef float narrow
        cdef int64_t number
        cdef int overflow = 0
        if type(value) is self.array_class:
            fits = value.dtype is self.dtype and value.shape == self.shape and value.flags.c_contiguous
            return value if fits else None
        if type(value) is float and self.letter in b"df":
            narrow = wide = value
            if self.letter == b"d":
                return (<char *>&wide)[:8]
            return (<char *>&narrow)[:4] if -INFINITY < narrow < INFINITY else None
        if type(value) is int and self.letter in b"lq" and self.size == 8:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            return None if overflow else (<char *>&number)[:8]
        if type(value) is bool and self.letter == b"?":
            return b"\1" if value else b"\0"
        return value if type(value) is self.scalar_class else None


cdef bint flatten_into(list found, plan, value) except -1:
    cdef Py_ssize_t index
    if type(plan) is Field:
        found.append(data := (<Field>plan).bytes_of(value))
        return data is not None
    kind, keys, children = <tuple?>plan
    if type(value) is not kind or len(value) != len(<tuple?>children):
        return False
    for index in range(len(<tuple>children)):
        child = value[index] if keys is None else (<dict?>value).get((<tuple?>keys)[index])
        if not flatten_into(found, (<tuple>children)[index], child):
            return False
    return True


def flatten(plan, record):
    found = []
    return found if flatten_into(found, plan, record) else None


@cython.final
@cython.no_gc
@cython.internal
cdef class Columns:
    """For each field, the bytes of some records."""
    cdef Py_buffer *views
    cdef Py_ssize_t taken

    def __cinit__(self, list arrays not None, tuple sizes not None, Py_ssize_t count, int flags):
        self.views = <Py_buffer *>PyMem_Calloc(len(sizes) + 1, sizeof(Py_buffer))
        if self.views == NULL or len(arrays) != len(sizes):
            raise MemoryError if self.views == NULL else ValueError("there must be an array for each field")
        for size in sizes:
            PyObject_GetBuffer(arrays[self.taken], &self.views[self.taken], flags)
            self.taken += 1
            if self.views[self.taken - 1].len != count * <Py_ssize_t>size:
                raise ValueError("an array has another size than its field")
            self.views[self.taken - 1].itemsize = size

    def __dealloc__(self):
        for index in range(self.taken):
            PyBuffer_Release(&self.views[index])
        PyMem_Free(self.views)

    cdef inline void copy(self, size_t index, char *row, bint is_to_row) noexcept nogil:
        cdef Py_ssize_t field, size
        for field in range(self.taken):
            size = self.views[field].itemsize
            if is_to_row:
                memcpy(row, <char *>self.views[field].buf + index * size, size)
            else:
                memcpy(<char *>self.views[field].buf + index * size, row, size)
            row += size


cdef class Replay(Participant):
    cdef readonly Mapping mapping
    cdef readonly uint64_t capacity
    cdef readonly double alpha
    cdef Lock lock
    cdef ReplayHead *head
    # The bytes of each field, once the first record has fixed them.
    cdef tuple sizes
    cdef uint64_t row_size, rows_at, mapped
    cdef Tree tree
    cdef list chunks

    def __cinit__(self, Mapping mapping not None, Lock lock not None):
        self.mapping, self.lock, self.head = mapping, lock, <ReplayHead *>mapping.at(0, sizeof(ReplayHead), 8)
        self.capacity, self.alpha, self.chunks = self.head.capacity, self.head.alpha, [None] * MOST_CHUNKS
        if self.head.layout != REPLAY_LAYOUT or not 0 < self.capacity < <uint64_t>1 << 40:
            raise FormatError("a stored ReplayBuffer is damaged, or is of a later release")
        self.tree.top[0] = self.head.top
        for level in range(1, TOP_LEVELS):
            self.tree.top[level] = self.tree.top[level - 1] + <int>(MOST_CHUNKS >> 3 * level)

    @staticmethod
    def lay_out(Mapping mapping not None, uint64_t capacity, double alpha, uint64_t first_id, double largest_weight):
        cdef ReplayHead *head = <ReplayHead *>mapping.at(0, sizeof(ReplayHead), 8)
        head.layout, head.capacity, head.alpha = REPLAY_LAYOUT, capacity, alpha
        head.count, head.in_tree, head.largest_weight = first_id, first_id, as_bits(largest_weight)

    @property
    def count(self):
        return load(&self.head.count)

    @property
    def largest_weight(self):
        return as_real(load(&self.head.largest_weight))

    @property
    def parts(self):
        return min(load(&self.head.chunks), <uint64_t>1 + MOST_CHUNKS)

    def add_part(self):
        fetch_add(&self.head.chunks, 1)
        step()

    def set_sizes(self, tuple sizes not None):
        cdef uint64_t row_size = sum(sizes), rows_at = 0
        cdef int depth = 1, level
        row_size += 8 + -row_size % 8
        # Large enough for huge pages to pay, unless one chunk is all.
        while <uint64_t>1 << 3 * depth <= self.capacity and (
            row_size << 3 * depth < HUGE_PAGE or self.capacity >> 3 * depth >= MOST_CHUNKS
        ):
            depth += 1
        for level in range(depth if self.alpha else 0):
            self.tree.level_at[level] = rows_at
            rows_at += (<uint64_t>1 << 3 * (depth - level)) * (16 if level else 8)
        self.tree.depth, self.row_size, self.rows_at, self.head.row_size = depth, row_size, rows_at, row_size
        with cython.critical_section(self):
            self.sizes = self.sizes or sizes

    def size_of_chunk(self, uint64_t chunk):
        cdef int shift = 3 * self.tree.depth
        if chunk << shift > self.capacity:
            raise FormatError("a stored ReplayBuffer is damaged: it has too many chunks")
        cdef uint64_t rows = min(<uint64_t>1 << shift, self.capacity + 1 - (chunk << shift))
        return self.rows_at, self.rows_at + rows * self.row_size

    cdef int map_chunks(self) except -1:
        cdef uint64_t chunk
        cdef Mapping mapping
        if self.sizes is None:
            raise ValueError("it has no schema yet")
        for chunk in range(load(&self.mapped), max(min(load(&self.head.chunks), <uint64_t>1 + MOST_CHUNKS), 1) - 1):
            mapping = <Mapping?>self.map_part(1 + chunk)
            mapping.at(0, self.size_of_chunk(chunk)[1])
            with cython.critical_section(self):
                if self.chunks[chunk] is None:
                    self.chunks[chunk] = mapping
                    store_release(<uint64_t *>&self.tree.chunks[chunk], <uintptr_t>mapping.data)
            raise_to(&self.mapped, chunk + 1)
        return 0

    cdef inline char *row_of(self, uint64_t id) noexcept nogil:
        """NULL if its chunk is not mapped."""
        cdef uint64_t row = id % (self.capacity + 1), shift = 3 * self.tree.depth
        cdef char *chunk = <char *>load(<uint64_t *>&self.tree.chunks[row >> shift])
        return NULL if chunk == NULL else chunk + self.rows_at + (row - (row >> shift << shift)) * self.row_size

    cdef inline uint64_t *leaf_of(self, uint64_t id) noexcept nogil:
        cdef Group *group = group_at(&self.tree, 0, id % self.capacity // FAN)
        return NULL if group == NULL else &group.sums[id % self.capacity % FAN]

    cdef inline uint64_t lap_of(self, uint64_t id) noexcept nogil:
        return 1 + id // self.capacity % (LAPS - 1)

    cdef inline uint64_t leaf_for(self, uint64_t id, double weight) noexcept nogil:
        return weight_in(as_bits(weight) + LAPS // 2) | self.lap_of(id)

    cdef void catch_up(self) noexcept nogil:
        """Give the latest records their leaves."""
        cdef uint64_t id, old
        cdef uint64_t *leaf
        cdef char *row
        while (id := load(&self.head.in_tree)) < load(&self.head.count):
            if (leaf := self.leaf_of(id)) == NULL or (row := self.row_of(id)) == NULL:
                break
            old, weight = load(leaf), as_real(load(<uint64_t *>row))
            # Looked at again, since the row may by now be a later record's.
            if old % LAPS != self.lap_of(id) and load(&self.head.in_tree) == id:
                raise_to(&self.head.largest_weight, as_bits(weight))
                if not compare_and_swap(leaf, old, self.leaf_for(id, weight)):
                    continue
                step()
            refresh_above(&self.tree, 0, id % self.capacity)
            compare_and_swap(&self.head.in_tree, id, id + 1)

    cdef int finish_updates(self) except -1:
        """Those of others, who may be stopped or dead."""
        cdef uint64_t[AT_ONCE] updated
        cdef uint64_t token, journal, index
        cdef bint is_alive
        for journal in range(JOURNALS):
            if token := load(&self.head.updaters[journal]):
                is_alive = (<Presence?>self.presence()).is_alive(token)
                self.map_chunks()
                for index in range(AT_ONCE):
                    updated[index] = load(&self.head.journals[journal][index]) % self.capacity
                refresh_above_leaves(&self.tree, updated, AT_ONCE)
                if not is_alive:
                    compare_and_swap(&self.head.updaters[journal], token, 0)
        return 0

    cdef int take_journal(self) except -1:
        cdef uint64_t token = self.own_token()
        cdef int journal
        while True:
            for journal in range(JOURNALS):
                if not load(&self.head.updaters[journal]) and compare_and_swap(&self.head.updaters[journal], 0, token):
                    return journal
            self.finish_updates()
            with nogil:
                unistd.usleep(100)
            PyErr_CheckSignals()

    cdef inline double weight_for(self, double priority) except -1:
        if not 0 <= priority < INFINITY:
            raise ValueError(f"a priority must be finite and not negative, not {priority}")
        cdef double weight = pow(priority + 0.0, self.alpha)
        if weight > LARGEST_WEIGHT:
            raise ValueError(f"the priority {priority} is too large for its power to be added up")
        return weight

    def weigh(self, double[::1] priorities):
        cdef Py_ssize_t index
        for index in range(priorities.shape[0]):
            priorities[index] = self.weight_for(priorities[index])

    def add(self, list fields, priority):
        cdef double weight = -1 if priority is None else self.weight_for(priority)
        self.add_rows(Columns(fields, self.sizes, 1, PyBUF_SIMPLE), 1, NULL if weight < 0 else &weight)

    def extend(self, list fields, Py_ssize_t count, const double[::1] weights):
        if weights is not None and weights.shape[0] != count:
            raise ValueError("there must be a weight for each record")
        if count:
            columns = Columns(fields, self.sizes, count, PyBUF_SIMPLE)
            self.add_rows(columns, count, NULL if weights is None else <double *>&weights[0])

    cdef int add_rows(self, Columns columns, size_t count, const double *weights) except -1:
        cdef size_t index
        cdef uint64_t first, last, chunk
        turns = self.lock.take_both()
        try:
            first = load(&self.head.count)
            last = min(first + count - 1, self.capacity) >> 3 * self.tree.depth
            # All the room first, so that a full store refuses all of them.
            if load(&self.mapped) <= last:
                for chunk in range(max(load(&self.head.chunks), 1) - 1, last + 1):
                    self.new_chunk(chunk)
                self.map_chunks()
            if count * self.row_size < WORTH_RELEASING:
                for index in range(count):
                    self.add_row(columns, index, first + index, weights)
            else:
                with nogil:
                    for index in range(count):
                        self.add_row(columns, index, first + index, weights)
        finally:
            leave_both(turns)
        return 0

    cdef inline void add_row(self, Columns columns, size_t index, uint64_t id, const double *weights) noexcept nogil:
        cdef char *row = self.row_of(id)
        if self.alpha and load(&self.head.in_tree) < id:
            self.catch_up()
        cdef double weight = weights[index] if weights != NULL else as_real(load(&self.head.largest_weight)) or 1.0
        # A sampler that sees any of this must also see the count that has freed the row.
        acquire_release_fence()
        store_release(<uint64_t *>row, as_bits(weight))
        columns.copy(index, row + 8, True)
        step()
        store_release(&self.head.count, id + 1)
        step()
        if self.alpha:
            self.catch_up()

    def update(self, const int64_t[::1] ids, const double[::1] weights):
        cdef Py_ssize_t index, count = ids.shape[0]
        cdef uint64_t added = load(&self.head.count)
        cdef int journal
        if weights.shape[0] != count:
            raise ValueError("there must be a weight for each id")
        for index in range(count):
            if <uint64_t>ids[index] >= added:
                raise ValueError(f"no record has had the id {ids[index]}")
        if count and self.alpha:
            self.map_chunks()
            journal = self.take_journal()
            with nogil, cython.boundscheck(False):
                self.catch_up()
                index = 0
                while index < count:
                    self.update_some(&ids[index], &weights[index], min(count - index, AT_ONCE), journal)
                    index += AT_ONCE
                store_release(&self.head.updaters[journal], 0)

    cdef void update_some(self, const int64_t *ids, const double *weights, size_t count, int journal) noexcept nogil:
        cdef uint64_t[AT_ONCE] updated
        # Worked out first, since the processor cannot overlap divisions across an atomic step.
        cdef uint64_t[AT_ONCE] new
        cdef uint64_t *leaves[AT_ONCE]
        cdef uint64_t old, largest = 0
        cdef size_t index
        for index in range(count):
            updated[index], leaves[index] = <uint64_t>ids[index] % self.capacity, self.leaf_of(ids[index])
            new[index] = self.leaf_for(ids[index], weights[index])
            store_release(&self.head.journals[journal][index], updated[index])
            __builtin_prefetch(leaves[index])
        for index in range(count):
            while leaves[index] != NULL and (old := load(leaves[index])) % LAPS == new[index] % LAPS:
                if ids[index] + self.capacity < load(&self.head.count):
                    break
                if compare_and_swap(leaves[index], old, new[index]):
                    largest = max(largest, as_bits(weights[index]))
                    break
            step()
        raise_to(&self.head.largest_weight, largest)
        refresh_above_leaves(&self.tree, updated, count)

    def sample(self, const double[::1] shares, double beta, list fields, int64_t[::1] ids, double[::1] weights):
        cdef Py_ssize_t count = shares.shape[0], done = 0, taken, index, failures = 0
        cdef Columns columns = Columns(fields, self.sizes, count, PyBUF_WRITABLE)
        cdef double least
        if not ids.shape[0] == weights.shape[0] == count:
            raise ValueError("there must be an id and a weight for each sample")
        self.finish_updates()
        while done < count:
            PyErr_CheckSignals()
            self.map_chunks()
            with nogil, cython.boundscheck(False):
                if self.alpha:
                    self.catch_up()
                # Few at a time where they are long or are often overwritten, so that each is chosen shortly before.
                taken = min(count - done, 1 if failures else AT_ONCE if self.row_size < PAGE else FAN)
                taken = self.sample_some(&shares[done], taken, columns, done, &ids[done], &weights[done])
            if not taken and self.alpha and not totals_of(self.tree.top[TOP_LEVELS - 1], 1).sum > 0:
                return False
            done, failures = done + taken, 0 if taken else failures + 1
            if failures > 1 << 20:
                raise FormatError("a stored ReplayBuffer is damaged: its records cannot be found")
        least = as_real(-totals_of(self.tree.top[TOP_LEVELS - 1], 1).least) if self.alpha else 1
        for index in range(count):
            least = min(least or INFINITY, weights[index])
        for index in range(count if self.alpha else 0):
            weights[index] = pow(least / weights[index], beta)
        return True

    cdef size_t sample_some(
        self, const double *shares, size_t count, Columns columns, size_t first, int64_t *ids, double *weights
    ) noexcept nogil:
        """How many it has taken, before one that has to be chosen again."""
        cdef Descent[AT_ONCE] descents
        cdef uint64_t added = load(&self.head.count), held = min(added, self.capacity), oldest = added - held
        cdef size_t index
        cdef int level
        cdef char *row
        cdef uint64_t *leaf
        for index in range(count):
            descents[index] = Descent(0, 1, shares[index])
        for level in range(self.tree.depth + TOP_LEVELS - 1 if self.alpha else -1, -1, -1):
            for index in range(count):
                if descents[index].sum:
                    descend(&self.tree, level, &descents[index])
        for index in range(count):
            if self.alpha:
                ids[index] = oldest + (descents[index].index + self.capacity - oldest % self.capacity) % self.capacity
            else:
                ids[index] = oldest + min(<uint64_t>(shares[index] * held), held - 1)
            if (row := self.row_of(ids[index])) != NULL:
                prefetch_row(row, self.row_size)
        for index in range(count):
            if (row := self.row_of(ids[index])) == NULL or not descents[index].sum or <uint64_t>ids[index] >= added:
                return index
            leaf = self.leaf_of(ids[index]) if self.alpha else NULL
            if self.alpha and (leaf == NULL or load(leaf) % LAPS != self.lap_of(ids[index])):
                return index
            columns.copy(first + index, row + 8, False)
            acquire_release_fence()
            step()
            if ids[index] + self.capacity < load(&self.head.count):
                return index
            weights[index] = descents[index].sum
        return count

    def read(self, uint64_t first, list fields, double[::1] weights):
        cdef Py_ssize_t index
        cdef Columns columns = Columns(fields, self.sizes, weights.shape[0], PyBUF_WRITABLE)
        cdef char *row
        self.map_chunks()
        if self.alpha:
            self.catch_up()
        for index in range(weights.shape[0]):
            if (row := self.row_of(first + index)) == NULL or self.alpha and self.leaf_of(first + index) == NULL:
                raise FormatError("a stored ReplayBuffer is damaged: its records cannot be found")
            columns.copy(index, row + 8, False)
            weights[index] = as_real(weight_in(load(self.leaf_of(first + index)))) if self.alpha else 1
