# A semaphore's permits. Each is a word that is 0, or has the token of the process that has acquired it.

cdef enum:
    # They begin after its bell.
    PERMITS_AT = 64


cdef class Permits(Participant):
    cdef Mapping mapping
    cdef uint64_t *words
    cdef readonly uint64_t count
    # Where this process last acquired or released one.
    cdef uint64_t last
    cdef object __weakref__

    def __cinit__(self, Mapping mapping not None, Py_ssize_t count):
        self.mapping, self.count, self.words = mapping, count, <uint64_t *>mapping.at(PERMITS_AT, 8 * count, 8)

    cdef bint swap_one(self, uint64_t old, uint64_t new, uint64_t stride) noexcept:
        cdef uint64_t index = load(&self.last), looks
        for looks in range(self.count):
            if load(&self.words[index]) == old and compare_and_swap(&self.words[index], old, new):
                store_release(&self.last, index)
                step()
                return True
            index = (index + stride) % self.count
        return False

    def try_acquire(self):
        return self.swap_one(0, self.own_token(), 1)

    cpdef acquire(self, block=True, timeout=None):
        while not self.swap_one(0, self.own_token(), 1):
            # It takes none, so that no Ctrl-C can come between taking one and returning.
            if not (timeout := self.wait(block, timeout)):
                return False
        return True

    cpdef release(self):
        if not self.swap_one(self.own_token(), 0, self.count - 1):
            raise ValueError("this process has no permit of this Semaphore to release")
        ring_bell(<uint64_t *>self.mapping.data)

    def __enter__(self):
        return self.acquire(True, None)

    def __exit__(self, kind=None, error=None, traceback=None):
        self.release()

    def count_free(self, Presence presence):
        cdef uint64_t index, token, alive = 0, free = 0
        cdef bint has_found_dead = False
        for index in range(self.count):
            if (token := load(&self.words[index])) and token != alive and presence is not None:
                if presence.is_alive(token):
                    alive = token
                else:
                    has_found_dead |= compare_and_swap(&self.words[index], token, 0)
            free += not load(&self.words[index])
        if has_found_dead:
            ring_bell(<uint64_t *>self.mapping.data)
        return free
