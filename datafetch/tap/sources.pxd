cimport cython

from datafetch.values.arrays cimport is_image
from datafetch.values.walk cimport leaves

cdef tuple _REINDEXING


cpdef tuple locate(dataset, index)


@cython.final
cdef class Sources:
    cdef dict _ways

    cpdef listed(self, dataset, index)


cpdef list opened_images(value)
