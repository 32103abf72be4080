# Find what was seen of a value with the same types, shapes and dtypes, without making an object.

from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.unicode cimport PyUnicode_AsUTF8AndSize

cdef enum:
    LONGEST_FORM = 46
    PLACE_BITS = 9

cdef object Image = None


cdef Py_ssize_t write_form(value, int64_t *form, Py_ssize_t at, int depth) except -1:
    """The new end of the form, or 0. Each part begins with an object that lives as long as the process."""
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
    if kind is tuple or kind is list:
        form[at + 1], at = len(value), at + 2
        for part in value:
            at = write_form(part, form, at, depth - 1) if depth else 0
            if not at:
                return 0
        return at
    if show(value, &shown):
        if shown.bits == 8 and shown.code in (INT, UINT):
            # torch shows its integers of fewer bits as bytes.
            dtype = value.dtype
            form[at] = <int64_t> <void *> dtype
            if not show(value, &shown):
                return 0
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


cdef inline Py_ssize_t form_of(value, int64_t *form) except -1:
    try:
        return write_form(value, form, 0, 3)
    except Exception:
        return 0  # the general way will say what is wrong


# A form has two places in this table, so that two forms of one pipeline cannot keep ousting each other.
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
    return &places[mixed >> (64 - PLACE_BITS) & ~1]


cdef inline bint holds(const Place *place, const int64_t *form, Py_ssize_t length) noexcept:
    cdef Py_ssize_t at
    for at in range(length):
        if place.form[at] != form[at]:
            return False
    return place.length == length


cpdef tuple remember(value, tuple look):
    cdef int64_t form[LONGEST_FORM]
    cdef Py_ssize_t length = form_of(value, form)
    cdef Place *place = place_of(form, length)
    cdef PyObject *ousted = place[1].look
    if length:
        Py_INCREF(look)
        place[1] = place[0]
        place.look, place.length = <PyObject *> look, length
        memcpy(place.form, form, length * sizeof(int64_t))
        Py_XDECREF(ousted)
    return look


cpdef tuple recall(value):
    cdef int64_t form[LONGEST_FORM]
    cdef Py_ssize_t length = form_of(value, form)
    cdef Place *place = place_of(form, length)
    if not holds(place, form, length):
        place += 1
    return <tuple> place.look if length and holds(place, form, length) else None
