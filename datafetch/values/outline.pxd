cdef dict _forms, _outlines


cpdef outline(value)
