/* Loops over numbers, and the parts of DLPack's and Arrow's C interfaces through which torch and Pillow show them. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Shown;

typedef struct {
    uint32_t major, minor;
    void *older, *unused[3];
    int (*show)(void *tensor, Shown *out);
} Exchange;

typedef struct Column {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct Column **children;
} Column;

typedef struct {
    double low, high, total, squares;
} Sums;

#ifdef __linux__
#include <time.h>

/* The clock of time.perf_counter there, without the interpreter's three calls on the way to it. */
#define ON_LINUX 1
static inline double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * INT64_C(1000000000) + now.tv_nsec) / 1e9;
}
#else
#define ON_LINUX 0
#define monotonic_seconds() 0.0
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>

#define WIDE __attribute__((target("avx2,fma")))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))

static int has_loops(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static void add_one(Sums *out, double one) {
    out->low = LEAST(out->low, one);
    out->high = MOST(out->high, one);
    out->total += one;
    out->squares += one * one;
}

WIDE static __m256d widened(__m256 eight) {
    return _mm256_cvtps_pd(_mm256_castps256_ps128(eight)) + _mm256_cvtps_pd(_mm256_extractf128_ps(eight, 1));
}

/* A NaN shows in the sums, and need not in the range. */
WIDE static Sums float_sums(const float *x, size_t n) {
    Sums out = {x[0], x[0], 0, 0};
    __m256 low = _mm256_set1_ps(x[0]), high = low;
    __m256d totals = {0}, squares = {0};
    while (n >= 32) {
        /* A lane adds few numbers in float32 before its sum moves on to float64. */
        size_t steps = LEAST(n / 32, 32);
        __m256 total = {0}, square = {0}, more = {0};
        for (n -= 32 * steps; steps; steps--, x += 32) {
            __m256 a = _mm256_loadu_ps(x), b = _mm256_loadu_ps(x + 8);
            __m256 c = _mm256_loadu_ps(x + 16), d = _mm256_loadu_ps(x + 24);
            low = _mm256_min_ps(low, _mm256_min_ps(_mm256_min_ps(a, b), _mm256_min_ps(c, d)));
            high = _mm256_max_ps(high, _mm256_max_ps(_mm256_max_ps(a, b), _mm256_max_ps(c, d)));
            total += (a + b) + (c + d);
            square = _mm256_fmadd_ps(a, a, _mm256_fmadd_ps(b, b, square));
            more = _mm256_fmadd_ps(c, c, _mm256_fmadd_ps(d, d, more));
        }
        totals += widened(total);
        squares += widened(square + more);
    }
    for (int lane = 0; lane < 8; lane++) out.low = LEAST(out.low, low[lane]), out.high = MOST(out.high, high[lane]);
    for (int lane = 0; lane < 4; lane++) out.total += totals[lane], out.squares += squares[lane];
    while (n--) add_one(&out, *x++);
    return out;
}

WIDE static Sums byte_sums(const uint8_t *x, size_t n) {
    Sums out = {x[0], x[0], 0, 0};
    __m256i zero = {0}, low = _mm256_set1_epi8((char)x[0]), high = low, totals = zero, squares = zero;
    while (n >= 32) {
        /* A 32-bit lane holds the squares of so many steps. */
        size_t steps = LEAST(n / 32, 4096);
        __m256i square = zero;
        for (n -= 32 * steps; steps; steps--, x += 32) {
            __m256i all = LOAD(x), a = _mm256_unpacklo_epi8(all, zero), b = _mm256_unpackhi_epi8(all, zero);
            low = _mm256_min_epu8(low, all);
            high = _mm256_max_epu8(high, all);
            totals += _mm256_sad_epu8(all, zero);
            square = _mm256_add_epi32(square, _mm256_add_epi32(_mm256_madd_epi16(a, a), _mm256_madd_epi16(b, b)));
        }
        squares += _mm256_unpacklo_epi32(square, zero) + _mm256_unpackhi_epi32(square, zero);
    }
    uint8_t lows[32], highs[32];
    _mm256_storeu_si256((__m256i *)lows, low);
    _mm256_storeu_si256((__m256i *)highs, high);
    for (int lane = 0; lane < 32; lane++) out.low = LEAST(out.low, lows[lane]), out.high = MOST(out.high, highs[lane]);
    for (int lane = 0; lane < 4; lane++) out.total += totals[lane], out.squares += squares[lane];
    while (n--) add_one(&out, *x++);
    return out;
}

/* Pillow pads each pixel to four bytes. This writes up to eight bytes past the packed ones. */
WIDE static void pack_pixels(const uint8_t *x, size_t n, uint8_t *out) {
    __m256i in_halves = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    __m256i together = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0);
    for (; n >= 8; n -= 8, x += 32, out += 24) {
        _mm256_storeu_si256((__m256i *)out, _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(LOAD(x), in_halves), together));
    }
    for (; n; n--, x += 4, out += 3) out[0] = x[0], out[1] = x[1], out[2] = x[2];
}

/* Memory delivers more when it is read at several places at once. */
#define STREAMS 4

WIDE static int block_is_finite(const float *x, size_t n) {
    __m256i largest = {0}, magnitude = _mm256_set1_epi32(0x7fffffff);
    size_t part = n / (16 * STREAMS) * 16;
    for (size_t at = 0; at < part; at += 16) {
        for (int stream = 0; stream < STREAMS; stream++) {
            const float *line = x + stream * part + at;
            __m256i both = _mm256_max_epi32(LOAD(line) & magnitude, LOAD(line + 8) & magnitude);
            largest = _mm256_max_epi32(largest, both);
        }
    }
    int finite = !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(0x7f7fffff)));
    for (size_t at = part * STREAMS; at < n; at++) finite &= !!__builtin_isfinite(x[at]);
    return finite;
}

/* From the end, which was written last and is the likeliest to be in a cache still. */
static int all_finite(const float *x, size_t n) {
    for (size_t block; (block = LEAST(n, 65536)); n -= block) {
        if (!block_is_finite(x + n - block, block)) return 0;
    }
    return 1;
}

#else
static int has_loops(void) { return 0; }
#define float_sums(x, n) (Sums){0, 0, 0, 0}
#define byte_sums(x, n) (Sums){0, 0, 0, 0}
#define pack_pixels(x, n, out)
#define all_finite(x, n) 0
#endif
