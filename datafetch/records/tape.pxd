cimport cython

from datafetch.values.native cimport write_row

cdef Py_ssize_t _WIDTH


@cython.final
cdef class Tape:
    cdef list _kinds
    cdef bytearray _rows
    cdef dict _latest
    cdef Py_ssize_t _period

    @cython.locals(kind=tuple, size=Py_ssize_t)
    cpdef add(self, step, stage, op, depth, tuple given, tuple look, tuple more)
    @cython.locals(at=Py_ssize_t)
    cpdef timed(self, sample, double start, double duration, double own, double decode)
    cpdef tuple last_look(self)


@cython.locals(same_step=bint)
cdef bint _is_kind(tuple kind, stage, op, depth, tuple given, tuple look)
cdef bint _alike(tuple one, tuple other)
