cimport cython

from datafetch.tap.recorder cimport Recorder
from datafetch.tap.sources cimport Sources, locate, opened_images
from datafetch.tap.trail cimport Trail, open_trail
from datafetch.values.glance cimport strided_fingerprint

cdef object LOAD, PER_SAMPLE


@cython.final
cdef class Fetch:
    cdef object _fetcher, _survey, _order, _position, _dataset, _collate_fn, _stream, _then, _decoding, _rows
    cdef object _generators, _image_type
    cdef Recorder _recorder
    cdef Sources _files
    cdef bint _looking
    cdef list _indices, _sources, _prints, _owners, _notes, _samples, _unprinted
    cdef dict _last
    cdef Py_ssize_t _begun

    cdef _stepped(self, sample, value, bint is_final)
    @cython.locals(sample=Py_ssize_t, recorder=Recorder)
    cdef _load(self, index, get, tuple args)
    @cython.locals(sample=Py_ssize_t, samples=list)
    cdef list _load_along(self, Trail trail, list indices, get)
    cdef _step(self, stage, sample, function, tuple args, then)
