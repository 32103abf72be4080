cimport cython

from datafetch.records.tape cimport Tape
from datafetch.tap.looks cimport Looker
from datafetch.tap.plan cimport Plan, Site
from datafetch.values.native cimport clock, recall

cdef object _NOTHING, GeneratorType, NO_LOOK, LOAD


@cython.final
cdef class _Frame:
    cdef public Site site, last_site
    cdef public object value, last, drawn, draws, event
    cdef public tuple given, last_look
    cdef public Py_ssize_t depth, first_entry, level
    cdef public double inside, decode, start, began
    cdef _Frame _inner

    cpdef _Frame begin(self, Site site, Py_ssize_t depth, value, tuple given)
    @cython.locals(inner=_Frame)
    cdef _Frame take_inner(self)
    cdef give_back(self, _Frame inner)


@cython.final
cdef class Recorder:
    cdef readonly object order
    cdef readonly Plan plan
    cdef readonly Looker looker
    cdef readonly Tape entries
    cdef readonly list failures, events
    cdef public object fault, owners, on_loaded, draws, mark, source, calls, sample, trail
    cdef tuple _seen
    cdef public double overhead
    cdef double _paused
    cdef Py_ssize_t _next
    cdef bint _loading, _only_outlines, _looking, _measuring, _probing
    cdef object _end_event, _stage, _ops_stage, _blamed
    cdef _Frame _root, _frame

    @cython.locals(frame=_Frame)
    cdef run_with(self, stage, sample, function, tuple args, then)
    @cython.locals(outer=_Frame, frame=_Frame, paused=double)
    cpdef observe(self, op, call, tuple args, dict kwargs)
    @cython.locals(frame=_Frame)
    cpdef drew(self, op, drawn)
    cdef _catch_up(self)
    cdef _Frame _open_stage(self, stage, sample, then)
    @cython.locals(known=tuple)
    cdef tuple _look(self, value, stage, or_stage)
    cdef _Frame _start(self, _Frame frame)
    @cython.locals(duration=double, own=double, wrote=bint)
    cpdef double _add(self, _Frame frame, tuple look, params=*, error=*)
    cdef _pause(self, _Frame frame)
    cdef _stage_ended(self, _Frame frame, output)
    cpdef _blame(self, _Frame frame, error)
    @cython.locals(sites=list, site=Site, around=Site, depth=Py_ssize_t, frame=_Frame)
    cdef _Frame _enter(self, _Frame outer, op, tuple args, dict kwargs)
    cdef tuple _loaded(self, _Frame frame, value)
    @cython.locals(site=Site, is_wanted=bint)
    cdef _leave(self, _Frame outer, _Frame frame, output)


cdef bint _same(one, other)
