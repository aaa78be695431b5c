# A table of weak references. Unlike `WeakValueDictionary`, it has no callbacks, which would swallow a Ctrl-C.

from _weakref import _remove_dead_weakref, ref

cdef enum:
    FEWEST_TO_CLEAN = 64


@cython.final
cdef class WeakTable:
    cdef dict references
    cdef Py_ssize_t clean_at

    def __cinit__(self):
        self.references, self.clean_at = {}, FEWEST_TO_CLEAN

    @classmethod
    def __class_getitem__(cls, types):
        return cls

    def get(self, key):
        reference = self.references.get(key)
        return None if reference is None else reference()

    def __setitem__(self, key, value):
        if len(self.references) > self.clean_at:
            self.count()
        self.references[key] = ref(value)

    def discard(self, key):
        self.references.pop(key, None)

    def values(self):
        return [value for reference in self.references.copy().values() if (value := reference()) is not None]

    cpdef Py_ssize_t count(self) except -1:
        for key in self.references.copy():
            _remove_dead_weakref(self.references, key)
        self.clean_at = 2 * len(self.references) + FEWEST_TO_CLEAN
        return len(self.references)
