# A tensor's part of a strided fingerprint. Saved captures hold those, so its bytes are fixed.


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
    if not show_numbers(tensor, &shown):
        return None
    # The general way widens small floats.
    if shown.bits < (32 if shown.code == FLOAT else 8) or shown.code not in (INT, UINT, FLOAT, BOOL):
        return None
    size, width, length = readable(&shown), shown.bits // 8, write_shape(&shown, text)
    cdef bint in_order = in_one_piece(&shown) > 0
    step = size // most | 1
    count = (size + step - 1) // step
    made = PyBytes_FromStringAndSize(NULL, length + 1 + count * width)
    into = PyBytes_AS_STRING(made)
    memcpy(into, text, length)
    into[length] = c"|"
    into += length + 1
    for at in range(count):
        rest, offset = at * step, 0
        for axis in range(-1 if in_order else shown.ndim - 1, -1, -1):
            offset += rest % shown.shape[axis] * shown.strides[axis]
            rest //= shown.shape[axis]
        offset += rest
        if width == 4:
            memcpy(into + 4 * at, shown.data + shown.byte_offset + 4 * offset, 4)
        else:
            memcpy(into + width * at, shown.data + shown.byte_offset + width * offset, width)
    return made
