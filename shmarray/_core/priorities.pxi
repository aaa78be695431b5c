# A replay buffer's priorities: a tree in which each node has the sum and the least of eight others. It has no lock.
#
# A node is never added to. It is worked out again from those below it, so no sum drifts, and anybody may do that at any
# time. Whoever finds a node that does not match those below it does so.
#
# A *leaf* is a record's `priority ** alpha`, as a float64 whose low bits count how often the buffer has gone round. So
# one step changes it only if that record is still there. The lower levels lie in the chunks, beside their records, and
# the top four in the buffer's head.

cdef enum:
    FAN = 8
    TOP_LEVELS = 4
    MOST_CHUNKS = FAN * FAN * FAN * FAN
    MOST_LEVELS = 16
    LAPS = 1 << 24

# Eight nodes. A least value is stored inverted, so that 0 means none.
cdef struct Group:
    uint64_t sums[FAN]
    uint64_t least[FAN]

cdef struct Totals:
    double sum
    uint64_t least

cdef struct Tree:
    # A chunk has 8 ** depth leaves, and that many levels. The leaves are level 0.
    int depth
    uint64_t level_at[MOST_LEVELS]
    Group *top[TOP_LEVELS]
    # NULL for one that this process has not mapped.
    char *chunks[MOST_CHUNKS]


cdef inline double as_real(uint64_t bits) noexcept nogil:
    cdef double real
    memcpy(&real, &bits, 8)
    return real


cdef inline uint64_t as_bits(double real) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &real, 8)
    return bits


cdef inline uint64_t weight_in(uint64_t leaf) noexcept nogil:
    return leaf - leaf % LAPS


cdef inline Group *group_at(Tree *tree, int level, uint64_t index) noexcept nogil:
    """The nodes below node `index` of the next level. Leaves have only `sums`. NULL if its chunk is not mapped."""
    if level >= tree.depth:
        return &tree.top[level - tree.depth][index]
    cdef int shift = 3 * (tree.depth - level - 1)
    cdef char *chunk = <char *>load(<uint64_t *>&tree.chunks[(index >> shift) % MOST_CHUNKS])
    if chunk == NULL:
        return NULL
    index -= index >> shift << shift
    return <Group *>(chunk + tree.level_at[level] + index * (sizeof(Group) if level else 8 * FAN))


cdef inline double read_sums(Group *group, int level, double *sums) noexcept nogil:
    """Their total, which is always added up in the same order."""
    cdef int child
    for child in range(FAN):
        sums[child] = as_real(load(&group.sums[child]) if level else weight_in(load(&group.sums[child])))
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]))


cdef inline Totals totals_of(Group *group, int level) noexcept nogil:
    cdef double[FAN] sums
    cdef Totals totals = Totals(read_sums(group, level, sums), 0)
    cdef int child
    for child in range(FAN):
        if level:
            totals.least = max(totals.least, load(&group.least[child]))
        else:
            totals.least = max(totals.least, -as_bits(sums[child]))
    return totals


cdef inline void refresh_node(Tree *tree, int level, uint64_t index) noexcept nogil:
    """It looks again after each store, since that may have come late."""
    cdef Group *below = group_at(tree, level - 1, index)
    cdef Group *own = group_at(tree, level, index // FAN)
    cdef uint64_t old_sum, old_least
    cdef Totals totals
    while below != NULL and own != NULL:
        old_sum, old_least = load(&own.sums[index % FAN]), load(&own.least[index % FAN])
        totals = totals_of(below, level - 1)
        if totals.least == old_least and as_bits(totals.sum) == old_sum:
            return
        if totals.least != old_least:
            compare_and_swap(&own.least[index % FAN], old_least, totals.least)
        compare_and_swap(&own.sums[index % FAN], old_sum, as_bits(totals.sum))
        step()


cdef void refresh_above(Tree *tree, int level, uint64_t index) noexcept nogil:
    for level in range(level + 1, tree.depth + TOP_LEVELS):
        index //= FAN
        refresh_node(tree, level, index)


cdef void refresh_above_leaves(Tree *tree, uint64_t *indices, size_t count) noexcept nogil:
    """Level by level, so that a node which many share is mostly worked out once. It changes `indices`."""
    cdef uint64_t[512] seen
    cdef size_t taken, kept
    cdef uint64_t index
    cdef int level
    cdef Group *group
    for level in range(1, tree.depth + TOP_LEVELS):
        memset(seen, 0, sizeof(seen))
        kept = 0
        for taken in range(count):
            index = indices[taken] // FAN
            if seen[index % 512] != index + 1:
                seen[index % 512], indices[kept] = index + 1, index
                kept += 1
                if (group := group_at(tree, level, index // FAN)) != NULL:
                    __builtin_prefetch(group.sums)
                    __builtin_prefetch(group.least)
        count = kept
        for taken in range(count):
            refresh_node(tree, level, indices[taken])


# One sample on its way down.
cdef struct Descent:
    # Its node, and that node's sum as it was read. The sum is 0 if it must start again.
    uint64_t index
    double sum
    # Where in that sum it falls, from 0 to 1.
    double share


cdef inline void descend(Tree *tree, int level, Descent *descent) noexcept nogil:
    """To one of that level's nodes."""
    cdef double[FAN] sums, before
    cdef Group *group = group_at(tree, level, descent.index)
    cdef double total = 0 if group == NULL else read_sums(group, level, sums), target
    cdef int child, chosen = 0
    if total != descent.sum and level + 1 < tree.depth + TOP_LEVELS:
        refresh_above(tree, level, descent.index * FAN)
    if not total > 0:
        descent.sum = 0
        return
    target = descent.share * total
    # With no branch, since none could be predicted.
    before[0] = 0
    for child in range(FAN - 1):
        before[child + 1] = before[child] + sums[child]
        chosen += before[child + 1] <= target
    # Rounding may have led past the last one with any weight.
    while chosen and not sums[chosen] > 0:
        chosen -= 1
    descent.index, descent.sum = descent.index * FAN + chosen, sums[chosen]
    descent.share = min((target - before[chosen]) / sums[chosen], 1.0)
    if level and (group := group_at(tree, level - 1, descent.index)) != NULL:
        __builtin_prefetch(group)
