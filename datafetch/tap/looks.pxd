cimport cython

from datafetch.values.native cimport recall, remember
from datafetch.values.outline cimport outline


@cython.final
cdef class Looker:
    cdef readonly dict values
    cdef readonly bint out_of_room, only_outlines
    cdef object _order, _room, _memo, _pool

    @cython.locals(known=tuple)
    cpdef tuple look(self, value, stage=*, or_stage=*)
    cdef tuple _look_closely(self, value, stage, or_stage)
