# Take the call slot of an observing class. Python puts its own back if anyone assigns to `__call__`.

from cpython.contextvars cimport get_value
from cpython.object cimport PyTypeObject, ternaryfunc

cdef extern from "Python.h":
    """
    #define bases_of(obj) (Py_TYPE(obj)->tp_bases)
    """
    PyObject *bases_of(object obj)
    PyObject *_PyType_Lookup(PyTypeObject *kind, object name)

cdef object observer_of = None
cdef dict no_keywords = {}


cdef object routed_call(op, args, PyObject *keywords):
    bases = <tuple> bases_of(op)
    cdef PyObject *method = _PyType_Lookup(<PyTypeObject *> bases[len(bases) - 1], "__call__")
    if method == NULL:
        raise TypeError(f"{type(op).__name__!r} object is not callable")
    call = <object> method
    if Py_TYPE(call).tp_descr_get != NULL:
        call = Py_TYPE(call).tp_descr_get(call, op, type(op))
    kwargs = no_keywords if keywords == NULL else <dict> keywords
    observer = get_value(observer_of)
    return call(*args, **kwargs) if observer is None else observer.observe(op, call, args, kwargs)


def route_calls(cls, variable):
    global observer_of
    if not (isinstance(cls, type) and cls.__bases__[-1] is cls._datafetch_base):
        raise TypeError(f"{cls!r} is no observing class")
    observer_of = variable
    (<PyTypeObject *> cls).tp_call = <ternaryfunc> routed_call
