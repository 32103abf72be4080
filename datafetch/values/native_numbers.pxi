# Hand the memory of tensors, arrays and photos to the loops.

from cpython.buffer cimport PyBUF_FORMAT, PyBUF_READ, PyBUF_STRIDES
from cpython.buffer cimport PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.memoryview cimport PyMemoryView_FromMemory

cdef extern from "native.h" nogil:
    ctypedef struct Column:
        int64_t length, offset, n_buffers, n_children
        const void **buffers
        Column **children

    ctypedef struct Sums:
        double low, high, total, squares

    bint has_loops()
    Sums float_sums(const float *x, size_t n)
    Sums byte_sums(const uint8_t *x, size_t n)
    void pack_pixels(const uint8_t *x, size_t n, uint8_t *out)
    bint all_finite(const float *x, size_t n)

cdef enum:
    PIXELS_AT_ONCE = 16384


cpdef bint surely_finite(tensor) except -1:
    cdef Shown shown
    if not (has_loops() and show(tensor, &shown) and shown.code == FLOAT and shown.bits == 32):
        return False
    cdef int64_t size = in_one_piece(&shown)
    return size and all_finite(<float *> (shown.data + shown.byte_offset), size)


cpdef memory_of(tensor):
    cdef Shown shown
    if not (has_loops() and show_numbers(tensor, &shown)):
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
