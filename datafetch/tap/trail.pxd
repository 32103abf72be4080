cimport cython
from cpython.object cimport PyObject

from datafetch.tap.recorder cimport Recorder, _Frame

cdef enum:
    MOST_STEPS = 512

cdef enum Kind:
    BEGIN, ENTER, LEAVE, END

cdef struct Step:
    Kind kind
    int sample
    PyObject *subject  # an op, or the datasets that a sample passes through
    PyObject *look
    double paused, resumed  # when our own work began and ended


@cython.final
cdef class Trail:
    cdef Recorder recorder
    cdef void *thread  # the one that is loading a sample
    cdef int size, done, busy
    cdef bint loading
    cdef object first_op, image_type
    cdef tuple last_look
    cdef list running  # a frame and the one around it, for each call that the recorder has seen begin
    cdef Step steps[MOST_STEPS]

    cdef load(self, int sample, owners, get, index)
    cdef tuple known(self, op, value)
    cdef int note(self, Kind kind, subject, look, double paused) except -1
    cdef int ended(self, Kind kind, output) except -1
    cdef ended_with_unknown(self, Kind kind, output, double paused)
    cdef failed(self, error)
    cpdef catch_up(self)
    cdef pass_on(self, Step step, subject, value)
    cdef close(self)


cpdef Trail open_trail(Recorder recorder)
