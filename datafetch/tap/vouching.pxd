cimport cython

from datafetch.values.native cimport surely_finite

cdef Py_ssize_t _FEWEST_NUMBERS
cdef object getrefcount


@cython.final
cdef class Vouching:
    cdef dict _finite

    @cython.locals(at=Py_ssize_t)
    cpdef saw(self, sample)
    cdef _saw(self, sample, key)
