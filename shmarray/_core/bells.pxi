# A bell is a word of shared memory on which threads sleep until somebody has changed what they wait for.
#
# One bit says that somebody may be asleep, so a ring that nobody waits for costs no system call. One call clears that
# bit and wakes every sleeper. So no sleeper depends on another, and a killed ringer loses only its own ring. The lowest
# bit is a flag, which is raised in the same way.

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    FLAG = 1
    SLEEPER = 2
    LOOKS_BEFORE_YIELDING = 16
    MOST_DOUBLINGS = 7

# Longer than a sleeping core takes to wake, or two processes that answer each other would each sleep every time.
cdef double SPIN_SECONDS = 100e-6

cdef struct Spinner:
    # After so many spins in vain, the next 2 ** failures waits sleep at once.
    uint64_t failures
    uint64_t skips


cdef bint spin(Spinner *spinner, uint64_t *word, uint64_t seen, int shift) noexcept:
    """Whether the word's bits above `shift` have changed within a moment."""
    cdef uint64_t looks = 0, count = load(&spinner.skips)
    cdef double until = 0
    if count:
        store_release(&spinner.skips, count - 1)
        return False
    with nogil:
        while load(word) >> shift == seen:
            looks += 1
            if looks < LOOKS_BEFORE_YIELDING:
                relax()
                continue
            until = until or clock_seconds(CLOCK_MONOTONIC) + SPIN_SECONDS
            sched_yield()
            if clock_seconds(CLOCK_MONOTONIC) > until:
                count = min(load(&spinner.failures) + 1, <uint64_t>MOST_DOUBLINGS)
                break
    store_release(&spinner.failures, count)
    store_release(&spinner.skips, (1 << count) - 1)
    return not count


cdef inline void ring_bell(uint64_t *bell) noexcept nogil:
    if load(bell) & SLEEPER:
        futex_add_and_wake(low_half(bell), SLEEPER)
        step()


cdef class Bell:
    cdef Mapping mapping
    cdef uint64_t *word

    def __cinit__(self, Mapping mapping not None, Py_ssize_t offset):
        self.mapping, self.word = mapping, <uint64_t *>mapping.at(offset, 8, 8)

    @property
    def count(self):
        return <uint32_t>load(self.word)

    def listen(self):
        return <uint32_t>(fetch_or(self.word, SLEEPER) | SLEEPER)

    def ring(self):
        sequential_fence()
        ring_bell(self.word)

    def flag(self):
        cdef uint64_t word = load(self.word)
        return word >> 32 << 1 | word & FLAG

    def raise_flag(self):
        checked(futex_or_and_wake(low_half(self.word), FLAG))

    def lower_flag(self):
        cdef uint64_t word = load(self.word)
        # Both halves change, so that a sleeper who has yet to look still finds that it was raised.
        while word & FLAG and not compare_and_swap(self.word, word, word - FLAG + 2 * SLEEPER + (<uint64_t>1 << 32)):
            word = load(self.word)

    def sleep(self, uint32_t seen, double seconds=INFINITY):
        cdef long result
        with nogil:
            result = futex_wait(low_half(self.word), seen, seconds)
        if result < 0 and errno != EAGAIN and errno != ETIMEDOUT:
            was_interrupted(result)
