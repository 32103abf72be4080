# See a tensor through DLPack's C interface, which torch has in its newer releases.

from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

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

# DLPack's codes, and the most axes that a shortcut takes.
cdef enum:
    CPU = 1
    INT = 0
    UINT = 1
    FLOAT = 2
    BOOL = 6
    MOST_AXES = 8

cdef object Tensor = None
cdef Exchange *exchange = NULL


cdef bint show(tensor, Shown *out) except -1:
    """`out` points into the tensor, so no Python code may run while it is used."""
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


cdef int64_t in_one_piece(Shown *shown) noexcept:
    """How many numbers there are, or 0 unless they lie in order and without gaps."""
    cdef int64_t size = readable(shown), expected = 1
    cdef int axis
    for axis in range(shown.ndim - 1 if size else -1, -1, -1):
        if shown.shape[axis] > 1 and shown.strides[axis] != expected:
            return 0
        expected *= shown.shape[axis]
    return size


cdef bint show_numbers(tensor, Shown *out) except -1:
    """Only if the memory holds the numbers as they are, which a negated view's does not."""
    if Tensor is None:
        show(tensor, out)
    return exchange != NULL and type(tensor) is Tensor and not tensor.is_neg() and show(tensor, out) and readable(out) > 0
