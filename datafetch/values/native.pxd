cpdef double clock() noexcept
cpdef write_row(bytearray rows, Py_ssize_t at, int sample, double start, float duration, float own, float decode)
cpdef tuple remember(value, tuple look)
cpdef tuple recall(value)
cpdef bytes tensor_grid(tensor, Py_ssize_t most)
cpdef bint surely_finite(tensor) except -1
cpdef tuple sums(flat)
cpdef memory_of(tensor)
cpdef tuple pixel_sums(capsule, Py_ssize_t count, update)
