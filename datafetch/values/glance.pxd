cimport cython

from datafetch.values.native cimport tensor_grid
from datafetch.values.walk cimport leaves


@cython.locals(parts=list)
cpdef strided_fingerprint(value)
