# Take the call slot of an observing class. Python puts its own back if anyone assigns to `__call__`.

from cpython.contextvars cimport get_value
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject, ternaryfunc
from cpython.tuple cimport PyTuple_GET_ITEM

from datafetch.tap.current import current as _current

cdef extern from "Python.h":
    """
    #define last_base(kind) PyTuple_GET_ITEM((kind)->tp_bases, PyTuple_GET_SIZE((kind)->tp_bases) - 1)
    static inline PyObject *call_with(PyObject *function, PyObject *op, PyObject *value) {
        PyObject *both[] = {op, value};
        return ((PyFunctionObject *)function)->vectorcall(function, both, 2, NULL);
    }
    """
    PyObject *last_base(PyTypeObject *kind)
    PyObject *_PyType_Lookup(PyTypeObject *kind, object name)
    bint PyFunction_Check(object obj)
    object call_with(object function, object op, object value)

cdef object current = _current
cdef dict no_keywords = {}


cdef object routed_call(op, args, PyObject *keywords):
    cdef PyObject *found = _PyType_Lookup(<PyTypeObject *> last_base(Py_TYPE(op)), "__call__")
    if found == NULL:
        raise TypeError(f"{type(op).__name__!r} object is not callable")
    method, given = <object> found, <tuple> args
    cdef Recorder recorder = get_value(current)
    cdef Trail trail = None if recorder is None else <Trail> recorder.trail
    if trail is None or keywords != NULL or not given:
        return seen_call(recorder, op, method, given, keywords)
    cdef double paused = clock()
    value = <object> PyTuple_GET_ITEM(given, 0) if len(given) == 1 else given
    look = trail.known(op, value)
    if look is None:
        return seen_call(recorder, op, method, given, keywords)
    trail.note(ENTER, op, look, paused)
    trail.loading = False
    try:
        if len(given) == 1 and PyFunction_Check(method):
            output = call_with(method, op, value)
        else:
            output = seen_call(None, op, method, given, keywords)
    except BaseException as error:
        trail.failed(error)
        raise
    trail.ended(LEAVE, output)
    return output


cdef object seen_call(Recorder recorder, op, call, tuple args, PyObject *keywords):
    if Py_TYPE(call).tp_descr_get != NULL:
        call = Py_TYPE(call).tp_descr_get(call, op, type(op))
    kwargs = no_keywords if keywords == NULL else <dict> keywords
    return call(*args, **kwargs) if recorder is None else recorder.observe(op, call, args, kwargs)


def route_calls(cls):
    if not (isinstance(cls, type) and <object> last_base(<PyTypeObject *> cls) is cls._datafetch_base):
        raise TypeError(f"{cls!r} is no observing class")
    (<PyTypeObject *> cls).tp_call = <ternaryfunc> routed_call
