cimport cython


@cython.final
cdef class Site:
    cdef public object op, info, family, section, owner, raw, holders, held
    cdef public Site parent
    cdef public Py_ssize_t rank
    cdef public bint recorded, trusted, is_container, is_only


@cython.final
cdef class Plan:
    cdef readonly dict sites, swaps, fitting
    cdef readonly list networks, in_order
    cdef public object generators
    cdef list _watched
