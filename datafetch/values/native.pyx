# cython: cdivision=True
"""The compiled twin of `native.py`, which says what each function gives.

Its parts make one module, since every page of memory that an op's call touches adds to the cost of `light`.
"""

import sys
from struct import Struct

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport Py_TYPE, PyObject
from cpython.time cimport perf_counter
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, strcmp

cdef extern from "native.h":
    bint ON_LINUX
    double monotonic_seconds()

include "native_tensors.pxi"
include "native_forms.pxi"
include "native_grid.pxi"
include "native_numbers.pxi"


cpdef double clock() noexcept:
    return monotonic_seconds() if ON_LINUX else perf_counter()


cdef packed struct Row:
    int32_t sample
    double start
    float duration, own, decode


ROW = Struct("=idfff")


cpdef write_row(bytearray rows, Py_ssize_t at, int sample, double start, float duration, float own, float decode):
    if not 0 <= at <= len(rows) - <Py_ssize_t> sizeof(Row):
        raise IndexError(at)
    (<Row *> (PyByteArray_AS_STRING(rows) + at))[0] = Row(sample, start, duration, own, decode)


def innards(obj):
    cdef Py_ssize_t size = Py_TYPE(obj).tp_basicsize - sizeof(PyObject)
    return PyBytes_FromStringAndSize(<char *> <void *> obj + sizeof(PyObject), size)
