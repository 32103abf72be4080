"""The compiled twin of `native.py`, which says what each function gives."""

import sys
from struct import Struct

from cpython.buffer cimport PyBUF_FORMAT, PyBUF_READ, PyBUF_STRIDES
from cpython.buffer cimport PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.contextvars cimport get_value
from cpython.exc cimport PyErr_Clear
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.object cimport Py_TYPE, PyTypeObject, ternaryfunc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.time cimport perf_counter
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, strcmp

cdef extern from "Python.h":
    PyObject *_PyType_Lookup(PyTypeObject *kind, object name)

cdef extern from "native.h" nogil:
    ctypedef struct Shown:
        char *data
        int32_t device_type, device_id, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset

    ctypedef struct Exchange:
        uint32_t major
        int (*show)(void *tensor, Shown *out) noexcept

    ctypedef struct Column:
        int64_t length, offset, n_buffers, n_children
        const void **buffers
        Column **children

    ctypedef struct Sums:
        double low, high, total, squares

    bint ON_LINUX
    double monotonic_seconds()
    bint has_loops()
    Sums float_sums(const float *x, size_t n)
    Sums byte_sums(const uint8_t *x, size_t n)
    void pack_pixels(const uint8_t *x, size_t n, uint8_t *out)
    bint all_finite(const float *x, size_t n)

# DLPack's codes, and the most axes that a shortcut takes.
cdef enum:
    CPU = 1
    INT = 0
    UINT = 1
    FLOAT = 2
    BOOL = 6
    MOST_AXES = 8
    LONGEST_FORM = 46
    PLACE_BITS = 9
    PIXELS_AT_ONCE = 16384

cdef object Tensor = None, Image = None
cdef Exchange *exchange = NULL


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


cdef bint show(tensor, Shown *out) except -1:
    """torch points to its own shape and memory, so nothing that could change the tensor may run while `out` is used."""
    global Tensor, exchange
    if Tensor is None:
        Tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
        if PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
            exchange = <Exchange *> PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
    if type(tensor) is not Tensor or exchange == NULL or exchange.major != 1 or exchange.show == NULL:
        return False
    if exchange.show(<void *> tensor, out) != 0:
        PyErr_Clear()
        return False
    return out.ndim <= MOST_AXES


cdef int64_t readable(Shown *shown) noexcept:
    """How many numbers there are, or 0 unless they are in this process's memory."""
    cdef int64_t size = 1
    cdef int axis
    if shown.device_type != CPU or shown.data == NULL or shown.lanes != 1 or (shown.ndim and shown.strides == NULL):
        return 0
    for axis in range(shown.ndim):
        size *= shown.shape[axis]
    return size


cdef Py_ssize_t write_form(value, int64_t *form, Py_ssize_t at, int depth) except -1:
    """The new end of the form, or 0. Each part begins with a type that lives as long as the process."""
    global Image
    cdef Shown shown
    cdef Py_ssize_t length
    cdef const char *mode
    kind = type(value)
    if at + 4 + MOST_AXES > LONGEST_FORM:
        return 0
    form[at] = <int64_t> <void *> kind
    if kind is int or kind is float or kind is bool or value is None:
        return at + 1
    if kind is str:
        form[at + 1] = len(<str> value)
        return at + 2
    if kind is tuple:
        form[at + 1], at = len(<tuple> value), at + 2
        for part in <tuple> value:
            at = write_form(part, form, at, depth - 1) if depth else 0
            if not at:
                return 0
        return at
    if show(value, &shown):
        form[at + 1] = <int64_t> shown.device_type << 32 | <uint32_t> shown.device_id
        form[at + 2] = shown.code | shown.bits << 8 | <int64_t> shown.lanes << 16 | <int64_t> shown.ndim << 32
        if shown.ndim:
            memcpy(&form[at + 3], shown.shape, shown.ndim * sizeof(int64_t))
        return at + 3 + shown.ndim
    if Image is None:
        Image = getattr(sys.modules.get("PIL.Image"), "Image", None)
    if kind is not Image:
        return 0
    # `mode` and `size` are properties, which cost more than all the rest.
    name = value._mode
    mode, form[at + 1] = PyUnicode_AsUTF8AndSize(name, &length), 0
    if length > 8:
        return 0
    memcpy(&form[at + 1], mode, length)
    form[at + 2], form[at + 3] = value._size
    return at + 4


# A form has one place in this table, and takes it from whichever was there.
cdef struct Place:
    PyObject *look
    Py_ssize_t length
    int64_t form[LONGEST_FORM]


cdef Place places[1 << PLACE_BITS]


cdef Place *place_of(const int64_t *form, Py_ssize_t length) noexcept:
    cdef uint64_t mixed = 0
    cdef Py_ssize_t at
    for at in range(length):
        mixed = ((mixed ^ mixed >> 32) + <uint64_t> form[at]) * 0x9E3779B97F4A7C15ULL
    return &places[mixed >> (64 - PLACE_BITS)]


cpdef tuple remember(value, tuple look):
    cdef int64_t form[LONGEST_FORM]
    cdef Py_ssize_t length = write_form(value, form, 0, 3)
    cdef Place *place = place_of(form, length)
    cdef PyObject *ousted = place.look
    if length:
        Py_INCREF(look)
        place.look, place.length = <PyObject *> look, length
        memcpy(place.form, form, length * sizeof(int64_t))
        Py_XDECREF(ousted)
    return look


cpdef tuple recall(value):
    cdef int64_t form[LONGEST_FORM]
    cdef Py_ssize_t at, length = write_form(value, form, 0, 3)
    cdef Place *place = place_of(form, length)
    if not length or place.length != length:
        return None
    for at in range(length):
        if place.form[at] != form[at]:
            return None
    return <tuple> place.look


cdef Py_ssize_t write_shape(Shown *shown, char *text) noexcept:
    """As `repr` writes a tuple."""
    cdef Py_ssize_t at = 1, digits, place
    cdef int64_t rest
    cdef int axis
    text[0] = c"("
    for axis in range(shown.ndim):
        rest, digits = shown.shape[axis], 1
        while rest >= 10:
            rest, digits = rest // 10, digits + 1
        rest = shown.shape[axis]
        for place in range(digits - 1, -1, -1):
            text[at + place], rest = c"0" + rest % 10, rest // 10
        memcpy(text + at + digits, b", ", 2)
        at += digits + (2 if axis + 1 < shown.ndim else shown.ndim == 1)
    text[at] = c")"
    return at + 1


cpdef bytes tensor_grid(tensor, Py_ssize_t most):
    cdef Shown shown
    cdef char text[24 * MOST_AXES]
    cdef int64_t size, step, count, at, rest, offset
    cdef Py_ssize_t length, width
    cdef int axis
    cdef char *into
    if not show(tensor, &shown) or not readable(&shown) or tensor.is_neg() or not show(tensor, &shown):
        return None
    # The general way widens small floats.
    if shown.bits < (32 if shown.code == FLOAT else 8) or shown.code not in (INT, UINT, FLOAT, BOOL):
        return None
    size, width, length = readable(&shown), shown.bits // 8, write_shape(&shown, text)
    step = size // most | 1
    count = (size + step - 1) // step
    made = PyBytes_FromStringAndSize(NULL, length + 1 + count * width)
    into = PyBytes_AS_STRING(made)
    memcpy(into, text, length)
    into[length] = c"|"
    into += length + 1
    for at in range(count):
        rest, offset = at * step, 0
        for axis in range(shown.ndim - 1, -1, -1):
            offset += rest % shown.shape[axis] * shown.strides[axis]
            rest //= shown.shape[axis]
        if width == 4:
            memcpy(into + 4 * at, shown.data + shown.byte_offset + 4 * offset, 4)
        else:
            memcpy(into + width * at, shown.data + shown.byte_offset + width * offset, width)
    return made


cdef int64_t in_one_piece(Shown *shown) noexcept:
    """How many numbers there are, or 0 unless they lie in order and without gaps."""
    cdef int64_t size = readable(shown), expected = 1
    cdef int axis
    for axis in range(shown.ndim - 1 if size else -1, -1, -1):
        if shown.shape[axis] > 1 and shown.strides[axis] != expected:
            return 0
        expected *= shown.shape[axis]
    return size


cpdef bint surely_finite(tensor) except -1:
    cdef Shown shown
    if not (has_loops() and show(tensor, &shown) and shown.code == FLOAT and shown.bits == 32):
        return False
    cdef int64_t size = in_one_piece(&shown)
    return size and all_finite(<float *> (shown.data + shown.byte_offset), size)


cpdef memory_of(tensor):
    cdef Shown shown
    if not (has_loops() and show(tensor, &shown)) or tensor.is_neg() or not show(tensor, &shown):
        return None
    cdef bint is_float = shown.code == FLOAT and shown.bits == 32
    cdef int64_t size = in_one_piece(&shown)
    if not (size and (is_float or (shown.code == UINT and shown.bits == 8))):
        return None
    memory = PyMemoryView_FromMemory(shown.data + shown.byte_offset, size * (shown.bits // 8), PyBUF_READ)
    return memory.cast("f") if is_float else memory


cpdef tuple sums(flat):
    cdef Py_buffer view
    cdef Sums found
    if not has_loops():
        return None
    PyObject_GetBuffer(flat, &view, PyBUF_STRIDES | PyBUF_FORMAT)
    try:
        if not (view.len and PyBuffer_IsContiguous(&view, c"A")):
            return None
        if strcmp(view.format, b"f") == 0:
            with nogil:
                found = float_sums(<float *> view.buf, view.len // 4)
            return found.low, found.high, found.total, found.squares
        if strcmp(view.format, b"B") == 0:
            with nogil:
                found = byte_sums(<uint8_t *> view.buf, view.len)
            return <int> found.low, <int> found.high, found.total, found.squares
        return None
    finally:
        PyBuffer_Release(&view)


cpdef tuple pixel_sums(capsule, Py_ssize_t count, update):
    cdef Column *pixels = <Column *> PyCapsule_GetPointer(capsule, b"arrow_array")
    if not (has_loops() and count > 0 and pixels.length == count and pixels.n_children == 1 and not pixels.offset):
        return None
    cdef Column *bands = pixels.children[0]
    if bands.length != 4 * count or bands.offset or bands.n_buffers != 2 or bands.buffers[1] == NULL:
        return None
    cdef Sums whole = Sums(255, 0, 0, 0), part
    cdef Py_ssize_t done = 0, now
    room = PyByteArray_FromStringAndSize(NULL, 3 * PIXELS_AT_ONCE + 8)
    cdef uint8_t *packed = <uint8_t *> PyByteArray_AS_STRING(room)
    view = memoryview(room)[: 3 * PIXELS_AT_ONCE]
    while done < count:
        now = min(count - done, <Py_ssize_t> PIXELS_AT_ONCE)
        pack_pixels(<const uint8_t *> bands.buffers[1] + 4 * done, now, packed)
        part = byte_sums(packed, 3 * now)
        whole.low, whole.high = min(whole.low, part.low), max(whole.high, part.high)
        whole.total, whole.squares = whole.total + part.total, whole.squares + part.squares
        update(view if now == PIXELS_AT_ONCE else view[: 3 * now])
        done += now
    return <int> whole.low, <int> whole.high, whole.total, whole.squares


cdef object observer_of = None
cdef dict no_keywords = {}


cdef object routed_call(op, args, PyObject *keywords):
    call = <object> _PyType_Lookup(<PyTypeObject *> <object> _PyType_Lookup(Py_TYPE(op), "_datafetch_base"), "__call__")
    if Py_TYPE(call).tp_descr_get != NULL:
        call = Py_TYPE(call).tp_descr_get(call, op, type(op))
    kwargs = no_keywords if keywords == NULL else <dict> keywords
    observer = get_value(observer_of)
    return call(*args, **kwargs) if observer is None else observer.observe(op, call, args, kwargs)


def route_calls(cls, variable):
    global observer_of
    if not issubclass(cls, cls._datafetch_base):
        raise TypeError(cls)
    observer_of = variable
    (<PyTypeObject *> cls).tp_call = <ternaryfunc> routed_call
