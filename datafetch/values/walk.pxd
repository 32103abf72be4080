cdef set _leaf_types

cpdef list leaves(value)
