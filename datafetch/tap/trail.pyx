"""The compiled twin of `trail.py`, which says what each part does."""

from cpython.pystate cimport PyThreadState_Get
from cpython.ref cimport Py_XDECREF, Py_XINCREF

from datafetch.values.native cimport clock, recall

from torch import Tensor as _Tensor

from datafetch.records.stages import LOAD, PER_SAMPLE
from datafetch.tap.order import reason_for
from datafetch.values.arrays import image_type

include "trail_calls.pxi"

cdef object Tensor = _Tensor


cpdef Trail open_trail(Recorder recorder):
    cdef Trail trail
    sites = recorder.plan.in_order
    # Inside a container that maps over lists, which place is running depends on the very objects passed.
    if not (recorder._only_outlines and sites) or recorder.fault or any([site.maps_over_lists for site in sites]):
        return None
    trail = recorder.trail = Trail.__new__(Trail)
    trail.recorder, trail.first_op, trail.image_type = recorder, sites[0].op, image_type()
    trail.running = []
    return trail


cdef class Trail:
    def __dealloc__(self):
        for at in range(self.done, self.size):
            Py_XDECREF(self.steps[at].subject)
            Py_XDECREF(self.steps[at].look)

    cdef load(self, int sample, owners, get, index):
        self.note(BEGIN, owners, None, clock())
        self.steps[self.size - 1].sample = sample
        self.loading, self.thread = True, PyThreadState_Get()
        try:
            output = get(index)
        except BaseException as error:
            self.thread = NULL
            self.failed(error)
            raise
        self.thread = NULL
        self.ended(END, output)
        return output

    cdef tuple known(self, op, value):
        """The look at what an op is given, if the recorder needs no more than that."""
        if self.thread != <void *> PyThreadState_Get() or self.busy:
            return None
        if self.loading:
            # Any other loaded value may name its file, or be an image that is not decoded yet.
            if op is not self.first_op:
                return None
            if type(value) is not Tensor and (type(value) is not self.image_type or hasattr(value, "filename")):
                return None
        return recall(value)

    cdef int note(self, Kind kind, subject, look, double paused) except -1:
        cdef int at = self.size
        if at == MOST_STEPS:
            self.catch_up()
            at, paused = self.size, clock()
        self.size = at + 1
        Py_XINCREF(<PyObject *> subject)
        Py_XINCREF(<PyObject *> look)
        self.steps[at] = Step(kind, 0, <PyObject *> subject, <PyObject *> look, paused, clock())
        return 0

    cdef int ended(self, Kind kind, output) except -1:
        cdef double paused = clock()
        look = None if self.loading else recall(output)
        if look is None:
            self.ended_with_unknown(kind, output, paused)
            return 0
        if kind == END:
            self.last_look = look
        return self.note(kind, None, look, paused)

    cdef ended_with_unknown(self, Kind kind, output, double paused):
        cdef Recorder recorder = self.recorder
        recorder.overhead += clock() - paused
        self.catch_up()
        paused = clock()
        self.busy += 1
        try:
            self.pass_on(Step(kind, 0, NULL, NULL, paused, paused), None, output)
        finally:
            self.busy -= 1
        self.last_look = recorder.entries.last_look()
        recorder.overhead += clock() - paused

    cdef failed(self, error):
        cdef Recorder recorder = self.recorder
        cdef _Frame frame
        self.catch_up()
        if self.running and not recorder.fault:
            frame, recorder._frame = self.running.pop()
            if frame is not None and isinstance(error, Exception):
                if frame.site is not None:
                    recorder.guard(recorder._blame, frame, error)
                elif not isinstance(error, StopIteration):
                    recorder.guard(recorder._stage_failed, frame, error)

    cpdef catch_up(self):
        cdef Recorder recorder = self.recorder
        cdef Step step
        if not self.size:
            self.loading &= recorder._loading
            return
        cdef double began = clock()
        self.busy += 1
        try:
            # Another thread may take up the work at any call, so no position is held in a local.
            while self.done < self.size:
                step, self.done = self.steps[self.done], self.done + 1
                subject, look = <object> step.subject, <tuple> step.look
                Py_XDECREF(step.subject)
                Py_XDECREF(step.look)
                recorder._seen = look
                self.pass_on(step, subject, look)
            self.size = self.done = 0
        finally:
            self.busy -= 1
            recorder._seen = None
        self.loading = recorder._loading
        recorder.overhead += clock() - began

    cdef pass_on(self, Step step, subject, value):
        """Do as the recorder would have done at the time."""
        cdef Recorder recorder = self.recorder
        cdef _Frame frame = None, outer = recorder._frame
        if recorder.fault:
            return
        recorder._paused = step.paused
        try:
            if step.kind == BEGIN or step.kind == ENTER:
                if step.kind == BEGIN:
                    recorder.owners = subject
                    frame = recorder._open_stage(LOAD, step.sample, PER_SAMPLE)
                elif outer is not None:
                    frame = recorder._enter(outer, subject, (value,), no_keywords)
                self.running.append((frame, outer))
                if frame is not None:
                    recorder._frame, frame.start, frame.began = frame, step.resumed, step.paused - recorder.overhead
            else:
                frame, outer = self.running.pop()
                recorder._frame = outer
                if step.kind == END:
                    recorder._stage_ended(frame, value)
                    recorder._root.give_back(frame)
                elif frame is not None:
                    recorder._leave(outer, frame, value)
                    outer.give_back(frame)
        except Exception as error:
            recorder.fault = reason_for(error)
        recorder.overhead += step.resumed - step.paused

    cdef close(self):
        self.catch_up()
        self.recorder.trail = None
