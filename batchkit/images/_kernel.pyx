# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""`_resample.with_numpy`, compiled. No argument is trusted: every shape is checked before its use.

Each row of the result is made in three steps, in buffers that stay in the processor's cache: some
rows of the picture are blended into one, that row is resampled, and the result is stored.
"""

cimport numpy as cnp
from libc.math cimport ceil, fabs, floor
from libc.stdint cimport int16_t, int32_t, uint8_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

cnp.import_array()

# The two inner loops for processors with AVX2. Both take taps in pairs, as `madd` does.
cdef extern from *:
    """
    #if defined(__GNUC__) && !defined(_WIN32) && defined(__x86_64__)
    #include <immintrin.h>
    #define batchkit_has_avx2() __builtin_cpu_supports("avx2")
    #define BATCHKIT_AVX2 __attribute__((target("avx2"))) static

    /* Rounds four vectors of sums to one of bytes. */
    BATCHKIT_AVX2 inline __m256i batchkit_bytes(const __m256i *sums) {
        __m256i half = _mm256_set1_epi32(1 << 13), levels[4];
        for (int i = 0; i < 4; i++)
            levels[i] = _mm256_srai_epi32(_mm256_add_epi32(sums[i], half), 14);
        return _mm256_packus_epi16(
            _mm256_packs_epi32(levels[0], levels[1]), _mm256_packs_epi32(levels[2], levels[3]));
    }

    /* `length` is at least 32. The last step overlaps the one before it. */
    BATCHKIT_AVX2 void batchkit_blend(
        const uint8_t *rows, Py_ssize_t stride, const int16_t *weights, Py_ssize_t taps,
        uint8_t *out, Py_ssize_t length
    ) {
        __m256i zero = _mm256_setzero_si256();
        for (Py_ssize_t next = 0; next < length; next += 32) {
            Py_ssize_t at = next + 32 <= length ? next : length - 32;
            __m256i sums[4] = {zero, zero, zero, zero};
            for (Py_ssize_t tap = 0; tap < taps; tap += 2) {
                const uint8_t *row = rows + tap * stride + at;
                __m256i pair = _mm256_set1_epi32(
                    (uint16_t) weights[tap] | (uint32_t) (uint16_t) weights[tap + 1] << 16);
                __m256i a = _mm256_loadu_si256((const __m256i *) row);
                __m256i b = _mm256_loadu_si256(
                    (const __m256i *) (tap + 1 < taps ? row + stride : row));
                __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
                __m256i levels[4] = {
                    _mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                    _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
                for (int i = 0; i < 4; i++)
                    sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(levels[i], pair));
            }
            _mm256_storeu_si256((__m256i *) (out + at), batchkit_bytes(sums));
        }
    }

    /* Makes eight pixels at a time, four in each half of a vector. `spread` holds the weights in
       the order of their use. With `plane`, each channel is written that far from the last. */
    BATCHKIT_AVX2 void batchkit_across(
        const uint8_t *row, const Py_ssize_t *firsts, const int16_t *spread, Py_ssize_t taps,
        int channels, const uint8_t *orders, uint8_t *out, Py_ssize_t count, Py_ssize_t plane
    ) {
        __m256i to_pairs = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i *) orders));
        __m256i to_order = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i *) orders + 1));
        __m256i zero = _mm256_setzero_si256();
        for (Py_ssize_t x = 0; x < count; x += 8) {
            __m256i sums[4] = {zero, zero, zero, zero};
            for (Py_ssize_t tap = 0; tap < taps; tap += 2)
                for (int i = 0; i < 4; i++, spread += 16) {
                    const uint8_t *from = row + tap * channels;
                    __m256i two = _mm256_inserti128_si256(
                        _mm256_castsi128_si256(_mm_loadu_si128((__m128i *) (from + firsts[x + i]))),
                        _mm_loadu_si128((__m128i *) (from + firsts[x + i + 4])), 1);
                    sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(
                        _mm256_shuffle_epi8(two, to_pairs),
                        _mm256_loadu_si256((const __m256i *) spread)));
                }
            __m256i bytes = _mm256_shuffle_epi8(batchkit_bytes(sums), to_order);
            __m128i left = _mm256_castsi256_si128(bytes);
            __m128i right = _mm256_extracti128_si256(bytes, 1);
            if (plane) {
                __m128i low = _mm_unpacklo_epi32(left, right);
                __m128i high = _mm_unpackhi_epi32(left, right);
                _mm_storel_epi64((__m128i *) (out + x), low);
                _mm_storel_epi64((__m128i *) (out + x + plane), _mm_srli_si128(low, 8));
                _mm_storel_epi64((__m128i *) (out + x + 2 * plane), high);
                _mm_storel_epi64((__m128i *) (out + x + 3 * plane), _mm_srli_si128(high, 8));
            } else {
                _mm_storeu_si128((__m128i *) (out + x * channels), left);
                _mm_storeu_si128((__m128i *) (out + (x + 4) * channels), right);
            }
        }
    }
    #else
    #define batchkit_has_avx2() 0
    #define batchkit_blend(...)
    #define batchkit_across(...)
    #endif
    """
    bint batchkit_has_avx2() nogil
    void batchkit_blend(const uint8_t *, Py_ssize_t, const int16_t *, Py_ssize_t, uint8_t *,
                        Py_ssize_t) nogil
    void batchkit_across(const uint8_t *, const Py_ssize_t *, const int16_t *, Py_ssize_t, int,
                         const uint8_t *, uint8_t *, Py_ssize_t, Py_ssize_t) nogil

cdef enum:
    BITS = 14  # A weight of 1 is 1 << BITS.
    SPARE = 64  # Vectors read and write this many bytes past the end of a row, at most.

cdef struct Axis:
    Py_ssize_t count  # Pixels of the result.
    Py_ssize_t taps  # Pixels of the picture that each of them is made from.
    Py_ssize_t pitch  # The taps, rounded up to pairs.
    Py_ssize_t *firsts
    int16_t *weights

cdef struct Job:
    const uint8_t *pixels
    Py_ssize_t stride
    int channels
    Axis down
    Axis across
    char *out
    Py_ssize_t steps[3]  # The strides of `out`.
    const float *levels  # Each channel's gain, then each one's bias; NULL for bytes.
    bint vectors


cdef inline double filtered(double distance, double widening, bint cubic) noexcept nogil:
    """`_resample._filtered`."""
    if not cubic:
        return max(widening - distance, 0.0)
    cdef double x = distance / widening
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((2.5 - 0.5 * x) * x - 4) * x + 2 if x < 2 else 0


cdef inline uint8_t level(int32_t total) noexcept nogil:
    return <uint8_t> min(max(total >> BITS, 0), 255)


cdef bint weigh(
    Axis *axis, double start, double extent, Py_ssize_t size, Py_ssize_t count, bint cubic,
    bint backwards,
) noexcept nogil:
    """`_resample._weights`. False if memory has run out."""
    cdef double scale = extent / count, widening = max(scale, 1.0), centre, total, so_far
    cdef double reach = 2 * widening if cubic else widening
    cdef Py_ssize_t i, at, tap, first, before, after
    axis.count = count
    axis.taps = min(<Py_ssize_t> ceil(2 * reach), size)
    axis.pitch = axis.taps + axis.taps % 2
    axis.firsts = <Py_ssize_t *> calloc(count + 8, sizeof(Py_ssize_t))
    axis.weights = <int16_t *> calloc(count * axis.pitch, sizeof(int16_t))
    if not (axis.firsts and axis.weights):
        return False
    for i in range(count):
        at = count - 1 - i if backwards else i
        centre = start + (i + 0.5) * scale
        first = min(max(<Py_ssize_t> floor(centre - reach + 0.5), 0), size - axis.taps)
        axis.firsts[at] = first
        total = so_far = before = 0
        for tap in range(first, first + axis.taps):
            total += filtered(fabs(tap + 0.5 - centre), widening, cubic)
        for tap in range(first, first + axis.taps):
            so_far += filtered(fabs(tap + 0.5 - centre), widening, cubic)
            after = <Py_ssize_t> floor(so_far / total * (1 << BITS) + 0.5)
            axis.weights[at * axis.pitch + tap - first] = <int16_t> (after - before)
            before = after
    return True


cdef void blend(
    const uint8_t *rows, Py_ssize_t stride, const int16_t *weights, Py_ssize_t taps,
    int32_t *sums, uint8_t *out, Py_ssize_t length,
) noexcept nogil:
    cdef Py_ssize_t tap, i
    cdef int16_t weight
    for i in range(length):
        sums[i] = 1 << (BITS - 1)
    for tap in range(taps):
        weight = weights[tap]
        for i in range(length):
            sums[i] += weight * <int16_t> rows[tap * stride + i]
    for i in range(length):
        out[i] = level(sums[i])


cdef void across(
    const uint8_t *row, Axis axis, int channels, uint8_t *out, Py_ssize_t plane
) noexcept nogil:
    cdef Py_ssize_t x, c, tap
    cdef int32_t total
    cdef const int16_t *weights
    cdef const uint8_t *pixel
    for x in range(axis.count):
        weights, pixel = axis.weights + x * axis.pitch, row + axis.firsts[x]
        for c in range(channels):
            total = 1 << (BITS - 1)
            for tap in range(axis.taps):
                total += weights[tap] * pixel[tap * channels + c]
            out[c * plane + x if plane else x * channels + c] = level(total)


cdef void spread_out(Axis axis, int16_t *spread) noexcept nogil:
    """The weights as `batchkit_across` takes them: each pair once for each of four channels."""
    cdef Py_ssize_t x, pair, c, at, pairs = axis.pitch // 2
    for x in range(axis.count):
        for pair in range(pairs):
            at = (x // 8 * pairs + pair) * 64 + x % 4 * 16 + x // 4 % 2 * 8
            for c in range(4):
                memcpy(spread + at + 2 * c, axis.weights + x * axis.pitch + 2 * pair, 4)


cdef void store(
    const uint8_t *line, Py_ssize_t length, const float *gains, const float *biases,
    char *out, Py_ssize_t step,
) noexcept nogil:
    cdef Py_ssize_t i
    if gains and step == sizeof(float):
        for i in range(length):
            (<float *> out)[i] = line[i] * gains[i] + biases[i]
    elif gains:
        for i in range(length):
            (<float *> (out + i * step))[0] = line[i] * gains[i] + biases[i]
    elif step == 1:
        memcpy(out, line, length)
    else:
        for i in range(length):
            out[i * step] = <char> line[i]


cdef bint run(Job *job) noexcept nogil:
    """False if memory has run out."""
    cdef Axis down = job.down, axis = job.across
    cdef int channels = job.channels
    cdef Py_ssize_t count = axis.count, padded = (count + 7) // 8 * 8, x, y, c, at
    cdef Py_ssize_t left = min(axis.firsts[0], axis.firsts[count - 1])
    cdef Py_ssize_t right = max(axis.firsts[0], axis.firsts[count - 1]) + axis.taps
    cdef Py_ssize_t length = (right - left) * channels
    cdef Py_ssize_t item = sizeof(float) if job.levels else 1
    cdef bint interleaved = job.steps[2] == item and job.steps[1] == item * channels
    cdef Py_ssize_t plane = 0 if interleaved else padded
    cdef const uint8_t *rows
    cdef const int16_t *weights
    cdef char *out
    # Two shuffles: from two pixels to a 16-bit pair for each channel, and from four results of
    # four channels to the order of `line`.
    cdef uint8_t orders[32]
    for x in range(16):
        orders[x] = 128 if x % 2 else x // 4 + x // 2 % 2 * channels
        orders[16 + x] = x % 4 * 4 + x // 4 if plane else x // channels * 4 + x % channels

    cdef uint8_t *row = <uint8_t *> calloc(length + SPARE, 1)
    cdef int32_t *sums = <int32_t *> calloc(length, sizeof(int32_t))
    cdef uint8_t *line = <uint8_t *> calloc(4 * padded + SPARE, 1)
    cdef int16_t *spread = <int16_t *> calloc(padded * axis.pitch * 4, sizeof(int16_t))
    cdef float *gains = <float *> calloc(8 * padded, sizeof(float))
    cdef float *biases = gains + 4 * padded
    cdef bint ready = row and sums and line and spread and gains
    if ready:
        spread_out(axis, spread)
        for x in range(count):
            axis.firsts[x] = (axis.firsts[x] - left) * channels
            for c in range(channels if job.levels else 0):
                at = c * plane + x if plane else x * channels + c
                gains[at], biases[at] = job.levels[c], job.levels[channels + c]
        for y in range(down.count):
            rows = job.pixels + down.firsts[y] * job.stride + left * channels
            weights = down.weights + y * down.pitch
            if job.vectors and length >= 32:
                batchkit_blend(rows, job.stride, weights, down.taps, row, length)
            else:
                blend(rows, job.stride, weights, down.taps, sums, row, length)
            if job.vectors:
                batchkit_across(row, axis.firsts, spread, axis.taps, channels, orders, line, count,
                                plane)
            else:
                across(row, axis, channels, line, plane)
            out = job.out + y * job.steps[0]
            if interleaved:
                store(line, count * channels, gains if job.levels else NULL, biases, out, item)
                continue
            for c in range(channels):
                at = c * plane
                store(line + at, count, gains + at if job.levels else NULL, biases + at,
                      out + c * job.steps[2], job.steps[1])
    free(row)
    free(sums)
    free(line)
    free(spread)
    free(gains)
    return ready


def resample(
    cnp.ndarray pixels not None, box, cnp.ndarray out not None, cnp.ndarray levels,
    bint cubic=False, bint vectors=True,
):
    """`_resample.with_numpy`. Without ``vectors``, it runs as on a processor that lacks AVX2."""
    cdef double top, left, height, width
    top, left, height, width = box
    if not (
        pixels.ndim == out.ndim == 3
        and cnp.PyArray_TYPE(pixels) == cnp.NPY_UINT8
        and cnp.PyArray_IS_C_CONTIGUOUS(pixels)
        and 1 <= pixels.shape[2] == out.shape[2] <= 4
        and min(pixels.shape[0], pixels.shape[1], out.shape[0], out.shape[1]) > 0
        and cnp.PyArray_TYPE(out) == (cnp.NPY_UINT8 if levels is None else cnp.NPY_FLOAT32)
        and cnp.PyArray_ISBEHAVED(out)
        and (levels is None or (
            cnp.PyArray_TYPE(levels) == cnp.NPY_FLOAT32
            and cnp.PyArray_ISCARRAY_RO(levels)
            and cnp.PyArray_SIZE(levels) == 2 * out.shape[2]
        ))
        # A box may pass the edge by a rounding error, which leaves every pixel some weight.
        and top >= 0 and height > 0 and top + height < pixels.shape[0] + 0.25
        and left >= 0 and width > 0 and left + width < pixels.shape[1] + 0.25
    ):
        raise ValueError("the pixels, the box, the result and the levels do not fit together.")

    cdef Job job
    job.pixels = <const uint8_t *> cnp.PyArray_DATA(pixels)
    job.channels = <int> pixels.shape[2]
    job.stride = pixels.shape[1] * pixels.shape[2]
    job.levels = NULL if levels is None else <float *> cnp.PyArray_DATA(levels)
    job.vectors = vectors and batchkit_has_avx2()
    job.out = <char *> cnp.PyArray_DATA(out)
    job.steps[0], job.steps[1], job.steps[2] = out.strides[0], out.strides[1], out.strides[2]
    # Rows are quickest to store forwards, so a mirrored result gets mirrored weights instead.
    cdef bint mirrored = job.steps[1] < 0
    if mirrored:
        job.out += (out.shape[1] - 1) * job.steps[1]
        job.steps[1] = -job.steps[1]
    cdef bint done
    with nogil:
        done = weigh(&job.down, top, height, pixels.shape[0], out.shape[0], cubic, False)
        done &= weigh(&job.across, left, width, pixels.shape[1], out.shape[1], cubic, mirrored)
        done = done and run(&job)
        free(job.down.firsts)
        free(job.down.weights)
        free(job.across.firsts)
        free(job.across.weights)
    if not done:
        raise MemoryError
