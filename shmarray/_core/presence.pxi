# A process's proof of life: a lock on the byte of a file that its random *token* names.
#
# A mapping that no child inherits keeps that lock, so it lasts even if the program closes its descriptors.


cdef class Presence:
    cdef Handle file
    cdef readonly uint64_t token
    cdef uint64_t generation
    cdef void *sign_of_life
    cdef object __weakref__

    def __cinit__(self, Handle file not None, uint64_t token, *rest):
        self.file, self.token, self.generation = file, token, generation
        try_lock(file.fileno(), F_RDLCK, token)
        self.sign_of_life = map_file(NULL, PAGE, file.fileno(), True)
        checked(mman.madvise(self.sign_of_life, PAGE, mman.MADV_DONTFORK))

    def __dealloc__(self):
        if self.sign_of_life and self.generation == generation:
            mman.munmap(self.sign_of_life, PAGE)

    def is_ours(self):
        return self.file.is_ours()

    cpdef bint is_alive(self, uint64_t token) except -1:
        return token == self.token or 0 < <int64_t>token and probe(self.file.fileno(), token) != F_UNLCK


cdef class Participant:
    """It writes this process's token into shared memory, with no call into Python but the first after each fork."""
    cdef uint64_t token, generation

    cdef uint64_t own_token(self) except 0:
        if not load(&self.token) or load(&self.generation) != generation:
            store_release(&self.token, self.presence().token)
            store_release(&self.generation, generation)
        return load(&self.token)
