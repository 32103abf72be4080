cdef object _tensor_type, _image_type

cpdef bint is_tensor(value) except -1
cpdef image_type()
cpdef bint is_image(value) except -1
