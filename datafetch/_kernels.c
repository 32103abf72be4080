/* The minimum, maximum, sum and sum of squares of an array or an RGB image, in one pass over its memory.
 *
 * This module is optional: values/statistics.py gets the same figures from NumPy in four passes. The loops are plain C,
 * written so that the compiler can vectorise them.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>
#include <string.h>

/* Where the loader can choose between versions of a function, the compiler also makes one for AVX2. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
#endif

#define MIN_OF(a, b) ((a) < (b) ? (a) : (b))
#define MAX_OF(a, b) ((a) > (b) ? (a) : (b))

enum {
    LANES = 32,           /* A compiler may not reorder a float sum, so the loop keeps this many separate ones. */
    FLOAT_BLOCK = 1024,   /* A lane adds only 32 numbers in float32 before its sum moves on to float64. */
    BYTE_BLOCK = 32768,   /* The squares of this many bytes fit 31 bits. */
    PIXEL_BLOCK = 16384,  /* This many packed pixels stay in the cache while they are summed and hashed. */
};

typedef struct {
    double low, high, total, squares;
} Sums;

static void merge(Sums *sums, double low, double high, double total, double squares) {
    sums->low = MIN_OF(sums->low, low);
    sums->high = MAX_OF(sums->high, high);
    sums->total += total;
    sums->squares += squares;
}

/* A NaN always shows in the sums, but it may be missing from the range. */
VECTORISED static void add_floats(Sums *sums, const float *x, size_t count) {
    float low[LANES], high[LANES];
    double totals[LANES] = {0}, squares[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++) low[lane] = high[lane] = x[0];

    while (count >= LANES) {
        size_t block = MIN_OF(count - count % LANES, FLOAT_BLOCK);
        float total[LANES] = {0}, square[LANES] = {0};
        for (const float *end = x + block; x < end; x += LANES) {
            /* Once it has unrolled this loop, GCC no longer vectorises the minimum and maximum. */
#pragma GCC unroll 4
            for (int lane = 0; lane < LANES; lane++) {
                low[lane] = MIN_OF(low[lane], x[lane]);
                high[lane] = MAX_OF(high[lane], x[lane]);
                total[lane] += x[lane];
                square[lane] += x[lane] * x[lane];
            }
        }
        for (int lane = 0; lane < LANES; lane++) {
            totals[lane] += total[lane];
            squares[lane] += square[lane];
        }
        count -= block;
    }
    for (int lane = 0; lane < LANES; lane++) merge(sums, low[lane], high[lane], totals[lane], squares[lane]);
    for (size_t at = 0; at < count; at++) merge(sums, x[at], x[at], x[at], (double)x[at] * x[at]);
}

VECTORISED static void add_bytes(Sums *sums, const uint8_t *x, size_t count) {
    for (size_t start = 0; start < count; start += BYTE_BLOCK) {
        size_t end = MIN_OF(start + BYTE_BLOCK, count);
        uint8_t low = UINT8_MAX, high = 0;
        int32_t total = 0, squares = 0;
        for (size_t at = start; at < end; at++) {
            /* Processors multiply and add signed 16-bit numbers in one step, so the bytes are centred on zero. */
            int16_t centred = (int16_t)(x[at] - 128);
            low = MIN_OF(low, x[at]);
            high = MAX_OF(high, x[at]);
            total += centred;
            squares += centred * centred;
        }
        double shift = 128.0 * (double)(end - start);
        merge(sums, low, high, total + shift, squares + 256.0 * total + 128.0 * shift);
    }
}

/* Drop the fourth byte, with which Pillow pads each RGB pixel. */
VECTORISED static void pack_pixels(const uint8_t *__restrict padded, size_t count, uint8_t *__restrict packed) {
    for (size_t at = 0; at < count; at++) {
        packed[3 * at] = padded[4 * at];
        packed[3 * at + 1] = padded[4 * at + 1];
        packed[3 * at + 2] = padded[4 * at + 2];
    }
}

static PyObject *byte_result(Sums sums) {
    return Py_BuildValue("iidd", (int)sums.low, (int)sums.high, sums.total, sums.squares);
}

static PyObject *array_sums(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_ANY_CONTIGUOUS | PyBUF_FORMAT) < 0) return NULL;
    int is_float = view.format && !strcmp(view.format, "f") && (uintptr_t)view.buf % sizeof(float) == 0;
    int is_byte = !view.format || !strcmp(view.format, "B");
    if (!view.len || !(is_float || is_byte)) {
        PyBuffer_Release(&view);
        Py_RETURN_NONE;
    }

    Sums sums = {INFINITY, -INFINITY, 0, 0};
    Py_BEGIN_ALLOW_THREADS
    if (is_float) {
        add_floats(&sums, view.buf, (size_t)view.len / sizeof(float));
    } else {
        add_bytes(&sums, view.buf, (size_t)view.len);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return is_float ? Py_BuildValue("dddd", sums.low, sums.high, sums.total, sums.squares) : byte_result(sums);
}

/* The leading members of `struct ArrowArray`, which Arrow's C data interface fixes. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
} ArrowArray;

/* The memory of an Arrow array of pixels of four bytes each, or NULL for an array of any other form. */
static const uint8_t *padded_pixels(const ArrowArray *pixels) {
    if (pixels->length <= 0 || pixels->offset || pixels->n_children != 1) return NULL;
    const ArrowArray *bands = pixels->children[0];
    if (bands->length != 4 * pixels->length || bands->offset || bands->n_buffers != 2) return NULL;
    return bands->buffers[1];
}

static PyObject *pixel_sums(PyObject *module, PyObject *args) {
    PyObject *capsule, *consume;
    if (!PyArg_ParseTuple(args, "OO", &capsule, &consume)) return NULL;
    const ArrowArray *pixels = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!pixels) return NULL;
    const uint8_t *padded = padded_pixels(pixels);
    if (!padded) Py_RETURN_NONE;

    Sums sums = {INFINITY, -INFINITY, 0, 0};
    for (int64_t start = 0; start < pixels->length; start += PIXEL_BLOCK) {
        size_t count = (size_t)MIN_OF(pixels->length - start, PIXEL_BLOCK);
        PyObject *block = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(3 * count));
        if (!block) return NULL;
        uint8_t *packed = (uint8_t *)PyBytes_AsString(block);
        pack_pixels(padded + 4 * start, count, packed);
        add_bytes(&sums, packed, 3 * count);
        PyObject *result = PyObject_CallFunctionObjArgs(consume, block, NULL);
        Py_DECREF(block);
        if (!result) return NULL;
        Py_DECREF(result);
    }
    return byte_result(sums);
}

static PyMethodDef methods[] = {
    {"array_sums", array_sums, METH_O,
     "array_sums(array)\n\n"
     "The minimum, maximum, sum and sum of squares of a contiguous float32 or uint8 buffer. None for other types."},
    {"pixel_sums", pixel_sums, METH_VARARGS,
     "pixel_sums(capsule, consume)\n\n"
     "The same for the Arrow array of an RGB image. consume() is called with the image's bytes, block by block."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "datafetch._kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
